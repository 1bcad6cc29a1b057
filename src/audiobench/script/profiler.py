"""Follows a script from its first batch to its end, and takes its training loader over if it is to replay."""

import atexit
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, NoReturn

from audiobench.distributed.launcher import find_place
from audiobench.errors import InputError
from audiobench.result.hotspots import Hotspot
from audiobench.result.script import Ending, ScriptFacts
from audiobench.script.exchange import Exchange, Options, Snapshot
from audiobench.script.guards import ANY_REMEDY, AUDITED, checkpoint_change
from audiobench.script.ranks import Ranks
from audiobench.script.sources import Source, Sources, data_loader_in
from audiobench.timing.sampling import Sampling

if TYPE_CHECKING:
    from audiobench.script.replaying import Opener, Replay

PASSIVE_SHARE = 0.2  # of the batches are sampled, which keeps the cost to a whole run well under 2%
REPORT_EVERY_SECONDS = 30  # while watching, in case the script is killed; sooner at its start
ASTRAY_STEPS = 64  # backward passes on other loaders' batches, after which the script has left the picked one


class Profiler:
    def __init__(self, exchange: Exchange, options: Options) -> None:
        self._exchange, self._options = exchange, options
        self._sources, self._ranks, self._sampling = Sources(options.loader), Ranks(), Sampling(exchange.folder)
        self._local, self._end_lock = threading.local(), threading.RLock()
        self._replay: Replay | None = None
        self._is_armed = self._is_sampling = self._is_ended = self._has_stepped_elsewhere = False
        self._training_thread, self._astray_steps, self._loads_for = 0, 0, 1
        self._picked_at = self._reported_at = 0.0
        self._updates_at: list[int] = []  # the training loader's batches, at the optimizer's first steps and its last
        self._updates = self._passes_unloaded = 0
        self._why_watching, self._traceback, self._is_interrupted = "", "", False
        self._gpu: object = None  # the loss's, which need not be torch's current one
        self._environment: dict[str, Any] | None = None

    # What the hooks call.

    def prepare_sampling(self) -> None:
        if not self._is_sampling:
            self._is_sampling = True
            self._sampling.__enter__()  # for the life of the process

    def iterate(self, original: "Opener", loader: Any) -> Iterator[Any]:
        if self._is_loading():
            return original(loader)
        self.prepare_sampling()
        source = self._sources.find(loader)
        source.on_iterate()
        self._leave_out_unless_training(source)
        if self._replay and source is self._sources.picked:
            return _Batches(self, source, loader, original, None)
        if source is self._sources.picked:
            self._watch_hotspots(loader)
        source.tally.start_epoch()
        with self._loading():
            return _Batches(self, source, loader, original, original(loader))

    def next_batch(self, batches: "_Batches") -> Any:
        source, sources = batches.source, self._sources
        source.thread = threading.get_ident()
        if source is sources.picked and not self._picked_at:
            self._begin(batches)
        self._leave_out_unless_training(source)
        batch = self._replayed(batches) if self._replay and source is sources.picked else self._watched(batches)
        source.batches += 1
        self._has_stepped_elsewhere = source is not sources.picked and source not in sources.beside
        self._astray_steps *= source is not sources.picked
        sources.on_batch(source)
        return batch

    def on_backward(self, losses: Any) -> None:
        if self._is_loading():
            return
        loss = losses[0] if isinstance(losses, list | tuple) and losses else losses
        self._gpu = loss.device if getattr(loss, "is_cuda", False) else None
        self._training_thread = threading.get_ident()
        self._arm()
        if not self._sources.picked:
            self._passes_unloaded += 1
        self._sources.on_backward()
        if not self._sources.picked:
            self._ranks.say_unloaded(self._passes_unloaded)
        self._astray_steps += self._has_stepped_elsewhere
        if self._replay and self._astray_steps > ASTRAY_STEPS:
            self.end("stopped", "The script went on to train on another loader. profile.loader chooses one.")

    def on_dispatch(self) -> None:
        """Note that Accelerate sends rank 0's batches to the others. With no backward pass, nothing else shows it."""
        if self._options.replay and find_place().rank != 0 and not self._sources.picked:
            self._ranks.connect(self.end)
            self._ranks.say_unloaded(self._passes_unloaded)

    def on_update(self, *arguments: object) -> None:
        if (picked := self._sources.picked) and picked.batches not in self._updates_at[-1:]:  # of any optimizer
            self._updates_at, self._updates = [*self._updates_at[:1], picked.batches], self._updates + 1

    def on_save(self, doing: str, remedy: str = ANY_REMEDY) -> None:
        if self._is_armed and not self._is_loading():
            longer = "If that was its final save, give it more steps."
            self.end("saving", f"The script was about to {doing}, and was ended first. {remedy} {longer}")

    def on_failure(self, error: BaseException) -> None:
        self._is_interrupted = isinstance(error, KeyboardInterrupt)
        self._traceback = "" if self._is_interrupted else "".join(traceback.format_exception(error))

    def on_exit(self) -> None:
        self._ranks.disconnect()
        if not self._is_ended and (self._sources.all or self._traceback):
            with self._loading(), suppress(OSError):
                ending: Ending = "interrupted" if self._is_interrupted else "failed" if self._traceback else "finished"
                self._report(ending, hotspots=self._hotspots(may_sample=False))

    # The two ways to give a batch.

    def _watched(self, batches: "_Batches") -> Any:
        source, start = batches.source, time.perf_counter()
        is_picked, is_first = source is self._sources.picked, batches.is_new
        if is_picked:
            self._between_watched_steps(start)
        batches.is_new = False
        source.tally.asking()
        with self._loading():
            pull = batches.inner.__next__  # type: ignore[union-attr]
            batch = self._sampling.pull(pull) if is_picked and not is_first else pull()
        source.tally.got()
        source.wait_s += 0.0 if is_first else time.perf_counter() - start
        return batch

    def _between_watched_steps(self, now: float) -> None:
        if self._why_watching and now - self._picked_at > self._options.seconds:
            self.end("stopped", self._why_watching)
        if now - self._reported_at > min(REPORT_EVERY_SECONDS, 1 + self._reported_at - self._picked_at):
            with self._loading():
                self._report("interrupted", hotspots=self._hotspots(may_sample=False))
            self._reported_at = now

    def _replayed(self, batches: "_Batches") -> Any:
        assert self._replay
        self._replay.clock.resume()
        try:
            with self._loading():
                batches.inner = None  # which ends its workers
                return next(self._replay.batches)
        except StopIteration:
            self.end("answered", "")
        except InputError as error:
            self.end("stopped", " ".join(str(error).split()))
        except Exception as error:  # the experiment cannot go on, even if the script would catch this
            self._traceback = "".join(traceback.format_exception(error))
            print(self._traceback, end="", file=sys.stderr)
            self.end("failed", "Its loader raised an error.")

    def _begin(self, batches: "_Batches") -> None:
        """At the first batch after the training loader has been picked."""
        from audiobench.host.environment import environment

        self._picked_at = self._reported_at = time.perf_counter()
        facts, is_first_rank = batches.source.facts(), find_place().rank == 0
        with self._loading():
            self._environment = environment()
        _say(f"the training loader is number {facts.number}, the {facts.kind} that {facts.site} iterates.")
        self._arm()
        with self._loading():
            self._report("interrupted")
        if self._options.replay and self._training_thread not in (0, threading.get_ident()):
            self._why_watching = (
                "A thread of the script takes the loader's batches ahead of its steps, so they cannot be replayed. "
                "For a verdict, give that prefetching loader to audiobench.measure."
            )
        elif self._options.replay and ((all_load := self._ranks.all_load(self._passes_unloaded)) or is_first_rank):
            from audiobench.distributed.group import RankGroup, separate_group
            from audiobench.script.replaying import Replay, script_feed

            self._loads_for = 1 if all_load else self._ranks.size
            with self._loading():
                group = separate_group() if all_load and self._ranks.size > 1 else RankGroup()
                self._replay = Replay(
                    script_feed(batches.loader, batches.open, batches.source.epoch_so_far),
                    self._gpu,
                    self._options.seconds,
                    group,
                    self._sampling,
                    lambda: self._report("interrupted"),
                    lambda seconds: _say(f"measuring, for up to about {seconds:.0f} s."),
                )
            return
        self._watch_hotspots(batches.loader)

    def _watch_hotspots(self, loader: Any) -> None:
        self._sampling.select(getattr(data_loader_in(loader), "dataset", None), PASSIVE_SHARE)

    def _leave_out_unless_training(self, source: Source) -> None:
        """From the moment that the script turns to another loader until its next training batch, no time counts."""
        picked = self._sources.picked
        if picked and source is not picked and source not in self._sources.beside:
            picked.tally.skip_step()
            if self._replay:
                self._replay.clock.pause()

    # Ending.

    def _arm(self) -> None:
        if self._is_armed or not self._options.replay:
            return

        def audit(event: str, arguments: tuple[Any, ...]) -> None:
            if event in AUDITED and not self._is_loading() and (doing := checkpoint_change(event, arguments)):
                self.on_save(doing)

        self._is_armed = True
        sys.addaudithook(audit)
        self._ranks.connect(self.end)

    def end(self, ending: Ending, cause: str) -> NoReturn:
        """Report, and then stand still until the command ends this process. No more of the script runs."""
        is_main = threading.current_thread() is threading.main_thread()
        if is_main:  # torch's handler raises when a worker ends, and the script's may save
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, signal.SIG_IGN)
        with self._end_lock:
            if not self._is_ended:
                self._is_ended = True
                with self._loading():
                    self._report(ending, cause, self._hotspots(may_sample=False))
                    if is_main and ending == "saving" and find_place().rank == 0 and not sys.exc_info()[1]:
                        self._report(ending, cause, self._hotspots(may_sample=True))
                    self._ranks.end(ending, cause)
                    self._exchange.mark("ended")
                if is_main:
                    atexit._run_exitfuncs()  # so that loggers flush, and workers and temporary files go
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError, AttributeError):
                stream.flush()
        with self._loading(), suppress(OSError):
            self._exchange.mark("ready")
            while True:
                time.sleep(1)
                os.kill(self._options.command_pid, 0)
        os._exit(1)  # the command has gone

    def _hotspots(self, *, may_sample: bool) -> list[Hotspot]:
        if self._replay:
            return self._replay.hotspots(may_sample=may_sample)
        picked = self._sources.picked
        return self._sampling.hotspots(works_ahead=picked.workers != 0) if picked and self._picked_at else []

    def _report(self, ending: Ending, cause: str = "", hotspots: list[Hotspot] | None = None) -> None:
        sources, replay = self._sources, self._replay
        picked, timings = sources.best_guess(), replay.timings() if replay else None
        first, *last = self._updates_at or [0]
        others_s = sum(one.wait_s for one in sources.beside)
        facts = ScriptFacts(
            replay=self._options.replay,
            ending=ending,
            cause=cause,
            loaders=[one.facts() for one in sources.all],
            picked=picked.number if picked else None,
            picked_by=sources.picked_by or ("backward" if picked else None),
            uses_trainer=bool(picked and picked.is_trainers),
            batches_per_update=(last[0] - first) / (self._updates - 1) if last else None,
            other_wait_ms=1e3 * others_s / max(1, picked.batches) if picked else 0.0,
            unmeasured=sources.unmeasured(),
            loads_for_ranks=self._loads_for,
            audio_read_from=replay.audio_read_from if replay else "",
        )
        watched = picked.tally.summary() if picked else None
        rank = find_place().rank
        self._exchange.put(Snapshot(rank, facts, timings, watched, hotspots or [], self._environment, self._traceback))

    def _is_loading(self) -> bool:
        """This thread is inside a loader, or inside audiobench, or in a worker: what it does is not the script's."""
        workers = sys.modules.get("torch.utils.data._utils.worker")
        return bool(getattr(self._local, "depth", 0) or getattr(workers, "_worker_info", None))

    @contextmanager
    def _loading(self) -> Iterator[None]:
        self._local.depth = getattr(self._local, "depth", 0) + 1
        try:
            yield
        finally:
            self._local.depth -= 1


class _Batches(Iterator[Any]):
    """What the script gets in place of its loader's iterator. During a replay it never ends."""

    def __init__(
        self, profiler: Profiler, source: Source, loader: Any, opener: "Opener", inner: Iterator[Any] | None
    ) -> None:
        self._profiler, self.source, self.loader, self.open = profiler, source, loader, opener
        self.inner, self.is_new = inner, True

    def __next__(self) -> Any:
        return self._profiler.next_batch(self)

    def __len__(self) -> int:
        return len(self.loader)

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("inner") or vars(self).get("loader"), name)


def _say(text: str) -> None:
    if find_place().rank == 0:
        print(f"audiobench: {text}", file=sys.stderr, flush=True)
