"""Finds the journal's files that another program has changed, which must not be put back."""

import os
import socket
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import psutil

from audiobench.script.files.journal import Journal, JournalEntry, status_of

OPENING_SECONDS = 0.5  # from the journal's note of a change, within which the script has opened the file
LOOK_SECONDS = 0.2
LOOKING_SHARE = 0.01  # of the time, which a journal of very many files must not pass
PULSE_SECONDS = 5.0  # allows for the last look having been a while before a kill, and for a file server's clock


@dataclass(frozen=True)
class _Sight:
    stamp: tuple[int, ...] | None
    touches: int
    is_in_hand: bool  # the script had it open, or was about to


class StrangerWatch:
    """A file that changes while the script neither has it open nor has asked to change it is another program's."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._sights: dict[str, _Sight] = {}
        self._due_s = 0.0

    def look_if_due(self) -> None:
        """Call it often while the script runs."""
        if time.monotonic() < self._due_s:
            return
        start_s = time.thread_time()
        self.look()
        self._due_s = time.monotonic() + max(LOOK_SECONDS, (time.thread_time() - start_s) / LOOKING_SHARE)

    def look(self) -> None:
        """Compare each file with what it was at the last look."""
        with suppress(FileNotFoundError):  # another rank has undone the journal
            (self._journal.folder / "pulse").touch()
            # The script notes a change before it makes it, so the files are looked at before the notes are read.
            stamps = {path: _stamp_of(Path(path)) for path in self._sights}
            hands = _Hands(self._journal)
            for entry in self._journal.entries():
                if entry.touches and entry.original.kind != "folder":
                    self._look_at(entry, stamps, hands)

    def _look_at(self, entry: JournalEntry, stamps: dict[str, tuple[int, ...] | None], hands: "_Hands") -> None:
        path = entry.original.path
        before = self._sights.get(path)
        if before and before.touches == len(entry.touches) and not before.is_in_hand:
            if stamps[path] != before.stamp:
                self._journal.note_foreign(Path(path))
            return
        is_in_hand = hands.hold(entry)
        self._sights[path] = _Sight(_stamp_of(Path(path)), len(entry.touches), is_in_hand)


class _Hands:
    """What the script's processes are at work on, as one look begins."""

    def __init__(self, journal: Journal) -> None:
        self._recent_s = time.time() - OPENING_SECONDS
        self._work = [(pid, start_s) for pid, start_s, end_s in journal.work() if end_s > self._recent_s]
        self._open_paths = cache(_open_paths)

    def hold(self, entry: JournalEntry) -> bool:
        """What a command or another host does cannot be seen, nor can SQLite's use of the files beside a database."""
        last = entry.touches[-1]
        is_at_work = any(pid == last.pid and start_s <= last.time_s for pid, start_s in self._work)
        if last.time_s > self._recent_s or is_at_work:
            return True
        if any(touch.pid == 0 or touch.host != socket.gethostname() for touch in entry.touches):
            return True
        path = entry.original.path
        names = {path, path.removesuffix("-wal").removesuffix("-shm").removesuffix("-journal")}
        return any(names & self._open_paths(pid) for pid in {touch.pid for touch in entry.touches})


def note_later_changes(journal: Journal) -> None:
    """After a kill, leave alone whatever has changed since the script was last seen, as by a real run."""
    entries = journal.entries()
    pulse = status_of(journal.folder / "pulse")
    seen_s = max([pulse.st_mtime if pulse else 0.0, *(touch.time_s for entry in entries for touch in entry.touches)])
    for entry in entries:
        path = Path(entry.original.path)
        if (status := status_of(path)) and not path.is_dir() and status.st_ctime > seen_s + PULSE_SECONDS:
            journal.note_foreign(path)


def note_open_files(journal: Journal) -> None:
    """Once the script has ended, leave alone any of its files that some program has open for writing."""
    paths = {entry.original.path for entry in journal.entries() if entry.original.kind in ("file", "absent")}
    if paths:
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                for file in process.open_files():
                    if file.path in paths and file.mode != "r":
                        journal.note_foreign(Path(file.path))


def _stamp_of(path: Path) -> tuple[int, ...] | None:
    status = status_of(path)
    if status is None or path.is_dir():
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def _open_paths(pid: int) -> set[str]:
    """List the files that a process has open, or has handed to its children."""
    family = []
    with suppress(psutil.Error):
        family = [pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))]
    paths = set()
    for member in family:
        with suppress(OSError):
            for descriptor in Path(f"/proc/{member}/fd").iterdir():
                with suppress(OSError):
                    paths.add(os.fspath(descriptor.readlink()))
    return paths
