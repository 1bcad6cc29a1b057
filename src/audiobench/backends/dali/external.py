"""Encoded clips, read in Python, for `external_source`. It serves what DALI's own readers and decoder cannot."""

import io
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import soundfile
from numpy.typing import NDArray

from audiobench.backends.dali.decodable import dali_decodes, holds_floats
from audiobench.backends.worker_plan import Encoded, WorkerPlan
from audiobench.corpus import audio
from audiobench.corpus.catalog import Clip

WHOLE = 2**62  # samples to keep of a clip that is not cut
# For each clip of a batch: its encoded bytes; its position in the plan; and how many samples to keep.
Inputs = tuple[list[NDArray[np.uint8]], NDArray[Any], NDArray[Any]]


class Feeder:
    def __init__(self) -> None:
        self.undecodable: Clip | None = None  # one that had to be decoded for DALI

    def inputs(
        self, plan: WorkerPlan, texts: dict[int, str | None], threads: int, *, endless: bool
    ) -> Iterator[Inputs]:
        """Transcripts, which may come with the audio, go into `texts` by position. `threads` share any decoding."""
        with ThreadPoolExecutor(threads, "audiobench-feeder") as pool:
            for number, batch in enumerate(plan.read(endless=endless)):
                is_shared = threads > 1 and (self.undecodable or batch[0][0].is_segment)
                each = pool.map if is_shared else map
                files, keep = zip(*each(self._as_file, batch), strict=True)
                positions = plan.batches[number % len(plan.batches)]
                texts.update(zip(positions, (clip.text for clip, _ in batch), strict=True))
                yield [np.frombuffer(file, np.uint8) for file in files], np.array(positions), np.array(keep)

    def _as_file(self, read: Encoded) -> tuple[bytes, int]:
        """DALI's decoder cannot seek. It gets the recording only if the clip is most of it; else a WAV of it."""
        clip, encoded = read
        keep = WHOLE if not (clip.is_segment or clip.perturbation) else self._kept_of_whole(clip, encoded)
        if keep:
            if encoded is None:
                encoded = audio.read_recording(clip)
            if dali_decodes(encoded):
                if holds_floats(encoded):
                    audio.decode(clip, encoded)  # which finds NaN
                return encoded, keep
            self.undecodable = self.undecodable or clip
        wav = io.BytesIO()
        soundfile.write(wav, *audio.decode(clip, encoded), "FLOAT", format="WAV")
        return wav.getvalue(), WHOLE

    def _kept_of_whole(self, clip: Clip, encoded: bytes | None) -> int | None:
        if clip.offset_seconds or clip.channel is not None or clip.perturbation:
            return None
        if (header := audio.ordinary_header(clip, encoded)) is None:
            self.undecodable = self.undecodable or clip
            return None
        is_most_of_it = 2 * header.frames >= (header.recording_frames or 0)
        return header.frames if is_most_of_it else None
