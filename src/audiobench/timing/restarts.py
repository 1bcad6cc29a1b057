"""What it costs to start the next epoch: the first is ended early, a few times."""

from collections.abc import Callable, Iterator
from contextlib import closing, nullcontext

from audiobench.loader.feed import Feed
from audiobench.timing.block_plan import Pace
from audiobench.timing.block_runner import BlockRunner
from audiobench.timing.stream import Stream

NEGLIGIBLE_SHARE = 0.005  # of an epoch: a restart that cannot cost more is not worth timing
MOST_RESTARTS = 3


def is_worth_timing(feed: Feed, first_batch_ms: float, step_ms: float) -> bool:
    """A restart seldom takes longer than the first start did."""
    batches = feed.epoch_batches
    if not (feed.counts_restarts and batches) or isinstance(feed.real_epochs or feed.batches, Iterator):
        return False
    return first_batch_ms > NEGLIGIBLE_SHARE * batches * step_ms


def time_restarts(runner: BlockRunner, pace: Pace, has_time: Callable[[], bool]) -> list[float]:
    """The waits of one restart, and of more while it `has_time`."""
    feed = runner.feed
    first_round = min(max(1, pace.burst), feed.epoch_batches or 1)
    with closing(Stream(feed.real_epochs, runner.clock)) if feed.real_epochs else nullcontext(runner.stream) as stream:
        for number in range(MOST_RESTARTS + 1):
            for _ in range(first_round):
                stream.pull()
            if number == MOST_RESTARTS or (number and not has_time()):
                break
            runner.await_idle_loader(pace.refill_ms)  # as at an epoch's end, the workers have nothing in hand
            stream.end_epoch()
        restarts_ms = stream.restarts_ms(first_round, pace.step_ms)
    feed.stop_idle_workers()
    return restarts_ms
