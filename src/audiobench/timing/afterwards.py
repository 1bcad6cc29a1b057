"""The loader alone, once training has ended: its pace, the rest of its epoch, its laps, and its hotspots.

No step follows, so nothing that this draws or skips can change training. Each rank works by itself.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from statistics import fmean

from audiobench.analysis.delivery import may_be_drifting, unpaused_ms
from audiobench.analysis.epochs import UNEVEN_RATIO
from audiobench.analysis.rare import are_regular
from audiobench.analysis.stall import STALL_LIMIT
from audiobench.debug import log
from audiobench.result.timings import Block, Epoch, Lap, RankTimings, Stretch
from audiobench.timing import calibrate, restarts
from audiobench.timing.course import CLEARLY_STARVED
from audiobench.timing.laps import time_laps
from audiobench.timing.loading import MOST_TIMED_BATCHES, Pace, await_idle_loader, time_loader
from audiobench.timing.recorder import EMPTY_BLOCK
from audiobench.timing.reference import Reference
from audiobench.timing.scan import scan, scan_across
from audiobench.timing.stream import MIN_PAUSE_MS, ExhaustedError
from audiobench.timing.training import TrainingEngine

# Shares of the budget:
PACE_SHARE = 0.03
SAMPLE_PACE_SHARE = 0.07  # for a sample of a corpus, which may be too small to scan
PROBE_SHARE = 0.1  # the longest that a loader is left idle, to find how far it reads ahead
SCAN_SHARE = 0.08
STARVED_SCAN_SHARE = 0.05
RESTARTS_SHARE = 0.03  # after which no further restart is timed
LAPS_SHARE = 0.14
LONG_SCAN_END = 0.9  # until when a scan goes on once it has met a drift or an uneven epoch
PAUSE_SCAN_END = 1.0  # and once it has met a pause

CLEARING_BUDGETS = 2.5  # to clear a loader, the scan wants the batches of this many budgets of training
MOST_SCANNED_BATCHES = 20_000
SCANNED_PARTS = (3, 9, 27, 81)
USUAL_PARTS = 27  # beyond which only an uneven epoch is scanned
ENOUGH_PAUSES = 40  # at random, which give their rate to within a third
SCAN_OVERRUN = 1.4  # of its share, that a finer round may take the scan to


class Afterwards:
    """Goes on with the stream from where `training` ended. Without a `reference`, it times no laps."""

    def __init__(self, training: TrainingEngine, reference: Reference | None) -> None:
        self._training = training
        self._feed = training.feed
        self._clock = training.clock
        self._stream = training.stream
        self._reference = reference
        self._trained_pulls = training.stream.pulls
        self._block = EMPTY_BLOCK
        self._stretches: list[Stretch] = []
        self._laps: list[Lap] = []
        self._restarts_ms: list[float] = []

    def time(self) -> RankTimings:
        """Give this rank's whole record, with what its loader does alone."""
        trained = self._training.own_timings()
        assert trained.epoch
        self._restarts_ms = trained.restart_ms
        pace = None
        with suppress(ExhaustedError):
            pace = self._time_all(trained)
        self._time_restarts(trained.first_batch_ms, pace)
        return self._record(trained.epoch)

    def _time_all(self, trained: RankTimings) -> Pace:
        feed = self._feed
        stream = self._stream
        budget_ms = self._training.budget_ms
        assert trained.epoch
        pace = self._pace(trained)
        self._block = self._time_pace(pace, sum(trained.restart_ms) / trained.pulls)
        pace = replace(pace, loader_ms=self._unpaused_ms(pace))
        has_rest = trained.epoch.trained != trained.epoch.batches
        if has_rest and not feed.is_shuffled and (twin := feed.make_twin()):
            stream.go_on_with(twin[0], iter(()), twin[1])
            stream.pull()
        if self._reference:
            self._laps.extend(time_laps(feed, stream, self._clock, pace, self._reference, LAPS_SHARE * budget_ms))
        if has_rest:
            self._scan(trained, pace)
        if not (self._restarts_ms or feed.is_sample) and stream.epoch_lengths:
            self._restarts_ms = stream.restarts_ms(pace.burst, pace.step_ms)
        return pace

    def _unpaused_ms(self, pace: Pace) -> float:
        """Give the pace that was just timed. A pause in it would make all that it sizes far too short."""
        series = self._block.loader
        pauses = self._stream.pauses(pace.burst, pace.step_ms)
        numbered_ms = enumerate(series.timed_ms, series.first_pull + series.timed_from)
        return max(1e-3, fmean([ms for pull, ms in numbered_ms if pull not in pauses] or [pace.loader_ms]))

    def _time_restarts(self, first_batch_ms: float, pace: Pace | None) -> None:
        """Ranks do it together, since a loader may have them meet at the start of an epoch."""
        feed = self._feed
        group = self._training.group
        can_restart = pace is not None and restarts.can_restart(feed)
        if not all(group.gather(can_restart)):
            return
        assert pace
        is_wanted = not self._restarts_ms and restarts.is_worth_timing(feed, first_batch_ms, pace.step_ms)
        if not any(group.gather(is_wanted)):
            return
        end_ms = self._clock.now_ms() + RESTARTS_SHARE * self._training.budget_ms

        def has_time() -> bool:
            return all(group.gather(self._clock.now_ms() < end_ms))

        with suppress(ExhaustedError):
            self._restarts_ms = restarts.time_restarts(feed, self._stream, self._clock, pace, has_time)

    def _record(self, epoch: Epoch) -> RankTimings:
        """`epoch` is what training saw of it."""
        stream = self._stream
        own = self._training.own_timings()
        batches = epoch.batches
        if not (batches or self._feed.is_sample) and stream.epoch_lengths:
            batches = round(fmean(stream.epoch_lengths))
        seen = epoch.seen + stream.pulls - self._trained_pulls
        distinct_batches = None if stream.order else self._feed.distinct_batches
        seen = min(seen, batches or seen, distinct_batches or seen)
        return replace(
            own,
            read_ahead=calibrate.hidden_read_ahead(own.read_ahead, self._block.loader),
            restart_ms=self._restarts_ms,
            blocks=[*own.blocks, self._block],
            epoch=replace(epoch, batches=batches, seen=seen, drawn="across" if stream.order else epoch.drawn),
            scan=self._stretches,
            laps=self._laps,
            worker_bytes=self._clock.worker_bytes(),
        )

    def _pace(self, trained: RankTimings) -> Pace:
        """A DataLoader with no workers has a queue only if training waited for less than it takes to make a batch."""
        training = self._training
        wait_ms = fmean(ms for block in trained.blocks for ms in block.together.wait_ms)
        period_ms = fmean(ms for block in trained.blocks for ms in block.together.period_ms)
        if making_ms := [block.making_ms for block in trained.blocks if block.making_ms]:
            loader_ms = making_ms[-1]
        else:
            loader_ms = calibrate.sample_loader_ms(self._stream, training.read_ahead.burst)
        if not self._feed.read_ahead and (wait_ms < loader_ms / 2 or not self._feed.has_no_workers):
            limit_ms = PROBE_SHARE * training.budget_ms
            training.read_ahead = calibrate.probe_read_ahead(self._stream, self._clock, loader_ms, limit_ms)
        ahead = training.read_ahead
        return Pace(max(1e-3, loader_ms, wait_ms), period_ms - wait_ms, ahead.burst, ahead.capacity)

    def _time_pace(self, pace: Pace, restarting_ms: float) -> Block:
        """Start on a full queue, whose first batches show what a hand-over costs. `restarting_ms` is for each batch."""
        share = SAMPLE_PACE_SHARE if self._feed.is_sample else PACE_SHARE
        wanted = min(MOST_TIMED_BATCHES, share * self._training.budget_ms / (pace.loader_ms + restarting_ms))
        least = 3 * pace.burst if len(self._stream.epoch_starts) > 1 else 2  # a restart spoils two rounds
        pulls = pace.in_rounds(max(2, least, wanted))
        await_idle_loader(self._clock, pace.filling_ms)
        return time_loader(self._feed, self._stream, self._clock, pace, pace.capacity + pace.burst, pulls)[0]

    def _scan(self, trained: RankTimings, pace: Pace) -> None:
        """Look at what training did not reach: across the epoch, unless it is shuffled or can only be read in order."""
        epoch = trained.epoch
        assert epoch
        pulls, scan_ms = self._size_scan(trained.first_batch_ms, epoch, pace)
        if self._stream.order:
            self._scan_across(pace, pulls, scan_ms)
        else:
            unseen = (self._feed.distinct_batches or epoch.batches or math.inf) - self._stream.pulls
            self._stretches += self._scan_on(pace, min(pulls, unseen), scan_ms, self._is_within_epoch)
            if may_be_drifting(self._record(epoch), max(1e-3, pace.step_ms)):
                log.debug("the loader's pace may be drifting, so its scan goes on")
                self._stretches += self._scan_until(LONG_SCAN_END, pace, self._is_within_epoch)
        self._count_pauses(pace)

    def _size_scan(self, first_batch_ms: float, epoch: Epoch, pace: Pace) -> tuple[float, float]:
        """Give the batches and the time that the scan may take. A stall shows in a few, and its absence in many."""
        budget_ms = self._training.budget_ms
        step_ms = max(1e-3, pace.step_ms)
        first_wait_steps = 2 * first_batch_ms / STALL_LIMIT / max(step_ms, pace.loader_ms)
        scan_ms = (SCAN_SHARE if self._laps else SCAN_SHARE + LAPS_SHARE) * budget_ms
        if self._training.waiting_share() > CLEARLY_STARVED:
            is_stream = epoch.drawn == "start" and not self._stream.order
            scan_ms = (SCAN_SHARE if is_stream else STARVED_SCAN_SHARE) * budget_ms
        elif epoch.drawn == "start":  # whatever delayed the first batch may come again
            scan_ms = max(scan_ms, min(self._spare_ms(), first_wait_steps * pace.loader_ms))
        wanted = max(CLEARING_BUDGETS * budget_ms / step_ms, first_wait_steps)
        return min(MOST_SCANNED_BATCHES, wanted, scan_ms / pace.loader_ms), scan_ms

    def _count_pauses(self, pace: Pace) -> None:
        """If the loader has paused, read on until it is known how often. That stands for no part of the epoch."""
        stream = self._stream
        pauses = stream.pauses(pace.burst, pace.step_ms)
        if pauses and stream.order:  # on from the last, which then gives the first gap
            stream.jump(stream.position(max(pauses)) + 1)
        if pauses or self._has_sought_long(pace):
            log.debug("the loader has paused, so its scan goes on")
            self._scan_until(PAUSE_SCAN_END, pace, lambda: not self._knows_pauses(pace))

    def _has_sought_long(self, pace: Pace) -> bool:
        """A long wait right after a jump was taken for a seek, and may have been a pause."""
        if not self._stream.order:
            return False
        return any(
            max(self._stream.waits_ms[stretch.first_pull : stretch.first_pull + pace.burst + 1], default=0.0)
            > max(MIN_PAUSE_MS, 2 * max(stretch.wait_ms))
            for stretch in self._stretches
        )

    def _is_within_epoch(self) -> bool:
        return self._feed.is_sample or not self._stream.epoch_lengths

    def _knows_pauses(self, pace: Pace) -> bool:
        gaps = self._stream.gaps_between(list(self._stream.pauses(pace.burst, pace.step_ms)), pace.burst)
        return are_regular(gaps, pace.burst) or len(gaps) >= ENOUGH_PAUSES

    def _spare_ms(self, end_share: float = LONG_SCAN_END) -> float:
        return end_share * self._training.budget_ms - self._training.elapsed_ms()

    def _scan_across(self, pace: Pace, pulls: float, scan_ms: float) -> None:
        """Each round's parts are a third of the last one's, so the middles that have been timed still serve."""
        assert self._stream.order
        length = pace.in_rounds(max(pace.capacity + 2 * pace.round_batches, pulls / USUAL_PARTS))
        start_ms = self._clock.now_ms()
        for parts in SCANNED_PARTS:
            known = [stretch.position for stretch in self._stretches]
            self._stretches += scan_across(self._stream, pace, parts, length, known)
            spent_ms = self._clock.now_ms() - start_ms
            pauses = self._stream.pauses(pace.burst, pace.step_ms)
            paces_ms = [fmean(unpaused_ms(stretch, pauses)) for stretch in self._stretches]
            is_uneven = max(paces_ms) > UNEVEN_RATIO * min(paces_ms) and max(paces_ms) > pace.step_ms / UNEVEN_RATIO
            left_ms = SCAN_OVERRUN * scan_ms - spent_ms if parts < USUAL_PARTS else 0.0
            if is_uneven:
                left_ms = max(left_ms, self._spare_ms())
            if 2 * spent_ms > left_ms or 3 * parts * length > self._stream.order.batches:
                return

    def _scan_until(self, end_share: float, pace: Pace, goes_on: Callable[[], bool]) -> list[Stretch]:
        spare_ms = self._spare_ms(end_share)
        return self._scan_on(pace, min(MOST_SCANNED_BATCHES, spare_ms / pace.loader_ms), spare_ms, goes_on)

    def _scan_on(self, pace: Pace, pulls: float, scan_ms: float, goes_on: Callable[[], bool]) -> list[Stretch]:
        end_ms = self._clock.now_ms() + scan_ms
        if pulls <= 0 or not goes_on():
            return []
        return scan(self._stream, pace, math.ceil(pulls), lambda: self._clock.now_ms() < end_ms and goes_on())
