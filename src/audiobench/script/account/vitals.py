"""A thread that reads the kernel's counts of memory and of storage, for the training process and its workers."""

import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from audiobench.host.resources import memory_limits
from audiobench.result.account import MemoryTrace, Vitals

INTERVAL_SECONDS = 0.25
MOST_CPU_SHARE = 0.015  # of a core. The kernel walks a worker's pages to tell which are its own
SLOWING_SHARE = 0.02  # of the time so far, that passes between two readings of a long run


class _Reading(NamedTuple):
    step: int
    memory_bytes: int
    read_bytes: int
    disk_bytes: int


class VitalsWatch:
    """Follows this process, and the first of its `workers`, which stands for them all."""

    def __init__(self, step: Callable[[], int], workers: Callable[[], list[int]]) -> None:
        self._step = step
        self._workers = workers
        self._readings = defaultdict[int, list[_Reading]](list)  # by pid
        self._stop = threading.Event()
        threading.Thread(target=self._watch, name="audiobench-vitals", daemon=True).start()

    def close(self) -> None:
        """End its thread."""
        self._stop.set()

    def summary(self) -> Vitals:
        """Of workers that each epoch starts anew, it goes by the one that was followed longest."""
        by_pid = {pid: list(readings) for pid, readings in list(self._readings.items())}
        own = by_pid.pop(os.getpid(), [])
        worker = max(by_pid.values(), key=len, default=[])
        workers = max(1, len(self._workers()))
        memory = [MemoryTrace("training", 1, [reading[:2] for reading in own])] if own else []
        if worker:
            memory.append(MemoryTrace("worker", workers, [reading[:2] for reading in worker]))
        free_bytes = min([psutil.virtual_memory().available, *(free for _, free in memory_limits().values())])
        loading = worker or own
        if not loading or not (steps := loading[-1].step - loading[0].step):
            return Vitals(memory, free_bytes)
        read_bytes = loading[-1].read_bytes - loading[0].read_bytes
        disk_bytes = loading[-1].disk_bytes - loading[0].disk_bytes
        return Vitals(memory, free_bytes, workers * read_bytes / steps, workers * disk_bytes / steps)

    def _watch(self) -> None:
        start_s = time.perf_counter()
        wait_s = worker_due_s = 0.0
        while not self._stop.wait(wait_s):
            now_s = time.perf_counter()
            wait_s = max(INTERVAL_SECONDS, SLOWING_SHARE * (now_s - start_s))
            self._read(os.getpid(), "status", ("RssAnon", "RssShmem"))
            if now_s >= worker_due_s and (workers := self._workers()):
                cpu_s = time.thread_time()
                self._read(workers[0], "smaps_rollup", ("Private_Dirty",))  # which has its copies of its parent's pages
                worker_due_s = now_s + (time.thread_time() - cpu_s) / MOST_CPU_SHARE

    def _read(self, pid: int, file: str, kinds: tuple[str, ...]) -> None:
        with suppress(OSError, KeyError):  # it has ended
            memory = _fields(Path(f"/proc/{pid}/{file}"))
            memory_bytes = 1024 * sum(int(memory[kind].split()[0]) for kind in kinds)
            reads = _fields(Path(f"/proc/{pid}/io"))
            self._readings[pid].append(
                _Reading(self._step(), memory_bytes, int(reads["rchar"]), int(reads["read_bytes"]))
            )


def _fields(file: Path) -> dict[str, str]:
    return dict(line.partition(":")[::2] for line in file.read_text(errors="replace").splitlines())
