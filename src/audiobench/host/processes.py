"""The processes that work for this one."""

from collections.abc import Iterable
from contextlib import suppress

import psutil

ProcessId = tuple[int, float]  # its pid and its start time, since pids repeat from one container to the next

_other_ranks: set[ProcessId] = set()


def id_of(process: psutil.Process) -> ProcessId:
    """Tell a process from every other on the host."""
    return process.pid, process.create_time()


def note_other_ranks(ranks: Iterable[ProcessId]) -> None:
    """Keep these out of `find_helpers`. Under Lightning's launcher, the other ranks are the first one's children."""
    _other_ranks.update(ranks)


def find_helpers() -> list[psutil.Process]:
    """Find this process's descendants, without the job's other ranks and theirs."""
    descendants = psutil.Process().children(recursive=True)
    of_other_ranks = set()
    for process in descendants:
        with suppress(psutil.Error):
            if id_of(process) in _other_ranks:
                of_other_ranks.update([process, *process.children(recursive=True)])
    return [process for process in descendants if process not in of_other_ranks]
