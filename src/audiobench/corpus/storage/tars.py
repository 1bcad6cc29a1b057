"""Recordings inside tars, which may be gzipped."""

import gzip
import io
import tarfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from itertools import groupby, repeat
from typing import Any, BinaryIO

from audiobench.corpus.storage import paths, remote
from audiobench.corpus.storage.sources import ByteRange, Source, Window
from audiobench.errors import InputError, StorageError

MAX_RUN_MEMBERS = 1024
STREAM_BUFFER_BYTES = 2**20
MAX_UNPACKED_BYTES = 2**30  # of one gzipped member


@dataclass(unsafe_hash=True)
class TarMember(ByteRange):
    """A member of a tar. In a gzipped one, offsets count decompressed bytes."""

    header_offset: int = 0
    position: int = 0  # among the tar's recordings
    gzipped: bool = False

    in_shard = True

    @property
    def is_sequential(self) -> bool:
        return self.gzipped

    def open_container(self, block_bytes: int = remote.FILE_BLOCK_BYTES) -> AbstractContextManager[BinaryIO]:
        return open_tar(self.path, self.gzipped, remote.SHARD_BLOCK_BYTES if self.gzipped else block_bytes)

    @classmethod
    def stream(cls, sources: Sequence["TarMember"]) -> Iterator[bytes]:
        """Read through the webdataset library, which reads each run of members once and in order."""
        from webdataset.tariterators import tar_file_iterator  # it imports torch

        with sources[0].open_container(remote.SHARD_BLOCK_BYTES) as tar:
            for run in runs(sources):
                # The window keeps the buffer from reading into another worker's part.
                stretch = io.BufferedReader(Window(tar, *_span(run)), STREAM_BUFFER_BYTES)
                names = {source.member for source in run}
                members = tar_file_iterator(stretch, skip_meta=None, select_files=names.__contains__)
                for source, segments in groupby(run):
                    try:
                        found = next(members, None)
                    except (InputError, tarfile.TarError) as error:  # without what webdataset appends
                        raise type(error)(str(error.args[0]).partition(" @ ")[0]) from None
                    if found is None or found["fname"] != source.member:
                        raise InputError(
                            f"{source.path} changed while it was being read: its members are not where they were."
                        )
                    yield from repeat(found["data"], len(list(segments)))

    @classmethod
    def stored_ranges(cls, sources: Sequence[Any]) -> Iterator[tuple[int, int]]:
        return Source.stored_ranges(sources) if sources[0].gzipped else map(_span, runs(sources))


def is_tar(path: str) -> bool:
    return paths.name_of(path).lower().endswith((".tar", ".tar.gz", ".tgz"))


def gunzipped(data: bytes, most_bytes: int = MAX_UNPACKED_BYTES) -> bytes:
    """Unpack a gzipped member, as far as `most_bytes`. One that is damaged gives nothing."""
    with suppress(EOFError, zlib.error, gzip.BadGzipFile):
        return gzip.GzipFile(fileobj=io.BytesIO(data)).read(most_bytes)
    return b""


@contextmanager
def open_tar(path: str, gzipped: bool, block_bytes: int = remote.SHARD_BLOCK_BYTES) -> Iterator[BinaryIO]:
    """Open a tar's plain bytes. Damage to a shard is never skipped, since it may hide any number of clips."""
    try:
        with paths.open_file(path, block_bytes) as file:
            yield gzip.GzipFile(fileobj=file) if gzipped else file  # type: ignore[misc]
    except (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is not a whole tar file: {error}. Copy or write it again.") from None
    except OSError as error:
        raise StorageError(f"Cannot read the shard {path}: {error.strerror or error}.") from None


def runs(members: Iterable[TarMember]) -> Iterator[list[TarMember]]:
    """Split one tar's `members` wherever one is not the same as the last or the next, so that each run is one read."""
    run: list[TarMember] = []
    for member in members:
        step = member.position - run[-1].position if run else 0
        if step not in (0, 1) or (step and len(run) >= MAX_RUN_MEMBERS):
            yield run
            run = []
        run.append(member)
    if run:
        yield run


def _span(run: list[TarMember]) -> tuple[int, int]:
    """Give the run's first byte, and its size."""
    return run[0].header_offset, run[-1].offset + run[-1].size_bytes - run[0].header_offset
