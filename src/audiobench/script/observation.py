"""The measurement of one training loader, from the script's third batch to the answer."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from audiobench.analysis.analysis import Analysis
from audiobench.distributed.group import RankGroup
from audiobench.loader.audio_seconds import AudioSeconds, rate_of, read_audio_seconds
from audiobench.loader.feed import Twin, feed_of
from audiobench.loader.order import with_own_order
from audiobench.result.hotspots import Hotspot
from audiobench.result.script import ScriptFacts
from audiobench.result.timings import RankTimings, ReadAhead, Timings
from audiobench.script.account.accountant import Accountant
from audiobench.script.account.ledger import Interlude
from audiobench.script.sources import Beneath, ScriptBatches, data_loader_in
from audiobench.timing.afterwards import Afterwards
from audiobench.timing.clock import clock_for
from audiobench.timing.copies import to_gpu
from audiobench.timing.recorder import Activity
from audiobench.timing.reference import Reference
from audiobench.timing.sampling import LoaderSampling, phase_seconds
from audiobench.timing.scripted import ScriptedTraining
from audiobench.timing.stream import ExhaustedError

SATURATED_SHARE = 0.95  # of the time: a prefetching thread that spends more in its loader never gets ahead


class Observation:
    """Passes on to the engine what the script's training thread does. Make it on that thread.

    If the loader `is_prefetched` by another thread, a wait is any that the training thread makes on a condition, as
    queues and futures do, and a step ends at a backward pass.
    """

    def __init__(
        self,
        batches: ScriptBatches,
        seconds: float,
        gpu: object,
        group: RankGroup,
        sampling: LoaderSampling,
        is_loading: Callable[[], bool],
        *,
        only_watches: bool,
        is_prefetched: bool,
        has_passes: bool,
    ) -> None:
        self.is_prefetched = is_prefetched
        self.interludes: list[Interlude] = []
        self.audio: AudioSeconds | None = None
        self.hotspots: list[Hotspot] | None = None
        self._source = batches.source  # which keeps neither the loader nor its workers alive
        self._loader = batches.source.loader
        self._sampling = sampling
        self._thread = threading.get_ident()
        self._is_audio_known = True
        self._timings: Timings | None = None
        self._stepped_batches = batches.source.batches
        self._wait_ms = 0.0
        self._start_s = time.perf_counter()
        self._loading_s = batches.source.wait_s
        self._follow(batches.loader)
        feed = replace(feed_of(batches.loader), batches=(), make_twin=lambda: None, weigh_copy=self._weigh)
        if is_prefetched:  # the thread rides over an epoch's end, so that is a wait like any other
            feed = replace(feed, read_ahead=feed.read_ahead or ReadAhead(1, 2, "prefetched"))
            feed = replace(feed, epoch_batches=None, counts_restarts=False)
        self.training = ScriptedTraining(
            feed,
            seconds,
            clock_for(gpu),
            group,
            sampling.board,
            only_watches=only_watches,
            position=batches.taken,
            first_batch_ms=batches.source.first_batch_ms,
        )
        self.accountant = Accountant(self.training, self._step, is_loading, has_passes=has_passes)
        self.training.complete = self.accountant.complete
        if is_prefetched:
            self._time_conditions()

    # What the script does.

    def start_epoch(self, batches: ScriptBatches) -> Iterator[Any]:
        """Make the training loader's iterator."""
        has_new_loader = batches.loader is not self._loader()
        self._loader = batches.source.loader
        self._follow(batches.loader)
        if self.is_prefetched:
            return batches.open(batches.loader)
        interlude = self.accountant.ledger.take_interlude(has_new_loader=has_new_loader)
        self.interludes.append(interlude)
        return self.training.start_epoch(lambda: batches.open(batches.loader), interlude.total_ms, interlude.data_ms)

    def pull(self, batches: ScriptBatches, next_batch: Callable[[], Any]) -> Any:
        """Take a batch of the training loader."""
        if self.is_prefetched:
            return next_batch()
        self.accountant.trace.pause()
        self.accountant.ledger.on_pull(is_first=not batches.taken)
        try:
            batch = self.training.pull(next_batch)
        finally:
            self.accountant.ledger.on_progress()
        self.accountant.on_batch()
        return batch

    def on_backward(self) -> None:
        """Note a backward pass, or an update that stands for one. Several on one batch are one step."""
        if self.training.recorder.activity == "aside":
            self.turn_to("step")
        self.accountant.on_backward()
        if self.is_prefetched and self._stepped_batches < self._source.batches:
            self._stepped_batches += 1
            wait_ms = self._wait_ms
            self._wait_ms = 0.0
            self.training.step_on(None, wait_ms)

    @contextmanager
    def in_backward(self) -> Iterator[None]:
        """Time a backward pass, in which ranks wait for each other."""
        is_timed = self.training.group.size > 1 and not self.accountant.is_capturing
        with self.doing("backward") if is_timed else nullcontext():
            yield
        if threading.get_ident() == self._thread and not self.accountant.is_capturing:
            self.accountant.trace.begin()

    def turn_to(self, activity: Activity) -> None:
        """Note what the calling thread does from now on, if it is the training thread."""
        if threading.get_ident() == self._thread:
            self.training.turn_to(activity)

    def doing(self, activity: Activity) -> AbstractContextManager[None]:
        """Note what the calling thread does meanwhile, if it is the training thread."""
        return self.training.doing(activity) if threading.get_ident() == self._thread else nullcontext()

    def _step(self) -> int:
        return self._stepped_batches if self.is_prefetched else self._source.batches

    def _follow(self, loader: Any) -> None:
        inner = data_loader_in(loader)
        self._sampling.board.follow(getattr(inner, "dataset", None), getattr(inner, "num_workers", None) or 0)

    def _time_conditions(self) -> None:
        wait = threading.Condition.wait

        def timed_wait(condition: threading.Condition, timeout: float | None = None) -> bool:
            if threading.get_ident() != self._thread or self.training.recorder.activity != "step":
                return wait(condition, timeout)
            start_s = time.perf_counter()
            with self.doing("wait"):
                is_notified = wait(condition, timeout)
            self._wait_ms += 1e3 * (time.perf_counter() - start_s)
            return is_notified

        threading.Condition.wait = timed_wait  # type: ignore[method-assign,assignment]

    def _weigh(self, batch: Any) -> tuple[float, float] | None:
        rate_hz = rate_of(getattr(data_loader_in(self._loader()), "dataset", None))
        self.audio = read_audio_seconds(batch, rate_hz) if self._is_audio_known else None
        self._is_audio_known = self.audio is not None
        return (self.audio.audio, self.audio.padded) if self.audio else None

    # The answer.

    def completed(self, facts: ScriptFacts) -> ScriptFacts:
        """Add what only a measurement shows of a script."""
        interlude = max(self.interludes, key=lambda seen: seen.data_ms, default=None)
        audio_calls = self._sampling.audio_calls()
        return replace(
            facts,
            audio_read_from=self.audio.source if self.audio else "",
            between_epochs_ms=interlude.data_ms if interlude else 0.0,
            between_epochs_at=interlude.data_site if interlude else "",
            is_thread_saturated=self._is_thread_saturated(),
            has_found_model=self.accountant.has_found_model,
            opens_files=any(calls.files for calls in audio_calls),
            repeats_files=any(calls.repeats_files for calls in audio_calls),
        )

    def _is_thread_saturated(self) -> bool:
        """Tell whether a prefetching thread spent all its time in the loader, and so may not have kept up."""
        loading_s = self._source.wait_s - self._loading_s
        return self.is_prefetched and loading_s > SATURATED_SHARE * (time.perf_counter() - self._start_s)

    def finish(self, batches: ScriptBatches, costlier: ScriptBatches | None) -> None:
        """Time the loader alone, and find its hotspots; or those of a `costlier` loader that each step also reads."""
        training = self.training
        self.close()
        sampler_ms = self._sampling.sampler_ms / max(1, training.stream.pulls)
        beneath = Beneath(batches.loader, batches.open)
        training.feed = replace(training.feed, batches=beneath, make_twin=partial(_twin_of, batches))
        copies_in_step = training.clock.device != "cpu" and not self.is_prefetched
        if copies_in_step:
            training.feed = replace(training.feed, to_device=partial(to_gpu, device=training.clock.device))
        training.stream.go_on_with(beneath, batches.take_over())
        own = Afterwards(training, Reference()).time()
        if self.interludes and 2 * sum(interlude.data_ms for interlude in self.interludes) > sum(own.restart_ms):
            own = replace(own, epoch=own.epoch and replace(own.epoch, keeps_workers=None))  # keeping them is no cure
        own = self._with_audio(replace(own, sampler_ms=sampler_ms, copies_in_step=copies_in_step))
        self._timings = training.timings(training.group.gather(own))

        next_batch = costlier.take_over().__next__ if costlier else training.stream.pull
        with suppress(ExhaustedError, StopIteration):
            self._sampling.run_phase(next_batch, phase_seconds(training.budget_ms / 1e3))
        works_ahead = bool(costlier.source.workers if costlier else own.read_ahead.capacity)
        hotspots = self._sampling.hotspots(
            works_ahead=works_ahead and not self.is_prefetched, is_in_process=bool(costlier) and not works_ahead
        )
        everyone = training.group.gather(hotspots)
        self.hotspots = everyone[Analysis(self._timings).straggler.rank if len(everyone) > 1 else 0]
        self._timings = training.timings(self._timings.ranks)
        training.stream.close()

    def timings(self) -> Timings | None:
        """Give the record so far. Before it is finished, other ranks' part is as of the last look."""
        training = self.training
        if self._timings or training.group.size > 1:
            return self._timings or (training.so_far and self._all_with_audio(training.so_far))
        own = training.own_timings()
        return self._all_with_audio(replace(training.timings([own]), interrupted=True)) if own.blocks else None

    def close(self) -> None:
        """Stop watching, and let any held workers go on."""
        self.accountant.close()
        self._sampling.board.hold(0)

    def _all_with_audio(self, timings: Timings) -> Timings:
        return replace(timings, ranks=list(map(self._with_audio, timings.ranks)))

    def _with_audio(self, rank: RankTimings) -> RankTimings:
        """If some batches did not show their audio, no figure may rest on the others."""
        if self.audio:
            return replace(rank, knows_rate=self.audio.knows_rate)
        blocks = [
            replace(block, batches=[replace(batch, audio_seconds=None, padded_seconds=None) for batch in block.batches])
            for block in rank.blocks
        ]
        return replace(rank, blocks=blocks)


def _twin_of(batches: ScriptBatches) -> Twin | None:
    if twin := with_own_order(batches.loader):
        return Beneath(twin[0], batches.open), twin[1]
    return None
