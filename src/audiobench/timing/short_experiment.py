"""First looks at a loader and a step, and then a single block or brief turns: what `tune` repeats."""

import socket
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean, median
from typing import Any

from audiobench.analysis.analysis import Analysis
from audiobench.analysis.stall import LOOK_ALPHAS
from audiobench.distributed.group import RankGroup
from audiobench.host.resources import affinity
from audiobench.loader.feed import Feed
from audiobench.result.timings import Block, RankTimings, Timings
from audiobench.timing import calibrate, replay
from audiobench.timing.block_plan import Pace, plan_block, plan_single_block, plan_turn, slowest
from audiobench.timing.block_runner import BlockRunner, Stepping
from audiobench.timing.clock import Clock

LAST_LOOK = len(LOOK_ALPHAS) - 1
MATTERING_RATIO = 2  # of the loader's time over the step's, beyond which the batch that is stepped on hardly matters
BRIEF_SHARE = 1 / 400  # of a measurement's seconds: what a `TurnTaker` times at a time
PROBE_SHARE = 0.25  # of the budget: the longest that a loader is left idle, to find how far it reads ahead


@dataclass(frozen=True)
class Turn:
    step_ms: float  # end to end, on the slowest rank
    audio_seconds: float  # in the mean batch that was loaded meanwhile; 0 if it is not known


@dataclass(frozen=True)
class Guess:
    """Rough times, which only size the blocks."""

    loader_ms: float
    step_ms: float
    handover_ms: float = 0.0

    @classmethod
    def of(cls, timings: Timings) -> "Guess":
        analysis = Analysis(timings)
        return cls(analysis.load.loader_ms, analysis.stall.step_ms, analysis.load.handover_ms)


class ShortExperiment:
    """Spends `seconds` on one block, for a caller that repeats it and takes its own interval.

    It is iterated as an `Experiment` is. `find_clock` is asked again after the first step, which may be what starts
    CUDA. An `earlier` measurement of the same setup, on a device that the clock sees, spares it the first looks.
    """

    timings: Timings  # once the iteration has ended

    def __init__(
        self,
        feed: Feed,
        seconds: float,
        find_clock: Callable[[], Clock],
        group: RankGroup,
        earlier: Timings | Guess | None = None,
    ) -> None:
        self.runner = BlockRunner(feed, find_clock(), group)
        self._budget_ms, self._find_clock, self._group, self._earlier = 1e3 * seconds, find_clock, group, earlier
        self._blocks: list[Block] = []

    def __iter__(self) -> Stepping[None]:
        try:
            yield from self.calibrate()
            self.timings = yield from self._measure()
        finally:
            self.runner.stream.close()

    def run(self, step: Callable[[Any], object]) -> Timings:
        """With `step` as the consumer."""
        batches = iter(self)
        try:
            for batch in batches:
                step(batch)
        finally:
            batches.close()
        return self.timings

    def calibrate(self) -> Stepping[None]:
        """First looks at the loader and the step, which size the blocks."""
        runner, stream, declared = self.runner, self.runner.stream, self.runner.feed.read_ahead
        earlier = Guess.of(self._earlier) if isinstance(self._earlier, Timings) else self._earlier
        first = stream.pull()
        loads_on_device = replay.on_gpu(first)
        first, _ = self._first = runner.take(first)
        burst = declared.burst if declared else 0
        loader_ms = earlier.loader_ms if earlier else calibrate.sample_loader_ms(stream, burst)
        ahead = declared or calibrate.probe_read_ahead(stream, runner.clock, loader_ms, PROBE_SHARE * self._budget_ms)
        (first_step_ms,) = yield from runner.watched_steps(first, 1)
        runner.clock = self._find_clock()
        self._start_ms = runner.clock.now_ms()
        if earlier:
            habits = calibrate.StepHabits(earlier.step_ms, 0, 1)
        else:
            habits = yield from calibrate.sample_step(partial(runner.watched_steps, first), self._group)
        self._pace = Pace(
            loader_ms=loader_ms,
            handover_ms=min(earlier.handover_ms if earlier else median(stream.waits_ms), loader_ms / 2),
            step_ms=habits.step_ms,
            burst=ahead.burst,
            capacity=ahead.capacity,
            run_ahead=habits.run_ahead,
            sync_every=habits.sync_every,
            batch_bytes=replay.size_bytes(first),
            restarts=0,
        )
        self._record = RankTimings(
            rank=self._group.rank,
            host=socket.gethostname(),
            device=runner.clock.device,
            gpu=runner.clock.gpu,
            cores=self._group.budget().cores,
            visible_cores=len(affinity()),
            neighbours=self._group.neighbours(),
            read_ahead=ahead,
            first_batch_ms=stream.waits_ms[0],
            first_step_ms=first_step_ms,
            restart_ms=[],
            pulls=0,
            pauses_ms=[],
            loads_on_device=loads_on_device,
            blocks=[],
            restore_ms=calibrate.call_ms(runner.restore, first, runner.clock) if runner.restore else None,
        )

    def common_pace(self, *, restarts: bool) -> Pace:
        """A pace that suits all ranks. With `restarts`, its blocks can spare the steps that a new epoch disturbs."""
        return slowest(self._group.gather(replace(self._pace, restarts=int(restarts))))

    def turn(self, pace: Pace, batch: Any, number: int) -> Stepping[Turn]:
        """Only the end-to-end part of a block, on `batch`, from a drained queue. It leaves the loader idle."""
        plan = plan_block(pace, self._budget_ms, number)
        yield from self.runner.series(plan.drain_pulls, 0, load=True)
        together = yield from self.runner.series(plan.settle_steps, plan.together_steps, load=True, batches=[batch])
        self.runner.await_idle_loader(plan.refill_ms)
        timed = slice(together.timed_from, None)
        everyone = self._group.gather((fmean(together.period_ms[timed]), fmean(together.audio_seconds[timed] or [0.0])))
        return Turn(max(ms for ms, _ in everyone), fmean(audio for _, audio in everyone))

    def _may_restart(self) -> bool:
        batches = self.runner.feed.batches
        return hasattr(batches, "reset") or not isinstance(batches, Iterator)  # DALI's iterator is both

    def _measure(self) -> Stepping[Timings]:
        plan = plan_single_block(self.common_pace(restarts=self._may_restart()), self._budget_ms)
        self._blocks.append((yield from self.runner.block(plan)))
        return self._gather(LAST_LOOK, self.runner.clock.worker_bytes())

    def _own_timings(self) -> RankTimings:
        stream, burst, step_ms = self.runner.stream, self._pace.burst, self._pace.step_ms
        pauses = stream.pauses(burst, step_ms)
        return replace(
            self._record,
            restart_ms=stream.restarts_ms(burst, step_ms),
            pulls=stream.pulls,
            pauses_ms=list(pauses.values()),
            pause_pulls=list(pauses),
            pause_gaps=stream.gaps_between(list(pauses), burst),
            blocks=list(self._blocks),
        )

    def _gather(self, look: int, worker_bytes: int = 0) -> Timings:
        own = replace(self._own_timings(), worker_bytes=worker_bytes)
        ranks, spent, ids = zip(*self._group.gather((own, self._spent_ms(), self.runner.ids)), strict=True)
        readers = Counter(name for names in ids for name in names)
        shared = sum(number > 1 for number in readers.values())
        return Timings(list(ranks), look, self._budget_ms / 1e3, spent[0] / 1e3, len(readers), shared)

    def _spent_ms(self) -> float:
        return self.runner.clock.now_ms() - self._start_ms


class TurnTaker(ShortExperiment):
    """Brief blocks, between which its loader is idle and others have the machine. `seconds` are timed in each part.

    taker = TurnTaker(feed, 0.15, Clock, RankGroup())
    consume(taker.prepare(), step)
    for _ in turns:
        consume(taker.take_turn(), step)
    taker.finish()
    """

    def prepare(self) -> Stepping[None]:
        yield from self.calibrate()
        self.runner.await_idle_loader(self._pace.capacity * self._pace.loader_ms)
        self._working_ms = 0.0

    def take_turn(self) -> Stepping[None]:
        start_ms = self.runner.clock.now_ms()
        pace = self.common_pace(restarts=self._may_restart())
        plan = plan_turn(pace, self._budget_ms, len(self._blocks))
        # The first steps on the batch of the first looks, and so does any whose step hardly matters.
        is_fresh = self._blocks and pace.loader_ms < MATTERING_RATIO * pace.step_ms
        first, replacing_ms = (None, plan.replayed * pace.burst * pace.loader_ms) if is_fresh else (self._first, 0.0)
        self._blocks.append((yield from self.runner.block(replace(plan, refill_ms=replacing_ms), first)))
        if pulls := self._blocks[-1].loader.timed_ms:  # the first looks may have been rough
            self._pace = replace(self._pace, loader_ms=(self._pace.loader_ms + fmean(pulls)) / 2)
        self.runner.await_idle_loader(plan.refill_ms)
        self._working_ms += self.runner.clock.now_ms() - start_ms

    def finish(self) -> Timings:
        timings = self._gather(LAST_LOOK, self.runner.clock.worker_bytes())
        self.runner.stream.close()
        return replace(timings, elapsed_seconds=self._working_ms / 1e3)
