"""Loaders in turns. Each has a process of its own, which is stopped while the others run."""

import os
import signal
import time
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack
from itertools import islice
from multiprocessing import get_context, set_start_method
from multiprocessing.connection import Connection
from typing import NamedTuple, TypeVar

import psutil

import audiobench

K = TypeVar("K")
Entrant = Callable[[], Iterator[float]]  # gives the seconds of audio in each batch


def built(*overrides: str, step_ms: float = 0.0) -> Generator[float, None, None]:
    """One of audiobench's loaders, as it is timed, in a plain loop whose step is a sleep."""
    with audiobench.build_loader("device=cpu", *overrides) as loader:
        feed = loader.timing_feed()
        assert feed.to_device
        for batch in map(feed.to_device, feed.batches):
            if step_ms:
                time.sleep(step_ms / 1e3)
            yield sum(batch.seconds)


def in_epochs(*overrides: str, on_host: bool = False) -> Generator[float, None, None]:
    """One of audiobench's loaders, as a training script iterates it. `on_host` leaves out the device's part."""
    with audiobench.build_loader("device=cpu", *overrides) as loader:
        if on_host:
            loader.backend.to_device = lambda batch, done=None: batch  # type: ignore[method-assign]
        while True:
            yield from (sum(batch.seconds) for batch in loader)


class Turn(NamedTuple):
    audio_seconds: float
    seconds: float
    cpu_seconds: float  # of all its processes


def total(turns: Iterable[Turn]) -> Turn:
    return Turn(*map(sum, zip(*turns, strict=True)))


def race(entrants: Mapping[K, Entrant], rounds: int, seconds: float = 0.5, warm_batches: int = 6) -> dict[K, float]:
    """Audio seconds a second."""
    return {
        name: one.audio_seconds / one.seconds
        for name, one in in_turns(entrants, rounds, seconds, 1, warm_batches).items()
    }


def in_turns(
    entrants: Mapping[K, Entrant], rounds: int, seconds: float, multiple: int, warm_batches: int
) -> dict[K, Turn]:
    """A turn is a `multiple` of so many batches. Stopped, a loader cannot refill its queue, and so stays steady."""
    context = get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.peers", "audiobench.experiments.preload"])
    with ExitStack() as stack:
        lanes = {}
        for name, entrant in entrants.items():
            ours, theirs = context.Pipe()
            process = context.Process(target=_lane, args=(entrant, theirs, warm_batches))
            process.start()
            theirs.close()
            assert process.pid
            stack.callback(_end, process.pid)
            ours.recv()
            os.killpg(process.pid, signal.SIGSTOP)
            lanes[name] = process.pid, ours
        turns: dict[K, list[Turn]] = {name: [] for name in lanes}
        for number in range(rounds):
            for name, (group, pipe) in list(lanes.items())[:: -1 if number % 2 else 1]:
                pipe.send((seconds, multiple))
                os.killpg(group, signal.SIGCONT)
                turns[name].append(pipe.recv())
                os.killpg(group, signal.SIGSTOP)
    return {name: total(some) for name, some in turns.items()}


def _lane(entrant: Entrant, pipe: Connection, warm_batches: int) -> None:
    os.setpgid(0, 0)
    set_start_method("fork", force=True)
    warnings.simplefilter("ignore")
    batches = entrant()
    for _ in range(warm_batches):
        next(batches)
    pipe.send(None)
    while True:
        (seconds, multiple), audio, cpu_start, start = pipe.recv(), 0.0, _cpu_seconds(), time.perf_counter()
        while time.perf_counter() - start < seconds:
            audio += sum(islice(batches, multiple))
        pipe.send(Turn(audio, time.perf_counter() - start, _cpu_seconds() - cpu_start))


def _cpu_seconds() -> float:
    """With the workers that are alive, and those that have ended."""
    return sum(sum(one.cpu_times()[:4]) for one in (psutil.Process(), *psutil.Process().children()))


def _end(group: int) -> None:
    os.killpg(group, signal.SIGKILL)
