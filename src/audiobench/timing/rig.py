"""Runs one block: the model alone, the loader alone, then both."""

from collections.abc import Callable, Sequence
from typing import Any

from audiobench.ranks.team import Team
from audiobench.result.timings import Block, Replayed, Series
from audiobench.timing import replay
from audiobench.timing.clock import Clock
from audiobench.timing.feed import Feed
from audiobench.timing.plan import Plan
from audiobench.timing.stream import Stream
from audiobench.timing.workers import workers_between

QUIET_WINDOW_MS = 25.0  # over two of the kernel's 10 ms accounting ticks
QUIET_SHARE = 0.3  # of one core


class Rig:
    """A loader and a step, wired to a clock.

    In the end-to-end experiment each iteration takes a fresh batch from the loader, but steps on a copied one that
    the step has seen before. That gives it the very work of the model-alone experiment, spares both the first sight
    of a shape, and lets the loader's buffers be freed as they are in training.
    """

    def __init__(self, feed: Feed, step: Callable[[Any], object], clock: Clock, team: Team) -> None:
        self.stream = Stream(feed.batches, clock)
        self.to_device = feed.to_device or (lambda batch: batch)
        self.clock = clock
        self._feed = feed
        self._own_step = self._step = step
        self.restore: replay.Restore | None = None
        self.ids: set[str] = set()  # of the first epoch's clips that have been described
        self._team = team
        self._epochs = 0

    def take(self, fresh: Any) -> tuple[Any, Replayed]:
        batch = replay.keep(self.to_device(fresh))
        record, ids = replay.record(batch, self._feed)
        self.ids.update(ids if len(self.stream.epoch_starts) == 1 else ())
        return batch, record

    def learn_from(self, witness: replay.Witness) -> None:
        """If the step has changed the witness's batch, it gets a copy of each from now on."""
        if self.restore is not replay.keep and (restore := witness.restore()):
            self.restore, self._step = restore, lambda batch: self._own_step(restore(batch))

    def block(self, plan: Plan) -> Block:
        batches, records = zip(*(self.take(self.stream.pull()) for _ in range(plan.replayed)), strict=True)
        self.await_idle_loader(plan.refill_ms)
        model = self.series(plan.warm_steps, plan.model_steps, load=False, batches=batches)
        self.clock.sleep(plan.device_idle_ms)
        before = self.clock.schedule()
        loader = self.series(plan.drain_pulls, plan.loader_pulls, load=True)
        workers = workers_between(before, self.clock.schedule())
        for index in range(plan.prime_steps):  # returns at once: it only fills the queue of an unseen device
            self._step(batches[index % len(batches)])
        together = self.series(plan.settle_steps, plan.together_steps, load=True, batches=batches)
        return Block(list(records), model, loader, together, workers)

    def series(self, untimed: int, timed: int, *, load: bool, batches: Sequence[Any] = ()) -> Series:
        """Iterate without a break: pull a batch if `load`, then step if there are `batches`."""
        if len(self.stream.epoch_starts) != self._epochs:  # a new epoch has new workers
            self._epochs = len(self.stream.epoch_starts)
            self.clock.find_children()
        self._team.gather(None)
        clock, first_pull = self.clock, self.stream.pulls
        weigh, weights = self._feed.weigh if load else None, []
        before = clock.usage()
        marks = [clock.mark()]
        for index in range(-untimed, timed):
            fresh = self.stream.pull() if load else None
            marks.append(clock.mark())
            fresh = self.to_device(fresh) if load else None
            marks.append(clock.mark())
            if weigh:
                weights.append(weigh(fresh))
            if batches:
                self._step(batches[index % len(batches)])
            marks.append(clock.mark())
        gaps = clock.gaps_ms(marks)
        waits, copies, steps = gaps[0::3], gaps[1::3], gaps[2::3]
        return Series(
            period_ms=[round(sum(parts), 5) for parts in zip(waits, copies, steps, strict=True)],
            wait_ms=[round(ms, 4) for ms in waits] if load else [],
            copy_ms=[round(ms, 4) for ms in copies] if load else [],
            timed_from=untimed,
            restarts=[start - first_pull for start in self.stream.epoch_starts if start >= first_pull],
            usage=clock.usage_since(before),
            audio_seconds=[round(audio, 3) for audio, _ in weights],
            padded_seconds=[round(padded, 3) for _, padded in weights],
        )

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
            if used.children_cpu_ms + used.background_cpu_ms < QUIET_SHARE * used.wall_ms:
                return
