"""Training whose loop is a script's own. Nothing is pulled ahead, which would move its sampler and random state."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from audiobench.distributed.group import RankGroup
from audiobench.loader.feed import Feed
from audiobench.nested import outer_bytes
from audiobench.result.timings import BatchFacts, RankTimings
from audiobench.timing.board import Board
from audiobench.timing.clock import Clock
from audiobench.timing.course import ALONE_SHARE, Recent
from audiobench.timing.recorder import Activity, Recording
from audiobench.timing.stream import BatchStream
from audiobench.timing.training import Steps, TrainingEngine

T = TypeVar("T")

ALONE_STEPS = 4  # taken from a queue that is full in training
QUIET_MS = 5.0  # between looks at the workers
HOLD_SECONDS = 60.0  # after which the workers go on by themselves, should a step never end
STRANDED_SECONDS = 0.25  # and after which they do if the script waits for a batch


def await_full_queue(board: Board, clock: Clock, look_ms: float, most_ms: float) -> bool:
    """Wait until two looks in a row find no worker busy. Tell whether they did in time."""
    deadline_ms = clock.now_ms() + most_ms
    quiet_looks = 0
    while quiet_looks < 2 and clock.now_ms() < deadline_ms:
        clock.sleep(look_ms)
        quiet_looks = 0 if board.work().is_busy else quiet_looks + 1
    return quiet_looks == 2


class ScriptedTraining(TrainingEngine):
    """Times the step alone by holding the workers, and stepping on what they have queued.

    The script makes each iterator through `start_epoch` and takes each batch through `pull`, until it `is_done`.
    If it `only_watches`, it holds no worker, waits for no other rank, and is never done.
    """

    board: Board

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
        super().__init__(feed, seconds, BatchStream(feed.batches, clock), clock, group)
        self.stream.note_epoch(position)
        self.is_done = False
        self.board = board
        self.complete: Callable[[RankTimings], RankTimings] = lambda rank: rank  # adds what others saw of the script
        self._first_batch_ms = first_batch_ms
        self._position = position
        self._restart_ms = 0.0  # of the restart that is under way
        self._is_restarting = False
        self._is_holding = False
        self._course = self._watch() if only_watches else self._train()

    # What the script does.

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
            self.board.hold(STRANDED_SECONDS)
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
            self.board.hold(HOLD_SECONDS)
        self.step_on(batch, wait_ms)
        return batch

    def step_on(self, batch: Any, wait_ms: float) -> None:
        """Note that a step begins, after so long a wait. `pull` calls it."""
        if self._is_restarting:  # an iterator that was made and never used, as some frameworks make one, is no epoch
            self.stream.note_epoch(0)
            self._note_restart(self._restart_ms + wait_ms, wait_ms)
            self._restart_ms = 0.0
            self._is_restarting = False
        else:
            self._note_wait(wait_ms)
        self.stream.waits_ms.append(wait_ms)
        self._batch = batch
        try:
            next(self._course)
        except StopIteration:
            self.is_done = True
        finally:
            self._batch = None
        self.recorder.begin_iteration(outer_bytes(batch))

    def turn_to(self, activity: Activity) -> None:
        """Note what the script does from now on."""
        if activity == "aside":
            self._release_workers()
        self.recorder.turn_to(activity)

    @contextmanager
    def doing(self, activity: Activity) -> Iterator[None]:
        """Note what the script does meanwhile."""
        before = self.recorder.activity
        self.turn_to(activity)
        try:
            yield
        finally:
            self.recorder.turn_to(before)

    def own_timings(self) -> RankTimings:
        return self.complete(super().own_timings())

    def _sample(self) -> BatchFacts:
        self._note_memory(self._batch)
        return super()._sample()

    # The step alone.

    def _is_worth_timing_alone(self, recent: Recent) -> bool:
        fits = self._steps_alone(recent) * recent.period_ms <= ALONE_SHARE * self.budget_ms
        return fits and not recent.has_unseen_workers

    def _steps_alone(self, recent: Recent) -> int:
        """The queue is left as it is in training: empty if the workers are saturated, and otherwise filled again."""
        return recent.capacity if recent.is_saturated else min(recent.capacity, ALONE_STEPS)

    def _time_alone(self, recent: Recent) -> Steps[Recording | None]:
        is_full = self._await_full_queue()
        self.board.hold(HOLD_SECONDS if is_full else 0)
        self._is_holding = is_full
        self.group.gather(None)
        alone = yield from self._record(self._steps_alone(recent))
        was_held = self._is_holding and max(self.stream.waits_ms[alone.first_pull :]) < 1e3 * STRANDED_SECONDS
        self._release_workers()
        if not recent.is_saturated:
            self._await_full_queue()
        return alone if all(self.group.gather(was_held)) else None

    def _settle(self, recent: Recent, block_steps: int) -> Steps[None]:
        if not (recent.is_saturated or recent.is_waiting):
            return
        first_round = recent.burst + 1
        self.stream.unsteady.update(range(self.stream.pulls, self.stream.pulls + first_round))
        for _ in range(first_round if recent.is_saturated else max(first_round, block_steps)):
            yield

    def _await_full_queue(self) -> bool:
        return await_full_queue(self.board, self.clock, QUIET_MS, ALONE_SHARE * self.budget_ms)

    def _release_workers(self) -> None:
        if self._is_holding:
            self._is_holding = False
            self.board.hold(0)
