"""Clips' durations, from their headers, and the clips whose durations are in range."""

import io
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from audiobench.corpus import audio
from audiobench.corpus.catalog import Catalog, Clip
from audiobench.errors import InputError

THREADS = 8  # they mostly wait for storage
CLIPS_PER_TASK = 64


def with_durations(catalog: Catalog, min_seconds: float | None, max_seconds: float | None) -> Catalog:
    """A manifest's stated duration is trusted, as trainers trust it. Other clips' headers are read."""
    tasks = [catalog.clips[at : at + CLIPS_PER_TASK] for at in range(0, len(catalog.clips), CLIPS_PER_TASK)]
    with ThreadPoolExecutor(THREADS) as pool:
        parts = pool.map(lambda clips: [replace(clip, seconds=_seconds(clip)) for clip in clips], tasks)
        clips = [clip for part in parts for clip in part]
    kept = [clip for clip in clips if (min_seconds or 0) <= clip.seconds <= (max_seconds or clip.seconds)]
    if not kept:
        seconds = [clip.seconds for clip in clips]
        raise InputError(
            f"loader.min_seconds and loader.max_seconds leave no clip: they last {min(seconds):.2f} to "
            f"{max(seconds):.2f} s."
        )
    return replace(catalog, clips=kept, out_of_range=len(clips) - len(kept))


def _seconds(clip: Clip) -> float:
    if clip.duration_seconds:
        return clip.duration_seconds
    with audio.blame(clip), Path(clip.path).open("rb") as file:
        recording = _Member(file, clip.member.data_offset, clip.size_bytes) if clip.member else None
        with audio.open_audio(clip, recording) as header:
            return float(audio.span(clip, header)[1] / header.samplerate)


class _Member(io.RawIOBase):
    """A member of a tar, as a file of its own."""

    def __init__(self, tar: BinaryIO, offset: int, size: int) -> None:
        self._tar, self._offset, self._size, self._at = tar, offset, size, 0

    def tell(self) -> int:
        return self._at

    def seek(self, distance: int, whence: int = io.SEEK_SET) -> int:
        self._at = max(0, distance + (0, self._at, self._size)[whence])
        return self._at

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        self._tar.seek(self._offset + self._at)
        data = self._tar.read(max(0, min(len(buffer), self._size - self._at)))
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)
