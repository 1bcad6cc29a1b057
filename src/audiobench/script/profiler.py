"""Follows a script from its first batch to its end, and ends it once the answer is in."""

import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import TYPE_CHECKING, Any, NoReturn

from audiobench.debug import log
from audiobench.distributed.launcher import find_place
from audiobench.result.hotspots import Hotspot
from audiobench.result.script import Ending, ScriptFacts, Site
from audiobench.script.account.startup import StartupWatch
from audiobench.script.account.switches import costly_switches
from audiobench.script.exchange import END_SIGNAL, Exchange, Options, Snapshot
from audiobench.script.files.journal import Journal
from audiobench.script.ranks import Ranks
from audiobench.script.sites import SiteFinder
from audiobench.script.sources import Opener, ScriptBatches, ScriptLoader, Sources, data_loader_in
from audiobench.timing.sampling import LoaderSampling

if TYPE_CHECKING:
    from audiobench.script.observation import Observation

PASSIVE_SHARE = 0.2  # of the batches are sampled while watching, which keeps the cost to a whole run small
REPORT_EVERY_SECONDS = 60  # while watching, in case the script is killed; sooner at its start
ASTRAY_STEPS = 64  # backward passes on other loaders' batches, after which the script has left the picked one


class Profiler:
    """The hooks tell it what the script does. With no `journal`, it only watches."""

    def __init__(self, exchange: Exchange, options: Options, journal: Journal | None) -> None:
        self.is_ended = False
        self.site_finder = SiteFinder()
        self._sites: dict[str, Site] = {}
        self._is_prefetched = False
        self._exchange = exchange
        self._options = options
        self._journal = journal
        self._sources = Sources(options.loader)
        self._ranks = Ranks()
        self._sampling = LoaderSampling(exchange.folder)
        self._is_sampling = False
        self._local = threading.local()
        self._ending = threading.RLock()
        self._pulling = threading.RLock()  # keeps a prefetching thread from the loader once it is timed alone
        self._observation: Observation | None = None
        self._training_pid = 0  # once the training loader has been picked; a helper that is forked has another
        self._picked_at_s = 0.0
        self._reported_at_s = 0.0
        self._passes_unloaded = 0
        self._steps_on_other_loaders = 0
        self._loads_for_ranks = 1
        self._updates = 0
        self._updates_at: list[int] = []  # the training loader's batches, at the optimizer's first step and its last
        self._traceback = ""
        self._is_interrupted = False
        self._gpu: object = None  # the loss's, which need not be torch's current one
        self._training_thread = 0
        self._environment: dict[str, Any] | None = None
        self._startup = StartupWatch(options.start_s, _is_worker)
        self._switches: set[str] | None = None  # that were on at every step so far

    # What the hooks call.

    def prepare_sampling(self) -> None:
        """Put a dormant sampler into each worker that starts from now on, for the life of the process."""
        if not self._is_sampling:
            self._is_sampling = True
            self._sampling.__enter__()

    def iterate(self, original: Opener, loader: Any) -> Iterator[Any]:
        """Stand for a loader's `__iter__`."""
        if self.is_loading():
            return original(loader)
        self.prepare_sampling()
        source = self._sources.find(loader)
        batches = ScriptBatches(self._next_batch, source, loader, original)
        source.tally.start_epoch()
        self._turn_to(source)
        with self._loading():
            batches.inner = self._open(batches)
        return batches

    def backward(self, losses: Any) -> AbstractContextManager[None]:
        """Note a backward pass, by which the training loader is found. Make the pass inside what this gives."""
        if self.is_loading():
            return nullcontext()
        loss = losses[0] if isinstance(losses, list | tuple) and losses else losses
        self._gpu = loss.device if getattr(loss, "is_cuda", False) else None
        self._on_step()
        return self._observation.in_backward() if self._observation and not self.is_ended else nullcontext()

    def on_capture(self, *, is_capturing: bool) -> None:
        """Note that the script begins or ends a CUDA graph, which any question to the device would break."""
        if self._observation:
            self._observation.accountant.on_capture(is_capturing=is_capturing)

    def on_update(self, *arguments: object) -> None:
        """Note a step of any optimizer. It stands for the backward pass of a script that calls `autograd.grad`."""
        if not self._sources.has_seen_backward and not self.is_loading():
            self._on_step(is_backward=False)
        if (picked := self._sources.picked) and picked.batches not in self._updates_at[-1:]:
            self._updates_at = [*self._updates_at[:1], picked.batches]
            self._updates += 1

    def on_dispatch(self) -> None:
        """Note that Accelerate sends rank 0's batches to the others. With no backward pass, nothing else shows it."""
        if self._journal and find_place().rank != 0 and not self._sources.picked:
            self._ranks.connect(self.end)
            self._ranks.say_unloaded(self._passes_unloaded)

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Leave the time of a save out of training's."""
        is_timed = self._observation and not self.is_loading() and os.getpid() == self._training_pid
        self._local.saves = getattr(self._local, "saves", 0) + 1
        try:
            with self._observation.doing("aside") if self._observation and is_timed else nullcontext():
                yield
        finally:
            self._local.saves -= 1

    def is_saving(self) -> bool:
        """Tell whether this thread is inside a function that saves weights."""
        return bool(getattr(self._local, "saves", 0))

    def on_failure(self, error: BaseException) -> None:
        """Note the error that ends the script."""
        self._is_interrupted = isinstance(error, KeyboardInterrupt)
        self._traceback = "" if self._is_interrupted else "".join(traceback.format_exception(error))

    def on_exit(self) -> None:
        """Report on a script that has ended by itself."""
        _ignore_end_signal()
        self._ranks.disconnect()
        if self._observation and self._training_pid == os.getpid():
            self._observation.close()
        if not self.is_ended and (self._sources.all or self._traceback):
            ending: Ending = "failed" if self._traceback else "finished"
            with suppress(OSError):
                self._report("interrupted" if self._is_interrupted else ending)

    # Batches and steps.

    def _open(self, batches: ScriptBatches) -> Iterator[Any]:
        if self._observation and batches.source is self._sources.picked:
            self._sample_passively(batches.loader)
            return self._observation.start_epoch(batches)
        start_s = time.perf_counter()
        with self._input_from(batches.source):
            inner = batches.open(batches.loader)
        batches.opening_s = time.perf_counter() - start_s
        return inner

    def _next_batch(self, batches: ScriptBatches) -> Any:
        source = batches.source
        source.thread = threading.get_ident()
        if source is not self._sources.picked:
            self._turn_to(source)
            try:
                with self._input_from(source):
                    return self._pull(batches)
            except StopIteration:
                self._turn_to(None)
                raise
        if self.is_ended:
            self._raise()
        self._steps_on_other_loaders = 0
        if not self._training_pid and self._training_thread in (0, source.thread):
            self._begin(batches, is_prefetched=False)
        if not self._observation:
            return self._pull(batches)
        self._report_if_due()
        with self._pulling:
            batch = self._observation.pull(batches, lambda: self._pull(batches))
        if not self._observation.is_prefetched:
            self._end_if_answered()
        return batch

    def _pull(self, batches: ScriptBatches) -> Any:
        source = batches.source
        is_sampled = source is self._sources.picked and batches.taken > 0
        source.tally.asking()
        start_s = time.perf_counter()
        with self._loading():
            batch = self._sampling.pull(batches.inner.__next__) if is_sampled else next(batches.inner)
        source.tally.got()
        source.on_batch(batches, time.perf_counter() - start_s)
        if self._journal and source.batches == 1 and self._journal.training_start_s() is None:
            self._journal.note_training(source.first_batch_at_s)  # until the training loader is known
        self._sources.on_batch(source)
        return batch

    def _turn_to(self, source: ScriptLoader | None) -> None:
        """No time counts from when the script turns to a loader that it does not train on, until that ends."""
        picked = self._sources.picked
        if not (picked and self._observation) or source is picked:
            return
        if source and not self._sources.is_trained_on(source):
            picked.tally.skip_step()
            self._observation.turn_to("aside")
        else:
            self._observation.turn_to("step")

    @contextmanager
    def _input_from(self, source: ScriptLoader) -> Iterator[None]:
        """Any other loader that the steps read is part of their input."""
        is_input = self._observation and self._sources.is_trained_on(source)
        with self._observation.doing("wait") if self._observation and is_input else nullcontext():
            yield

    def _on_step(self, *, is_backward: bool = True) -> None:
        sources = self._sources
        if sources.all:  # an earlier one is a trial of the model
            self._startup.end()
        if self._switches is None:
            self._switches = costly_switches()
        elif self._switches:
            self._switches &= costly_switches()
        if self._journal and not self._training_thread:
            self._journal.note_step()
        self._training_thread = threading.get_ident()
        if self._journal:
            self._ranks.connect(self.end)
        if not sources.picked:
            self._passes_unloaded += 1
        is_astray = sources.on_step(is_backward=is_backward)
        if not (picked := sources.picked):
            self._ranks.say_unloaded(self._passes_unloaded)
            return
        if not self._training_pid and picked.thread != self._training_thread and (batches := picked.latest()):
            self._begin(batches, is_prefetched=True)
        if not self._observation or self.is_ended:
            return
        with self._loading():
            self._observation.on_backward()
        if self._observation.is_prefetched:
            self._end_if_answered()
        elif is_astray:
            self._steps_on_other_loaders += 1
        if self._journal and self._steps_on_other_loaders > ASTRAY_STEPS:
            self.end("stopped", "The script went on to train on another loader. profile.loader chooses one.")

    def _begin(self, batches: ScriptBatches, *, is_prefetched: bool) -> None:
        """Start to measure, now that the training loader has been picked."""
        self._training_pid = os.getpid()
        self._startup.end()
        self._picked_at_s = self._reported_at_s = time.perf_counter()
        facts = batches.source.facts()
        log.debug("picked by %s, among %s", self._sources.picked_by, [source.facts() for source in self._sources.all])
        _say(f"the training loader is number {facts.number}, the {facts.kind} that {facts.site} iterates.")
        with self._loading():
            from audiobench.host.environment import environment

            self._environment = environment()
            self._is_prefetched = is_prefetched
            self._sites = self.site_finder.sites(data_loader_in(batches.loader), is_trainers=batches.source.is_trainers)
            self._report("interrupted")
            if self._journal:
                self._journal.note_training(batches.source.first_batch_at_s)
                self._journal.note_step()
                self._ranks.connect(self.end)
                if not self._ranks.all_load(self._passes_unloaded):
                    self._loads_for_ranks = self._ranks.size
            if self._loads_for_ranks == 1 or find_place().rank == 0:
                self._observe(batches)

    def _observe(self, batches: ScriptBatches) -> None:
        from audiobench.distributed.group import RankGroup, separate_group
        from audiobench.script.observation import Observation

        group = separate_group() if self._ranks.size > self._loads_for_ranks else RankGroup()
        if self._journal:
            _say(f"measuring, for up to about {self._options.seconds:.0f} s.")
        self._sample_passively(batches.loader)
        self._observation = Observation(
            batches,
            self._options.seconds,
            self._gpu,
            group,
            self._sampling,
            self.is_loading,
            only_watches=not self._journal,
            is_prefetched=self._is_prefetched,
            has_passes=self._sources.has_seen_backward,
        )

    def _sample_passively(self, loader: Any) -> None:
        if not self._journal:
            self._sampling.select(getattr(data_loader_in(loader), "dataset", None), PASSIVE_SHARE)

    # Ending.

    def _end_if_answered(self) -> None:
        assert self._observation
        batches = self._sources.picked and self._sources.picked.latest()
        if not (self._observation.training.is_done and batches):
            return
        try:
            with self._pulling, self._loading():
                self._observation.finish(batches, self._sources.costlier_than_picked())
                self.end("answered", "")
        except Exception as error:  # it comes from batches that the script has not asked for, so it is not the script's
            self._traceback = "".join(traceback.format_exception(error))
            print(self._traceback, end="", file=sys.stderr)
            self.end("failed", "Its loader raised an error while it was timed alone.")

    def end(self, ending: Ending, cause: str) -> NoReturn:
        """Report, tell the other ranks and processes, and end the script by an exception."""
        self._note_end(ending, cause)
        self._raise()

    def on_end_signal(self) -> None:
        """End the script. Once its last line has run, an exception would only break off its exit handlers."""
        self._note_end("interrupted", "")
        if threading.main_thread().is_alive():
            self._raise()

    def _note_end(self, ending: Ending, cause: str) -> None:
        with self._ending:
            if not self.is_ended:
                log.debug("ending the script, as %s. %s", ending, cause)
                self.is_ended = True
                with self._loading(), suppress(OSError):
                    if self._training_pid in (0, os.getpid()):
                        self._report(ending, cause)
                        self._ranks.end(ending, cause)
                    self._exchange.note_ending(ending, cause)

    def _raise(self) -> NoReturn:
        if self._observation:
            self._observation.close()
        main = threading.main_thread()
        if threading.current_thread() is main:
            _ignore_end_signal()
        elif main.ident and main.is_alive():
            signal.pthread_kill(main.ident, END_SIGNAL)
        raise SystemExit  # so that `finally` blocks run and logs are flushed, with no traceback

    def _report_if_due(self) -> None:
        now_s = time.perf_counter()
        interval_s = min(REPORT_EVERY_SECONDS, 1 + self._reported_at_s - self._picked_at_s)
        if not self._journal and now_s - self._reported_at_s > interval_s and self._observation:
            self._reported_at_s = now_s
            with self._observation.doing("aside"):
                self._report("interrupted")

    def _report(self, ending: Ending, cause: str = "") -> None:
        picked = self._sources.best_guess()
        with self._loading():
            snapshot = Snapshot(
                rank=find_place().rank,
                facts=self._facts(ending, cause),
                timings=self._observation.timings() if self._observation else None,
                watched=picked.tally.summary() if picked else None,
                hotspots=self._hotspots(),
                environment=self._environment,
                traceback=self._traceback,
                startup=self._startup.summary(),
            )
            self._exchange.put(snapshot)

    def _facts(self, ending: Ending, cause: str) -> ScriptFacts:
        sources = self._sources
        picked = sources.best_guess()
        inputs = sources.other_inputs()
        facts = ScriptFacts(
            replay=self._options.replay,
            ending=ending,
            cause=cause,
            loaders=[source.facts() for source in sources.all],
            picked=picked.number if picked else None,
            picked_by=sources.picked_by or ("backward" if picked else None),
            uses_trainer=bool(picked and picked.is_trainers),
            batches_per_update=self._batches_per_update(),
            other_wait_ms=sum(other.wait_ms for other in inputs),
            inputs=inputs,
            loads_for_ranks=self._loads_for_ranks,
            is_prefetched=self._is_prefetched,
            world_size=find_place().world_size,
            switches=sorted(self._switches or ()),
            has_found_model=False,
            sites=self._sites,
        )
        return self._observation.completed(facts) if self._observation else facts

    def _batches_per_update(self) -> float | None:
        first, *last = self._updates_at or [0]
        return (last[0] - first) / (self._updates - 1) if last else None

    def _hotspots(self) -> list[Hotspot]:
        if not (self._observation and self._sources.picked):
            return []
        if self._journal:
            return self._observation.hotspots or []
        return self._sampling.hotspots(works_ahead=self._sources.picked.workers != 0)

    def is_loading(self) -> bool:
        """Tell whether this thread is inside a loader, a worker or audiobench, and so not in the loop."""
        return bool(getattr(self._local, "depth", 0)) or _is_worker()

    @contextmanager
    def _loading(self) -> Iterator[None]:
        self._local.depth = getattr(self._local, "depth", 0) + 1
        try:
            yield
        finally:
            self._local.depth -= 1


def _is_worker() -> bool:
    return getattr(sys.modules.get("torch.utils.data._utils.worker"), "_worker_info", None) is not None


def _ignore_end_signal() -> None:
    """A script that is on its way out is left to tidy up."""
    signal.signal(END_SIGNAL, signal.SIG_IGN)


def _say(text: str) -> None:
    if find_place().rank == 0:
        print(f"audiobench: {text}", file=sys.stderr, flush=True)
