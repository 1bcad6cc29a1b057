"""Times real training. Its consumer gets each batch once, in the loader's own order, and its epochs end."""

import math
import socket
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import count
from statistics import fmean
from typing import Any, NamedTuple, TypeVar

from audiobench.analysis.analysis import Analysis
from audiobench.analysis.contention import SLOWED_SHARE
from audiobench.analysis.stall import LOOK_ALPHAS, MIN_BLOCKS, STALL_LIMIT
from audiobench.distributed.group import RankGroup
from audiobench.host.resources import affinity
from audiobench.loader.feed import Feed
from audiobench.nested import outer_bytes
from audiobench.result.timings import Block, Drawn, Epoch, RankTimings, ReadAhead, Replayed, Timings
from audiobench.timing.board import Board
from audiobench.timing.clock import Clock
from audiobench.timing.recorder import EMPTY_SERIES, Activity, Recorder, Recording
from audiobench.timing.replay import on_gpu
from audiobench.timing.stream import Stream

T = TypeVar("T")
Steps = Generator[None, None, T]  # yields once for each step that is to be taken

LAST_LOOK = len(LOOK_ALPHAS) - 1
# Shares of the budget:
LOOKS = (0.12, 0.35, 0.66)  # the last ends the training, which leaves the rest to the loader alone
BLOCK_SHARE = 0.02
SETTLING_SHARE = 0.04  # the most that is given to emptying the queue that filled during the first steps
HOLD_SHARE = 0.12  # the most that one hold may take
SECOND_EPOCH_END = 1.25  # by when a second epoch that began within the budget has been seen for long enough

CLEAR_WIDTH = 0.06  # an early look ends the training only if the interval is this narrow, or far above the mark
MOST_BLOCK_STEPS = 1000
RECENT_BLOCKS = 8  # that set the pace. What a single one held must not decide which steps are timed next
MOST_BLOCKS = 64  # that are kept of a run that is watched to its end, evenly spread
WAITING_SHARE = 0.05  # of a block: with more waiting, the loader's workers deliver in rounds
NOTABLE_CPU_SHARE = 0.03  # of a step: workers that cannot slow it by more are not worth holding
HOLDING_SHARE = 0.35  # of the time so far, beyond which a hold is skipped
SATURATED_SHARE = 0.85  # of the workers' time: when they are busier, the queue is not full in training
ALONE_STEPS = 4  # taken from a queue that is full in training
QUIET_MS = 5.0  # between looks at the workers; two looks that find none busy mean that the queue is full
HOLD_SECONDS = 60.0  # after which the workers go on by themselves, should a step never end
STRANDED_SECONDS = 0.25  # and after which they do if the consumer waits for a batch


class _Totals(NamedTuple):
    """The host's figures for some steps."""

    steps: int
    training_ms: float
    wait_ms: float
    making_ms: float
    contention_ms: float  # the most that is plausible


class _Pace(NamedTuple):
    """What recent blocks showed. For each field, the largest of all ranks' suits them all."""

    period_ms: float
    is_waiting: bool
    is_saturated: bool
    may_contend: bool
    cannot_hold: bool


@dataclass
class _Recorded:
    """A block whose marks have not been read."""

    block: Block
    together: Recording
    alone: Recording | None = None


class Training:
    """Records every wait and step, in blocks. After some it holds the workers, to time the step alone.

    Its consumer makes each iterator through `start_epoch` and takes each batch through `pull`, until it `is_done`.
    If it `only_watches`, it holds no worker, waits for no other rank, and is never done.
    """

    def __init__(
        self,
        feed: Feed,
        seconds: float,
        clock: Clock,
        group: RankGroup,
        board: Board,
        *,
        only_watches: bool = False,
        position: int = 0,
        first_batch_ms: float = 0.0,
    ) -> None:
        self.feed = feed
        self.clock = clock
        self.group = group
        self.budget_ms = 1e3 * seconds
        self.recorder = Recorder(clock)
        self.stream = Stream(feed.batches, clock)
        self.stream.note_epoch(position)
        self.read_ahead = feed.read_ahead or ReadAhead(0, 0, "probed")
        self.is_done = False
        self.look = LAST_LOOK
        self.so_far: Timings | None = None  # of all ranks, at the last look
        self._board = board
        self._only_watches = only_watches
        self._first_batch_ms = first_batch_ms
        self._start_ms = clock.now_ms()
        self._position = position
        self._epoch_lengths: list[int] = []
        self._restarts_ms: list[float] = []
        self._restart_ms = 0.0  # of the restart that is under way
        self._is_restarting = False
        self._is_holding = False
        self._holding_ms = 0.0
        self._batch: Any = None
        self._loads_on_device = False
        self._recent: deque[_Totals] = deque(maxlen=RECENT_BLOCKS)
        self._blocks: list[Block] = []
        self._unread: list[_Recorded] = []
        self._course = self._follow_course()

    # What the consumer does.

    def start_epoch(self, open_batches: Callable[[], T], between_ms: float = 0.0, preparing_ms: float = 0.0) -> T:
        """Call `open_batches`. `between_ms` of the last step lay between epochs, and `preparing_ms` was for data."""
        self.recorder.leave_out(between_ms)
        self._restart_ms += preparing_ms
        self._is_restarting = True
        start_ms = self.clock.now_ms()
        with self.doing("aside"):
            batches = open_batches()
        self._restart_ms += self.clock.now_ms() - start_ms
        return batches

    def pull(self, next_batch: Callable[[], T]) -> T:
        """Call `next_batch`, which may end the epoch with StopIteration."""
        self.turn_to("aside" if self._is_restarting else "wait")
        if self._is_holding:
            self._board.hold(STRANDED_SECONDS)
        start_ms = self.clock.now_ms()
        try:
            batch = next_batch()
        except StopIteration:
            self._restart_ms += self.clock.now_ms() - start_ms
            self.recorder.set_aside()
            self._release_workers()
            self.turn_to("step")
            raise
        wait_ms = self.clock.now_ms() - start_ms
        if self._is_holding:
            self._board.hold(HOLD_SECONDS)
        if self._is_restarting:
            self._end_restart(wait_ms)
        self.step_on(batch, wait_ms)
        return batch

    def step_on(self, batch: Any, wait_ms: float) -> None:
        """Note that a step begins, after so long a wait. `pull` calls it."""
        self.stream.waits_ms.append(wait_ms)
        self._position += 1
        self._batch = batch
        try:
            next(self._course)
        except StopIteration:
            self.is_done = True
        finally:
            self._batch = None
        self.recorder.begin_iteration(outer_bytes(batch))

    def turn_to(self, activity: Activity) -> None:
        """Note what the consumer does from now on."""
        if activity == "aside":
            self._release_workers()
        self.recorder.turn_to(activity)

    @contextmanager
    def doing(self, activity: Activity) -> Iterator[None]:
        """Note what the consumer does meanwhile."""
        before = self.recorder.activity
        self.turn_to(activity)
        try:
            yield
        finally:
            self.recorder.turn_to(before)

    def _end_restart(self, wait_ms: float) -> None:
        """An iterator that was made and never used, as some frameworks make one, is no epoch."""
        self._restarts_ms.append(self._restart_ms + wait_ms)
        self._epoch_lengths.append(self._position)
        self._restart_ms = 0.0
        self._position = 0
        self._is_restarting = False
        self.stream.note_epoch(0)
        self.clock.find_children()

    # The course of the measurement.

    def _follow_course(self) -> Steps[None]:
        self.clock.find_children()
        _, pace = yield from self._time_block(2)
        self._recent.clear()  # the first steps may have been slow
        ahead = self.read_ahead
        settling_steps = min(ahead.capacity + ahead.burst, int(SETTLING_SHARE * self.budget_ms / pace.period_ms))
        if settling_steps:
            _, pace = yield from self._time_block(settling_steps)
        stride = 1
        for number in count():
            steps = max(2, min(MOST_BLOCK_STEPS, round(BLOCK_SHARE * self.budget_ms / pace.period_ms)))
            if pace.is_waiting and ahead.burst:
                steps = ahead.burst * math.ceil(steps / ahead.burst)
            recorded, pace = yield from self._time_block(steps)
            self._read_marks()
            if number % stride == 0:
                self._unread.append(recorded)
            if self._only_watches:
                if len(self._blocks) >= MOST_BLOCKS:
                    self._blocks = self._blocks[::2]
                    stride *= 2
                continue
            has_looked = self._look_if_due()
            if has_looked and self.is_done:
                return
            if self._is_worth_holding(pace):
                recorded.alone = yield from self._time_alone(pace)
            elif not has_looked:
                continue
            if pace.is_saturated or pace.is_waiting:  # the pause has changed the depth of the queue
                yield from self._settle(ahead.burst + 1 if pace.is_saturated else max(ahead.burst + 1, steps))

    def _time_block(self, steps: int) -> Steps[tuple[_Recorded, _Pace]]:
        self._loads_on_device = self._loads_on_device or on_gpu(self._batch)
        weights = self.feed.weigh_copy and self.feed.weigh_copy(self._batch)
        sample = Replayed(outer_bytes(self._batch), *(weights or (None, None)))
        epoch = len(self._epoch_lengths)
        position = self._position + steps // 2
        before = self._board.work()
        start_ms = self.recorder.training_ms()
        together = yield from self._record(steps)
        after = self._board.work()

        making_ms = None
        if after.batches > before.batches and self.read_ahead.burst:
            making_ms = (after.making_ms - before.making_ms) / (after.batches - before.batches) / self.read_ahead.burst
        usage = together.usage
        wait_ms = sum(self.stream.waits_ms[-steps:])
        exposed_ms = usage.queued_ms + usage.background_cpu_ms + SLOWED_SHARE * usage.thread_cpu_ms
        totals = _Totals(
            steps=steps,
            training_ms=self.recorder.training_ms() - start_ms,
            wait_ms=wait_ms,
            making_ms=steps * making_ms if making_ms else wait_ms,
            contention_ms=min(usage.children_cpu_ms, exposed_ms),
        )
        self._recent.append(totals)
        recent = _Totals(*map(sum, zip(*self._recent, strict=True)))
        pace = _Pace(
            period_ms=max(1e-3, recent.training_ms / recent.steps),
            is_waiting=recent.wait_ms > WAITING_SHARE * recent.training_ms,
            is_saturated=recent.making_ms > SATURATED_SHARE * recent.training_ms,
            may_contend=recent.contention_ms > NOTABLE_CPU_SHARE * (recent.training_ms - recent.wait_ms),
            cannot_hold=making_ms is None or self._holding_ms > HOLDING_SHARE * self.recorder.training_ms(),
        )
        block = Block([sample], EMPTY_SERIES, EMPTY_SERIES, EMPTY_SERIES, position=position)
        block = replace(block, is_replayed=False, epoch=epoch, making_ms=making_ms)
        return _Recorded(block, together), _Pace(*map(max, zip(*self.group.gather(pace), strict=True)))

    def _record(self, steps: int) -> Steps[Recording]:
        self.recorder.start(self.stream.pulls)
        for _ in range(steps):
            yield
        return self.recorder.stop()

    def _settle(self, steps: int) -> Steps[None]:
        self.stream.unsteady.update(range(self.stream.pulls, self.stream.pulls + self.read_ahead.burst + 1))
        for _ in range(steps):
            yield

    def _is_worth_holding(self, pace: _Pace) -> bool:
        fits = self._steps_alone(pace) * pace.period_ms <= HOLD_SHARE * self.budget_ms
        return pace.may_contend and fits and not pace.cannot_hold

    def _steps_alone(self, pace: _Pace) -> int:
        """The queue is left as it is in training: empty if the workers are saturated, and otherwise filled again."""
        capacity = self.read_ahead.capacity
        return capacity if pace.is_saturated else min(capacity, ALONE_STEPS)

    def _time_alone(self, pace: _Pace) -> Steps[Recording | None]:
        """Let the queue fill, and then take steps from it while the workers are held."""
        start_ms = self.recorder.training_ms()
        is_full = self._await_full_queue()
        self._board.hold(HOLD_SECONDS if is_full else 0)
        self._is_holding = is_full
        self.group.gather(None)
        alone = yield from self._record(self._steps_alone(pace))
        was_held = self._is_holding and max(self.stream.waits_ms[alone.first_pull :]) < 1e3 * STRANDED_SECONDS
        self._release_workers()
        if not pace.is_saturated:
            self._await_full_queue()
        self._holding_ms += self.recorder.training_ms() - start_ms
        return alone if all(self.group.gather(was_held)) else None

    def _await_full_queue(self) -> bool:
        deadline_ms = self.clock.now_ms() + HOLD_SHARE * self.budget_ms
        quiet_looks = 0
        while quiet_looks < 2 and self.clock.now_ms() < deadline_ms:
            self.clock.sleep(QUIET_MS)
            quiet_looks = 0 if self._board.work().is_busy else quiet_looks + 1
        return quiet_looks == 2

    def _release_workers(self) -> None:
        if self._is_holding:
            self._is_holding = False
            self._board.hold(0)

    def _look_if_due(self) -> bool:
        """Look at the answer so far, if it is time to by the first rank's clock, and decide whether it is in."""
        looks = self.so_far.look + 1 if self.so_far else 0
        spent_share = (self.recorder.training_ms() + sum(self._restarts_ms)) / self.budget_ms
        has_blocks = len(self._blocks) + len(self._unread) >= MIN_BLOCKS
        is_due = has_blocks and spent_share >= LOOKS[looks] and not self._awaits_second_epoch(spent_share)
        is_due, is_last = self.group.gather((is_due, spent_share >= LOOKS[-1]))[0]
        if not is_due:
            return False
        self.look = LAST_LOOK if is_last else looks
        self.so_far = replace(self.timings(self.group.gather(self.own_timings())), interrupted=True)
        self.is_done = is_last or _is_clear(Analysis(self.so_far))
        if not self.is_done:
            self.look = LAST_LOOK
        return True

    def _awaits_second_epoch(self, spent_share: float) -> bool:
        """If the first epoch ends within the budget, what follows it is seen too."""
        if self._epoch_lengths:
            later_blocks = sum(block.epoch > 0 for block in [*self._blocks, *(last.block for last in self._unread)])
            return later_blocks < MIN_BLOCKS and spent_share < SECOND_EPOCH_END
        if not self.feed.epoch_batches or spent_share >= SECOND_EPOCH_END:
            return False
        steps_left = self.feed.epoch_batches - self._position
        return steps_left >= 0 and spent_share * (1 + steps_left / self.stream.pulls) <= 1 + SETTLING_SHARE

    # The record.

    def _read_marks(self) -> None:
        while self._unread:
            recorded = self._unread.pop(0)
            alone = recorded.alone.series(self.clock) if recorded.alone else EMPTY_SERIES
            self._blocks.append(replace(recorded.block, together=recorded.together.series(self.clock), model=alone))

    def own_timings(self) -> RankTimings:
        """Give all that this rank has timed. It waits for the device."""
        self._read_marks()
        periods_ms = [ms for block in self._blocks for ms in block.together.period_ms]
        waits_ms = [ms for block in self._blocks for ms in block.together.wait_ms]
        step_ms = (sum(periods_ms) - sum(waits_ms)) / max(1, len(periods_ms))
        pauses = self.stream.pauses(self.read_ahead.burst, step_ms)
        return RankTimings(
            rank=self.group.rank,
            host=socket.gethostname(),
            device=self.clock.device,
            gpu=self.clock.gpu,
            cores=self.group.budget().cores,
            visible_cores=len(affinity()),
            neighbours=self.group.neighbours(),
            read_ahead=self.read_ahead,
            first_batch_ms=self._first_batch_ms,
            first_step_ms=0.0,
            restart_ms=list(self._restarts_ms),
            pulls=self.stream.pulls,
            pauses_ms=list(pauses.values()),
            pause_pulls=list(pauses),
            pause_gaps=self.stream.gaps_between(list(pauses), self.read_ahead.burst),
            loads_on_device=self._loads_on_device,
            blocks=list(self._blocks),
            epoch=self._epoch(),
            holds_slow_steps=True,
        )

    def timings(self, ranks: list[RankTimings]) -> Timings:
        """Put the ranks' records together."""
        return Timings(ranks, self.look, self.budget_ms / 1e3, self.elapsed_ms() / 1e3)

    def elapsed_ms(self) -> float:
        """Give all the time since the start, whatever was done in it."""
        return self.clock.now_ms() - self._start_ms

    def _epoch(self) -> Epoch:
        """An epoch that was seen to end is surer than the loader's len(), since the consumer may leave it early."""
        feed = self.feed
        batches = round(fmean(self._epoch_lengths)) if self._epoch_lengths else feed.epoch_batches
        trained = batches if self._epoch_lengths else self._position
        assert trained is not None
        trained = min(trained, batches or trained)
        drawn: Drawn = "sample" if feed.is_shuffled else "start"
        return Epoch(batches, trained, drawn, feed.counts_restarts, feed.keeps_workers, trained=trained)


def _is_clear(analysis: Analysis) -> bool:
    """Whether a long first wait comes again is left to the loader alone, which gets further in the same time."""
    low, high = analysis.stall.interval
    keeps_up = analysis.epoch.interval[1] - analysis.epoch.doubts.get("first_wait", 0.0) < STALL_LIMIT
    is_narrow = high - low <= max(CLEAR_WIDTH, (low - STALL_LIMIT) / 2)
    return is_narrow and (keeps_up or analysis.verdict == "data_bound")
