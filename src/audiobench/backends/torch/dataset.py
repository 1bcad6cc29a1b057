"""What a worker runs, be it a process or a thread."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch.utils.data import IterableDataset, get_worker_info

from audiobench.backends.batch import Batch
from audiobench.backends.plan import Strand
from audiobench.backends.reading import read_batches
from audiobench.backends.torch.transforms import Preprocessor
from audiobench.errors import InputError


@dataclass(frozen=True)
class Batches(IterableDataset[Batch | InputError]):
    """Each item is a whole batch."""

    strands: Sequence[Strand]
    preprocessor: Callable[[torch.Generator], Preprocessor]
    seed: int
    endless: bool

    def __iter__(self) -> Iterator[Batch | InputError]:
        worker = get_worker_info()
        try:
            yield from self.of_worker(worker.id if worker else 0)
        except InputError as error:  # not raised, since a DataLoader would bury its message in a traceback
            yield error

    def of_worker(self, number: int) -> Iterator[Batch]:
        # Built here: its closures do not pickle, and threads must not share a generator.
        preprocess = self.preprocessor(torch.Generator().manual_seed(self.seed + number))
        yield from map(preprocess, read_batches(self.strands[number], endless=self.endless))
