"""What a worker does, whether it is a process or a thread."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from audiobench.backends.batch import Batch
from audiobench.backends.worker_plan import Encoded, WorkerPlan
from audiobench.errors import InputError
from audiobench.host.resources import require_shared_memory
from audiobench.nested import arrays_in

POLL_SECONDS = 0.5  # between looks at a worker whose batch is awaited
WAITING_CAUSE = "It is waiting for storage or for a lock. If it may wait longer, raise timeout_seconds."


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
                    require_shared_memory(sum(array.nbytes for _, array in arrays_in(batch) if _is_private(array)))
                yield batch
        except InputError as error:  # not raised, since a DataLoader would bury its message in a traceback
            yield error

    def of_worker(self, number: int) -> Iterator[Batch]:
        # Built here: its closures do not pickle, and threads must not share a generator.
        plan = self.plans[number]
        rng = torch.Generator()
        in_process = get_worker_info() is not None
        worker, made = plan.resumed or (number, 0)
        preprocess = self.preprocessor(rng.manual_seed(self.seed + worker))
        for at, clips in enumerate(plan.read(endless=self.endless), made):
            seed = batch_seed(self.seed, worker, at)
            rng.manual_seed(seed)
            if in_process:  # a user's stage may draw from these, which here are nobody else's
                for reseed in (torch.default_generator.manual_seed, random.seed, np.random.seed):
                    reseed(seed ^ 1)
            yield preprocess(clips)


def _is_private(array: object) -> bool:
    return isinstance(array, torch.Tensor) and not array.is_shared()


def batch_seed(*place: int) -> int:
    """Each batch draws afresh, so that an epoch can be resumed without making those before it."""
    return int(np.random.SeedSequence(place).generate_state(1)[0])
