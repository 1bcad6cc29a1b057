"""A loader as one unending stream of batches, with a log of its waits, restarts and jumps."""

from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from audiobench.errors import InputError
from audiobench.loader.order import Order
from audiobench.timing.clock import Clock

MIN_PAUSE_MS = 100.0  # shorter ones cannot be told from the scheduler's hiccups
PAUSE_ROUNDS = 3  # a pause lasts longer than this many rounds of the workers, or of the step
NEIGHBOURING_ROUNDS = 10  # on each side of a long wait, which show whether it stands out

_END = object()


class ExhaustedError(InputError):
    """The loader ended, and gives nothing when it is iterated again."""


class BatchStream:
    """A leg is a stretch of pulls in the loader's own order. A new one begins at each restart and each jump."""

    def __init__(self, batches: Iterable[Any], clock: Clock) -> None:
        self.order: Order | None = None
        self._batches = batches
        self._clock = clock
        self._iterator: Iterator[Any] = iter(())
        self._is_abandoned = False
        self._legs: dict[int, int] = {}  # from its first pull, to that batch's position in the epoch
        self.waits_ms = array("d")  # on the host's clock, one per pull
        self.epoch_starts: list[int] = []  # indices into waits_ms
        self.epoch_lengths: list[int] = []  # of those that came to their end in `pull`
        self.unsteady: set[int] = set()  # pulls that show nothing of the loader's pace, beside the first of each leg

    @property
    def pulls(self) -> int:
        return len(self.waits_ms)

    def pull(self) -> Any:
        start_ms = self._clock.now_ms()
        batch = _END if self._is_abandoned else next(self._iterator, _END)
        if batch is _END:
            if self._legs and not (self._is_abandoned or self.order):
                self.epoch_lengths.append(self.position(self.pulls))
            self.close()
            self._iterator = iter(self._batches)
            self._is_abandoned = False
            batch = next(self._iterator, _END)
            if batch is _END:
                if not self.pulls:
                    raise ExhaustedError("The loader yields no batches.")
                raise ExhaustedError(
                    f"The loader ended after {self.pulls} batches and cannot start again, which is too few to measure."
                    "\nPass the loader itself rather than an iterator over it, or make the generator endless."
                )
            self.note_epoch(0)
            if self.order and not self.order.served:  # a subclass may ignore its sampler
                self.order = None
        self.waits_ms.append(self._clock.now_ms() - start_ms)
        return batch

    def note_epoch(self, position: int) -> None:
        """Note that the next wait is the first to be seen of an epoch, for its batch at `position`."""
        self.epoch_starts.append(self.pulls)
        self._legs[self.pulls] = position

    def go_on_with(self, batches: Iterable[Any], iterator: Iterator[Any], order: Order | None = None) -> None:
        """Pull the rest of `iterator` from now on, and then epochs of `batches`."""
        self._batches = batches
        self._iterator = iterator
        self.order = order

    def end_epoch(self) -> None:
        """Make the next pull start a new epoch, and pay for stopping this one's workers."""
        self._is_abandoned = True

    def jump(self, position: int) -> None:
        """Go on from `position`, as soon as the loader has given the batches that it has already asked for."""
        assert self.order
        self.order.prepare(position)
        start = self.epoch_starts[-1]
        self._legs[start + self.order.jump(self.pulls - start)] = position

    def pulls_to_jump(self) -> int:
        """Give the batches of the old position that are still to come."""
        return max(0, max(self._legs) - self.pulls)

    def position(self, pull: int) -> int:
        start = max(leg for leg in self._legs if leg <= pull)
        position = self._legs[start] + pull - start
        return position % self.order.batches if self.order else position

    def steady_waits_ms(self, since: int = 0) -> list[float]:
        """Give waits from pull `since` on, with those that began an epoch read as zero."""
        waits = self.waits_ms[since:].tolist()
        for start in self.epoch_starts:
            if start >= since:
                waits[start - since] = 0.0
        return waits

    def starting_pulls(self, burst: int) -> set[int]:
        """Give those that waited for workers to start, or to find a new position."""
        return {start + offset for start in self._legs for offset in range(burst + 1)} | self.unsteady

    def restarts_ms(self, burst: int, step_ms: float) -> list[float]:
        """Give what training would wait at the start of each epoch but the first.

        Some workers may start after others.
        """
        rounds = (self.waits_ms[start : start + max(1, burst)] for start in self.epoch_starts[1:])
        return [waits[0] + sum(max(0.0, ms - step_ms) for ms in waits[1:]) for waits in rounds]

    def pauses(self, burst: int, step_ms: float) -> dict[int, float]:
        """Give the waits, by pull, that are far longer than those around them.

        A costly part of the epoch makes none.
        """
        size = max(1, burst)
        waits = np.array(self.waits_ms)
        waits[[pull for pull in self.starting_pulls(burst) if pull < len(waits)]] = np.nan
        edges = [0, *sorted(self._legs), len(waits)]

        def stands_out(pull: int) -> bool:
            leg = bisect_right(edges, pull, hi=len(edges) - 1)
            start = max(edges[leg - 1], pull - NEIGHBOURING_ROUNDS * size)
            end = min(edges[leg], pull + NEIGHBOURING_ROUNDS * size + 1)
            sides = (waits[start : max(0, pull - size + 1)], waits[pull + size : end])
            known = (side[~np.isnan(side)] for side in sides)
            return all(waits[pull] > PAUSE_ROUNDS * size * side.mean() for side in known if len(side))

        long = np.flatnonzero(waits > max(MIN_PAUSE_MS, PAUSE_ROUNDS * size * step_ms)).tolist()
        return {pull: float(waits[pull]) for pull in long if stands_out(pull)}

    def gaps_between(self, pulls: list[int], burst: int) -> list[int]:
        """Count the batches from one of `pulls` to the next in the epoch, wherever all between them were pulled.

        Workers that pause together make one pause. A stretch of the epoch that is gone through again gives its gaps
        once, since they are no sign of a cycle.
        """
        if len(pulls) < 2:
            return []
        legs = pairwise([*(start for start in self._legs if start < self.pulls), self.pulls])
        seen = {
            position for start, end in legs for position in range(self._legs[start], self._legs[start] + end - start)
        }
        positions = sorted(set(map(self.position, pulls)))
        ends = [earlier for earlier, later in pairwise(positions) if later - earlier > 2 * max(1, burst)]
        ends += positions[-1:]
        if len(ends) == 2 and 2 * self.waits_ms[0] > min(self.waits_ms[pull] for pull in pulls):
            ends.insert(0, 0)  # the first batch may have waited for the same thing
        pairs = pairwise(ends)
        return [later - earlier for earlier, later in pairs if seen.issuperset(range(earlier, later))]

    def close(self) -> None:
        """Let go of the iterator, which is what stops a DataLoader's workers. A user's own generator stays open."""
        self._iterator = iter(())
