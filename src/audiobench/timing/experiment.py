"""The experiment, as an iterator: it hands batches to whoever steps on them, and times the gaps."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import count
from statistics import fmean, median, median_low

from audiobench.analysis.analysis import Analysis
from audiobench.analysis.delivery import queue_wait_ms
from audiobench.analysis.rare import cycle_of, slow_step_cycle
from audiobench.analysis.stall import MIN_BLOCKS, STALL_LIMIT
from audiobench.analysis.steady import steady_indices
from audiobench.distributed.group import RankGroup
from audiobench.errors import InputError
from audiobench.loader.feed import Feed
from audiobench.result.hotspots import Hotspot
from audiobench.result.timings import Block, Drawn, Epoch, Lap, RankTimings, Stretch, Timings
from audiobench.timing import restarts
from audiobench.timing.block_plan import (
    BlockPlan,
    Pace,
    plan_block,
    plan_brief_block,
    slowest,
    with_longer_loading,
    with_unbroken_loop,
)
from audiobench.timing.block_runner import Stepping
from audiobench.timing.calibrate import hidden_read_ahead
from audiobench.timing.clock import Clock
from audiobench.timing.laps import time_laps
from audiobench.timing.places import Route
from audiobench.timing.reference import Reference
from audiobench.timing.sampling import Sampling, phase_seconds
from audiobench.timing.scan import scan
from audiobench.timing.short_experiment import LAST_LOOK, ShortExperiment
from audiobench.timing.stream import ExhaustedError

# Shares of the budget:
EARLY_LOOKS = (0.25, 0.6)
RESTARTS_END = 0.05  # no further restart is timed after this
PAUSE_SCAN_END, SCAN_END = 0.7, 0.9  # of the scan for how often pauses come, which blocks follow; and of any other
SHORT_SCAN = 0.1  # where a scan would add little, or the blocks need that time more
LAPS_SHARE = 0.25  # beyond the budget
OVERRUN = 1.5  # which blocks that each hold one of the loader's pauses may take

CLEAR_WIDTH = 0.03  # an early look ends the run only if the interval is this narrow; twice this, with restarts
FULL_BLOCK_EVERY = 8  # where the others can be brief
RECENT_BLOCKS = 4  # from which the next one's pace is taken
NOTABLE_SHARE = 0.02  # of the step: pauses or slow steps that cost less are not worth longer blocks
# To clear a loader, it wants the batches of this many budgets of training. At the default, a pause of 5 s that comes
# often enough to cost 15% is then missed one time in fifteen, and one that costs 25% one time in 150.
CLEARING_BUDGETS, MAX_CLEARING_BATCHES = 2.5, 2000
QUICK_RATIO = 1.75  # of the step over the loader's time: with less, a long scan sees little more than blocks do
ENOUGH_PAUSES = 40  # at random, which give their rate to within a third
MAX_SCANNED_BATCHES = 20_000
SURPRISE_RATIO = 3  # a new place's first batch that takes this much longer than expected calls for a shorter block
KEEP_EVERY_MS = 3000.0  # between two updates of `so_far`
LATER_RATIO = 1.2  # an end that moves out by this much is announced again


class Experiment(ShortExperiment):
    """Times a loader alone, its consumer alone, and both, in blocks, until the answer is clear or `seconds` are spent.

        for batch in (experiment := Experiment(feed, 30, Clock, RankGroup())):
            step(batch)
        experiment.timings

    `announce` is told the most seconds that it expects to take, and `progress` the share of them that has passed.
    `so_far` has the timings of the blocks that have ended, for a caller that is interrupted.
    Given a `reference`, it goes on to time the loader alone beside that, for a quarter of `seconds` more.
    Given a `sampling`, it then finds the `hotspots` of the slowest rank's loader, in a phase of its own.
    """

    def __init__(
        self,
        feed: Feed,
        seconds: float,
        find_clock: Callable[[], Clock],
        group: RankGroup,
        *,
        progress: Callable[[float], object] = lambda share: None,
        announce: Callable[[float], object] = lambda seconds: None,
        sampling: Sampling | None = None,
        reference: Reference | None = None,
    ) -> None:
        super().__init__(feed, seconds, find_clock, group)
        self.so_far: Timings | None = None
        self.hotspots: list[Hotspot] | None = None
        self._sampling, self._reference = sampling, reference
        self._progress, self._announce, self._end_ms = progress, announce, 0.0
        self._route: Route | None = None
        self._restarts_ms: list[float] = []
        self._stretches: list[Stretch] = []
        self._has_sought_pauses = self._has_scanned = False

    def _measure(self) -> Stepping[Timings]:
        runner, group = self.runner, self._group
        if all(group.gather(runner.stream.order is not None)) and runner.stream.order:
            self._route = Route(runner.stream, runner.stream.order, group)
        self._next_plan(0)
        if any(group.gather(restarts.is_worth_timing(runner.feed, self._record.first_batch_ms, self._pace.step_ms))):
            self._restarts_ms = restarts.time_restarts(runner, self._pace, lambda: self._is_before(RESTARTS_END))
        try:
            look = yield from self._blocks_until_clear()
        except ExhaustedError:
            if len(self._blocks) < MIN_BLOCKS or group.size > 1:  # other ranks are in the middle of a block
                raise
            look = LAST_LOOK
        self.so_far = self._gather(look, runner.clock.worker_bytes())
        if self._reference:
            ranks = zip(self.so_far.ranks, group.gather(self._time_laps(self._reference)), strict=True)
            self.so_far = replace(self.so_far, ranks=[replace(rank, laps=laps) for rank, laps in ranks])
        if self._sampling:
            everyone = group.gather(self.sample_loader())
            self.hotspots = everyone[Analysis(self.so_far).straggler.rank if group.size > 1 else 0]
        return self.so_far

    def sample_loader(self) -> list[Hotspot]:
        """This rank's hotspots. No other rank takes part."""
        assert self._sampling
        stream, declared = self.runner.stream, self.runner.feed.read_ahead
        with suppress(ExhaustedError):
            self._sampling.run_phase(stream.pull, phase_seconds(self._budget_ms / 1e3))
        ahead = self.so_far.ranks[self._group.rank].read_ahead if self.so_far else declared
        return self._sampling.hotspots(works_ahead=bool(ahead and ahead.capacity))

    def _time_laps(self, reference: Reference) -> list[Lap]:
        runner, (pace, _), laps = self.runner, self._agree_on_pace(), list[Lap]()
        self._progress(1.0)
        with suppress(ExhaustedError):
            laps.extend(
                time_laps(runner.feed, runner.stream, runner.clock, pace, reference, LAPS_SHARE * self._budget_ms)
            )
        return laps

    def _blocks_until_clear(self) -> Stepping[int]:
        """Returns the look at which it stopped."""
        look = 0
        for number in count():
            self._follow_rare_events()
            if look < LAST_LOOK and len(self._blocks) >= MIN_BLOCKS and not self._is_before(EARLY_LOOKS[look]):
                self._scan_before_clearing(look)
                if len(self._blocks) >= MIN_BLOCKS and _is_clear(Analysis(self._gather(look))):
                    return look
                look += 1
            if (plan := self._next_plan(number)) is None:
                break
            self._blocks.append((yield from self._block(plan, number)))
            self._learn_pace()
            if not (
                self.so_far and self._is_before((1e3 * self.so_far.elapsed_seconds + KEEP_EVERY_MS) / self._budget_ms)
            ):
                self.so_far = replace(self._gather(LAST_LOOK), interrupted=True)
        return LAST_LOOK

    def _next_plan(self, number: int) -> BlockPlan | None:
        """None once there are enough blocks, and no time for another."""
        pace, spent_ms = self._agree_on_pace()
        plan = plan_block(pace, self._budget_ms, number)
        # Any part of a sample is like any other.
        if self.runner.feed.is_sample and (brief := plan_brief_block(plan, pace)) is not plan:
            is_full = len(self._blocks) % FULL_BLOCK_EVERY == 0
            plan = with_longer_loading(plan, pace, self._budget_ms, FULL_BLOCK_EVERY) if is_full else brief
        missing, block_ms = MIN_BLOCKS - len(self._blocks), plan.duration_ms(pace)
        if missing <= 0 and spent_ms + block_ms > self._budget_ms:
            return None
        if (end_ms := max(self._budget_ms, spent_ms + missing * block_ms)) > LATER_RATIO * self._end_ms:
            self._announce(end_ms / 1e3)
            self._end_ms = end_ms
        self._progress(min(1.0, spent_ms / self._end_ms))
        return with_unbroken_loop(plan, pace, self._budget_ms) if missing == 1 else plan

    def _block(self, plan: BlockPlan, number: int) -> Stepping[Block]:
        if not self._route:
            return (yield from self.runner.block(plan))
        self._route.arrive(plan)
        stream, (pace, _) = self.runner.stream, self._agree_on_pace()
        first = self.runner.take(stream.pull())
        loader_ms = max(self._group.gather(stream.waits_ms[-1])) / max(1, pace.burst)
        if loader_ms > SURPRISE_RATIO * pace.together_ms and not pace.pause_every:
            shorter = plan_block(replace(pace, loader_ms=loader_ms), self._budget_ms, number)
            plan = replace(shorter, refill_ms=plan.refill_ms)  # the wait may have been only that of a seek
        return (yield from self.runner.block(plan, first, self._route.choose_next(self._blocks, plan)))

    def _agree_on_pace(self) -> tuple[Pace, float]:
        """A pace that suits all ranks, and the time spent so far by rank 0's clock."""
        lengths, needed = self.runner.stream.epoch_lengths, max(2, 2 * self._pace.burst + 1)
        if lengths and max(lengths) < needed:
            raise InputError(
                f"An epoch of this loader has {max(lengths)} batches, and it takes {needed} to reach a steady state.\n"
                "Give it more data, or repeat the dataset."
            )
        own = replace(self._pace, restarts=len(lengths))
        paces, spent = zip(*self._group.gather((own, self._spent_ms())), strict=True)
        return slowest(list(paces)), spent[0]

    def _learn_pace(self) -> None:
        pace, full = self._pace, [block for block in self._blocks if block.loader.period_ms] or self._blocks
        last, like = full[-1], self._route.nearest(full) if self._route else full[-RECENT_BLOCKS:]
        pauses, series = {} if pace.pause_every else self._pauses(), [block.loader for block in like]
        pulls = [one.period_ms[at] for one in series for at in steady_indices([one], pace.burst, pauses)]
        usual = fmean if pace.sync_every > 1 else median_low  # a slow step must not pass for the usual one
        self._pace = replace(
            pace,
            loader_ms=fmean(pulls) if pulls else pace.loader_ms,
            handover_ms=median(last.loader.period_ms[: pace.capacity] or [0.0]),
            waiting_ms=median(last.together.wait_ms),
            step_ms=usual([ms for block in like for ms in block.model.timed_ms]),
            batch_bytes=max(pace.batch_bytes, *(batch.size_bytes for batch in last.batches)),
        )

    def _follow_rare_events(self) -> None:
        """After a pause or a slow step, find how often they come, and give each block one if the budget allows."""
        if not self._blocks:
            return
        if not self._has_sought_pauses and any(self._group.gather(self._has_paused())):
            self._has_sought_pauses = True
            self._scan(MAX_SCANNED_BATCHES, PAUSE_SCAN_END, False, lambda _: self._knows_pauses())
        own = self._own_timings()
        pause = (0, 0.0)
        if own.pause_gaps and self._has_paused():
            pause = cycle_of(own.pause_gaps, self._pace.burst), median(own.pauses_ms)
        self._hold_one_each("pause_every", *max(self._group.gather(pause)), OVERRUN)
        self._hold_one_each("slow_every", *max(self._group.gather(slow_step_cycle(own, NOTABLE_SHARE))), SCAN_END)

    def _hold_one_each(self, kind: str, every: int, event_ms: float, end_share: float) -> None:
        pace, spent_ms = self._agree_on_pace()
        if getattr(pace, kind) or not every:
            return
        cyclic = replace(pace, **{kind: every})
        block_ms = plan_block(cyclic, self._budget_ms, 0).duration_ms(cyclic) + 2 * event_ms
        if spent_ms + MIN_BLOCKS * block_ms <= end_share * self._budget_ms:
            self._blocks.clear()  # whether the short ones caught an event was luck. All go, whatever they caught
            self._pace = replace(self._pace, **{kind: every})
            if self._route:
                self._route.place = 0.0

    def _pauses(self) -> dict[int, float]:
        return self.runner.stream.pauses(self._pace.burst, self._pace.step_ms)

    def _has_paused(self) -> bool:
        """For longer than its queue covers, and notably so."""
        pace = self._pace
        covered_ms = pace.capacity * max(0.0, pace.step_ms - pace.loader_ms)
        lost_ms = sum(max(0.0, ms - covered_ms) for ms in self._pauses().values())
        return lost_ms > NOTABLE_SHARE * self.runner.stream.pulls * pace.step_ms

    def _knows_pauses(self) -> bool:
        gaps = self.runner.stream.gaps_between(list(self._pauses()), self._pace.burst)
        is_known = cycle_of(gaps, self._pace.burst) > 0 or len(gaps) >= ENOUGH_PAUSES
        return all(self._group.gather(is_known or not self._has_paused()))

    def _scan_before_clearing(self, look: int) -> None:
        """A stall shows in a few batches, but that there is none only in many."""
        if self._has_scanned:
            return
        analysis, feed, (pace, spent_ms) = Analysis(self._gather(look)), self.runner.feed, self._agree_on_pace()
        is_fed = analysis.block_stall.interval[1] < STALL_LIMIT
        if analysis.verdict == "data_bound" or analysis.waits_somewhere or not (is_fed or look):
            return
        self._has_scanned, step_ms = True, max(pace.step_ms, 1e-3)
        wanted = min(MAX_CLEARING_BATCHES, CLEARING_BUDGETS * self._budget_ms / step_ms)
        if not (self._route or feed.is_sample):  # whatever delayed a stream's first batch may come again
            wanted = max(wanted, min(MAX_SCANNED_BATCHES, 2 * self._record.first_batch_ms / STALL_LIMIT / step_ms))
        epoch = analysis.timings.ranks[0].epoch
        assert epoch
        wanted = min(wanted, feed.distinct_batches or epoch.batches or math.inf)
        pulls = max(self._group.gather(math.ceil(wanted) - epoch.seen))
        is_quick = QUICK_RATIO * pace.loader_ms < step_ms
        end_share = SCAN_END
        if not (is_fed and (is_quick or analysis.verdict == "inconclusive")):
            end_share = spent_ms / self._budget_ms + SHORT_SCAN
        pulls = min(pulls, math.ceil((end_share * self._budget_ms - spent_ms) / max(pace.loader_ms, 1e-3)))

        def has_found(waits_ms: list[float]) -> bool:
            return any(self._group.gather(queue_wait_ms(waits_ms, step_ms, pace.capacity) > 2 * STALL_LIMIT * step_ms))

        if self._scan(pulls, end_share, self._route is not None, has_found) and self._route:
            self._route.place = self._group.gather(self._stretches[-1].position / (epoch.batches or 1))[0]
        self._follow_rare_events()

    def _scan(self, pulls: int, end_share: float, jumps: bool, is_done: Callable[[list[float]], bool]) -> bool:
        """Whether it ended because it `is_done`, which all ranks must agree on."""
        was_done = False

        def goes_on(waits_ms: list[float]) -> bool:
            nonlocal was_done
            self._progress(min(1.0, self._spent_ms() / self._end_ms))
            return not (was_done := is_done(waits_ms)) and self._is_before(end_share)

        if pulls > 0 and goes_on([]):
            self._stretches += scan(self.runner.stream, self._agree_on_pace()[0], pulls, jumps, goes_on)
        return was_done

    def _is_before(self, share: float) -> bool:
        """By rank 0's clock."""
        return self._group.gather(self._spent_ms() < share * self._budget_ms)[0]

    def _own_timings(self) -> RankTimings:
        own, feed, stream = super()._own_timings(), self.runner.feed, self.runner.stream
        # An epoch that was seen to end is surer than the loader's len().
        ended = [] if feed.is_sample else stream.epoch_lengths
        batches = round(fmean(ended)) if ended else feed.epoch_batches
        seen = min(stream.pulls, feed.distinct_batches) if feed.distinct_batches else stream.distinct_batches()
        drawn: Drawn = "across" if self._route else "sample" if feed.is_sample else "start"
        epoch = Epoch(batches, min(seen, batches or seen), drawn, feed.counts_restarts, feed.keeps_workers)
        return replace(
            own,
            read_ahead=own.read_ahead if self._pace.pause_every else hidden_read_ahead(own.read_ahead, self._blocks),
            restart_ms=self._restarts_ms if feed.real_epochs else own.restart_ms,
            epoch=epoch,
            scan=list(self._stretches),
            holds_pauses=bool(self._pace.pause_every),
            holds_slow_steps=bool(self._pace.slow_every) or self._pace.sync_every > 1,
        )


def _is_clear(analysis: Analysis) -> bool:
    (low, high), (epoch_low, epoch_high) = analysis.stall.interval, analysis.epoch.interval
    is_narrow = high - low <= CLEAR_WIDTH and epoch_high - epoch_low <= 2 * CLEAR_WIDTH
    return analysis.verdict != "inconclusive" and is_narrow and not analysis.has_warning_sign
