"""What `measure` needs to know of a loader, and how it finds that out without touching it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Any, Protocol, runtime_checkable

from audiobench.errors import InputError
from audiobench.result.timings import ReadAhead

Describe = Callable[[Any], tuple[Sequence[str], Sequence[float]]]


@dataclass(frozen=True)
class Feed:
    batches: Iterable[Any]
    read_ahead: ReadAhead | None = None  # None: find it by experiment
    to_device: Callable[[Any], Any] | None = None
    describe: Describe | None = None
    weigh: Callable[[Any], tuple[float, float]] | None = None  # audio and padded seconds, at no cost in time


@runtime_checkable
class SelfDescribing(Protocol):
    """A loader that can say all this of itself, as the built-in ones do."""

    def _feed(self) -> Feed: ...


def feed_of(loader: Iterable[Any]) -> Feed:
    if isinstance(loader, SelfDescribing):
        return loader._feed()
    if isinstance(loader, list | tuple):
        return Feed(cycle(loader), ReadAhead(0, 0))
    if not (hasattr(loader, "__iter__") or hasattr(loader, "__getitem__")):
        raise InputError(f"The loader must be iterable, and {type(loader).__name__} is not.")
    stages = getattr(loader, "pipeline", None)  # a WebLoader that only wraps a DataLoader
    inner = stages[0] if isinstance(stages, list) and len(stages) == 1 else loader
    workers, prefetch = getattr(inner, "num_workers", None), getattr(inner, "prefetch_factor", None)
    # A DataLoader with no workers is probed, since its dataset may prefetch by itself.
    declared = isinstance(workers, int) and isinstance(prefetch, int) and workers > 0
    return Feed(loader, ReadAhead(workers, workers * prefetch) if declared else None)  # type: ignore[arg-type,operator]
