"""Tells the journal of each change that a Python process is about to make to a file."""

import os
import re
import stat
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NoReturn

from audiobench.script.files.journal import SHELF_PREFIX, Change, Journal, status_of

Changes = Iterable[tuple[Path, Change]]

_CACHE_VARIABLES = ("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME", "MPLCONFIGDIR",
                    "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "NUMBA_CACHE_DIR")  # fmt: skip
_HOME_CACHES = (".cache", ".triton", ".nv")
# A variable may name a whole scratch disk, of which only these are caches.
_CACHE_FOLDERS = ("huggingface", "torch", "matplotlib", "hub", "datasets", "modules", "xet")
_NEVER_KEPT = re.compile(r"^/(proc|sys|dev(?!/shm/))/|/(__pycache__|torchinductor_[^/]*)(/|$)")
# For each audit event that changes a name: the places of its paths among the arguments, and of their folders.
_NAMING_EVENTS = {
    "os.remove": [(0, 1)],
    "os.rmdir": [(0, 1)],
    "os.mkdir": [(0, 2)],
    "os.symlink": [(1, 2)],
    "os.link": [(0, 2), (1, 3)],
}
_STAMPING_EVENTS = ("os.chmod", "os.utime")
_TEMPORARY_EVENTS = ("tempfile.mkstemp", "tempfile.mkdtemp")
FILE_EVENTS = frozenset({"open", "os.rename", "os.truncate", *_NAMING_EVENTS, *_STAMPING_EVENTS, *_TEMPORARY_EVENTS})


class Keeper:
    """Keeps originals in `journal`. If it cannot, it calls `stop` with the cause, and the change is not made."""

    def __init__(self, journal: Journal, own_folders: Iterable[Path], stop: Callable[[str], NoReturn]) -> None:
        self._journal = journal
        self._stop = stop
        self._local = threading.local()
        caches = [Path.home() / name for name in _HOME_CACHES]
        caches += [Path(os.environ[name]) for name in _CACHE_VARIABLES if os.environ.get(name)]
        broad = [cache for cache in caches if "cache" not in cache.name.lower() and cache.parent != Path.home()]
        caches = [cache for cache in caches if cache not in broad]
        caches += [folder / name for folder in broad for name in _CACHE_FOLDERS]
        holding_no_work = [cache for cache in map(Path.resolve, caches) if not Path.cwd().is_relative_to(cache)]
        self._left_alone = [*holding_no_work, *map(Path.resolve, own_folders), journal.folder.resolve()]

    def on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Keep what one of the `FILE_EVENTS` is about to change."""
        if getattr(self._local, "is_keeping", False):
            return
        if event in _TEMPORARY_EVENTS:
            self._note_temporary(name_of(arguments[0]))
        elif event == "os.rename":  # of a folder, it takes as long to keep as the folder is large
            with self.keeping(_changes_of(event, arguments)):
                pass
        elif event != "open" or arguments[2] & (os.O_WRONLY | os.O_RDWR | os.O_CREAT):
            self.keep(_changes_of(event, arguments))

    def keep(self, changes: Changes, *, by_command: bool = False) -> None:
        """Keep what these changes would lose."""
        with self._unhooked():
            for path, change in changes:
                if SHELF_PREFIX in str(path):
                    self._stop(f"The script was about to change {path}, where audiobench keeps its original files.")
                if self._is_left_alone(path) or not (change in ("unlink", "stamp") or _can_be_written(path)):
                    continue
                try:
                    self._journal.keep(path, change, by_command=by_command)
                except OSError as error:
                    self._stop(f"The script was about to change {path}, which could not be kept: {error.strerror}.")

    @contextmanager
    def keeping(self, changes: Changes) -> Iterator[None]:
        """Keep what these changes would lose. They are the script's however long they take, until this ends."""
        wanted = [(path, change) for path, change in changes if not self._is_left_alone(path)]
        with self._journal.at_work() if wanted else nullcontext():
            self.keep(wanted)
            yield

    def _note_temporary(self, path: Path) -> None:
        """One that is made beside its final name is no different from any other file."""
        with self._unhooked():
            if path.parent == Path(tempfile.tempdir or "/tmp").resolve():
                self._journal.note_temporary(path)

    def _is_left_alone(self, path: Path) -> bool:
        return bool(_NEVER_KEPT.search(str(path))) or any(map(path.is_relative_to, self._left_alone))

    @contextmanager
    def _unhooked(self) -> Iterator[None]:
        self._local.is_keeping = True
        try:
            yield
        finally:
            self._local.is_keeping = False


def content_of(path: Any) -> Path:
    """Find the file that writing to `path` would change."""
    return Path(os.path.realpath(f"/proc/self/fd/{path}" if isinstance(path, int) else os.fsdecode(path)))


def name_of(path: Any, folder_descriptor: int | None = None) -> Path:
    """Find the entry that deleting or renaming `path` would change, which may be a symbolic link."""
    if isinstance(path, int):
        return content_of(path)
    given = Path(os.fsdecode(path))
    if folder_descriptor is not None and folder_descriptor >= 0:
        given = content_of(folder_descriptor) / given
    return content_of(given) if given.name in ("", "..") else content_of(given.parent) / given.name


def tree_of(path: Path) -> Iterator[Path]:
    """List a path and all that is beneath it, without following links."""
    yield path
    if not path.is_symlink():
        for folder, folders, files in os.walk(path):
            yield from (Path(folder, name) for name in (*folders, *files))


def moving(source: Path, target: Path) -> Changes:
    """List what renaming a file or a folder changes."""
    for path in tree_of(source):
        yield path, "unlink"
        yield target / path.relative_to(source), "unlink"


def _changes_of(event: str, arguments: tuple[Any, ...]) -> Changes:
    if event == "open" and not isinstance(arguments[0], int):
        yield content_of(arguments[0]), _change_by(arguments[2])
    elif event == "os.truncate":
        yield content_of(arguments[0]), "edit"
    elif event in _STAMPING_EVENTS:
        yield content_of(name_of(arguments[0], arguments[-1])), "stamp"
    elif event == "os.rename":
        yield from moving(name_of(arguments[0], arguments[2]), name_of(arguments[1], arguments[3]))
    for path_at, folder_at in _NAMING_EVENTS.get(event, ()):
        yield name_of(arguments[path_at], arguments[folder_at]), "unlink"


def _change_by(flags: int) -> Change:
    if flags & os.O_EXCL:
        return "unlink"
    if flags & os.O_TRUNC:
        return "overwrite"
    return "append" if flags & os.O_APPEND else "edit"


def _can_be_written(path: Path) -> bool:
    status = status_of(path)
    return status is None or (stat.S_ISREG(status.st_mode) and os.access(path, os.W_OK))
