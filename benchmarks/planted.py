"""Real loaders and steps with planted costs, and their true stall from a plain training loop."""

import math
import queue
import random
import threading
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import count
from typing import Literal

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

TRUTH_WARMUP_SECONDS = 2.0
TRUTH_SECONDS = 4.5


@dataclass(frozen=True)
class Scenario:
    name: str
    workers: int
    prefetch: int
    work_ms: float  # per batch, on one worker
    step_ms: float
    work: Literal["sleep", "burn"] = "sleep"
    step: Literal["sleep", "burn", "async"] = "sleep"
    source: Literal["map", "stream", "generator"] = "map"  # a generator hides the DataLoader inside it
    epoch: int = 10**6
    jitter: float = 0.0
    pause_every: int = 0
    pause_ms: float = 0.0
    new_shape_ms: float = 0.0  # with it, nearly every batch has a new shape
    megabytes: float = 0.01


def spend(how: str, duration_ms: float) -> None:
    if how == "burn":  # CPU time, so that it stretches when cores are short
        end = time.thread_time() + duration_ms / 1e3
        while time.thread_time() < end:
            sum(range(200))
    else:
        time.sleep(duration_ms / 1e3)


def make_batch(scenario: Scenario, number: int) -> torch.Tensor:
    rng = random.Random(number)
    spend(scenario.work, scenario.work_ms * rng.uniform(1 - scenario.jitter, 1 + scenario.jitter))
    if scenario.pause_every and number % scenario.pause_every == scenario.pause_every - 1:
        time.sleep(scenario.pause_ms / 1e3)
    return torch.zeros(int(scenario.megabytes * 250_000) + (rng.randrange(10_000) if scenario.new_shape_ms else 0))


@dataclass
class _Map(Dataset[torch.Tensor]):
    scenario: Scenario

    def __len__(self) -> int:
        return self.scenario.epoch

    def __getitem__(self, number: int) -> torch.Tensor:
        return make_batch(self.scenario, number)


@dataclass
class _Stream(IterableDataset[torch.Tensor]):
    scenario: Scenario

    def __iter__(self) -> Iterator[torch.Tensor]:
        worker = get_worker_info()
        numbers = count(worker.id, worker.num_workers) if worker else count()
        return (make_batch(self.scenario, number) for number in numbers)


def make_loader(scenario: Scenario) -> Iterable[torch.Tensor]:
    dataset = _Map(scenario) if scenario.source == "map" else _Stream(scenario)
    prefetch = scenario.prefetch if scenario.workers else None
    loader = DataLoader(dataset, batch_size=None, num_workers=scenario.workers, prefetch_factor=prefetch)
    return (batch for batch in loader) if scenario.source == "generator" else loader


class Step:
    """As `async`, a thread plays a device with a queue of 8 steps, and nobody is told how to wait for it."""

    def __init__(self, scenario: Scenario) -> None:
        self._scenario = scenario
        self._shapes: set[int] = set()
        self._device: queue.Queue[None] = queue.Queue(8)
        if scenario.step == "async":
            threading.Thread(target=self._serve, daemon=True).start()

    def __call__(self, batch: torch.Tensor) -> None:
        if self._scenario.new_shape_ms and len(batch) not in self._shapes:
            self._shapes.add(len(batch))
            time.sleep(self._scenario.new_shape_ms / 1e3)
        if self._scenario.step == "async":
            self._device.put(None)
        else:
            spend(self._scenario.step, self._scenario.step_ms)

    def finish(self) -> None:
        self._device.join()

    def _serve(self) -> None:
        while True:
            self._device.get()
            time.sleep(self._scenario.step_ms / 1e3)
            self._device.task_done()


def true_stalls(scenario: Scenario) -> list[float]:
    """The stall in each stretch of one plain loop, against the same step with no loader. No code is audiobench's.

    The loop pays for the DataLoader's hand-over, as training does. `scenario` must be endless, with one shape.
    """
    step, batch = Step(scenario), torch.zeros(1)
    steps, start = math.ceil(1000 / scenario.step_ms), time.perf_counter()
    for _ in range(steps):
        step(batch)
    step.finish()
    alone = (time.perf_counter() - start) / steps

    batches = iter(make_loader(scenario))
    cycle = math.lcm(max(1, scenario.workers), scenario.pause_every or 1)

    def train(seconds: float) -> float:
        steps, start = 0, time.perf_counter()
        while steps % cycle or time.perf_counter() - start < seconds:
            step(next(batches))
            steps += 1
        return (time.perf_counter() - start) / steps

    step(next(batches))
    train(TRUTH_WARMUP_SECONDS)
    # Uneven batches make single stretches lopsided, so that only their mean is the truth.
    stretches = [TRUTH_SECONDS * 2] if scenario.jitter else [TRUTH_SECONDS / 3] * 3
    stalls = [1 - alone / train(seconds) for seconds in stretches]
    step.finish()
    return stalls
