"""Workers that are threads: starting them, noticing that one is stuck, and stopping them."""

import atexit
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import suppress
from typing import Generic, TypeVar

import torch

from audiobench.backends.batch import Batch
from audiobench.backends.job import Job
from audiobench.backends.workers import POLL_SECONDS, WAITING_CAUSE, Batches
from audiobench.errors import WorkerError

T = TypeVar("T")


def from_threads(dataset: Batches, job: Job) -> Generator[Batch, None, None]:
    on_gpu = job.device.type == "cuda"

    def prepare() -> None:
        torch.get_num_threads()  # settles this thread's count, which would later be reset to the default
        torch.set_num_threads(1)  # as in a DataLoader's worker
        if on_gpu:  # pinning would otherwise open a context on GPU 0
            torch.cuda.set_device(job.device)

    made = [dataset.of_worker(number) for number in range(job.workers)]
    if on_gpu and job.pin_memory:
        made = [map(Batch.pin_memory, batches) for batches in made]
    callers_threads = torch.get_num_threads()
    try:
        yield from in_threads(made, job.prefetch, job.timeout_seconds, prepare)
    finally:
        torch.set_num_threads(callers_threads)  # `prepare` also changed the default of threads yet to start


def in_threads(
    sources: Sequence[Iterator[T]], depth: int, timeout_s: float, prepare: Callable[[], object] = lambda: None
) -> Generator[T, None, None]:
    """Give an item from each source in turn. Each has a thread, which calls `prepare` and then works `depth` ahead."""
    threads = [_WorkerThread(number, source, depth, timeout_s, prepare) for number, source in enumerate(sources)]

    def stop() -> None:
        for thread in threads:  # tell all of them before waiting for any
            thread.cancel()
        for thread in threads:
            with suppress(WorkerError):
                thread.finish()

    atexit.register(stop)  # a thread that is still inside torch when Python ends aborts the process
    try:
        for thread in threads:
            thread.start()
        turns = deque(threads)
        while turns:
            thread = turns.popleft()
            item = thread.take()
            if item is not None:
                turns.append(thread)
                yield item
    finally:
        atexit.unregister(stop)
        stop()


class _WorkerThread(threading.Thread, Generic[T]):
    """Nothing can end a thread that waits for ever. So it is a daemon, unlike a pool's, and lets the process end."""

    def __init__(
        self, number: int, source: Iterator[T], depth: int, timeout_s: float, prepare: Callable[[], object]
    ) -> None:
        super().__init__(name="audiobench-loader", daemon=True)
        self._number = number
        self._source = source
        self._timeout_s = timeout_s
        self._prepare = prepare
        self._room = threading.Semaphore(depth)
        self._made = queue.SimpleQueue[T | BaseException | None]()
        self._is_cancelled = False
        self._cpu_clock: int | None = None
        self._used_ns = 0
        self._idle_polls = 0

    def run(self) -> None:
        self._cpu_clock = time.pthread_getcpuclockid(threading.get_ident())
        try:
            self._prepare()
            while self._room.acquire() and not self._is_cancelled and (item := next(self._source, None)) is not None:
                self._made.put(item)
            self._made.put(None)
        except BaseException as error:
            self._made.put(error)

    def take(self) -> T | None:
        """Give its next item, or None after the last."""
        while True:
            try:
                item = self._made.get(timeout=POLL_SECONDS)
            except queue.Empty:
                self._require_progress()
                continue
            if isinstance(item, BaseException):
                raise item
            self._room.release()
            return item

    def cancel(self) -> None:
        self._is_cancelled = True
        self._room.release()

    def finish(self) -> None:
        # Garbage collection can close the generator from one of its own threads.
        while self.is_alive() and self is not threading.current_thread():
            self.join(POLL_SECONDS)
            self._require_progress()

    def _require_progress(self) -> None:
        """One that uses CPU time is only slow. Polls are counted, and not seconds, so that a job can be suspended."""
        before = self._used_ns
        with suppress(OSError):  # it has just ended
            self._used_ns = 0 if self._cpu_clock is None else time.clock_gettime_ns(self._cpu_clock)
        self._idle_polls = self._idle_polls + 1 if self._used_ns == before else 1
        if self._idle_polls * POLL_SECONDS >= self._timeout_s:
            raise WorkerError(
                f"The loader's thread {self._number} has done nothing for {self._timeout_s:g} s.\n{WAITING_CAUSE}"
            )
