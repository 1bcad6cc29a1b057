"""Where journals are kept, which one is this job's, and who undoes it."""

import fcntl
import hashlib
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from uuid import uuid4

from platformdirs import user_state_path

from audiobench.distributed.launcher import Place
from audiobench.errors import InputError
from audiobench.result.script import FileChanges
from audiobench.script.files.journal import Journal, locked
from audiobench.script.files.strangers import note_later_changes, note_open_files
from audiobench.script.files.undoing import undo

RANKS_SECONDS = 30  # that the other ranks' scripts are given to end, before the files go back without them
POLL_SECONDS = 0.05
_JOB_VARIABLES = (
    "MASTER_ADDR",
    "MASTER_PORT",
    "TORCHELASTIC_RUN_ID",
    "SLURM_JOB_ID",
    "SLURM_STEP_ID",
    "PMIX_NAMESPACE",
)


def journals_folder() -> Path:
    """Name the folder of all journals. It is not a cache, since after a kill it may hold a file's only copy."""
    state = user_state_path("audiobench")
    existing = next(folder for folder in (state, *state.parents) if os.path.exists(folder))  # noqa: PTH110
    if existing.is_dir() and os.access(existing, os.W_OK):
        return state / "journals"
    return Path.cwd() / ".audiobench-journals"  # a container's home may be read-only


class JobJournal:
    """One rank's hold on the journal that its job shares.

    Each rank holds a shared lock for as long as its script may run, so a journal that nobody holds was left by a kill.
    The first rank, which writes the report, also holds the right to undo it.
    """

    def __init__(self, place: Place, on_leftover: Callable[[Journal], object]) -> None:
        job = [os.environ.get(name) for name in _JOB_VARIABLES] if place.world_size > 1 else uuid4()
        name = hashlib.sha256(repr((job, Path.cwd())).encode(errors="replace")).hexdigest()[:16]
        self.journal = Journal(journals_folder() / name)
        self._running = ExitStack()
        self._undoing = ExitStack()
        try:
            journals_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
            with locked(journals_folder() / "lock", fcntl.LOCK_EX):
                for leftover in _leftovers():
                    note_later_changes(leftover)
                    on_leftover(leftover)
                self.journal.create()
                self.locks = [self._running.enter_context(locked(self.journal.folder / "running", fcntl.LOCK_SH))]
                self._may_undo = place.rank == 0 and _take(self._undoing, self.journal.folder / "undoing", 0)
        except OSError as error:
            raise InputError(
                f"profile keeps the originals of the script's files in {journals_folder()}, and cannot: {error}.\n"
                "Set XDG_STATE_HOME to a writable folder whose file system has locks."
            ) from None

    def undo(self, find_report_folder: Callable[[], Path]) -> FileChanges:
        """Call it once this rank's script has ended. Other ranks leave the work to the first, if that has it too."""
        self._running.close()
        with self._undoing as stack:
            try:
                if not (self._may_undo or _take(stack, self.journal.folder / "undoing", RANKS_SECONDS)):
                    return FileChanges()
                _take(stack, self.journal.folder / "running", RANKS_SECONDS)
            except FileNotFoundError:  # it has been undone
                return FileChanges()
            return undo_all(self.journal, find_report_folder)


def undo_all(journal: Journal, find_report_folder: Callable[[], Path]) -> FileChanges:
    """Undo a journal whose script has ended, but for the files that other programs have open."""
    if not journal.entries():
        journal.discard()
        return FileChanges()
    note_open_files(journal)
    return undo(journal, find_report_folder())


@contextmanager
def if_abandoned(journal: Journal, seconds: float) -> Iterator[bool]:
    """Wait for all who hold a journal to let go. Give whether they have, and keep others from it meanwhile."""
    with ExitStack() as stack:
        try:
            is_ours = all(_take(stack, journal.folder / name, seconds) for name in ("undoing", "running"))
        except FileNotFoundError:
            is_ours = False
        yield is_ours


def _leftovers() -> Iterator[Journal]:
    for journal in map(Journal, filter(Path.is_dir, journals_folder().iterdir())):
        with if_abandoned(journal, 0) as is_abandoned:
            if is_abandoned:
                yield journal


def _take(stack: ExitStack, lock: Path, seconds: float) -> bool:
    deadline_s = time.monotonic() + seconds
    while True:
        try:
            stack.enter_context(locked(lock, fcntl.LOCK_EX | fcntl.LOCK_NB))
        except BlockingIOError:
            if time.monotonic() >= deadline_s:
                return False
            time.sleep(POLL_SECONDS)
        else:
            return True
