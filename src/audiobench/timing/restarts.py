"""What it costs to start the next epoch, where training did not get that far: the epoch is ended early."""

from collections.abc import Callable, Iterator
from contextlib import closing, nullcontext

from audiobench.loader.feed import Feed
from audiobench.timing.clock import Clock
from audiobench.timing.loading import Pace, await_idle_loader
from audiobench.timing.stream import BatchStream

NEGLIGIBLE_SHARE = 0.005  # of an epoch: a restart that cannot cost more is not worth timing
MOST_RESTARTS = 3


def can_restart(feed: Feed) -> bool:
    """Tell whether the loader has epochs of a known length, which can be ended early and begun again."""
    is_iterator = isinstance(feed.real_epochs or feed.batches, Iterator)
    return feed.counts_restarts and bool(feed.epoch_batches) and not is_iterator


def is_worth_timing(feed: Feed, first_batch_ms: float, step_ms: float) -> bool:
    """Tell whether a restart could matter. It seldom takes longer than the first start did."""
    return first_batch_ms > NEGLIGIBLE_SHARE * (feed.epoch_batches or 0) * step_ms


def time_restarts(
    feed: Feed, running: BatchStream, clock: Clock, pace: Pace, has_time: Callable[[], bool]
) -> list[float]:
    """Give the waits of one restart, and of more while it `has_time`."""
    first_round = min(pace.round_batches, feed.epoch_batches or 1)
    with closing(BatchStream(feed.real_epochs, clock)) if feed.real_epochs else nullcontext(running) as stream:
        stream.pull()
        for count in range(1, MOST_RESTARTS + 1):  # noqa: B007
            await_idle_loader(clock, pace.filling_ms)  # as at an epoch's end, the workers have nothing in hand
            stream.end_epoch()
            for _ in range(first_round):
                stream.pull()
            if not has_time():
                break
        restarts_ms = stream.restarts_ms(first_round, pace.step_ms)[-count:]
    feed.stop_idle_workers()
    return restarts_ms
