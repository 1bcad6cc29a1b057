"""A loader as one unending stream of batches, with a log of its restarts and waits."""

from array import array
from collections.abc import Iterable, Iterator
from typing import Any

from audiobench.errors import InputError
from audiobench.timing.clock import Clock

_END = object()


class ExhaustedError(InputError):
    """The loader ended, and gives nothing when it is iterated again."""


class Stream:
    def __init__(self, batches: Iterable[Any], clock: Clock) -> None:
        self._batches = batches
        self._clock = clock
        self._iterator: Iterator[Any] = iter(())
        self.waits_ms = array("d")  # on the host's clock, one per pull
        self.epoch_starts: list[int] = []  # indices into waits_ms

    @property
    def pulls(self) -> int:
        return len(self.waits_ms)

    def pull(self) -> Any:
        start_ms = self._clock.now_ms()
        batch = next(self._iterator, _END)
        if batch is _END:
            self._iterator = iter(self._batches)
            batch = next(self._iterator, _END)
            if batch is _END:
                raise ExhaustedError(
                    f"The loader ended after {self.pulls} batches and cannot start again, which is too few to measure."
                    "\nPass the loader itself rather than an iterator over it, or make the generator endless."
                    if self.pulls
                    else "The loader yields no batches."
                )
            self.epoch_starts.append(self.pulls)
        self.waits_ms.append(self._clock.now_ms() - start_ms)
        return batch

    def steady_waits_ms(self, since: int = 0) -> list[float]:
        """Waits from pull `since` on, with those that began an epoch read as zero."""
        waits = self.waits_ms[since:].tolist()
        for start in self.epoch_starts:
            if start >= since:
                waits[start - since] = 0.0
        return waits

    def close(self) -> None:
        """Let go of the iterator, which is what stops a DataLoader's workers. A user's own generator stays open."""
        self._iterator = iter(())
