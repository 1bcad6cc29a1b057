"""What each stage means. Every backend translates these, and must give the same numbers."""

from typing import ClassVar, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from audiobench.schema import Section


class Stage(Section):
    name: ClassVar[str]
    follows: ClassVar[tuple[str, ...]]  # the stages whose output it can take


class Decode(Stage):
    """Encoded bytes to float samples in [-1, 1]."""

    name = "decode"
    follows = ()


class Downmix(Stage):
    """The mean of the channels."""

    name = "downmix"
    follows = ("decode",)


class Resample(Stage):
    """To `ceil(samples * rate_hz / own rate)` samples, by the backend's own filter. A clip at that rate is left."""

    name = "resample"
    follows = ("downmix",)
    rate_hz: PositiveInt


class Preemphasis(Stage):
    """`x[i] - coefficient * x[i - 1]`, keeping the first sample."""

    name = "preemphasis"
    follows = ("resample",)
    coefficient: float


class Spectrogram(Stage):
    """Power of centred, zero-padded frames: `samples // hop_length` of them, and at least one."""

    name = "spectrogram"
    follows = ("resample", "preemphasis")
    n_fft: PositiveInt
    win_length: PositiveInt
    hop_length: PositiveInt
    window: Literal["hann_symmetric", "hann_periodic"]

    @model_validator(mode="after")
    def _window_fits(self) -> "Spectrogram":
        if self.n_fft % 2 or self.win_length > self.n_fft:
            raise ValueError(f"n_fft ({self.n_fft}) must be even, and at least win_length ({self.win_length})")
        return self

    def window_values(self) -> NDArray[np.float32]:
        points = self.win_length + (self.window == "hann_periodic")
        return np.hanning(points)[: self.win_length].astype(np.float32)


class Mel(Stage):
    """Triangular filters, each of unit area (Slaney's norm)."""

    name = "mel"
    follows = ("spectrogram",)
    n_mels: PositiveInt
    min_hz: NonNegativeFloat
    max_hz: PositiveFloat | None
    scale: Literal["slaney", "htk"]


class Log(Stage):
    """`ln(x + offset)`."""

    name = "log"
    follows = ("spectrogram", "mel")
    offset: PositiveFloat


class Normalise(Stage):
    """`(x - mean) / (std + epsilon)` for each bin, over the clip's own frames, with ddof 1."""

    name = "normalise"
    follows = ("resample", "preemphasis", "spectrogram", "mel", "log")
    epsilon: PositiveFloat


STAGES: dict[str, type[Stage]] = {
    stage.name: stage for stage in (Decode, Downmix, Resample, Preemphasis, Spectrogram, Mel, Log, Normalise)
}
