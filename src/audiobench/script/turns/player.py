"""Stands for the training loader's iterator, and gives the script a batch only in its turn."""

import math
import time
import traceback
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from itertools import islice
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from audiobench.loader.order import length_of
from audiobench.nested import outer_bytes
from audiobench.result.hotspots import Hotspot
from audiobench.result.races import LoaderSetting, Turn
from audiobench.script.sources import Beneath, ScriptBatches, data_loader_in
from audiobench.script.turns.digests import COMPARED_STEPS, clips_in, digests_of
from audiobench.script.turns.inspection import Inspector, seed_all
from audiobench.script.turns.messages import (
    Digests,
    EndEpoch,
    EpochEnded,
    Glance,
    Inspect,
    Load,
    Loaded,
    Request,
    Sample,
    Train,
    Trained,
)
from audiobench.script.turns.stopwatch import Stopwatch
from audiobench.script.turns.twins import Onward, sampler_name, setting_of, with_setting
from audiobench.timing.clock import Clock
from audiobench.timing.sampling import LEAST_PHASE_SECONDS, LoaderSampling
from audiobench.timing.scripted import await_full_queue
from audiobench.timing.stream import BatchStream

QUIET_MS = 2.0  # between looks at the workers
_END_OF_EPOCH = object()


class Player(Iterator[Any]):
    """The script's own epoch ends only when it is asked to: a loader that runs out is started again, unseen.

    It calls `greet` after the first steps, and `on_hang_up` when the command wants no more.
    """

    def __init__(
        self,
        batches: ScriptBatches,
        digests: list[Digests],
        stopwatch: Stopwatch,
        sampling: LoaderSampling,
        greet: Callable[[], Connection],
        on_hang_up: Callable[[], NoReturn],
    ) -> None:
        self.loader = batches.loader
        self._latest_loader = batches.loader
        self._batches = batches
        self._digests = digests
        self._stopwatch = stopwatch
        self._clock = stopwatch.clock
        self._sampling = sampling
        self._greet = greet
        self._on_hang_up = on_hang_up
        self._own_setting = setting_of(self.loader)
        self._own = BatchStream(Beneath(self.loader, batches.open), Clock())
        self._own.go_on_with(Beneath(self.loader, batches.open), batches.inner)
        self._own.note_epoch(batches.taken)
        self._onward: Onward | None = None
        self._inspector: Inspector | None = None
        self._follow(self._own_setting)
        self._play = self._serve()

    def __next__(self) -> Any:
        batch = next(self._play)
        if batch is _END_OF_EPOCH:
            raise StopIteration
        return batch

    def on_epoch(self, loader: Any) -> None:
        """Note that the script iterates its training loader again."""
        self._latest_loader = loader
        self._stopwatch.disturb()

    def _serve(self) -> Iterator[Any]:
        for _ in range(COMPARED_STEPS):
            yield self._pull_and_digest()
        connection = self._greet()
        while True:
            try:
                request = connection.recv()
            except (EOFError, ConnectionError):
                self._on_hang_up()
            connection.send((yield from self._reply_to(request)))

    def _reply_to(self, request: Request) -> Generator[Any, None, object]:
        match request:
            case Load():
                return self._load(request)
            case Train():
                return (yield from self._train(request))
            case Sample():
                return self._sample(request)
            case Inspect():
                self._stop_own_workers()
                self._inspector = self._inspector or Inspector(self.loader, self._batches.open)
                return self._inspector.inspect(request)
            case Glance():
                return self._glance(request)
            case EndEpoch():
                start_s = time.perf_counter() - self._stopwatch.aside_s
                yield _END_OF_EPOCH
                between_s = time.perf_counter() - self._stopwatch.aside_s - start_s
                return EpochEnded(1e3 * max(0.0, between_s), self._latest_loader is not self.loader)

    def _pull_and_digest(self) -> Any:
        epochs = len(self._own.epoch_starts)
        batch = self._own.pull()
        if len(self._own.epoch_starts) > epochs:
            self._digests.append({})
        self._digests.append(digests_of(batch))
        return batch

    def _load(self, request: Load) -> Loaded:
        stream = self._own
        board = self._sampling.board
        before = board.work()
        for _ in range(request.untimed):
            self._pull_and_digest()
        workers = self._own_setting.num_workers if self._own_setting else 1
        pulls_ms = {}
        clips = 0
        for pull in range(stream.pulls, stream.pulls + request.timed):
            start_s = time.perf_counter()
            clips += clips_in(self._pull_and_digest())
            # Workers go on while a batch is digested, so that time is theirs too.
            pulls_ms[pull] = 1e3 * (time.perf_counter() - start_s) if workers else stream.waits_ms[pull]
        if request.rest_ms is None:
            await_full_queue(board, self._clock, QUIET_MS, math.inf)
        else:
            self._clock.sleep(request.rest_ms)
        after = board.work()
        starting = {start + offset for start in stream.epoch_starts for offset in range(max(1, workers))}
        steady_ms = [pull_ms for pull, pull_ms in pulls_ms.items() if pull not in starting]
        digests = list(self._digests)
        self._digests.clear()
        return Loaded(
            pulls_ms=steady_ms or list(pulls_ms.values()),
            making_ms=after.making_ms - before.making_ms,
            made=after.batches - before.batches,
            clips_per_batch=clips / request.timed,
            batches=digests,
        )

    def _train(self, request: Train) -> Generator[Any, None, Trained]:
        setting = request.setting or self._own_setting or LoaderSetting(0)
        stream = self._stream_for(request.setting, goes_on=not request.is_whole_epoch)
        self._follow(setting)
        try:
            for _ in range(request.untimed):
                stream.pull()
            batch = stream.pull()
        except Exception:  # such as a dataset that cannot be given to workers
            if setting == self._own_setting:
                raise
            return Trained(None, failure=traceback.format_exc())
        if request.setting and (workers := self._count_workers()) < setting.num_workers:
            return Trained(None, failure=f"The setting did not take hold: {workers} of its workers started.")
        for _ in range(request.settling):
            yield batch
            batch = stream.pull()
        turn: Turn = yield from self._stopwatch.time(stream, batch, request.steps, setting.num_workers)
        if request.times_restart or not request.setting:
            self._clock.sleep(request.rest_ms)
        if request.times_restart and turn.restart_ms is None:
            stream.end_epoch()
            stream.pull()
            turn = replace(turn, restart_ms=stream.waits_ms[-1])
            self._clock.sleep(0 if request.setting else request.rest_ms)
        epoch_batches = max(stream.epoch_lengths, default=None) or length_of(self.loader)
        return Trained(replace(turn, batch_bytes=outer_bytes(batch)), epoch_batches, self._stopwatch.batches_per_update)

    def _glance(self, request: Glance) -> list[Digests]:
        self._own.close()
        seed_all(data_loader_in(self._latest_loader), 0)
        batches = islice(Beneath(self._latest_loader, self._batches.open), request.batches)
        return [{"length": length_of(self._latest_loader) or 0}, *map(digests_of, batches)]

    def _sample(self, request: Sample) -> list[Hotspot]:
        setting = request.setting or self._own_setting
        stream = self._stream_for(request.setting, goes_on=True)
        stream.pull()
        self._sampling.run_phase(stream.pull, max(LEAST_PHASE_SECONDS, request.seconds))
        hotspots = self._sampling.hotspots(works_ahead=not setting or setting.num_workers > 0)
        return [hotspot for hotspot in hotspots if not hotspot.function.startswith(("BatchStream.", "Beneath."))]

    def _stream_for(self, setting: LoaderSetting | None, *, goes_on: bool) -> BatchStream:
        if setting is None:
            return self._own
        self._stop_own_workers()
        replaced = {}
        if goes_on and (name := sampler_name(self.loader)):
            self._onward = self._onward or Onward(getattr(data_loader_in(self.loader), name))
            replaced[name] = self._onward
        return BatchStream(Beneath(with_setting(self.loader, setting, **replaced), self._batches.open), Clock())

    def _follow(self, setting: LoaderSetting | None) -> None:
        if setting:
            self._sampling.board.follow(data_loader_in(self.loader).dataset, setting.num_workers)

    def _stop_own_workers(self) -> None:
        self._own.close()
        data_loader_in(self.loader)._iterator = None

    def _count_workers(self) -> int:
        self._clock.find_children()
        return len({process for process, _ in self._clock.schedule()} - {self._stopwatch.process})
