"""Which recordings DALI's own decoder may be given. Others it refuses, cuts short without a word, or crashes on."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np

from audiobench.corpus.catalog import Clip, Clips
from audiobench.corpus.decoding.containers import HEAD_BYTES, Data, FileBytes, is_one_stream
from audiobench.corpus.storage import paths

CLIPS_PER_TASK = 64
# WAV of integers, floats, A-law or mu-law; Vorbis and Opus; AIFF; and SPHERE that is not compressed.
_CODINGS = re.compile(
    rb"(RIFF|RF64)....WAVE.*?fmt ....([\1\3\6\7]\0|\xfe\xff.{22}[\1\3\6\7]\0)"
    rb"|OggS.{24}(\x01vorbis|OpusHead)|FORM....AIFF|NIST_1A(?!.*embedded)",
    re.DOTALL,
)

_FLOATS = re.compile(rb"(RIFF|RF64)....WAVE.*?fmt ....(\x03\0|\xfe\xff.{22}\x03\0)", re.DOTALL)


def holds_floats(data: Data) -> bool:
    """Such a file may hold NaN, which DALI would pass on."""
    return bool(_FLOATS.match(data[:HEAD_BYTES]))


def dali_decodes(data: Data) -> bool:
    head = data[:HEAD_BYTES]
    is_flac = head.startswith(b"fLaC") and (int.from_bytes(head[20:22], "big") >> 4) % 32 + 1 in (8, 16, 24)
    return bool(is_flac or _CODINGS.match(head)) and is_one_stream(data)


class Vetting:
    """DALI's own readers decode without asking. So each recording's first and last bytes are looked at before, once."""

    def __init__(self, *, seeks: bool) -> None:
        self._seeks = seeks  # whether the reader cuts segments
        self._passed = np.zeros(0, np.int64)
        self._sizes: dict[int, int] = {}  # of files, by the hash of the path
        self.has_floats = False

    def has_changed(self, clip: Clip, size_bytes: int | None) -> bool:
        """Tell whether a file was of another size when it was looked at."""
        return self._sizes.get(hash(clip.source.path), size_bytes) != size_bytes

    def first_unfit(self, clips: Clips) -> Clip | None:
        recordings = clips.recordings()
        new = recordings.take(np.flatnonzero(~np.isin(recordings.recording_numbers, self._passed)))
        tasks = [new[at : at + CLIPS_PER_TASK] for at in range(0, len(new), CLIPS_PER_TASK)]
        if new and paths.is_remote(new[0].source.path):
            tasks = [new[at : at + 1] for at in range(len(new))]
        pool = ThreadPoolExecutor(paths.THREADS)
        try:
            unfit = next(filter(None, pool.map(lambda task: next(filter(self._is_unfit, task), None), tasks)), None)
        finally:
            pool.shutdown(cancel_futures=True)
        if unfit is None:
            self._passed = np.concatenate([self._passed, new.recording_numbers])
        return unfit

    def _is_unfit(self, clip: Clip) -> bool:
        with suppress(OSError), clip.source.open() as file:  # one that is missing is named when DALI fails on it
            data = FileBytes(file)
            self.has_floats = self.has_floats or holds_floats(data)
            if path := clip.source.local_file:
                self._sizes[hash(path)] = len(data)
            # Its libsndfile lands in the wrong place if it seeks into a Vorbis file's last page.
            return not dali_decodes(data) or (self._seeks and data[28:35] == b"\1vorbis")
        return False
