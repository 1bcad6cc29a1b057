"""The record of every path that a script changes, with its original. All of a job's processes share one, on disk."""

import errno
import fcntl
import hashlib
import json
import math
import os
import shutil
import socket
import stat
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

# What is about to happen to a path. "unlink" stands for deleting, renaming and linking, and "stamp" for changing its
# mode or times. "edit" writes anywhere in it.
Change = Literal["unlink", "stamp", "append", "overwrite", "edit"]
Kind = Literal["absent", "file", "folder", "temporary"]

SHELF_PREFIX = ".audiobench-originals-"
MOST_OVERWRITTEN_BYTES = 2**26  # of a file that is always copied; a larger one is set aside, or only its length kept
MOST_EDITED_BYTES = 2**31  # of a file that is copied before it is edited; the script may not edit a larger one


@dataclass(frozen=True)
class Original:
    """What a path was before the script first changed it."""

    path: str
    kind: Kind
    time_s: float  # of that change
    kept: str = ""  # a hard link to the file, or a copy of it
    inode: int = 0
    mode: int = 0
    size: int = 0
    mtime_ns: int = 0

    @property
    def backup(self) -> Path:
        """Where the content is copied, before the script writes to a file that is kept by a link."""
        return Path(self.kept).with_suffix(".backup")


class Touch(NamedTuple):
    """One change to a path."""

    host: str
    pid: int  # 0: a command of the script's, whose process is not known
    time_s: float
    change: Change


@dataclass(frozen=True)
class JournalEntry:
    """All that the journal holds of one path."""

    original: Original
    touches: list[Touch]
    is_foreign: bool  # another program has changed it since


class Journal:
    """Keeps originals by hard links, which cost no space, and copies a file only before it is written in place.

    journal.keep(Path("/runs/a/last.pt"), "overwrite")  # just before the script does so
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._entries = folder / "entries"

    def create(self) -> None:
        """Make its folders, unless another rank has."""
        self._entries.mkdir(parents=True, exist_ok=True)

    def keep(self, path: Path, change: Change, *, by_command: bool = False) -> None:
        """Keep what `change` would lose of `path`, which has no symbolic link above it. It may raise OSError."""
        file = self._file_of(path)
        with locked(self.folder / "writing", fcntl.LOCK_EX):
            above = {self._kind_of(parent) for parent in path.parents}
            if "temporary" in above or self._kind_of(path) == "temporary":
                return
            if file.with_suffix(".foreign").exists():
                self._forget(path)
                self._begin(file, self._link(path))
            elif not file.exists():
                self._begin(file, Original(str(path), "absent", time.time()) if "absent" in above else self._link(path))
            if change in ("append", "overwrite", "edit"):
                self._back_up(path, change)
            touch = Touch(socket.gethostname(), 0 if by_command else os.getpid(), time.time(), change)
            with file.open("a") as lines:
                lines.write(json.dumps(touch) + "\n")

    def note_temporary(self, path: Path) -> None:
        """Leave a temporary file or folder alone, with all that comes to be in it."""
        self._begin(self._file_of(path), Original(str(path), "temporary", time.time()))

    @contextmanager
    def at_work(self) -> Iterator[None]:
        """Say that each path which this thread keeps meanwhile may change until the end, as in a long save."""
        file = self.folder / f"{socket.gethostname()}-{threading.get_native_id()}.work"
        start_s = time.time()
        self._write(file, json.dumps([os.getpid(), start_s, math.inf]))
        try:
            yield
        finally:
            self._write(file, json.dumps([os.getpid(), start_s, time.time()]))

    def work(self) -> list[tuple[int, float, float]]:
        """Read the process, the start and the end of each thread's latest such work."""
        return [tuple(json.loads(file.read_text())) for file in self.folder.glob("*.work")]

    def note_step(self) -> None:
        """Note that the script has trained on a batch, where it may only have looked at one before."""
        (self.folder / "stepped").touch()

    def has_stepped(self) -> bool:
        """Tell whether any of its processes has."""
        return (self.folder / "stepped").exists()

    def note_foreign(self, path: Path) -> None:
        """Note that another program has changed a path. If the script changes it again, that version is kept."""
        self._file_of(path).with_suffix(".foreign").touch()

    def note_training(self, start_s: float) -> None:
        """Note when the first training batch came. Files that are made before it are those of start-up."""
        self._write(self.folder / "training", repr(start_s))

    def training_start_s(self) -> float | None:
        """Read when the first training batch came, if it has."""
        file = self.folder / "training"
        return float(file.read_text()) if file.exists() else None

    def note_next_script(self) -> None:
        """Note that another script starts up, while those before it wait."""
        if (start_s := self.training_start_s()) is not None:
            self._write(self.folder / f"{start_s}.trained", json.dumps([start_s, time.time()]))
        for name in ("training", "stepped"):
            (self.folder / name).unlink(missing_ok=True)

    def training_spans_s(self) -> list[tuple[float, float]]:
        """Read the start and the end of each time that was training's, and no script's start-up."""
        spans_s = [tuple(json.loads(file.read_text())) for file in self.folder.glob("*.trained")]
        start_s = self.training_start_s()
        return spans_s if start_s is None else [*spans_s, (start_s, math.inf)]

    def entries(self) -> list[JournalEntry]:
        """Read every entry, with folders before what they hold."""
        entries = []
        for file in self._entries.glob("*.lines"):
            first, *touches, _unfinished = file.read_text().split("\n")
            is_foreign = file.with_suffix(".foreign").exists()
            entries.append(
                JournalEntry(Original(**json.loads(first)), [Touch(*json.loads(t)) for t in touches], is_foreign)
            )
        return sorted(entries, key=lambda entry: Path(entry.original.path).parts)

    def discard(self) -> None:
        """Delete the journal and the originals that it keeps."""
        shelves = [link.readlink() for link in self.folder.glob("shelf-*")]
        shutil.rmtree(self._entries, ignore_errors=True)  # first, so that no entry outlives its original
        for folder in (*shelves, self.folder):
            shutil.rmtree(folder, ignore_errors=True)

    def _file_of(self, path: Path) -> Path:
        return self._entries / f"{hashlib.sha256(os.fsencode(path)).hexdigest()[:32]}.lines"

    def _kind_of(self, path: Path) -> Kind | None:
        with suppress(FileNotFoundError), self._file_of(path).open() as lines:
            return Original(**json.loads(lines.readline())).kind
        return None

    def _begin(self, file: Path, original: Original) -> None:
        self._write(file, json.dumps(asdict(original)) + "\n")
        file.with_suffix(".foreign").unlink(missing_ok=True)

    def _write(self, file: Path, text: str) -> None:
        partial = file.with_suffix(f".{threading.get_native_id()}")
        partial.write_text(text)
        partial.replace(file)

    def _link(self, path: Path) -> Original:
        if (status := status_of(path)) is None:
            return Original(str(path), "absent", time.time())
        if stat.S_ISDIR(status.st_mode):
            return Original(str(path), "folder", time.time(), mode=status.st_mode)
        kept = self._shelf_for(path, status) / str(status.st_ino)
        first = kept.with_suffix(".first")
        if first.exists():  # under another of its names, through which it may have changed since
            return replace(Original(**json.loads(first.read_text())), path=str(path), time_s=time.time())
        facts = (status.st_ino, status.st_mode, status.st_size, status.st_mtime_ns)
        original = Original(str(path), "file", time.time(), str(kept), *facts)
        try:
            kept.unlink(missing_ok=True)
            os.link(path, kept, follow_symlinks=False)
        except OSError:  # the file system has no hard links, or the file is another user's
            copy = kept.with_name(self._file_of(path).stem)
            shutil.copy2(path, copy, follow_symlinks=False)
            return replace(original, kept=str(copy))
        self._write(first, json.dumps(asdict(original)))
        return original

    def _back_up(self, path: Path, change: Change) -> None:
        """Make sure that writing to `path` loses nothing of an original, under whatever name that was kept."""
        status = status_of(path)
        if status is None or status.st_nlink == 1 or not stat.S_ISREG(status.st_mode):
            return
        kept = self._shelf_for(path, status) / str(status.st_ino)
        if not kept.exists() or kept.with_suffix(".backup").exists():
            return
        is_large = status.st_size > MOST_OVERWRITTEN_BYTES
        if change == "edit" and status.st_size > MOST_EDITED_BYTES:
            raise OSError(errno.EFBIG, "it is over 2 GB. If the script only reads it, open it with mode 'r'")
        if change == "overwrite" and is_large and os.access(path.parent, os.W_OK):
            path.unlink()
            path.touch(stat.S_IMODE(status.st_mode))
        # A file that is opened for appending can be truncated unseen, so a small one is copied too.
        elif change != "append" or not is_large:
            shutil.copy2(path, kept.with_suffix(".partial"))
            kept.with_suffix(".partial").replace(kept.with_suffix(".backup"))

    def _forget(self, path: Path) -> None:
        """What another program has made of a file is its original from now on."""
        if (status := status_of(path)) and not stat.S_ISDIR(status.st_mode):
            for ending in (".first", ".backup"):
                (self._shelf_for(path, status) / f"{status.st_ino}{ending}").unlink(missing_ok=True)

    def _shelf_for(self, path: Path, status: os.stat_result) -> Path:
        """Find the folder for a file's link, which must be on its own file system."""
        link = self.folder / f"shelf-{status.st_dev}"
        if not link.is_symlink():
            # The highest folder is the least likely to be one that the script clears.
            places = [self.folder, *reversed(path.parents)]
            fitting = (place for place in places if place.stat().st_dev == status.st_dev and os.access(place, os.W_OK))
            shelf = next(fitting, self.folder) / f"{SHELF_PREFIX}{self.folder.name}"
            shelf.mkdir(mode=0o700, exist_ok=True)
            link.symlink_to(shelf)
        return link.readlink()


def status_of(path: Path) -> os.stat_result | None:
    """Look at a path without following a link. None means that nothing can be reached there."""
    try:
        return path.lstat()
    except OSError:
        return None


@contextmanager
def locked(file: Path, how: int) -> Iterator[int]:
    """Hold a lock on `file`, and give its descriptor. A child process that inherits that holds the lock too."""
    descriptor = os.open(file, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, how)
        try:
            yield descriptor
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)
    finally:
        os.close(descriptor)
