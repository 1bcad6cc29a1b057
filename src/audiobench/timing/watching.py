"""Passive watching of a live loop: a stopwatch on `next()`."""

import os
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar

from audiobench.distributed.launcher import find_place
from audiobench.result.watched import Watched

T = TypeVar("T")

MAX_POINTS = 256


class Tally:
    """Totals in constant memory. It is told when the loop asks for a batch, and when it gets one."""

    def __init__(self, now: Callable[[], float] = time.perf_counter) -> None:
        self._now = now
        self._asked = self._got = self._wait = 0.0
        self._state: Literal["opening", "stepping", "between steps"] = "opening"
        self._steps = self._epochs = 0
        self._waits = self._works = self._longest = self._starts = 0.0
        self._stride = 1
        self._totals: list[tuple[float, float]] = []  # so far, after every `_stride` steps

    def start_epoch(self) -> None:
        """The step in hand is left out, since whatever lay between the epochs would count as part of it."""
        self._state = "opening"
        self._asked = self._now()

    def skip_step(self) -> None:
        """Leave the step in hand out."""
        if self._state == "stepping":
            self._state = "between steps"

    def asking(self) -> None:
        now = self._now()
        if self._state == "stepping":
            self._state = "between steps"
            self._steps += 1
            self._waits += self._wait
            self._works += now - self._got
            self._longest = max(self._longest, self._wait)
            if self._steps % self._stride == 0:
                self._totals.append((self._waits, self._works))
                if len(self._totals) == MAX_POINTS:
                    self._totals = self._totals[1::2]
                    self._stride = 2 * self._stride
        if self._state != "opening":
            self._asked = now

    def got(self) -> None:
        """Note that a batch has come. The step on an epoch's first is left out, along with its wait."""
        self._got = self._now()
        self._wait = self._got - self._asked
        if self._state == "opening":
            self._epochs += 1
            self._starts += self._wait
            self._state = "between steps"
        else:
            self._state = "stepping"

    def summary(self) -> Watched:
        per_step = 1e3 / max(1, self._steps)
        per_point = 1e3 / self._stride
        pairs = zip([(0.0, 0.0), *self._totals], self._totals, strict=False)
        return Watched(
            steps=self._steps,
            epochs=self._epochs,
            wait_ms=self._waits * per_step,
            step_ms=self._works * per_step,
            wait_share=self._waits / (self._waits + self._works or 1.0),
            longest_wait_ms=1e3 * self._longest,
            epoch_start_ms=1e3 * self._starts / max(1, self._epochs),
            rank=find_place().rank,
            steps_per_point=self._stride,
            history=[((b[0] - a[0]) * per_point, (b[1] - a[1]) * per_point) for a, b in pairs],
        )

    def save(self, folder: str | os.PathLike[str]) -> Path:
        from audiobench.host.environment import environment
        from audiobench.report.results import WatchResult

        place = find_place()
        own = Path(folder, f"rank{place.rank}") if place.world_size > 1 else folder
        return WatchResult(findings=[], watched=self.summary(), environment=environment()).save(own)


def figures_since(then: Watched, now: Watched) -> dict[str, float]:
    """Give the figures for a training framework's log; none if no step has been counted meanwhile."""
    if not (steps := now.steps - then.steps):
        return {}
    wait_ms = (now.wait_ms * now.steps - then.wait_ms * then.steps) / steps
    step_ms = (now.step_ms * now.steps - then.step_ms * then.steps) / steps
    figures = {"wait_ms": wait_ms, "step_ms": step_ms, "wait_share": wait_ms / (wait_ms + step_ms)}
    return {f"audiobench/{name}": figure for name, figure in figures.items()}


class Watcher(Generic[T]):
    __slots__ = ("_watched_loader", "_watched_tally")
    _watched_loader: Any
    _watched_tally: Tally

    def __init__(self, loader: Iterable[T], tally: Tally) -> None:
        object.__setattr__(self, "_watched_loader", loader)
        object.__setattr__(self, "_watched_tally", tally)
        tally.start_epoch()

    def summary(self) -> Watched:
        """Give the figures so far. Print it for a sentence."""
        return self._watched_tally.summary()

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write `result.json` and `report.md` into a new `folder`; under torchrun, into its `rank<N>`."""
        return self._watched_tally.save(folder)

    def __iter__(self) -> Iterator[T]:
        self._watched_tally.start_epoch()
        return _Batches(iter(self._watched_loader), self._watched_tally)

    def __next__(self) -> T:
        batch: T = next(_Batches(self._watched_loader, self._watched_tally))
        return batch

    def __len__(self) -> int:
        return len(self._watched_loader)

    def __bool__(self) -> bool:
        return True

    def __enter__(self) -> "Watcher[T]":
        self._watched_loader.__enter__()
        return self

    def __exit__(self, *exception: object) -> Any:
        return self._watched_loader.__exit__(*exception)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_watched_"):  # of a copy that is not built yet
            raise AttributeError(name)
        return getattr(self._watched_loader, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._watched_loader, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return Watcher, (self._watched_loader, self._watched_tally)


class _Batches(Iterator[T]):
    """Not a generator, which would keep each batch alive during the next wait, and end for good at an error."""

    def __init__(self, batches: Iterator[T], tally: Tally) -> None:
        self._batches = batches
        self._tally = tally

    def __next__(self) -> T:
        self._tally.asking()
        batch = next(self._batches)
        self._tally.got()
        return batch
