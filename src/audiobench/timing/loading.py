"""Times the loader alone, and waits for it to go idle."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

from audiobench.loader.feed import Feed
from audiobench.result.timings import Block, Series
from audiobench.timing.clock import Clock
from audiobench.timing.recorder import EMPTY_BLOCK
from audiobench.timing.stream import BatchStream
from audiobench.timing.workers import queued_ms_between, workers_between

MOST_TIMED_BATCHES = 1000  # in one series
READY_SHARE = 0.25  # of a round of the workers: pulls that take less found their batches in a queue
MOST_HIDDEN_BATCHES = 4096  # that are taken from a queue that nobody declared
HIDDEN_ROUNDS = 2  # of the workers: the most time that is spent on such a queue
QUIET_WINDOW_MS = 25.0  # over two of the kernel's 10 ms accounting ticks
QUIET_SHARE = 0.3  # of one core
AMPLE_RATIO = 2  # the one of the loader and the step that is this much quicker has no say in the pace
STARVING_RATIO = 1.15  # a loader this much slower than the step never gets ahead, so has no queue to refill
SETTLING_RATIO = 1.5  # the most steps that bring the queue back to its depth, over those that are timed


@dataclass(frozen=True)
class Pace:
    """Rough times, which only size what is timed next."""

    loader_ms: float
    step_ms: float
    burst: int
    capacity: int

    @property
    def round_batches(self) -> int:
        """The batches in which each worker gives one."""
        return max(1, self.burst)

    def in_rounds(self, batches: float) -> int:
        """Round a number of batches up to whole rounds."""
        return self.round_batches * math.ceil(batches / self.round_batches)

    @property
    def filling_ms(self) -> float:
        """The time in which an idle loader fills its queue."""
        return self.capacity * self.loader_ms

    @property
    def period_ms(self) -> float:
        """The time from one step to the next."""
        return max(self.loader_ms, self.step_ms) if self.capacity else self.loader_ms + self.step_ms

    def timed_steps(self, budget_ms: float) -> int:
        """Count the steps that fit in a turn; in whole rounds, if the loader has a say in their pace."""
        steps = max(2, min(MOST_TIMED_BATCHES, round(budget_ms / self.period_ms)))
        if AMPLE_RATIO * self.loader_ms < self.step_ms:
            return steps
        return self.round_batches * max(round(steps / self.round_batches), math.ceil(2 / self.round_batches))

    def settling_steps(self, timed_steps: int) -> int:
        """Count the steps before those. A loader that keeps up refills its queue, which must not be timed."""
        if not self.capacity or self.loader_ms > STARVING_RATIO * self.step_ms:
            return self.round_batches
        most = max(self.burst, int(SETTLING_RATIO * timed_steps))
        if self.loader_ms >= self.step_ms:  # near the balance the queue's depth wanders, and takes longest to settle
            return most
        return min(most, math.ceil(self.filling_ms / (self.step_ms - self.loader_ms)))


def time_loader(
    feed: Feed, stream: BatchStream, clock: Clock, pace: Pace, untimed: int, timed: int
) -> tuple[Block, Any]:
    """Pull batches without a break, and give a block that holds only them, with the last batch.

    The `untimed` ones empty the queue. There are more of those for as long as batches come without a wait.
    """
    clock.find_children()
    first_pull = stream.pulls
    schedule = clock.schedule()
    before = clock.usage()
    marks = [clock.mark()]
    starts_ms: list[float] = []
    weights = []
    batch = None
    for _ in chain(range(untimed), _while_ready(clock, pace, starts_ms), range(timed)):
        starts_ms.append(clock.now_ms())
        batch = stream.pull()
        marks.append(clock.mark())
        batch = feed.on_device(batch)
        marks.append(clock.mark())
        if feed.weigh:
            weights.append(feed.weigh(batch))
    gaps_ms = clock.gaps_ms(marks)
    usage = clock.usage_since(before)
    after = clock.schedule()
    waits_ms = gaps_ms[0::2]
    copies_ms = gaps_ms[1::2]
    series = Series(
        period_ms=[round(wait_ms + copy_ms, 5) for wait_ms, copy_ms in zip(waits_ms, copies_ms, strict=True)],
        wait_ms=[round(ms, 4) for ms in waits_ms],
        copy_ms=[round(ms, 4) for ms in copies_ms],
        timed_from=len(waits_ms) - timed,
        restarts=[start - first_pull for start in stream.epoch_starts if start >= first_pull],
        usage=replace(usage, helpers_queued_ms=queued_ms_between(schedule, after, usage.helpers_cpu_ms)),
        audio_seconds=[round(audio, 3) for audio, _ in weights],
        padded_seconds=[round(padded, 3) for _, padded in weights],
        first_pull=first_pull,
    )
    workers = workers_between(schedule, after)
    return replace(EMPTY_BLOCK, loader=series, workers=workers, position=stream.position(stream.pulls - 1)), batch


def _while_ready(clock: Clock, pace: Pace, starts_ms: list[float]) -> Iterator[None]:
    """A thread or a wrapper may hide a queue of its own. What has piled up there would flatter the loader.

    It goes by whole iterations, which began at `starts_ms`: behind a slow `to_device`, a queue never empties.
    """
    round_ms = pace.round_batches * pace.loader_ms
    deadline_ms = clock.now_ms() + HIDDEN_ROUNDS * round_ms
    for _ in range(MOST_HIDDEN_BATCHES):
        now_ms = clock.now_ms()
        recent_ms = now_ms - min(starts_ms[-2 * pace.round_batches :], default=now_ms)
        if recent_ms >= READY_SHARE * round_ms or now_ms > deadline_ms:
            return
        yield


def await_idle_loader(clock: Clock, least_ms: float, most_ms: float | None = None) -> bool:
    """Wait for the queue to fill, and then while the workers are still busy. Tell whether they went quiet in time.

    By default it waits for twice `least_ms` at most.
    """
    clock.find_children()
    deadline_ms = clock.now_ms() + (2 * least_ms if most_ms is None else most_ms)
    clock.sleep(max(0.0, least_ms - QUIET_WINDOW_MS))
    while clock.now_ms() < deadline_ms:
        before = clock.usage()
        clock.sleep(QUIET_WINDOW_MS)
        used = clock.usage_since(before)
        if used.helpers_cpu_ms < QUIET_SHARE * used.wall_ms:
            return True
    return False
