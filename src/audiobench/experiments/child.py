"""What a fresh process does. It imports little, so that it can take a signal from its first moments."""

import multiprocessing
import os
import pickle
import threading
import traceback
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from multiprocessing import forkserver
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from audiobench.errors import EXPLAINED, JobError, SetupWarning, exit_status
from audiobench.host.signals import catching_interrupts, holding_interrupts, signal_behind

PRELOAD = "audiobench.experiments.preload"


@dataclass(frozen=True)
class Outcome:
    """What a task gave, or why it failed."""

    value: Any = None
    status: int = 0  # as an exit status: 1 it broke, 2 bad input
    reason: str = ""  # empty if another rank has it
    traceback: str = ""
    is_waiting: bool = False  # it has not ended, and waits for a turn

    def unwrap(self) -> Any:
        if self.status:
            raise JobError(self.reason, self.status, self.traceback)
        return self.value


def start_server() -> None:
    """Have the server that fresh processes are forked from make its imports, while the caller makes its own."""
    multiprocessing.set_forkserver_preload([PRELOAD])
    with holding_interrupts():
        forkserver.ensure_running()


def run_task(
    pickled: bytes, environment: dict[str, str], file: Path, progress: Connection | None, turns: Connection | None
) -> None:
    """Leave the task's `Outcome` in `file`. With `progress`, the task is given a way to it, and keeps its output.

    With `turns`, it is given an iterator that waits for each of its turns, and ends when it is to finish.
    """
    os.environ.clear()
    os.environ.update(environment)
    multiprocessing.set_start_method(None, force=True)  # a DataLoader must start its workers as in a user's script
    warnings.simplefilter("ignore", SetupWarning)  # the result has them
    if progress is None:
        for stream in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)

    def leave(outcome: Outcome) -> None:
        partial_file = file.with_suffix(f".{threading.get_ident()}")
        partial_file.write_bytes(pickle.dumps(outcome))
        partial_file.rename(file)

    with catching_interrupts():
        try:
            from audiobench.distributed.watchdog import Watchdog

            Watchdog.last_words = lambda error: leave(_failure(error))
            task = pickle.loads(pickled)  # from our own parent
            if turns:
                task = partial(task, _turns(turns))
            if progress:
                task = partial(task, lambda *news: progress.send(news))
            leave(Outcome(task()))
        except (Exception, KeyboardInterrupt) as error:
            leave(_failure(error))


def _turns(parent: Connection) -> Iterator[None]:
    while True:
        parent.send(None)
        if not parent.recv():
            return
        yield


def _failure(error: BaseException) -> Outcome:
    if isinstance(error, JobError):
        return Outcome(None, error.status, str(error), error.traceback)
    if signal_behind(error):
        return Outcome(None, 1)
    if isinstance(error, EXPLAINED):
        return Outcome(None, exit_status(error), str(error))
    return Outcome(None, 1, f"{type(error).__name__}: {error}", "".join(traceback.format_exception(error)))
