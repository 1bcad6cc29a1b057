"""Which frames of a recording a clip is, and the limits on both."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import soxr
from numpy.typing import NDArray

from audiobench.corpus.decoding.containers import DamageError

MAX_CLIP_SECONDS = 3 * 3600  # a recording may be longer, if it is cut into segments
MIN_RATE_HZ = 1000
MAX_RATE_HZ = 768_000
ENDLESS = 2**62  # frames. libsndfile gives more than this for a FLAC that was written to a pipe

Samples = tuple[NDArray[Any], int]  # as [frames, channels], and their rate


class Span(NamedTuple):
    offset_seconds: float = 0.0
    duration_seconds: float | None = None  # None: to the end

    def frames(self, rate_hz: int) -> tuple[int, int]:
        """Give its first frame, and the one after its last.

        The offset and the duration round down, as in NeMo and DALI.
        """
        if not MIN_RATE_HZ <= rate_hz <= MAX_RATE_HZ:
            raise DamageError(f"its rate of {rate_hz:,} Hz is outside the limits, {MIN_RATE_HZ:,} to {MAX_RATE_HZ:,}")
        start = int(self.offset_seconds * rate_hz)
        return start, start + int(self.duration_seconds * rate_hz) if self.duration_seconds else ENDLESS

    def within(self, rate_hz: int, length: int) -> tuple[int, int]:
        """Give its first frame and its count of them, in a recording of `length`. A duration past the end is cut."""
        start, stop = self.frames(rate_hz)
        if start and start >= length:
            raise DamageError(f"the offset {self.offset_seconds:g} s lies past its end, at {length / rate_hz:.2f} s")
        frames = min(stop, length) - start
        require_short(frames, rate_hz)
        if not frames:
            raise DamageError("it holds no samples")
        return start, frames


def require_short(frames: int, rate_hz: int) -> None:
    if frames > MAX_CLIP_SECONDS * rate_hz:
        raise DamageError(f"it lasts over the limit of {MAX_CLIP_SECONDS // 3600} hours, so cut it into segments")


def resample(samples: NDArray[np.float32], from_hz: int, to_hz: int) -> NDArray[np.float32]:
    """Resample [frames, channels], to as many frames as the backends' resamplers give."""
    if from_hz == to_hz:
        return samples
    padded = np.pad(samples, ((0, math.ceil(from_hz / to_hz)), (0, 0)))
    return np.asarray(soxr.resample(padded, from_hz, to_hz)[: math.ceil(len(samples) * to_hz / from_hz)])


def joined(parts: Sequence[Samples]) -> Samples:
    """Join them one after another, with the rate and the channels of the first."""
    channels = parts[0][0].shape[1]
    rate_hz = parts[0][1]

    def like_the_first(samples: NDArray[Any], own_hz: int) -> NDArray[Any]:
        if samples.shape[1] != channels:
            samples = samples.mean(1, keepdims=True).repeat(channels, 1)
        return resample(samples, own_hz, rate_hz)

    return np.concatenate([like_the_first(*part) for part in parts]), rate_hz
