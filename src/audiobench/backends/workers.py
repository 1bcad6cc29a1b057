"""What a worker does, and workers that are threads."""

import random
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from audiobench.backends.batch import Batch
from audiobench.backends.job import Job
from audiobench.backends.worker_plan import Encoded, WorkerPlan
from audiobench.errors import InputError
from audiobench.host.resources import require_shared_memory
from audiobench.nested import arrays_in

T = TypeVar("T")


@dataclass(frozen=True)
class Batches(IterableDataset[Batch | InputError]):
    """What a worker runs. Each item is a whole batch."""

    plans: Sequence[WorkerPlan]
    preprocessor: Callable[[torch.Generator], Callable[[list[Encoded]], Batch]]
    seed: int
    endless: bool

    def __iter__(self) -> Iterator[Batch | InputError]:
        worker = get_worker_info()
        try:
            for batch in self.of_worker(worker.id if worker else 0):
                if worker:  # its queue's thread would only print the failure, and lose the batch
                    require_shared_memory(sum(one.nbytes for _, one in arrays_in(batch) if _is_private(one)))
                yield batch
        except InputError as error:  # not raised, since a DataLoader would bury its message in a traceback
            yield error

    def of_worker(self, number: int) -> Iterator[Batch]:
        # Built here: its closures do not pickle, and threads must not share a generator.
        plan, rng, in_process = self.plans[number], torch.Generator(), get_worker_info() is not None
        worker, made = plan.resumed or (number, 0)
        preprocess = self.preprocessor(rng.manual_seed(self.seed + worker))
        for at, clips in enumerate(plan.read(endless=self.endless), made):
            rng.manual_seed(seed := batch_seed(self.seed, worker, at))
            if in_process:  # a user's stage may draw from these, which here are nobody else's
                for reseed in (torch.default_generator.manual_seed, random.seed, np.random.seed):
                    reseed(seed ^ 1)
            yield preprocess(clips)


def _is_private(array: object) -> bool:
    return isinstance(array, torch.Tensor) and not array.is_shared()


def batch_seed(*place: int) -> int:
    """Each batch draws afresh, so that an epoch can be resumed without making those before it."""
    return int(np.random.SeedSequence(place).generate_state(1)[0])


def from_threads(dataset: Batches, job: Job) -> Generator[Batch, None, None]:
    on_gpu = job.device.type == "cuda"

    def prepare() -> None:
        torch.get_num_threads()  # settles this thread's count, which would later be reset to the default
        torch.set_num_threads(1)  # as in a DataLoader's worker
        if on_gpu:  # pinning would otherwise open a context on GPU 0
            torch.cuda.set_device(job.device)

    made = [dataset.of_worker(number) for number in range(job.workers)]
    pinned = [map(Batch.pin_memory, batches) if on_gpu and job.pin_memory else batches for batches in made]
    callers_threads = torch.get_num_threads()
    try:
        yield from in_threads(pinned, job.prefetch, prepare)
    finally:
        torch.set_num_threads(callers_threads)  # `prepare` also changed the default of threads yet to start


def in_threads(
    sources: Sequence[Iterator[T]], depth: int, prepare: Callable[[], object] | None = None
) -> Generator[T, None, None]:
    """An item from each source in turn. Each has a thread, which calls `prepare` and then works `depth` ahead."""
    threads = [ThreadPoolExecutor(1, "audiobench-loader", prepare) for _ in sources]
    try:
        turns = list(zip(threads, sources, strict=True)) * depth
        pending = deque((thread, source, thread.submit(next, source, None)) for thread, source in turns)
        while pending:
            thread, source, future = pending.popleft()
            if (item := future.result()) is not None:
                pending.append((thread, source, thread.submit(next, source, None)))
                yield item
    finally:
        for wait in (False, True):  # cancel on all of them before waiting for any
            for thread in threads:
                thread.shutdown(wait, cancel_futures=True)
