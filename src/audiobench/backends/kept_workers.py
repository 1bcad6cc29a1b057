"""Worker processes that live from one epoch to the next, and hand batches over in rings of shared buffers."""

import ctypes
import multiprocessing
import os
import platform
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from audiobench.backends.batch import Batch
from audiobench.backends.buffers import Empty, RingReader, RingWriter, new_states
from audiobench.backends.job import Job
from audiobench.backends.processes import Processes
from audiobench.backends.worker_plan import Encoded, WorkerPlan
from audiobench.backends.workers import Batches
from audiobench.corpus.catalog import Clips

MOST_SENT_CLIPS = 100_000  # in a worker's plan. Forking for a larger epoch costs less than sending it
# glibc's M_TRIM_THRESHOLD and M_MMAP_THRESHOLD, in bytes. By default it returns each batch's files to the system.
MALLOC_OPTIONS = {-1: 2**28, -3: 2**25}

Preprocessor = Callable[[torch.Generator, Empty], Callable[[list[Encoded]], Batch]]


class KeptWorkers:
    """A backend's workers. Each running epoch has its own, and one set may wait for the next."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._owner = os.getpid()
        self._idle: list[_Pool] = []

    def batches(
        self, preprocessor: Preprocessor, plans: Sequence[WorkerPlan], seed: int, *, endless: bool
    ) -> Generator[Batch, None, None]:
        job = self._job
        # The user's own code must see what the training process has changed since the last epoch.
        are_small = all(len(plan.clips) <= MOST_SENT_CLIPS for plan in plans)
        can_be_sent = are_small and all(plan.clips.is_part_of(job.catalog.clips) for plan in plans)
        is_kept = can_be_sent and not (endless or job.has_own_code)
        if os.getpid() != self._owner:  # those that it inherited are another process's
            self._inherited = self._idle
            self._idle = []
            self._owner = os.getpid()
        if self._idle and not self._idle[0].is_alive():
            self.stop()
        if is_kept and self._idle:
            pool = self._idle.pop()
            pool.order(plans, seed)
        else:
            pool = _Pool(job, preprocessor, plans, seed, endless)
        is_sound = False
        try:
            yield from pool.epoch()
            is_sound = True
        except GeneratorExit:
            is_sound = True
            raise
        finally:
            if is_sound and is_kept and not self._idle:
                self._idle.append(pool)
            else:
                pool.close()

    def stop(self) -> None:
        while self._idle and os.getpid() == self._owner:
            self._idle.pop().close()


class _Pool:
    def __init__(
        self, job: Job, preprocessor: Preprocessor, plans: Sequence[WorkerPlan], seed: int, endless: bool
    ) -> None:
        states = new_states(job.workers, job.prefetch)
        self._orders: list[Any] = [multiprocessing.Queue() for _ in plans]
        self._ring = RingReader(states, job.device if job.device.type == "cuda" and job.pin_memory else None)
        dataset = _Epochs(preprocessor, list(plans), seed, endless, job.catalog.clips, self._orders, states)
        self._processes = Processes(dataset, job, seed, pins=job.pin_memory and bool(job.collate), kept=True)

    def order(self, plans: Sequence[WorkerPlan], seed: int) -> None:
        for orders, plan in zip(self._orders, plans, strict=True):
            orders.cancel_join_thread()
            orders.put((replace(plan, clips=plan.clips.detached()), seed))

    def epoch(self) -> Iterator[Batch]:
        return map(self._ring.unpack, self._processes.epoch())

    def is_alive(self) -> bool:
        return self._processes.are_alive()

    def close(self) -> None:
        self._processes.close()
        for orders in self._orders:
            orders.close()


@dataclass(eq=False)
class _Epochs(IterableDataset[Any]):
    """What a kept worker runs. It is born with its first epoch, and is sent each later one."""

    preprocessor: Preprocessor
    plans: list[WorkerPlan]
    seed: int
    endless: bool
    clips: Clips
    orders: Sequence[Any]
    states: torch.Tensor
    ring: RingWriter | None = None

    def __iter__(self) -> Iterator[Any]:
        worker = get_worker_info()
        assert worker
        if self.ring is None:
            self.ring = RingWriter(self.states, worker.id)
            _keep_freed_memory()
        else:
            plan, self.seed = self.orders[worker.id].get()
            self.plans[worker.id] = replace(plan, clips=plan.clips.attached(self.clips))
        ring = self.ring
        ring.start_epoch()
        batches = Batches(self.plans, partial(self._preprocessor, ring), self.seed, self.endless)
        return map(ring.pack, batches)

    def _preprocessor(self, ring: RingWriter, rng: torch.Generator) -> Callable[[list[Encoded]], Batch]:
        return self.preprocessor(rng, ring.empty)


def _keep_freed_memory() -> None:
    if platform.libc_ver()[0] == "glibc":
        for option, size_bytes in MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, size_bytes)
