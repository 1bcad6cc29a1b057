"""How far a rank has come: what a checkpoint holds of that, and whether the other ranks are in the same epoch."""

import sys
import warnings
from collections.abc import Generator, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from audiobench.errors import SetupWarning
from audiobench.schema import Section

LOOK_BATCHES = 2  # an iteration that ends after this many was only a look: `next(iter(loader))`, perhaps prefetched
COMPARED_BATCHES = 8  # ranks compare their epochs up to this step


T = TypeVar("T")


@dataclass
class Iteration:
    epoch: int
    steps: int
    delivered: int
    known_bad: int  # how many clips were known to be bad when the epoch began
    is_a_look: bool = True


class State(Section):
    """What `state_dict` gives. It holds only numbers, text and lists, so any checkpoint can take it."""

    version: int
    epoch: int
    batches: int  # of that epoch, that have been delivered
    setup: dict[str, Any]  # all that decides which clips make which batch
    rank: int
    bad: list[list[str]]  # the id and cause of each clip that turned out to be bad, in the order that they were met
    known_bad: int


@dataclass
class Bookmark:
    """Where a loader is in its epochs. Setting the place makes a new one, which earlier iterations cannot move."""

    epoch: int = 0  # of the next iteration
    is_epoch_set: bool = False
    resuming: State | None = None
    running: Iteration | None = None
    last: Iteration | None = None  # that delivered the last batch, unless it then ended

    def follow(self, now: Iteration, batches: Iterator[T]) -> Generator[T, None, None]:
        """Pass the batches on, and move with them. An iteration of only a few is a look, which leaves no trace."""
        earlier = self.last if self.last and not self.last.is_a_look else None
        try:
            for step, batch in enumerate(batches, 1):
                now.delivered += 1
                now.is_a_look = step <= LOOK_BATCHES
                is_inside_an_epoch = self.running and not self.running.is_a_look
                if not (now.is_a_look and is_inside_an_epoch):
                    self.running = self.last = now
                if not now.is_a_look:
                    self._pass(now.epoch)
                yield batch
            self._pass(now.epoch)
            if self.last is now:
                self.last = None
        finally:
            if self.running is now:
                self.running = None
            if self.last is now and now.is_a_look:  # its batches will come again
                self.last = earlier

    def _pass(self, epoch: int) -> None:
        if self.epoch == epoch:
            self.epoch += 1
            self.resuming = None
            self.is_epoch_set = False


class Neighbour:
    """Ranks in different epochs split the clips differently. Each looks at the next, through the group's store.

    This is no collective, so a rank that iterates alone waits for nobody.
    """

    def __init__(self, name: str, rank: int, world_size: int) -> None:
        dist = sys.modules["torch.distributed"]
        self._store = dist.distributed_c10d._get_default_store()
        self._rank = rank
        self._other = (rank + 1) % world_size
        self._keys = [f"audiobench/epoch/{name}/{member}" for member in (rank, self._other)]
        self._has_warned = False

    def at(self, epoch: int, step: int) -> None:
        if step > COMPARED_BATCHES or self._has_warned:
            return
        self._store.set(self._keys[0], f"{epoch} {step}" if step < COMPARED_BATCHES else "")
        if step <= LOOK_BATCHES or not self._store.check(self._keys[1:]):
            return
        theirs = [int(number) for number in self._store.get(self._keys[1]).split()]
        if theirs and theirs[0] != epoch and abs(theirs[1] - step) <= 1:  # side by side, as under DDP
            self._has_warned = True
            warnings.warn(
                f"Rank {self._rank} is in epoch {epoch} and rank {self._other} in epoch {theirs[0]}, so some clips "
                "come on both and some on neither. Call loader.set_epoch(epoch) on every rank before each epoch.",
                SetupWarning,
                stacklevel=3,
            )

    def leave(self) -> None:
        with suppress(RuntimeError):  # the group may have ended first
            self._store.set(self._keys[0], "")
