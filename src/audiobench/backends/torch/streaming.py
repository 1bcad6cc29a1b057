"""Shards, streamed by the webdataset library."""

import io
import tarfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from webdataset.tariterators import tar_file_iterator

from audiobench.corpus.catalog import Clip, is_audio
from audiobench.corpus.shards import runs
from audiobench.errors import InputError


def stream_clips(clips: Sequence[Clip]) -> Iterator[tuple[Clip, bytes]]:
    """Each clip with its encoded bytes, reading each stretch of a tar once and in order."""
    for run in runs(clips):
        try:
            yield from _stream_run(run)
        except (OSError, tarfile.TarError) as error:
            raise InputError(f"Cannot read the shard {run[0].path}: {error}") from None


def _stream_run(run: Sequence[Clip]) -> Iterator[tuple[Clip, bytes]]:
    first, last = run[0].member, run[-1].member
    assert first and last
    with Path(run[0].path).open("rb", buffering=0) as file:
        file.seek(first.header_offset)
        stretch = io.BufferedReader(_Stretch(file, last.data_offset + run[-1].size_bytes - first.header_offset), 2**20)
        members = tar_file_iterator(stretch, skip_meta=None, select_files=is_audio)
        for clip in run:
            member = next(members, None)
            if member is None or clip.member is None or member["fname"] != clip.member.name:
                raise InputError(f"{clip.path} changed while it was being read: {clip.id} is no longer where it was.")
            yield clip, member["data"]


class _Stretch(io.RawIOBase):
    """The next `size` bytes of a file, so that buffering never reads into another worker's part."""

    def __init__(self, file: BinaryIO, size: int) -> None:
        self._file, self._left = file, size

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        count: int = self._file.readinto(buffer[: self._left])  # type: ignore[attr-defined]
        self._left -= count
        return count
