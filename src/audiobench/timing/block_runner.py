"""One block of the experiment: the model alone, the loader alone, then both.

Its methods are generators. Each yields the batches that are to be stepped on, and times how long it is left waiting.
"""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import astuple, replace
from itertools import chain
from typing import Any, TypeVar, cast

from audiobench.distributed.group import RankGroup
from audiobench.loader.feed import Feed
from audiobench.result.timings import Block, Replayed, Series, Usage
from audiobench.timing import replay
from audiobench.timing.block_plan import BlockPlan
from audiobench.timing.clock import Clock
from audiobench.timing.stream import Stream
from audiobench.timing.workers import queued_ms_between, workers_between

T = TypeVar("T")
Stepping = Generator[Any, None, T]  # yields batches to step on, and returns what it measured

QUIET_WINDOW_MS = 25.0  # over two of the kernel's 10 ms accounting ticks
QUIET_SHARE = 0.3  # of one core
MAX_HIDDEN_BATCHES, HIDDEN_ROUNDS = 4096, 8  # the most that is spent on a queue that nobody declared, in `ready_ms`


def consume(batches: Stepping[T], step: Callable[[Any], object]) -> T:
    """Step on each of `batches`, and return what their generator measured."""
    with closing(batches):
        while True:
            try:
                batch = next(batches)
            except StopIteration as end:
                return cast(T, end.value)
            step(batch)


class BlockRunner:
    """A loader, wired to a clock.

    In the end-to-end experiment each iteration takes a fresh batch from the loader, but yields a copied one that the
    step has seen before. That gives it the very work of the model-alone experiment, spares both the first sight of a
    shape, and lets the loader's buffers be freed as they are in training.
    """

    def __init__(self, feed: Feed, clock: Clock, group: RankGroup) -> None:
        self.feed, self.clock, self.stream = feed, clock, Stream(feed.batches, clock, feed.order)
        self.restore: replay.Restore | None = None  # makes a batch fit to be stepped on again
        self.ids: set[str] = set()  # of the first epoch's clips that have been described
        self._to_device = feed.to_device or (lambda batch: batch)
        self._group, self._epochs, self._steps = group, 0, 0

    def take(self, fresh: Any) -> tuple[Any, Replayed]:
        """A copy of a fresh batch, on the device, and its record."""
        batch = replay.keep(self._to_device(fresh))
        record, ids = replay.record(batch, self.feed)
        self.ids.update(ids if len(self.stream.epoch_starts) == 1 else ())
        return batch, record

    def watched_steps(self, batch: Any, steps: int) -> Stepping[list[float]]:
        """The times of `steps` steps on a copy of `batch`. If they change it, each later step gets its own copy."""
        witness = replay.Witness(spare := replay.keep(batch))
        series = yield from self.series(0, steps, load=False, batches=[spare])
        if self.restore is not replay.keep:
            self.restore = witness.restore() or self.restore
        return series.period_ms

    def block(
        self, plan: BlockPlan, first: tuple[Any, Replayed] | None = None, next_position: int | None = None
    ) -> Stepping[Block]:
        """At a new place, the `first` copy is taken already, and the order goes on from `next_position` afterwards."""
        stream, taken = self.stream, [first] if first else []
        stream.unsteady.update(range(stream.pulls, stream.pulls + plan.replayed) if first else ())
        taken += [self.take(stream.pull()) for _ in range(plan.replayed - len(taken))]
        batches, records = [batch for batch, _ in taken], [record for _, record in taken]
        if stream.order and next_position is not None:
            stream.order.prepare(next_position)
        self.await_idle_loader(plan.refill_ms)
        model = yield from self.series(plan.warm_steps, plan.model_steps, load=False, batches=batches)
        self.clock.sleep(plan.device_idle_ms)
        before = self.clock.schedule()
        loader = yield from self.series(plan.drain_pulls, plan.loader_pulls, load=True, ready_ms=plan.ready_ms)
        workers = workers_between(before, self.clock.schedule())
        for index in range(plan.prime_steps):  # they fill the queue of an unseen device, or stand in for settling
            self._steps += 1
            yield self._replayed(batches, index)
        steps = plan.together_steps + plan.unbroken_steps
        if next_position is not None:  # now, since the loader asks for its batches ahead of time
            stream.jump(next_position, plan.settle_steps + steps)
        together = yield from self.series(plan.settle_steps, steps, load=True, batches=batches)
        together = replace(together, is_paced_by_step=plan.is_paced_by_step)
        position = stream.position(together.first_pull + plan.settle_steps + plan.together_steps // 2)
        together, unbroken = _cut(together, plan.settle_steps + plan.together_steps)
        return Block(records, model, loader, together, workers, position, unbroken)

    def series(
        self, untimed: int, timed: int, *, load: bool, batches: Sequence[Any] = (), ready_ms: float = 0.0
    ) -> Stepping[Series]:
        """Iterations without a break. Each pulls a batch if `load`, and yields one of any `batches`.

        There are more untimed ones for as long as a round of pulls takes under `ready_ms`.
        """
        if len(self.stream.epoch_starts) != self._epochs:  # a new epoch has new workers
            self._epochs = len(self.stream.epoch_starts)
            self.clock.find_children()
        schedule = self.clock.schedule()
        self._group.gather(None)
        clock, first_pull, first_step = self.clock, self.stream.pulls, self._steps
        weigh, weights = self.feed.weigh if load else None, []
        before = clock.usage()
        marks, starts_ms = [clock.mark()], list[float]()
        for index in chain(range(-untimed, 0), self._while_ready(ready_ms, starts_ms), range(timed)):
            if ready_ms:
                starts_ms.append(clock.now_ms())
            fresh = self.stream.pull() if load else None
            marks.append(clock.mark())
            fresh = self._to_device(fresh) if load else None
            marks.append(clock.mark())
            if weigh:
                weights.append(weigh(fresh))
            if batches:
                self._steps += 1
                yield self._replayed(batches, index)
            marks.append(clock.mark())
        gaps = clock.gaps_ms(marks)
        usage = clock.usage_since(before)
        queued_ms = queued_ms_between(schedule, clock.schedule(), usage.helpers_cpu_ms)
        waits, copies, steps = gaps[0::3], gaps[1::3], gaps[2::3]
        return Series(
            period_ms=[round(sum(parts), 5) for parts in zip(waits, copies, steps, strict=True)],
            wait_ms=[round(ms, 4) for ms in waits] if load else [],
            copy_ms=[round(ms, 4) for ms in copies] if load else [],
            timed_from=len(steps) - timed,
            restarts=[start - first_pull for start in self.stream.epoch_starts if start >= first_pull],
            usage=replace(usage, helpers_queued_ms=queued_ms),
            audio_seconds=[round(audio, 3) for audio, _ in weights],
            padded_seconds=[round(padded, 3) for _, padded in weights],
            first_pull=first_pull,
            first_step=first_step,
        )

    def _while_ready(self, ready_ms: float, starts_ms: list[float]) -> Iterator[int]:
        """A thread or a wrapper may hide a queue of its own. What has piled up there would flatter the loader.

        It goes by whole iterations, which began at `starts_ms`: behind a slow `to_device`, a queue never empties.
        """
        if not ready_ms:
            return
        first, first_ms = len(starts_ms), self.clock.now_ms()
        recent = 2 * max(1, self.feed.read_ahead.burst if self.feed.read_ahead else 1)
        while (now_ms := self.clock.now_ms()) - min(starts_ms[-recent:], default=now_ms) < ready_ms:
            if len(starts_ms) - first >= MAX_HIDDEN_BATCHES or now_ms - first_ms > HIDDEN_ROUNDS * ready_ms:
                return  # the loader is simply quick here
            yield -1

    def await_idle_loader(self, refill_ms: float) -> None:
        """Wait for the queue to fill, and then for as long again at most while the workers are still busy."""
        self.clock.find_children()
        if refill_ms == 0:
            return
        deadline_ms = self.clock.now_ms() + 2 * refill_ms
        self.clock.sleep(max(0.0, refill_ms - QUIET_WINDOW_MS))
        while self.clock.now_ms() < deadline_ms:
            before = self.clock.usage()
            self.clock.sleep(QUIET_WINDOW_MS)
            used = self.clock.usage_since(before)
            if used.helpers_cpu_ms < QUIET_SHARE * used.wall_ms:
                return

    def _replayed(self, batches: Sequence[Any], index: int) -> Any:
        batch = batches[index % len(batches)]
        return self.restore(batch) if self.restore else batch


def _cut(series: Series, length: int) -> tuple[Series, Series | None]:
    """Its first `length` iterations, and any others. Each gets its share of the host's time."""
    if (total := len(series.period_ms)) == length:
        return series, None

    def part(start: int, end: int, timed_from: int) -> Series:
        lists = {name: value[start:end] for name, value in vars(series).items() if isinstance(value, list)}
        return replace(
            series,
            **lists | {"restarts": [at - start for at in series.restarts if at < end]},  # type: ignore[arg-type]
            timed_from=timed_from,
            usage=Usage(*(ms * (end - start) / total for ms in astuple(series.usage))),
            first_pull=series.first_pull + start,
            first_step=series.first_step + start,
        )

    return part(0, length, series.timed_from), part(length, total, 0)
