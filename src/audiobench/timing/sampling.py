"""Puts a dormant sampler into a DataLoader's workers, under any start method, and collects what they see."""

import mmap
import os
import pickle
import random
import shutil
import struct
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, nullcontext, suppress
from functools import partial
from multiprocessing.process import BaseProcess
from pathlib import Path
from tempfile import mkdtemp
from typing import Any, TypeVar

from audiobench.result.hotspots import Hotspot
from audiobench.timing.audio_calls import AudioCalls
from audiobench.timing.board import Board
from audiobench.timing.hotspots import hotspots_from
from audiobench.timing.sampler import Frame, Sampler, Samples, Spent, Stack

T = TypeVar("T")

SAVE_EVERY_SECONDS = 0.25  # a worker may be killed, so it cannot leave saving to its end
PHASE_SHARE = 0.07  # of a measurement's budget
MOST_PHASE_SECONDS = 10.0  # some thousands of samples a worker, which is plenty
LEAST_PHASE_SECONDS = 2 * SAVE_EVERY_SECONDS  # for a phase in which workers have yet to save anything
LEAST_BATCHES = 8  # towards which a slow loader's phase is drawn out
MOST_PHASES = 3
SLOW_SAMPLER_MS = 2.0  # for a batch, beyond which the training process is sampled for waiting too
_CONTROL = struct.Struct("Qd")  # the id of the dataset to sample, or 0 for any; and the share of its batches
_FEEDER = (Frame("multiprocessing/queues.py", "Queue._feed", 0),)  # the thread that sends a worker's batches


def phase_seconds(budget_seconds: float) -> float:
    return min(MOST_PHASE_SECONDS, PHASE_SHARE * budget_seconds)


class LoaderSampling:
    """Enter it before the workers start. Nothing is sampled until `select`.

    with LoaderSampling() as sampling:
        batches = iter(loader)
        sampling.run_phase(lambda: next(batches), seconds=3)
        sampling.hotspots()
    """

    def __init__(self, parent: Path | None = None) -> None:
        self._parent = parent
        self._stack = ExitStack()
        self._dice = random.Random(0)
        self._dataset = 0
        self._share = 0.0
        self._pulls = 0
        self._fetched = 0
        self.sampler_ms = 0.0  # in all, in the sampler of the dataset that the `board` follows
        self._has_slow_sampler = False
        self._sampler: Sampler | None = None
        self._waits_for_workers = False  # then the workers' own samples account for this process's waiting

    def __enter__(self) -> "LoaderSampling":
        self._folder = Path(mkdtemp(prefix="audiobench-", dir=self._parent))
        self._stack.callback(shutil.rmtree, self._folder, ignore_errors=True)
        (self._folder / "control").write_bytes(bytes(_CONTROL.size))
        self._control = self._stack.enter_context(_control_in(self._folder))
        self._stack.callback(self.select, None, 0.0)  # for workers that live on
        self.board = Board(self._folder / "board")

        def start(original: Callable[[Any], None], process: Any) -> None:
            target = process._target
            if getattr(target, "__name__", "") == "_worker_loop":  # torch's, or torchdata's
                held = process._args[1]  # the dataset, which a newer torch passes in a list
                dataset = held[0] if type(held) is list and len(held) == 1 else held
                process._target = partial(_run_worker, target, self._folder, id(dataset))
            original(process)

        def count(original: Callable[[Any], T], iterator: Any) -> T:
            batch = original(iterator)
            if self._share and self._dataset in (0, id(iterator._dataset)):
                self._fetched += 1
                self._waits_for_workers = iterator._num_workers > 0
            return batch

        def time_sampler(original: Callable[[Any], T], iterator: Any) -> T:
            start_s = time.perf_counter()
            indices = original(iterator)
            if self.board.follows(id(iterator._dataset)):
                taken_ms = 1e3 * (time.perf_counter() - start_s)
                self.sampler_ms += taken_ms
                self._has_slow_sampler = taken_ms > SLOW_SAMPLER_MS
            return indices

        self._stack.callback(_wrap(BaseProcess, "start", start))
        if module := sys.modules.get("torch.utils.data.dataloader"):
            self._stack.callback(_wrap(module._BaseDataLoaderIter, "__next__", count))
            self._stack.callback(_wrap(module._BaseDataLoaderIter, "_next_index", time_sampler))
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def select(self, dataset: object | None, share: float) -> None:
        """Sample this share of the batches from now on: those of `dataset`, or with None of any."""
        self._dataset = 0 if dataset is None else id(dataset)
        self._share = share
        _CONTROL.pack_into(self._control, 0, self._dataset, share)

    def pull(self, next_batch: Callable[[], T]) -> T:
        """Call `next_batch()`, with what this process does for it sampled in its turn."""
        is_sampled = self._dice.random() < self._share and threading.current_thread() is threading.main_thread()
        if is_sampled and not self._sampler:
            with suppress(OSError):
                self._sampler = Sampler()
                self._stack.callback(self._sampler.close)
        sampler = self._sampler if is_sampled else None
        looks = self._has_slow_sampler or not self._waits_for_workers
        batch = sampler.call(next_batch, looks=looks) if sampler else next_batch()
        if self._share:
            self._pulls += 1
        return batch

    def run_phase(self, next_batch: Callable[[], object], seconds: float) -> None:
        """Sample every batch of the loader alone, for about `seconds`."""
        start = time.perf_counter()
        first = self._pulls
        self.select(None, 1.0)
        try:
            while (phases := (time.perf_counter() - start) / seconds) < MOST_PHASES:
                if phases >= 1 and self._pulls - first >= LEAST_BATCHES and self._has_enough():
                    break
                self.pull(next_batch)
        finally:
            self.select(None, 0.0)

    def hotspots(self, *, works_ahead: bool = False, is_in_process: bool = False) -> list[Hotspot]:
        """If the loader `works_ahead`, a wait of this process inside it is only for that work.

        If it `is_in_process`, any workers are another loader's.
        """
        workers = self._workers()
        own = self._sampler.samples() if self._sampler else Samples()
        if is_in_process:
            return hotspots_from([(own, 1 / max(1, own.batches))])
        fetches = sum(worker.batches for worker in workers)
        if self._has_workers() and not fetches:
            return []
        # A wrapper may make its batch from several of the DataLoader's.
        weight = (self._fetched / self._pulls if self._fetched and self._pulls else 1.0) / max(1, fetches)
        if fetches:
            own.spent = {
                stack: spent if _is_in_sampler(stack) else spent._replace(waiting=0.0)
                for stack, spent in own.spent.items()
            }
        weighted = [*((worker, weight) for worker in workers), (own, 1 / max(1, own.batches))]
        return hotspots_from(weighted, own if works_ahead else None)

    def audio_calls(self) -> list[AudioCalls]:
        """List what the sampled batches of each process opened and decoded."""
        own = [self._sampler.samples()] if self._sampler else []
        return [samples.audio for samples in [*own, *self._workers()]]

    def _has_workers(self) -> bool:
        return any(self._folder.glob(f"{self._dataset or '*'}.started"))

    def _has_enough(self) -> bool:
        """What lay in the workers' queues was made before the sampling began."""
        return not self._has_workers() or sum(samples.batches for samples in self._workers()) >= LEAST_BATCHES

    def _workers(self) -> list[Samples]:
        return [pickle.loads(file.read_bytes()) for file in self._folder.glob("*.samples")]


def _is_in_sampler(stack: Stack) -> bool:
    return any(frame.function.endswith("_next_index") for frame in stack)


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> Callable[[], None]:
    """Have `wrapper(original, self, ...)` stand for a method. Returns what undoes that."""
    original = getattr(owner, name)
    setattr(owner, name, lambda *arguments: wrapper(original, *arguments))
    return partial(setattr, owner, name, original)


def _control_in(folder: Path) -> mmap.mmap:
    with (folder / "control").open("r+b") as file:
        return mmap.mmap(file.fileno(), 0)


def _run_worker(loop: Callable[..., None], folder: Path, dataset: int, *arguments: Any, **options: Any) -> None:
    from torch.utils.data._utils import fetch

    with ExitStack() as stack:
        with suppress(OSError):
            worker = _Worker(folder, dataset)
            stack.callback(worker.save)
            for kind in (fetch._MapDatasetFetcher, fetch._IterableDatasetFetcher):
                _wrap(kind, "fetch", worker.fetch)
        loop(*arguments, **options)


class _Worker:
    def __init__(self, folder: Path, dataset: int) -> None:
        self._file = folder / f"{os.getpid()}.samples"
        self._control = _control_in(folder)
        self._dataset = dataset
        self._dice = random.Random()
        self._fetches = 0
        self._saved_at = 0.0
        self._is_fetching = False
        self._sampler: Sampler | None = None
        self._board = Board(folder / "board")
        (folder / f"{dataset}.started").touch()

    def fetch(self, original: Callable[..., T], *arguments: Any) -> T:
        if self._is_fetching:  # the dataset has a DataLoader of its own
            return original(*arguments)
        dataset, share = _CONTROL.unpack(self._control)
        # The first batch pays for imports and buffers.
        is_sampled = self._fetches and dataset in (0, self._dataset) and self._dice.random() < share
        if is_sampled and not self._sampler:
            with suppress(OSError):
                self._sampler = Sampler()
        number = sys.modules["torch.utils.data"].get_worker_info().id
        noting = self._board.making(number, is_timed=self._fetches > 0)
        self._fetches += 1
        self._is_fetching = True
        try:
            with noting if self._board.follows(self._dataset) else nullcontext():
                if is_sampled and self._sampler:
                    return self._sampler.call(original, *arguments)
                return original(*arguments)
        finally:
            self._is_fetching = False
            if is_sampled and time.monotonic() - self._saved_at > SAVE_EVERY_SECONDS:
                self.save()

    def save(self) -> None:
        if not self._sampler:
            return
        samples = self._sampler.samples()
        with suppress(OSError):  # the folder goes with the measurement, and a persistent worker does not
            feeders = [
                thread.ident for thread in threading.enumerate() if thread.name == "QueueFeederThread" and thread.ident
            ]
            sending_s = sum(time.clock_gettime(time.pthread_getcpuclockid(ident)) for ident in feeders)
            samples.spent[_FEEDER] = Spent(native=1e3 * sending_s * samples.batches / max(1, self._fetches - 1))
            self._file.with_suffix(".partial").write_bytes(pickle.dumps(samples))
            self._file.with_suffix(".partial").replace(self._file)
        self._saved_at = time.monotonic()
