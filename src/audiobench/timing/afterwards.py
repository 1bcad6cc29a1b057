"""The loader alone, once training has ended: its pace, the rest of its epoch, its laps, and its hotspots.

No step follows, so nothing that this draws or skips can change training. Each rank works by itself.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from statistics import fmean
from typing import Any

from audiobench.analysis.epochs import UNEVEN_RATIO
from audiobench.analysis.stall import STALL_LIMIT
from audiobench.distributed.group import RankGroup
from audiobench.loader.order import Order
from audiobench.result.timings import Block, Lap, RankTimings, Stretch
from audiobench.timing import calibrate
from audiobench.timing.block_plan import MAX_TIMED_STEPS, READY_SHARE, Pace
from audiobench.timing.block_runner import BlockRunner, consume
from audiobench.timing.laps import time_laps
from audiobench.timing.recorder import EMPTY_SERIES
from audiobench.timing.reference import Reference
from audiobench.timing.scan import scan, scan_across
from audiobench.timing.stream import ExhaustedError
from audiobench.timing.training import Training
from audiobench.timing.workers import workers_between

# Shares of the budget:
PACE_SHARE = 0.03
SCAN_SHARE = 0.11
LAPS_SHARE = 0.11
LONG_SCAN_END = 0.8  # until when a scan goes on once it has met a pause or an uneven epoch

# To clear a loader, the scan wants the batches of this many budgets of training.
CLEARING_BUDGETS = 2.5
MOST_SCANNED_BATCHES = 20_000
SCANNED_PARTS = (3, 9, 27)
SCAN_OVERRUN = 1.4  # of its share, that a finer round may take the scan to

Twin = Callable[[], tuple[Iterable[Any], Order] | None]  # makes a loader of our own that can jump about the epoch


class Afterwards:
    """Goes on from where `training` ended, with the rest of its `batches`."""

    def __init__(self, training: Training, batches: Iterator[Any]) -> None:
        self._training = training
        self._clock = training.clock
        self._stream = training.stream
        self._stream.go_on_with(training.feed.batches, batches)
        self._runner = BlockRunner(training.feed, training.clock, RankGroup())
        self._runner.stream = self._stream

    def time(self, make_twin: Twin) -> RankTimings:
        """Give this rank's whole record, with what its loader does alone."""
        trained = self._training.own_timings()
        block = Block([], EMPTY_SERIES, EMPTY_SERIES, EMPTY_SERIES, is_replayed=False)
        stretches: list[Stretch] = []
        laps: list[Lap] = []
        with suppress(ExhaustedError):
            pace = self._pace(trained)
            block = self._time_pace(block, pace)
            pace = replace(pace, loader_ms=fmean(block.loader.timed_ms))
            stretches = self._scan(trained, pace, make_twin)
            laps_ms = LAPS_SHARE * self._training.budget_ms
            laps.extend(time_laps(self._training.feed, self._stream, self._clock, pace, Reference(), laps_ms))
        own = self._training.own_timings()
        assert own.epoch
        seen = own.epoch.seen + len(block.loader.period_ms) + sum(len(stretch.wait_ms) for stretch in stretches)
        epoch = replace(own.epoch, seen=min(seen, own.epoch.batches or seen))
        return replace(
            own,
            blocks=[*own.blocks, block],
            epoch=replace(epoch, drawn="across") if self._stream.order else epoch,
            scan=stretches,
            laps=laps,
            worker_bytes=self._clock.worker_bytes(),
        )

    def _pace(self, trained: RankTimings) -> Pace:
        """A loader that declares no queue has one if training waited for less than it takes to make a batch."""
        training = self._training
        wait_ms = fmean(ms for block in trained.blocks for ms in block.together.wait_ms)
        period_ms = fmean(ms for block in trained.blocks for ms in block.together.period_ms)
        if making_ms := [block.making_ms for block in trained.blocks if block.making_ms]:
            loader_ms = max(making_ms[-1], wait_ms)
        else:
            loader_ms = calibrate.sample_loader_ms(self._stream, training.read_ahead.burst)
        if not training.feed.read_ahead and wait_ms < loader_ms / 2:
            limit_ms = PACE_SHARE * training.budget_ms
            training.read_ahead = calibrate.probe_read_ahead(self._stream, self._clock, loader_ms, limit_ms)
        ahead = training.read_ahead
        return Pace(max(1e-3, loader_ms), 0.0, period_ms - wait_ms, ahead.burst, ahead.capacity, 0, 1, 0, 0)

    def _time_pace(self, block: Block, pace: Pace) -> Block:
        """From a full queue, whose first batches show what a hand-over costs."""
        burst = max(1, pace.burst)
        wanted = min(MAX_TIMED_STEPS, PACE_SHARE * self._training.budget_ms / pace.loader_ms)
        pulls = burst * math.ceil(max(2, wanted) / burst)
        self._runner.await_idle_loader(pace.capacity * pace.loader_ms)
        before = self._clock.schedule()
        ready_ms = READY_SHARE * burst * pace.loader_ms
        timing = self._runner.series(pace.capacity + pace.burst, pulls, load=True, ready_ms=ready_ms)
        series = consume(timing, lambda batch: None)
        workers = workers_between(before, self._clock.schedule())
        return replace(block, loader=series, workers=workers, position=self._stream.position(self._stream.pulls - 1))

    def _scan(self, trained: RankTimings, pace: Pace, make_twin: Twin) -> list[Stretch]:
        """Look at what training did not reach: across the epoch, unless it is shuffled or can only be read in order."""
        training, epoch = self._training, trained.epoch
        assert epoch
        step_ms = max(1e-3, pace.step_ms)
        first_wait_steps = 2 * trained.first_batch_ms / STALL_LIMIT / max(step_ms, pace.loader_ms)
        wanted = max(CLEARING_BUDGETS * training.budget_ms / step_ms, first_wait_steps)
        unseen = epoch.batches - epoch.seen if epoch.batches else math.inf
        if unseen <= 0:
            return []
        scan_ms = SCAN_SHARE * training.budget_ms
        if epoch.drawn == "start":  # whatever delayed the first batch may come again, until so many more have come
            scan_ms = max(scan_ms, min(self._spare_ms(), first_wait_steps * pace.loader_ms))
        pulls = min(MOST_SCANNED_BATCHES, unseen, wanted, scan_ms / pace.loader_ms)
        if not training.feed.is_shuffled and (twin := make_twin()):
            self._stream.go_on_with(twin[0], iter(()), twin[1])
            self._stream.pull()
        if self._stream.order:
            stretches = self._scan_across(pace, pulls, scan_ms)
        else:
            stretches = self._scan_on(pace, pulls, scan_ms)
        if self._stream.pauses(pace.burst, step_ms):  # this only finds how often, so its stretches stand for no part
            self._scan_on(pace, min(MOST_SCANNED_BATCHES, self._spare_ms() / pace.loader_ms), self._spare_ms())
        return stretches

    def _spare_ms(self) -> float:
        return LONG_SCAN_END * self._training.budget_ms - self._training.elapsed_ms()

    def _scan_across(self, pace: Pace, pulls: float, scan_ms: float) -> list[Stretch]:
        """Each round's parts are a third of the last one's, so the middles that have been timed still serve."""
        burst = max(1, pace.burst)
        length = burst * math.ceil(max(pace.capacity + 2 * burst, pulls / SCANNED_PARTS[-1]) / burst)
        start_ms = self._clock.now_ms()
        stretches: list[Stretch] = []
        for parts in SCANNED_PARTS:
            stretches += scan_across(self._stream, pace, parts, length, [stretch.position for stretch in stretches])
            spent_ms = self._clock.now_ms() - start_ms
            paces_ms = [fmean(stretch.wait_ms) for stretch in stretches]
            is_uneven = max(paces_ms) > UNEVEN_RATIO * min(paces_ms) and max(paces_ms) > pace.step_ms / UNEVEN_RATIO
            if 2 * spent_ms > max(SCAN_OVERRUN * scan_ms - spent_ms, self._spare_ms() if is_uneven else 0.0):
                break
        return stretches

    def _scan_on(self, pace: Pace, pulls: float, scan_ms: float) -> list[Stretch]:
        end_ms = self._clock.now_ms() + scan_ms
        if pulls <= 0:
            return []
        return scan(self._stream, pace, math.ceil(pulls), False, lambda waits_ms: self._clock.now_ms() < end_ms)
