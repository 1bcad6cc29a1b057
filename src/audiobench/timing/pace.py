"""The pace of a plain training loop, in stretches of equal time. `plan` times its options so."""

from collections.abc import Callable
from statistics import median
from typing import Any

from audiobench.loader.feed import Feed
from audiobench.result.plans import Stretch
from audiobench.timing.clock import Clock
from audiobench.timing.stream import BatchStream


def time_stretch(
    feed: Feed,
    stream: BatchStream,
    step: Callable[[Any], object],
    clock: Clock,
    duration_ms: float,
    carried_bytes: Callable[[], float],
) -> Stretch:
    """Train for about `duration_ms`, in whole rounds of the workers. An epoch's restart is left out."""
    round_batches = max(1, feed.read_ahead.burst if feed.read_ahead else 1)
    clock.find_children()
    first_pull = stream.pulls
    before = clock.usage()
    before_bytes = carried_bytes()
    waits_ms: list[float] = []
    steps_ms: list[float] = []
    while not waits_ms or len(waits_ms) % round_batches or clock.now_ms() < before.wall_ms + duration_ms:
        start_ms = clock.now_ms()
        batch = feed.on_device(stream.pull())
        ready_ms = clock.now_ms()
        step(batch)
        waits_ms.append(ready_ms - start_ms)
        steps_ms.append(clock.now_ms() - ready_ms)
    link_bytes = carried_bytes() - before_bytes
    usage = clock.usage_since(before)
    starting = stream.starting_pulls(round_batches)
    steady_waits_ms = [wait_ms for pull, wait_ms in enumerate(waits_ms, first_pull) if pull not in starting]
    steady_waits_ms = steady_waits_ms or waits_ms
    return Stretch(
        steps=len(steps_ms),
        step_ms=sum(steps_ms) / len(steps_ms),
        wait_ms=sum(steady_waits_ms) / len(steady_waits_ms),
        median_wait_ms=median(steady_waits_ms),
        link_bytes=link_bytes,
        usage=usage,
    )
