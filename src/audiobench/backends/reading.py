"""The encoded clips of planned batches. Shards are streamed by the webdataset library."""

import io
import tarfile
from collections.abc import Iterator, Sequence
from itertools import chain, count, repeat
from pathlib import Path
from typing import BinaryIO

from webdataset.tariterators import tar_file_iterator

from audiobench.backends.plan import Strand
from audiobench.corpus import audio
from audiobench.corpus.catalog import Clip, is_audio
from audiobench.corpus.shards import runs
from audiobench.errors import InputError


def read_batches(strand: Strand, *, endless: bool) -> Iterator[list[tuple[Clip, bytes | None]]]:
    """Each batch's clips, with what `audio.read` would give for them."""
    if not strand.batches:
        return
    planned = ((lap, batch) for lap in (count() if endless else [0]) for batch in strand.batches)
    if strand.clips[0].member is None:
        for _, batch in planned:
            yield [(clip, audio.read(clip)) for clip in strand.clips_of(batch)]
        return
    stream = chain.from_iterable(map(_stream_clips, repeat(strand.clips) if endless else [strand.clips]))
    held: dict[int, tuple[Clip, bytes | None]] = {}
    read = 0
    for lap, batch in planned:
        wanted = [lap * len(strand.clips) + position for position in batch]
        # Keeping a window in hand spreads the reading evenly, where it would otherwise come all at once.
        while (read <= max(wanted) or len(held) < strand.window + len(batch)) and (item := next(stream, None)):
            held[read] = item
            read += 1
        yield [held.pop(position) for position in wanted]


def _stream_clips(clips: Sequence[Clip]) -> Iterator[tuple[Clip, bytes]]:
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
