"""Puts every original back, and moves what the script wrote into the report's folder. It deletes no content."""

import filecmp
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path

from audiobench.result.script import FileChanges
from audiobench.script.files.journal import Journal, JournalEntry, Original, status_of
from audiobench.script.files.keeper import tree_of

WRITTEN_FOLDER = "files"  # in the report's folder: what the script wrote
UNRESTORED_FOLDER = "originals"  # and the originals that could not go back to their places


def undo(journal: Journal, report_folder: Path) -> FileChanges:
    """Undo what the journal holds, and discard it. If this is cut short, it can be called again."""
    changes = _Undoing(journal, report_folder.resolve()).run()
    journal.discard()
    return changes


class _Undoing:
    def __init__(self, journal: Journal, report_folder: Path) -> None:
        self._entries = journal.entries()
        self._training_spans_s = journal.training_spans_s()
        self._report_folder = report_folder
        kept = (status_of(Path(entry.original.kept)) for entry in self._entries if entry.original.kept)
        self._kept_inodes = {(status.st_dev, status.st_ino) for status in kept if status}
        self._known_paths = {Path(entry.original.path) for entry in self._entries}
        self._restored: list[Path] = []
        self._moved: list[Path] = []
        self._left: list[Path] = []

    def run(self) -> FileChanges:
        steps = [
            ("absent", self._clear, reversed(self._entries)),
            ("folder", self._remake, self._entries),
            ("file", self._restore, self._entries),
            ("temporary", self._tidy, self._entries),
        ]
        for kind, step, entries in steps:
            for entry in (entry for entry in entries if entry.original.kind == kind):
                try:
                    step(entry, Path(entry.original.path))
                except OSError:
                    self._leave(entry.original)
        return FileChanges(*(sorted(map(str, set(paths))) for paths in (self._restored, self._moved, self._left)))

    def _clear(self, entry: JournalEntry, path: Path) -> None:
        """Deal with a path at which there was nothing."""
        if (status := status_of(path)) is None:
            return
        if stat.S_ISDIR(status.st_mode):
            self._clear_folder(entry, path)
        elif (status.st_dev, status.st_ino) in self._kept_inodes:  # an original that was renamed
            path.unlink()
        elif entry.is_foreign or not self._is_of_training(entry, status):
            self._left.append(path)
        else:
            self._move_away(path)

    def _clear_folder(self, entry: JournalEntry, folder: Path) -> None:
        """Native code or a command may have written into it unseen."""
        is_of_training = self._was_training(entry.original.time_s)
        for path in reversed(list(tree_of(folder))):
            if path.is_relative_to(self._report_folder):
                continue
            if _is_folder(path):
                with suppress(OSError):  # something in it stays
                    path.rmdir()
            elif is_of_training and path not in self._known_paths:
                self._move_away(path)

    def _is_of_training(self, entry: JournalEntry, status: os.stat_result) -> bool:
        """A log that start-up made is not, though training adds to it. Weights or a database that it rewrote are."""
        if self._was_training(entry.original.time_s):
            return True
        is_edited = self._was_training(status.st_mtime) and any(touch.change == "edit" for touch in entry.touches)
        return is_edited or any(self._was_training(t.time_s) and t.change != "append" for t in entry.touches)

    def _was_training(self, time_s: float) -> bool:
        return any(start_s <= time_s < end_s for start_s, end_s in self._training_spans_s)

    def _remake(self, entry: JournalEntry, folder: Path) -> None:
        if folder.is_symlink() or folder.is_file():
            self._move_away(folder)
        folder.mkdir(parents=True, exist_ok=True)
        if folder.stat().st_mode != entry.original.mode:
            folder.chmod(stat.S_IMODE(entry.original.mode))

    def _restore(self, entry: JournalEntry, path: Path) -> None:
        original = entry.original
        kept = Path(entry.original.kept)
        status = status_of(path)
        is_linked = kept.lstat().st_ino == original.inode
        is_in_place = status is not None and status.st_ino == original.inode
        if status and (is_in_place or not is_linked) and _facts_of(status) == _facts_in(original):
            return
        if (entry.is_foreign and status) or (is_linked and _is_spoiled(entry, is_in_place)):
            self._leave(original)
            return
        if is_linked:
            self._mend(kept, original.backup, original)
        elif is_in_place:
            self._mend(path, kept, original)
        if not is_in_place:
            if status:
                self._move_away(path)
            _link_or_copy(kept, path)
        self._restored.append(path)

    def _mend(self, file: Path, backup: Path, original: Original) -> None:
        """Give a file its content back in place, so that its owner and its other hard links are as they were."""
        status = file.lstat()
        if _facts_of(status) == _facts_in(original) or stat.S_ISLNK(status.st_mode):
            return
        path = Path(original.path)
        if backup.exists() and not filecmp.cmp(file, backup, shallow=False):
            shutil.copy2(file, self._place_for(path, WRITTEN_FOLDER))
            self._moved.append(path)
            shutil.copyfile(backup, file)
        if file.stat().st_size > original.size:
            with file.open("r+b") as opened, self._place_for(path, WRITTEN_FOLDER).open("wb") as appended:
                opened.seek(original.size)
                shutil.copyfileobj(opened, appended)
                appended.flush()
                opened.truncate(original.size)
            self._moved.append(path)
        with suppress(PermissionError):  # it is another user's
            file.chmod(stat.S_IMODE(original.mode))
            os.utime(file, ns=(status.st_atime_ns, original.mtime_ns))

    def _tidy(self, entry: JournalEntry, path: Path) -> None:
        """A worker that is killed leaves multiprocessing's folder of sockets."""
        if path.name.startswith("pymp-"):
            shutil.rmtree(path, ignore_errors=True)

    def _move_away(self, path: Path) -> None:
        shutil.move(path, self._place_for(path, WRITTEN_FOLDER))
        self._moved.append(path)

    def _leave(self, original: Original) -> None:
        """Leave a path as it is. If saving its original fails, the error keeps the journal from being discarded."""
        path = Path(original.path)
        self._left.append(path)
        if not original.kept:
            return
        kept = original.backup if original.backup.exists() else Path(original.kept)
        kept_status = status_of(kept)
        status = status_of(path)
        if kept_status and not (status and os.path.samestat(kept_status, status)):
            _link_or_copy(kept, self._place_for(path, UNRESTORED_FOLDER))

    def _place_for(self, path: Path, kind: str) -> Path:
        """Find a free name in the report's folder, under the path that the file has from the working folder."""
        base = Path.cwd() if path.is_relative_to(Path.cwd()) else Path(path.anchor)
        folder = self._report_folder
        for name in (kind, *path.parent.relative_to(base).parts):
            folder = next(place for place in _named(folder, name) if _is_folder(place) or status_of(place) is None)
        folder.mkdir(parents=True, exist_ok=True)
        return next(place for place in _named(folder, path.name) if status_of(place) is None)


def _named(folder: Path, name: str) -> Iterator[Path]:
    yield folder / name
    yield from (folder / f"{name}.{number}" for number in count(2))


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _is_spoiled(entry: JournalEntry, is_in_place: bool) -> bool:
    """Tell whether a file was written to with no backup: it was too large for one, or the writing was not seen."""
    original = entry.original
    if original.backup.exists():
        return False
    changes = {touch.change for touch in entry.touches}
    is_rewritten = is_in_place and ("edit" in changes or changes.isdisjoint({"append", "stamp"}))
    return is_rewritten or Path(original.kept).lstat().st_size < original.size


def _facts_of(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_mode, status.st_size, status.st_mtime_ns


def _facts_in(original: Original) -> tuple[int, int, int]:
    return original.mode, original.size, original.mtime_ns


def _link_or_copy(kept: Path, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(kept, path, follow_symlinks=False)
    except OSError:
        shutil.copy2(kept, path, follow_symlinks=False)
