"""Sources: where one encoded recording is stored. A new kind of container is one more subclass of `Source`."""

import errno
import io
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from itertools import groupby, repeat
from typing import Any, BinaryIO, ClassVar, NamedTuple, cast

from audiobench.corpus.storage import paths, remote
from audiobench.errors import InputError

UNKNOWN = -1
TO_THE_END = 2**62  # bytes


class Transcribed(NamedTuple):
    """A recording that was read together with its transcript."""

    recording: bytes
    text: str | None


@dataclass(unsafe_hash=True)  # not frozen, which would add seconds to listing a million clips
class Source:
    """A recording that is a file of its own, and the interface of all others. Fields hold only numbers and text."""

    path: str  # absolute, or a URL: the recording's file, or the container that holds it
    size_bytes: int = UNKNOWN

    # A shard is read front to back, and dealt to ranks and workers in stretches. Other recordings are read at random.
    in_shard: ClassVar[bool] = False
    when_empty: ClassVar[str] = "it is empty"

    @property
    def file_name(self) -> str:
        """The name whose extension gives the recording's format."""
        return self.path

    @property
    def location(self) -> str:
        """Where a user would look for the recording."""
        return self.path

    @property
    def shard(self) -> object:
        """Equal for the recordings of one shard."""
        return self.path

    @property
    def is_sequential(self) -> bool:
        """Whether reaching the recording means reading all that lies before it in its shard."""
        return False

    @property
    def local_file(self) -> str | None:
        """The path that a decoder may open by itself, if the recording is a whole local file."""
        return self.path if type(self) is Source and not paths.is_remote(self.path) else None

    def open(self) -> AbstractContextManager[BinaryIO]:
        """Give the recording as a file that can seek, of which only what is asked for is read."""
        return paths.open_file(self.path)

    def read(self) -> bytes:
        return paths.read_file(self.path)

    @classmethod
    def read_many(cls, sources: Sequence[Any]) -> Iterator[bytes | Transcribed]:
        """Give the bytes of each of `sources`, which have one path. A container overrides this to open itself once."""
        return (source.read() for source in sources)

    @classmethod
    def stream(cls, sources: Sequence[Any]) -> Iterator[bytes | Transcribed]:
        """Do `read_many` in the way that training reads a shard."""
        return cls.read_many(sources)

    @classmethod
    def stored_ranges(cls, sources: Sequence[Any]) -> Iterator[tuple[int, int]]:
        """Give the start and size of each part of their path that `sources` take up, for the page cache."""
        yield 0, TO_THE_END


@dataclass(unsafe_hash=True)
class BadEntry(Source):
    """Stands for a recording whose entry in a list is unusable, so that it is skipped and reported as any bad clip."""

    cause: str = ""

    def open(self) -> AbstractContextManager[BinaryIO]:
        raise FileNotFoundError(errno.ENOENT, self.cause)

    def read(self) -> bytes:
        raise FileNotFoundError(errno.ENOENT, self.cause)


@dataclass(unsafe_hash=True)
class ByteRange(Source):
    """A recording that is stored at an offset in a larger file."""

    member: str = ""  # its name there
    offset: int = 0

    @property
    def file_name(self) -> str:
        return self.member

    @property
    def location(self) -> str:
        return f"{self.member} in {self.path}"

    def open_container(self, block_bytes: int = remote.FILE_BLOCK_BYTES) -> AbstractContextManager[BinaryIO]:
        return paths.open_file(self.path, block_bytes)

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        with self.open_container() as container:
            yield cast(BinaryIO, Window(container, self.offset, self.size_bytes))

    def read(self) -> bytes:
        with self.open_container() as container:
            return self._read_from(container)

    @classmethod
    def read_many(cls, sources: Sequence["ByteRange"]) -> Iterator[bytes]:
        with sources[0].open_container(remote.SHARD_BLOCK_BYTES) as container:
            for source, segments in groupby(sources):
                yield from repeat(source._read_from(container), len(list(segments)))

    @classmethod
    def stored_ranges(cls, sources: Sequence["ByteRange"]) -> Iterator[tuple[int, int]]:
        return ((source.offset, source.size_bytes) for source in sources)

    def _read_from(self, container: BinaryIO) -> bytes:
        container.seek(self.offset)
        data = container.read(self.size_bytes)
        if len(data) != self.size_bytes:
            raise InputError(f"{self.path} was cut short while it was being read.")
        return data


@dataclass(unsafe_hash=True)
class Chunks(ByteRange):
    """Parts that lie end to end, and were each compressed alone."""

    chunks: tuple[int, ...] = ()  # their sizes


class Window(io.RawIOBase):
    """Part of a file, as a file of its own."""

    def __init__(self, file: BinaryIO, offset: int, size: int) -> None:
        self._file = file
        self._offset = offset
        self._size = size
        self._at = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, distance: int, whence: int = io.SEEK_SET) -> int:
        self._at = max(0, distance + (0, self._at, self._size)[whence])
        return self._at

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        self._file.seek(self._offset + self._at)
        count: int = self._file.readinto(memoryview(buffer)[: max(0, self._size - self._at)])  # type: ignore[attr-defined]
        self._at += count
        return count
