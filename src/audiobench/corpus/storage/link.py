"""A slow link in front of a local folder, so that a real loader can be timed on storage that is only described.

    link = Link(folder)
    link.limit(latency_ms=20, megabytes_per_second=50)  # for all that read below link.url, in any process

It opens no socket. Its readers share a small file in the folder, which says when the link is next free.
"""

import fcntl
import os
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

from fsspec.implementations.local import LocalFileSystem

SCHEME = "throttled"
STATE_FILE = ".link"
PACKET_SECONDS = 0.004  # for which one reader has the link, before the next gets it
SLACK_SECONDS = 0.001  # that make up for a sleep that ends late
_LAYOUT = struct.Struct("4d")


@dataclass
class _State:
    latency_s: float = 0.0
    bytes_per_second: float = float("inf")
    free_at_s: float = 0.0
    carried_bytes: float = 0.0


@dataclass(frozen=True)
class Link:
    """The link to the files that lie directly in `folder`. It has no limit until it is given one."""

    folder: Path

    @property
    def url(self) -> str:
        return f"{SCHEME}://{self.folder}"

    def limit(self, latency_ms: float | None, megabytes_per_second: float | None) -> None:
        with self._state() as state:
            state.latency_s = (latency_ms or 0.0) / 1e3
            state.bytes_per_second = 1e6 * (megabytes_per_second or float("inf"))

    def carried_bytes(self) -> float:
        with self._state() as state:
            return state.carried_bytes

    def request(self, size_bytes: float) -> None:
        """Wait for as long as a request for so many bytes takes, beside all others."""
        with self._state() as state:
            packet_bytes = PACKET_SECONDS * state.bytes_per_second
        time.sleep(state.latency_s)
        while size_bytes > 0:
            sent_bytes = min(size_bytes, packet_bytes)
            with self._state() as state:
                start_s = max(state.free_at_s, time.monotonic() - SLACK_SECONDS)
                state.free_at_s = start_s + sent_bytes / state.bytes_per_second
                state.carried_bytes += sent_bytes
            time.sleep(max(0.0, state.free_at_s - time.monotonic()))
            size_bytes -= sent_bytes

    @contextmanager
    def _state(self) -> Iterator[_State]:
        descriptor = os.open(self.folder / STATE_FILE, os.O_RDWR | os.O_CREAT, 0o600)
        with os.fdopen(descriptor, "r+b", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            saved = file.read()
            state = _State(*_LAYOUT.unpack(saved)) if saved else _State()
            yield state
            os.pwrite(descriptor, _LAYOUT.pack(*astuple(state)), 0)
            fcntl.flock(file, fcntl.LOCK_UN)  # a worker that was forked meanwhile has the file open too


class ThrottledFileSystem(LocalFileSystem):  # type: ignore[misc]
    """What `remote` reads a link's URLs with. Each read is a request."""

    @classmethod
    def _strip_protocol(cls, path: Any) -> str:
        return str(super()._strip_protocol(os.fspath(path).removeprefix(f"{SCHEME}://")))

    def cat_file(self, path: str, start: int | None = None, end: int | None = None) -> bytes:
        data = bytes(super().cat_file(path, start, end))
        folder = Path(self._strip_protocol(path)).parent
        if (folder / STATE_FILE).exists():  # or this is none of our folders, and nothing may be written in it
            Link(folder).request(len(data))
        return data
