"""Times real training. Its consumer gets each batch once, in the loader's own order, and its epochs end."""

import socket
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Generator
from dataclasses import dataclass, replace
from itertools import count
from statistics import fmean
from typing import Any, NamedTuple, TypeVar

from audiobench.analysis.analysis import Analysis
from audiobench.analysis.contention import SLOWED_SHARE
from audiobench.debug import log
from audiobench.distributed.group import RankGroup
from audiobench.host.resources import affinity
from audiobench.loader.feed import Feed
from audiobench.nested import outer_bytes
from audiobench.result.timings import BatchFacts, Block, Drawn, Epoch, RankTimings, ReadAhead, Timings
from audiobench.timing.board import Board, Work
from audiobench.timing.clock import Clock
from audiobench.timing.copies import on_gpu, unpinned_bytes
from audiobench.timing.course import (
    LAST_LOOK,
    SETTLING_SHARE,
    Move,
    Recent,
    Seen,
    due_look,
    is_clear,
    next_move,
    steps_of_a_block,
)
from audiobench.timing.recorder import EMPTY_BLOCK, EMPTY_SERIES, Recorder, Recording
from audiobench.timing.stream import BatchStream

T = TypeVar("T")
Steps = Generator[None, None, T]  # yields once for each step that is to be taken


GROWTH_RATIO = 4  # of the steps from one untimed block to the next
RECENT_BLOCKS = 8  # that set the pace. What a single one held must not decide which steps are timed next
MOST_BLOCKS = 64  # that are kept of a run that is watched to its end, evenly spread
WAITING_SHARE = 0.05  # of a block: with more waiting, the loader's workers deliver in rounds
NOTABLE_CPU_SHARE = 0.03  # of the time: if workers cannot take more from the step, it is not worth timing alone
ALL_ALONE_SHARE = 0.35  # of the time so far, beyond which the step is not timed alone
SATURATED_SHARE = 0.85  # of the workers' time: when they are busier, the queue is not full in training


class _Totals(NamedTuple):
    """The host's figures for some steps."""

    steps: int
    training_ms: float
    restarting_ms: float
    wait_ms: float
    making_ms: float
    contention_ms: float  # the most that is plausible


@dataclass
class UnreadBlock:
    """A block whose marks have not been read."""

    block: Block
    together: Recording
    alone: Recording | None = None


class TrainingEngine(ABC):
    """Records every wait and step, in blocks. After some it times the step alone, in its subclass's way.

    Its methods that take steps are generators. Whoever owns the loop resumes them with the next batch in hand.
    """

    def __init__(self, feed: Feed, seconds: float, stream: BatchStream, clock: Clock, group: RankGroup) -> None:
        self.feed = feed
        self.clock = clock
        self.group = group
        self.stream = stream
        self.budget_ms = 1e3 * seconds
        self.recorder = Recorder(clock)
        self.read_ahead = feed.read_ahead or ReadAhead(0, 0, "probed")
        self.board: Board | None = None  # on which a DataLoader's workers note their pace
        self.look = LAST_LOOK
        self.so_far: Timings | None = None  # of all ranks
        self._start_ms = clock.now_ms()
        self._first_batch_ms = 0.0
        self._first_step_ms = 0.0
        self._position = 0
        self._epoch_lengths: list[int] = []
        self._restarts_ms: list[float] = []
        self._restarting_ms = 0.0
        self._waited_ms = 0.0
        self._expected_wait_ms = 0.0  # of a step, until a block has shown it
        self._stepped_ms = 0.0  # the time of training, at the last block's end
        self._alone_ms = 0.0
        self._batch: Any = None
        self._loads_on_device = False
        self._unpinned_bytes = 0
        self._totals: deque[_Totals] = deque(maxlen=RECENT_BLOCKS)
        self._blocks: list[Block] = []
        self._unread: list[UnreadBlock] = []

    # What differs with the owner of the loop.

    @abstractmethod
    def _is_worth_timing_alone(self, recent: Recent) -> bool:
        """Tell whether the step can be timed alone, in a time that the budget allows."""

    @abstractmethod
    def _time_alone(self, recent: Recent) -> Steps[Recording | None]:
        """Take some steps while the loader is idle."""

    @abstractmethod
    def _settle(self, recent: Recent, block_steps: int) -> Steps[None]:
        """Take steps that do not count, since a pause has changed the depth of the queue."""

    def _sample(self) -> BatchFacts:
        """Describe the batch in hand."""
        weights = self.feed.weigh_copy and self.feed.weigh_copy(self._batch)
        return BatchFacts(outer_bytes(self._batch), *(weights or (None, None)))

    def _on_block(self, recent: Recent, block_steps: int) -> None:  # noqa: B027
        """Take note that a block has ended."""

    def _note_memory(self, batch: Any) -> None:
        """Note where a batch lies when the loader gives it."""
        self._loads_on_device = self._loads_on_device or on_gpu(batch)
        if self.clock.device != "cpu":
            self._unpinned_bytes = unpinned_bytes(batch)

    # Waits and restarts.

    def _note_wait(self, wait_ms: float) -> None:
        self._position += 1
        self._waited_ms += wait_ms

    def _note_restart(self, restart_ms: float, wait_ms: float) -> None:
        """Note an epoch's first batch. What any round of the workers waits is no part of the restart's own cost."""
        steps = sum(totals.steps for totals in self._totals)
        mean_ms = sum(totals.wait_ms for totals in self._totals) / steps if steps else self._expected_wait_ms
        usual_ms = min(wait_ms, max(1, self.read_ahead.burst) * mean_ms)
        self.recorder.note_restart(usual_ms)
        self._restarting_ms += restart_ms - usual_ms
        if not self.feed.is_sample:
            self._restarts_ms.append(restart_ms)
            self._epoch_lengths.append(self._position)
        self._position = 0
        self._note_wait(usual_ms)
        self.clock.find_children()

    # The course of the measurement.

    def _train(self) -> Steps[Recent]:
        """Make the moves that `next_move` chooses, until the answer is in."""
        recent = yield from self._warm_up()
        warm_share = self._spent_share()
        looks = 0
        move: Move = "block"
        while move != "stop":
            if move == "block":
                steps = steps_of_a_block(recent, self.budget_ms)
                recorded, recent = yield from self._time_block(steps)
                self._keep(recorded)
                self._on_block(recent, steps)
                seen = self.group.gather(self._seen(recent, warm_share, looks))[0]
            elif move == "look":
                timings = self._gather_so_far()
                if due_look(seen) == looks < LAST_LOOK and is_clear(Analysis(replace(timings, look=looks))):
                    seen = replace(seen, is_clear=True)
                    self.look = looks
                looks += 1
            elif move == "step alone":
                start_ms = self.recorder.training_ms()
                recorded.alone = yield from self._time_alone(recent)
                self._alone_ms += self.recorder.training_ms() - start_ms
            else:
                yield from self._settle(recent, steps)
            move = next_move(move, seen)
        log.debug("training stops: %s", seen)
        return recent

    def _spent_share(self) -> float:
        return (self.recorder.training_ms() + self._restarting_ms) / self.budget_ms

    def _seen(self, recent: Recent, warm_share: float, looks: int) -> Seen:
        blocks = [*self._blocks, *(unread.block for unread in self._unread)]
        spent_share = self._spent_share()
        epoch_end_share = None
        if self.feed.epoch_batches and not self.feed.is_sample and self._position <= self.feed.epoch_batches:
            epoch_end_share = spent_share * (1 + (self.feed.epoch_batches - self._position) / self.stream.pulls)
        return Seen(
            spent_share=spent_share,
            warm_share=warm_share,
            looks=looks,
            blocks=len(blocks),
            second_epoch_blocks=sum(block.epoch > 0 for block in blocks) if self._epoch_lengths else None,
            epoch_end_share=epoch_end_share,
            wants_step_alone=recent.may_contend and not recent.is_often_alone and self._is_worth_timing_alone(recent),
        )

    def _watch(self) -> Steps[None]:
        """Go on for ever, and leave the loader alone."""
        recent = yield from self._warm_up()
        stride = 1
        for number in count():
            recorded, recent = yield from self._time_block(steps_of_a_block(recent, self.budget_ms))
            if number % stride == 0:
                self._keep(recorded)
            if len(self._blocks) >= MOST_BLOCKS:
                self._blocks = self._blocks[::2]
                stride *= 2

    def _warm_up(self) -> Steps[Recent]:
        self.clock.find_children()
        _, recent = yield from self._time_block(2)
        self._totals.clear()  # the first steps may have been slow
        steps = min(recent.capacity + recent.burst, int(SETTLING_SHARE * self.budget_ms / recent.period_ms))
        if steps:
            _, recent = yield from self._time_block(steps)
        # Or they may only have been queued on a device, and a block sized by them would last for minutes.
        while (steps := GROWTH_RATIO * max(2, steps)) < steps_of_a_block(recent, self.budget_ms) / 2:
            _, recent = yield from self._time_block(steps)
        return recent

    def _time_block(self, steps: int) -> Steps[tuple[UnreadBlock, Recent]]:
        block = replace(
            EMPTY_BLOCK,
            batches=[self._sample()],
            position=self._position + steps // 2,
            epoch=len(self._epoch_lengths),
        )
        before = self._work()
        start_ms = self.recorder.training_ms()
        waited_ms = self._waited_ms
        restarting_ms = self._restarting_ms
        together = yield from self._record(steps)
        after = self._work()

        making_ms = None
        if after.batches > before.batches and self.read_ahead.burst:
            making_ms = (after.making_ms - before.making_ms) / (after.batches - before.batches) / self.read_ahead.burst
        usage = together.usage
        wait_ms = self._waited_ms - waited_ms
        exposed_ms = usage.queued_ms + usage.background_cpu_ms + SLOWED_SHARE * usage.thread_cpu_ms
        totals = _Totals(
            steps=steps,
            training_ms=self.recorder.training_ms() - start_ms,
            restarting_ms=self._restarting_ms - restarting_ms,
            wait_ms=wait_ms,
            making_ms=steps * making_ms if making_ms else wait_ms,
            contention_ms=min(usage.children_cpu_ms or usage.background_cpu_ms, exposed_ms),
        )
        self._totals.append(totals)
        self._stepped_ms = self.recorder.training_ms()
        recent = self._recent(block.batches[0].size_bytes, has_unseen_workers=making_ms is None)
        return UnreadBlock(replace(block, making_ms=making_ms), together), recent

    def _work(self) -> Work:
        return self.board.work() if self.board else Work(False, 0, 0.0)

    def _recent(self, batch_bytes: int, *, has_unseen_workers: bool) -> Recent:
        totals = _Totals(*map(sum, zip(*self._totals, strict=True)))
        stepping_ms = totals.training_ms - totals.wait_ms
        own = Recent(
            period_ms=max(1e-3, (totals.training_ms + totals.restarting_ms) / totals.steps),
            wait_ms=totals.wait_ms / totals.steps,
            step_ms=max(1e-3, stepping_ms / totals.steps),
            batch_bytes=batch_bytes,
            burst=self.read_ahead.burst,
            capacity=self.read_ahead.capacity,
            may_have_queue=self.read_ahead.capacity > 0 or not self.feed.read_ahead,
            is_waiting=totals.wait_ms > WAITING_SHARE * totals.training_ms,
            is_saturated=totals.making_ms > SATURATED_SHARE * totals.training_ms,
            may_contend=self._loads_on_device or totals.contention_ms > NOTABLE_CPU_SHARE * totals.training_ms,
            has_unseen_workers=has_unseen_workers,
            is_often_alone=self._alone_ms > ALL_ALONE_SHARE * self.recorder.training_ms(),
        )
        return Recent(*map(max, zip(*self.group.gather(own), strict=True)))

    def _record(self, steps: int) -> Steps[Recording]:
        self.recorder.start(self.stream.pulls)
        for _ in range(steps):
            yield
        return self.recorder.stop()

    # The record.

    def _keep(self, recorded: UnreadBlock) -> None:
        """The device has long passed the marks of earlier blocks, so reading those does not wait for it."""
        self._read_marks()
        self._unread.append(recorded)

    def _read_marks(self) -> None:
        while self._unread:
            recorded = self._unread.pop(0)
            alone = recorded.alone.series(self.clock) if recorded.alone else EMPTY_SERIES
            block = replace(recorded.block, together=recorded.together.series(self.clock), model=alone)
            self._blocks.append(replace(block, batches=recorded.together.weighed_batches() or block.batches))

    def _gather_so_far(self) -> Timings:
        last = self._unread[-1:]
        self.so_far = replace(self.timings(self.group.gather(self.own_timings())), interrupted=True)
        if last:  # it may yet get its steps alone
            self._blocks.pop()
            self._unread = last
        return self.so_far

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
            first_step_ms=self._first_step_ms,
            restart_ms=list(self._restarts_ms),
            pulls=self.stream.pulls,
            pauses_ms=list(pauses.values()),
            pause_pulls=list(pauses),
            pause_gaps=self.stream.gaps_between(list(pauses), self.read_ahead.burst),
            loads_on_device=self._loads_on_device,
            blocks=list(self._blocks),
            epoch=self._epoch(),
            holds_slow_steps=True,
            unpinned_bytes=self._unpinned_bytes,
        )

    def timings(self, ranks: list[RankTimings]) -> Timings:
        """Put the ranks' records together."""
        return Timings(ranks, self.look, self.budget_ms / 1e3, self.elapsed_ms() / 1e3)

    def elapsed_ms(self) -> float:
        """Give all the time since the start, whatever was done in it."""
        return self.clock.now_ms() - self._start_ms

    def waiting_share(self) -> float:
        """Give the share of training so far that this rank waited, by the host's clock."""
        return self._waited_ms / max(1e-9, self._stepped_ms)

    def _epoch(self) -> Epoch:
        """An epoch that was seen to end is surer than the loader's len(), since the consumer may leave it early."""
        feed = self.feed
        batches = round(fmean(self._epoch_lengths)) if self._epoch_lengths else feed.epoch_batches
        if feed.distinct_batches:  # they lie all over the corpus, and make up no part of an epoch
            seen = min(self.stream.pulls, feed.distinct_batches, batches or feed.distinct_batches)
            return Epoch(batches, seen, "sample", feed.counts_restarts, feed.keeps_workers, trained=0)
        trained = batches if self._epoch_lengths else self._position
        assert trained is not None
        trained = min(trained, batches or trained)
        drawn: Drawn = "sample" if feed.is_shuffled else "start"
        return Epoch(batches, trained, drawn, feed.counts_restarts, feed.keeps_workers, trained=trained)
