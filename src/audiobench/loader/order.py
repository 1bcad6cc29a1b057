"""An epoch's order, as something that a measurement can jump about in."""

import copy
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from itertools import chain, islice
from typing import Any

MIN_BATCHES = 256  # a measurement goes through a shorter epoch whole
SAMPLED_BATCHES = 200  # by which a sampler's speed is judged
MAX_SAMPLE_SECONDS = 0.15  # that those may take
MAX_SKIP_SECONDS = 0.5  # to skip through a whole epoch of a sampler, which each jump may have to do


class Order:
    """Yields an epoch's items from its start, and round again, until it is told to go on from another position.

    `open_at(position)` gives the items from there to the epoch's end. If it `starts_workers`, the items are their
    finished batches, and not work that a loader asks for ahead of time.
    """

    def __init__(self, batches: int, open_at: Callable[[int], Iterator[Any]], *, starts_workers: bool = False) -> None:
        self.batches = batches
        self.starts_workers = starts_workers
        self._open_at = open_at
        self.served = 0  # in this iteration. A loader that works ahead has asked for more than it has delivered
        self._prepared: Iterator[Any] = iter(())
        self._found: dict[int, Iterator[Any]] = {}
        self._due: int | None = None

    def __len__(self) -> int:
        return self.batches

    def __iter__(self) -> Iterator[Any]:
        self.served = 0
        self._due = None
        items = self._open_at(0)
        while True:
            if self._due is not None and self.served >= self._due:
                items = self._prepared
                self._prepared = iter(())
                self._due = None
            taken = list(islice(items, 1))
            if not taken:
                items = self._open_at(0)
                taken = list(islice(items, 1))
            if not taken:
                return
            self.served += 1
            yield taken.pop()

    def prepare(self, position: int) -> None:
        """Find `position`, which may take a while, for the next `jump`."""
        self._prepared = self._found.pop(position) if position in self._found else self._open_at(position)

    def find(self, positions: Iterable[int]) -> None:
        """Find these now, so that preparing them takes no time."""
        self._found = {position: self._open_at(position) for position in positions}

    def jump(self, after: int) -> int:
        """Go on from the prepared position once `after` items are served, or else at once. Returns how many that is."""
        self._due = max(after, self.served)
        return self._due


def with_own_order(loader: Any) -> tuple[Any, Order] | None:
    """Copy a map-style DataLoader, to follow an `Order` of its sampler's. Give None for any other `loader`."""
    lineage = {f"{kind.__module__}.{kind.__name__}" for kind in type(loader).__mro__}
    if "torch.utils.data.dataloader.DataLoader" not in lineage or "batch_sampler" not in vars(loader):
        return None
    from torch.utils.data import IterableDataset

    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    sampler = getattr(loader, name)
    # A sampler that is its own iterator cannot be in two places at once.
    if isinstance(loader.dataset, IterableDataset) or isinstance(sampler, Iterator):
        return None
    if (batches := length_of(sampler) or 0) < MIN_BATCHES or _skip_seconds(sampler, batches) > MAX_SKIP_SECONDS:
        return None

    def open_at(position: int) -> Iterator[Any]:
        rest = islice(sampler, position, None)
        return chain(list(islice(rest, 1)), rest)

    twin = copy.copy(loader)
    order = Order(batches, open_at)
    vars(twin).update({name: order, "_iterator": None})  # directly, since a DataLoader refuses changes
    return twin, order


def is_shuffled(loader: Any) -> bool:
    """Tell whether a DataLoader draws its clips by one of torch's random samplers."""
    sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
    kind = f"{type(sampler).__module__.partition('.')[0]}.{type(sampler).__name__}"
    if kind == "torch.DistributedSampler":
        return bool(getattr(sampler, "shuffle", False))
    return kind in ("torch.RandomSampler", "torch.WeightedRandomSampler", "accelerate.SeedableRandomSampler")


def length_of(batches: object) -> int | None:
    try:
        return (len(batches) or None) if isinstance(batches, Sized) else None
    except (TypeError, NotImplementedError, ValueError, OverflowError):  # as a DataLoader over a stream does
        return None


def _skip_seconds(sampler: Iterable[Any], batches: int) -> float:
    """A sampler that sleeps or reads is slow by the wall's clock, and a busy machine must not make a quick one so."""
    start_s = time.thread_time()
    indices = iter(sampler)
    next(indices, None)
    started_s = time.thread_time()
    deadline_s = time.perf_counter() + MAX_SAMPLE_SECONDS
    for _ in islice(indices, SAMPLED_BATCHES - 1):
        if time.perf_counter() > deadline_s:
            return math.inf
    return started_s - start_s + (time.thread_time() - started_s) * batches / SAMPLED_BATCHES
