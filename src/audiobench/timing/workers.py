"""What the kernel's scheduler knows of a loader's workers. It asks nothing of their code, so any loader will do."""

import os
import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from audiobench.result.timings import Workers

# For each process and thread: nanoseconds on a core, and waiting for one.
Schedule = dict[tuple[int, int], tuple[int, int]]

WORKING_SHARE = 0.1  # of the busiest process's CPU time
POOL_SHARE = 0.5  # of the busiest thread's, in one process


def read_schedule(children: Iterable[int]) -> Schedule:
    """Read every thread of this process and of its `children`, but the calling one. Only Linux tells."""
    schedule: Schedule = {}
    for process in (os.getpid(), *children):
        with suppress(OSError):  # it has ended
            for thread in Path(f"/proc/{process}/task").iterdir():
                with suppress(OSError, ValueError):
                    running, queued, _ = map(int, (thread / "schedstat").read_bytes().split())
                    schedule[process, int(thread.name)] = running, queued
    schedule.pop((os.getpid(), threading.get_native_id()), None)
    return schedule


def queued_ms_between(before: Schedule, after: Schedule, cpu_ms: float) -> float:
    """Sum the time for which threads waited for a core.

    The scheduler forgets a process that has ended. Where `cpu_ms` shows that some ran, they are taken to have waited
    as long for each ms of it as the others did.
    """
    running_ns = queued_ns = 0
    for thread, (running_now, queued_now) in after.items():
        running_then, queued_then = before.get(thread, (0, 0))
        running_ns += running_now - running_then
        queued_ns += queued_now - queued_then
    if running_ns <= 0:
        return 0.0
    return round(max(cpu_ms, running_ns / 1e6) * queued_ns / running_ns, 3)


def workers_between(before: Schedule, after: Schedule) -> Workers | None:
    running: dict[int, list[int]] = {}
    queued_ns = 0
    for key, (running_now, queued_now) in after.items():
        running_then, queued_then = before.get(key, (0, 0))
        running.setdefault(key[0], []).append(running_now - running_then)
        queued_ns += queued_now - queued_then
    if not any(map(any, running.values())):
        return None
    children = [threads for process, threads in running.items() if process != os.getpid()]
    most = max(map(sum, children), default=0)
    working = [threads for threads in children if sum(threads) > WORKING_SHARE * most]
    pools = [sum(running_ns >= POOL_SHARE * max(threads) for running_ns in threads) for threads in working]
    return Workers(round(queued_ns / 1e6, 3), len(working), min(pools, default=0))
