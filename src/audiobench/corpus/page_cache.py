"""Clips into and out of the page cache, with no need for root."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import groupby
from pathlib import Path

from audiobench.corpus import audio
from audiobench.corpus.catalog import BadClipError, Clip, Clips
from audiobench.corpus.storage import paths

PROBED_FILES = 8
WHOLE_FILE_BYTES = 2**23  # of a larger file, only the segments are warmed
_SLACK_BYTES = 2**22  # the kernel keeps a huge page that lies partly outside the range


def warm(clips: Clips) -> None:
    def read(stretch: tuple[str, int, int]) -> None:
        path, start, size = stretch
        with suppress(OSError), Path(path).open("rb", buffering=0) as file:
            file.seek(start)
            while size > 0 and (block := file.read(min(size, 2**20))):
                size -= len(block)

    def decode(clip: Clip) -> None:
        with suppress(BadClipError):  # the loader will name it, or skip it
            audio.decode(clip, None)

    segments = (clip for clip in clips if clip.is_segment and clip.source.local_file)
    of_long_files = [clip for clip in segments if (paths.size_of(clip.source.path) or 0) > WHOLE_FILE_BYTES]
    long_files = {clip.source.path for clip in of_long_files}
    with ThreadPoolExecutor(paths.THREADS) as pool:
        list(pool.map(decode, of_long_files))
        list(pool.map(read, {stretch for stretch in _stretches(clips) if stretch[0] not in long_files}))


def evict(clips: Clips) -> bool:
    """Evict the clips, and tell whether reading some of them then went to storage."""
    stretches = list(dict.fromkeys(_stretches(clips)))
    for stretch in stretches:
        _drop(*stretch)
    went_to_storage = []
    for path, start, size in stretches[:: -(-len(stretches) // PROBED_FILES)]:
        with suppress(OSError), Path(path).open("rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)  # no read-ahead
            before = _storage_bytes()
            if os.pread(file.fileno(), 1, start + min(size, os.fstat(file.fileno()).st_size - start) // 2):
                went_to_storage.append(_storage_bytes() > before)
        _drop(path, start, size)
    return 2 * sum(went_to_storage) > len(went_to_storage)


def _stretches(clips: Clips) -> Iterator[tuple[str, int, int]]:
    """Give each path, start and size.

    Of a shard only these clips' part is taken: another rank may be reading the rest.
    """
    for path, group in groupby((clip.source for clip in clips), lambda source: source.path):
        sources = list(group)
        yield from ((path, *stretch) for stretch in sources[0].stored_ranges(sources))


def _drop(path: str, start: int, size: int) -> None:
    with suppress(OSError), Path(path).open("rb", buffering=0) as file:
        with suppress(OSError):
            os.fdatasync(file.fileno())  # pages that are not yet written cannot be dropped
        os.posix_fadvise(file.fileno(), max(0, start - _SLACK_BYTES), size + 2 * _SLACK_BYTES, os.POSIX_FADV_DONTNEED)


def _storage_bytes() -> int:
    counters = dict(line.split(": ") for line in Path("/proc/thread-self/io").read_text().splitlines())
    return int(counters["read_bytes"])
