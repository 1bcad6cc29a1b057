"""Training whose loop is audiobench's own. It times the step alone on batches that it has pulled ahead."""

import math
from collections import Counter, deque
from collections.abc import Callable
from contextlib import closing
from typing import Any, TypeVar, cast

from audiobench.distributed.group import RankGroup
from audiobench.loader.feed import Feed
from audiobench.nested import arrays_in, outer_bytes
from audiobench.result.timings import BatchFacts, RankTimings, Timings
from audiobench.timing import copies
from audiobench.timing.clock import Clock
from audiobench.timing.course import ALONE_SHARE, BLOCK_SHARE, Recent
from audiobench.timing.loading import await_idle_loader
from audiobench.timing.recorder import Recording, Weight
from audiobench.timing.stream import BatchStream
from audiobench.timing.training import Steps, TrainingEngine

T = TypeVar("T")

MOST_ALONE_STEPS = 32
MOST_AHEAD_BYTES = 512 * 2**20
SETTLED_SHARE = 0.5  # of the usual wait: once steps wait as much again, the queue is back at its depth
SETTLING_PARTS = 4  # of a block, after each of which the ranks look whether it is


class Loop(TrainingEngine):
    """Steps on each batch of `feed` once, in order, and starts a new epoch whenever one ends.

    It takes its first step when it is made. `find_clock` is asked again after that, since a step may start CUDA.
    """

    def __init__(
        self,
        feed: Feed,
        step: Callable[[Any], object],
        seconds: float,
        find_clock: Callable[[], Clock],
        group: RankGroup,
    ) -> None:
        clock = find_clock()
        stream = BatchStream(feed.batches, clock)
        try:
            batch = stream.pull()
            loaded = [array for _, array in arrays_in(batch)]  # now, since the batch may be moved in place
            batch = feed.on_device(batch)
            start = clock.mark()
            step(batch)
            (first_step_ms,) = clock.gaps_ms([start, clock.mark()])
            super().__init__(feed, seconds, stream, find_clock(), group)
            self._step = step
            self._ahead: deque[Any] = deque()
            self._loads_with_other_ranks = False
            self._weighed_pull = 0
            self._weight: Weight | None = None
            self._ids: set[str] = set()  # of the first epoch's clips that have been described
            self._note_memory(loaded)
            self._first_batch_ms = stream.waits_ms[0]
            self._first_step_ms = first_step_ms
            self._position = 1
            self._batch = self._take()
        except BaseException:
            stream.close()
            raise

    def close(self) -> None:
        """Let go of the loader, which stops its workers."""
        self._batch = None
        self._ahead.clear()
        self.stream.close()

    def timings(self, ranks: list[RankTimings]) -> Timings:
        """Put the ranks' records together. Every rank calls it."""
        ids, elapsed_ms = zip(*self.group.gather((self._ids, self.elapsed_ms())), strict=True)
        readers = Counter(name for names in ids for name in names)
        shared_clips = sum(count > 1 for count in readers.values())
        return Timings(ranks, self.look, self.budget_ms / 1e3, elapsed_ms[0] / 1e3, len(readers), shared_clips)

    def _follow(self, steps: Steps[T]) -> T:
        """Take the steps, and give what they measured."""
        with closing(steps):
            while True:
                try:
                    next(steps)
                except StopIteration as end:
                    return cast(T, end.value)
                self._step_and_take()

    def _step_and_take(self) -> None:
        """As in a plain loop, a batch is freed only once the next has come, and so as part of the loading."""
        self.recorder.begin_iteration(outer_bytes(self._batch), self._weigh())
        self._step(self._batch)
        self.recorder.turn_to("wait")
        self._batch = self._ahead.popleft() if self._ahead else self._take()
        if self.feed.weigh:
            self.recorder.turn_to("step")  # weighing is no part of the loading
            self.recorder.note_loaded(self._weigh())

    def _weigh(self) -> Weight | None:
        """Weigh the batch in hand, once."""
        in_hand = self.stream.pulls - len(self._ahead)
        if self.feed.weigh and in_hand != self._weighed_pull:
            self._weighed_pull = in_hand
            self._weight = self.feed.weigh(self._batch)
        return self._weight

    def _take(self) -> Any:
        stream = self.stream
        collectives = self.group.collectives()
        batch = stream.pull()
        if self.group.collectives() != collectives:
            self._loads_with_other_ranks = True
        wait_ms = stream.waits_ms[-1]
        if stream.epoch_starts[-1] == stream.pulls - 1:
            self.recorder.set_aside()
            self._note_restart(wait_ms, wait_ms)
            self.recorder.turn_to("wait")
        else:
            self._note_wait(wait_ms)
        if not self.feed.to_device:
            return batch
        self.recorder.turn_to("copy")
        copied = self.feed.to_device(batch)
        self.recorder.turn_to("wait")  # freeing a worker's batch is part of its hand-over
        return copied

    def _sample(self) -> BatchFacts:
        return self._describe(self._batch)

    def _describe(self, batch: Any) -> BatchFacts:
        record, ids = copies.record(batch, self.feed)
        if len(self.stream.epoch_starts) == 1:
            self._ids.update(ids)
        return record

    # The step alone.

    def _is_worth_timing_alone(self, recent: Recent) -> bool:
        if not recent.may_have_queue:
            return False
        cost_ms = self._steps_alone(recent) * recent.period_ms
        if recent.is_waiting:  # the queue has to fill, and each step then takes only its usual wait from that lead
            cost_ms += recent.capacity * recent.period_ms
        return cost_ms <= ALONE_SHARE * self.budget_ms

    def _steps_alone(self, recent: Recent) -> int:
        wanted = round(BLOCK_SHARE * self.budget_ms / 2 / recent.period_ms)
        return max(2, min(wanted, MOST_ALONE_STEPS, self._fitting_steps(recent)))

    def _fitting_steps(self, recent: Recent) -> int:
        return MOST_AHEAD_BYTES // max(1, recent.batch_bytes)

    def _time_alone(self, recent: Recent) -> Steps[Recording | None]:
        return (yield from self._step_ahead(self._steps_alone(recent), ALONE_SHARE * self.budget_ms))

    def _step_ahead(self, steps: int, most_waiting_ms: float) -> Steps[Recording | None]:
        """Pull batches ahead, wait for the loader to go idle, and step on them. Give None if it did not in time.

        They are copied, since a loader may make its next batch in the same memory.
        """
        self._batch = copies.keep(self._batch)
        for _ in range(steps):
            self._ahead.append(copies.keep(self._take()))
            self._describe(self._ahead[-1])
        is_idle = not most_waiting_ms or await_idle_loader(self.clock, 0.0, most_waiting_ms)
        is_idle = all(self.group.gather(is_idle))
        alone = yield from self._record(steps)
        return alone if is_idle else None

    def _settle(self, recent: Recent, block_steps: int) -> Steps[None]:
        """A starved loader has got ahead meanwhile. Its lead is used up once the steps wait again."""
        if not recent.is_waiting:
            yield
            return
        burst = max(1, recent.burst)
        steps = burst * math.ceil(block_steps / SETTLING_PARTS / burst)
        start_ms = self.recorder.training_ms()
        is_settled = False
        while not is_settled:
            waited_ms = self._waited_ms
            for _ in range(steps):
                yield
            waits_again = self._waited_ms - waited_ms >= SETTLED_SHARE * steps * recent.wait_ms
            is_late = self.recorder.training_ms() - start_ms > ALONE_SHARE * self.budget_ms
            is_settled = any(self.group.gather(waits_again or is_late))
        self._alone_ms += self.recorder.training_ms() - start_ms
