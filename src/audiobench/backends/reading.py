"""The encoded clips of planned batches. Shards are streamed by the webdataset library."""

import io
import tarfile
from collections.abc import Iterator, Sequence
from itertools import chain, count, groupby, repeat
from typing import BinaryIO

from webdataset.tariterators import tar_file_iterator

from audiobench.backends.plan import Strand
from audiobench.corpus import audio
from audiobench.corpus.catalog import Clip, Clips, is_audio
from audiobench.corpus.shards import open_tar, runs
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


def _stream_clips(clips: Clips) -> Iterator[tuple[Clip, bytes]]:
    """Each clip with its encoded bytes, reading each stretch of a tar once and in order."""
    for in_one_tar in clips.by_tar():
        first = in_one_tar[0]
        with open_tar(first.path, bool(first.member and first.member.gzipped)) as file:
            for run in runs(in_one_tar):
                yield from _stream_run(run, file)


def _stream_run(run: Sequence[Clip], file: BinaryIO) -> Iterator[tuple[Clip, bytes]]:
    first, last = run[0].member, run[-1].member
    assert first and last
    file.seek(first.header_offset)
    stretch = io.BufferedReader(_Stretch(file, last.data_offset + run[-1].size_bytes - first.header_offset), 2**20)
    members = tar_file_iterator(stretch, skip_meta=None, select_files=is_audio)
    for place, segments in groupby(run, lambda clip: clip.member):
        try:
            member = next(members, None)
        except (InputError, tarfile.TarError) as error:
            raise type(error)(str(error.args[0]).partition(" @ ")[0]) from None  # without what webdataset appends
        if member is None or place is None or member["fname"] != place.name:
            raise InputError(f"{run[0].path} changed while it was being read: its members are not where they were.")
        yield from ((clip, member["data"]) for clip in segments)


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
