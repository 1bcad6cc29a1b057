"""What `measure` needs to know of a loader, and how it finds that out without touching it."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle
from typing import Any, cast

from audiobench.errors import InputError
from audiobench.loader.order import Order, is_shuffled, length_of, with_own_order
from audiobench.nested import is_array
from audiobench.result.timings import ReadAhead

ToDevice = Callable[[Any], Any] | None
Describe = Callable[[Any], tuple[Sequence[str], Sequence[float]]]
Twin = tuple[Iterable[Any], Order]  # a loader of our own, and its order, which can jump about the epoch


@dataclass(frozen=True)
class Feed:
    batches: Iterable[Any]
    read_ahead: ReadAhead | None = None  # None: find it by experiment
    to_device: Callable[[Any], Any] | None = None
    describe: Describe | None = None
    weigh: Callable[[Any], tuple[float, float]] | None = None  # audio and padded seconds, at no cost in time
    weigh_copy: Callable[[Any], tuple[float, float] | None] | None = None  # the same at any cost, if a batch shows it
    epoch_batches: int | None = None
    make_twin: Callable[[], Twin | None] = lambda: None
    keeps_workers: bool | None = None  # from one epoch to the next
    counts_restarts: bool = True
    has_no_workers: bool = False  # it is a DataLoader with none, though its dataset may prefetch by itself
    is_shuffled: bool = False  # it is known to be, so that any part of an epoch is like any other
    # A built-in loader is timed on a sample of its clips, and its restart on the epochs that training would get.
    real_epochs: Iterable[Any] | None = None
    distinct_batches: int | None = None  # that the sample makes
    stop_idle_workers: Callable[[], object] = lambda: None  # that the real epochs have left

    @property
    def is_sample(self) -> bool:
        return self.distinct_batches is not None

    @property
    def may_restart(self) -> bool:
        """Whether its epochs may end, and then start again."""
        return hasattr(self.batches, "reset") or not isinstance(self.batches, Iterator)  # DALI's iterator is both

    def on_device(self, batch: Any) -> Any:
        """Give the batch as the step takes it."""
        return self.to_device(batch) if self.to_device else batch

    def told(
        self,
        workers: int | None,
        prefetch: int | None,
        to_device: Callable[[Any], Any] | None,
        describe: Describe | None,
    ) -> "Feed":
        """Give the feed, with what the user has said of their loader."""
        read_ahead = self.read_ahead
        if workers is not None or prefetch is not None:
            if workers is None or workers < 0 or (prefetch is not None and prefetch < 1):
                raise InputError(
                    f"Give workers >= 0, and with it prefetch >= 1; not workers={workers}, prefetch={prefetch}."
                )
            read_ahead = ReadAhead(workers, workers * (prefetch or 2))
        both = chained(self.to_device, to_device)
        return replace(self, read_ahead=read_ahead, to_device=both, describe=describe or self.describe)


def chained(first: ToDevice, second: ToDevice) -> ToDevice:
    if first and second:
        return lambda batch: second(first(batch))
    return first or second


def require_iterable(loader: object) -> None:
    if not (hasattr(loader, "__iter__") or hasattr(loader, "__getitem__")):
        raise InputError(f"The loader must be iterable, and {type(loader).__name__} is not.")


def feed_of(loader: Iterable[Any], *, whole_epoch: bool = False) -> Feed:
    """Look at any loader. With `whole_epoch`, the feed is for a verdict on all of it, and not for a short trial."""
    if hasattr(loader, "timing_feed"):  # a built-in loader, perhaps inside `watch`
        return cast(Feed, loader.timing_feed(whole_epoch=whole_epoch))
    if isinstance(loader, list | tuple):
        return Feed(map(_afresh, cycle(loader)), ReadAhead(0, 0), epoch_batches=len(loader) or None)
    require_iterable(loader)
    stages = getattr(loader, "pipeline", None)  # a WebLoader that only wraps a DataLoader
    inner = stages[0] if isinstance(stages, list) and len(stages) == 1 else loader
    workers = getattr(inner, "num_workers", None)
    prefetch = getattr(inner, "prefetch_factor", None)
    # A DataLoader with no workers is probed, since its dataset may prefetch by itself.
    ahead = None
    keeps_workers = None
    if isinstance(workers, int) and isinstance(prefetch, int) and workers > 0:
        ahead = ReadAhead(workers, workers * prefetch)
        keeps_workers = bool(getattr(inner, "persistent_workers", False))
    return Feed(
        loader,
        ahead,
        epoch_batches=length_of(loader),
        make_twin=partial(with_own_order, loader),
        has_no_workers=workers == 0,
        keeps_workers=keeps_workers,
        is_shuffled=is_shuffled(inner),
    )


def _afresh(batch: Any) -> Any:
    """A listed batch comes again in each epoch, and a step may take fields out of it."""
    return batch if is_array(batch) else copy.copy(batch)
