"""A loader, a device and a clock in simulated time: the timing logic runs exactly, and at once."""

import random
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count, islice
from typing import Any, Literal

from audiobench.distributed.group import RankGroup
from audiobench.loader.feed import Feed, Twin
from audiobench.loader.order import MIN_BATCHES, Order
from audiobench.report.results import Result, conclude
from audiobench.result.timings import ReadAhead, Usage
from audiobench.timing.clock import Clock
from audiobench.timing.measurement import Measurement
from audiobench.timing.workers import Schedule

ENVIRONMENT = {"time": "", "system": "simulated", "cpu": "simulated", "cores": 2, "memory_bytes": 2**34, "gpu": None,
               "python": "", "packages": {}}  # fmt: skip


class SimulatedClock(Clock):
    """With `sees_device` its marks lie on the device's timeline, as CUDA events do."""

    def __init__(self, sees_device: bool = False) -> None:
        self.time_ms = self.device_free_ms = self.loader_cpu_ms = 0.0
        self.work: deque[tuple[float, float, float]] = deque()  # start, end, and the share of it on the CPU
        self._sees_device, self._children = sees_device, []

    def now_ms(self) -> float:
        return self.time_ms

    def sleep(self, duration_ms: float) -> None:
        self.time_ms += duration_ms

    def mark(self) -> float:
        return max(self.time_ms, self.device_free_ms) if self._sees_device else self.time_ms

    def gaps_ms(self, marks: list[Any]) -> list[float]:
        self.time_ms = self.mark()
        return super().gaps_ms(marks)

    def find_children(self) -> None:
        pass

    def usage(self) -> Usage:
        while self.work and self.work[0][1] <= self.time_ms:
            start, end, share = self.work.popleft()
            self.loader_cpu_ms += share * (end - start)
        running_ms = sum(share * max(0.0, min(end, self.time_ms) - start) for start, end, share in self.work)
        return Usage(wall_ms=self.time_ms, children_cpu_ms=self.loader_cpu_ms + running_ms)

    def schedule(self) -> Schedule:
        return {}


@dataclass(frozen=True)
class World:
    """A DataLoader whose workers take turns, and a step."""

    work_ms: float  # per batch, on one worker
    step_ms: float
    workers: int = 0
    prefetch: int = 2
    handover_ms: float = 0.0
    cpu_share: float = 0.0  # of a worker's time
    jitter: float = 0.0  # the relative spread of both costs
    epoch: int | None = None  # batches; None: endless
    restart_ms: float = 300.0
    pause_every: int = 0
    pause_ms: float = 0.0
    shapes: int = 1
    new_shape_ms: float = 0.0
    run_ahead: int = 0  # steps that the device queues before the host must wait
    sync_every: int = 0  # or: the host waits for the device once in this many steps
    sees_device: bool = False
    declared: bool = True  # whether the measurement is told the workers and their prefetch
    cost_at: Callable[[int], float] | None = None  # a batch's ms by its position in the epoch, in place of work_ms
    step_at: Callable[[int], float] | None = None  # likewise, the step's
    kind: Literal["stream", "sized", "map"] = "stream"  # whether it has a len(), and a sampler too
    tail_share: float = 0.0  # of the batches, at random, that take pause_ms more
    slow_every: int = 0
    slow_ms: float = 0.0  # that such a step takes more
    hidden: int = 0  # queued batches, beyond those that are declared


class _Sized(int):
    """A position, which also passes for an array of some size."""

    shape = ()

    def __new__(cls, position: int, nbytes: int = 0) -> "_Sized":
        sized = super().__new__(cls, position)
        vars(sized)["nbytes"] = nbytes
        return sized


class Simulation:
    def __init__(self, world: World, seed: int = 0) -> None:
        self.world, self.clock = world, SimulatedClock(world.sees_device)
        self._random = random.Random(seed)
        self._seen: set[int] = set()
        self._queued: deque[float] = deque()
        self._steps, self._stepping_ms = 0, 0.0
        self.order: Order | None = None

    def __iter__(self) -> Iterator[int]:
        """A batch is its shape; or its position, if the step's time follows that."""
        world, clock = self.world, self.clock
        clock.sleep(world.restart_ms)
        free_ms, queue = [0.0] * world.workers, deque[tuple[int, float]]()
        numbers = enumerate(self.order or (range(world.epoch) if world.epoch else count()))

        def ask(batches: int) -> None:
            for turn, number in islice(numbers, batches):
                worker = turn % world.workers
                free_ms[worker] = self._work(max(free_ms[worker], clock.time_ms), number)
                queue.append((number, free_ms[worker]))

        def batch(number: int) -> int:
            if world.step_at:
                return _Sized(number, round(1e3 * world.step_at(number)))
            shape = self._random.randrange(world.shapes)
            return _Sized(shape, 1000 + shape) if world.new_shape_ms else shape

        ask(world.workers * world.prefetch + world.hidden)
        while queue:
            number, ready_ms = queue.popleft()
            clock.time_ms = max(clock.time_ms, ready_ms) + world.handover_ms
            ask(1)
            yield batch(number)
        for _, number in numbers:  # there are no workers
            clock.time_ms = self._work(clock.time_ms, number)
            yield batch(number)

    def step(self, shape: int) -> None:
        world, clock = self.world, self.clock
        if shape not in self._seen:
            self._seen.add(shape)
            clock.sleep(world.new_shape_ms)
        self._steps += 1
        step_ms = self._vary(world.step_at(shape) if world.step_at else world.step_ms)
        step_ms += world.slow_ms if world.slow_every and self._steps % world.slow_every == 0 else 0.0
        clock.device_free_ms = max(clock.device_free_ms, clock.time_ms) + step_ms
        self._stepping_ms += step_ms
        self._queued.append(clock.device_free_ms)
        if world.sync_every:
            clock.time_ms = max(clock.time_ms, clock.device_free_ms if self._steps % world.sync_every == 0 else 0)
        elif len(self._queued) > world.run_ahead:
            clock.time_ms = max(clock.time_ms, self._queued.popleft())

    def measure(
        self,
        seconds: float = 30,
        step: Callable[[int], None] | None = None,
        group: RankGroup | None = None,
        **feed: Any,
    ) -> Result:
        measurement = Measurement(
            self.feed(**feed), step or self.step, seconds, lambda: self.clock, group or RankGroup()
        )
        return conclude(measurement.run(), ENVIRONMENT)

    def feed(self, **fields: Any) -> Feed:
        world = self.world
        ahead = ReadAhead(world.workers, world.workers * world.prefetch) if world.declared else None
        epoch_batches = None if world.kind == "stream" else world.epoch
        return Feed(self, ahead, epoch_batches=epoch_batches, make_twin=self._twin, **fields)

    def _twin(self) -> Twin | None:
        epoch = self.world.epoch or 0
        if self.world.kind != "map" or epoch < MIN_BATCHES:
            return None
        self.order = Order(epoch, lambda position: iter(range(position, epoch)))
        return self, self.order

    def true_epoch_stall(self, steps: int = 48_000) -> float:
        """From a plain training loop over whole epochs, restarts and all."""
        if not self.world.epoch:
            return self.true_stall(steps)
        self._seen.update(range(self.world.shapes))
        while self._steps < steps:
            for batch in self:
                self.step(batch)
        return 1 - self._stepping_ms / self.clock.device_free_ms

    def true_stall(self, steps: int = 48_000) -> float:
        """From a plain training loop, long enough that its start does not matter. The world must be endless."""
        self._seen.update(range(self.world.shapes))
        batches, start_ms = iter(self), 0.0
        for number in range(-2000, steps):
            if number == 0:
                start_ms, self._stepping_ms = self.clock.device_free_ms, 0.0
            self.step(next(batches))
        return 1 - self._stepping_ms / (self.clock.device_free_ms - start_ms)

    def _work(self, start_ms: float, number: int) -> float:
        end_ms = start_ms + self._cost_ms(number)
        if self.world.cpu_share:
            self.clock.work.append((start_ms, end_ms, self.world.cpu_share))
        return end_ms

    def _cost_ms(self, number: int) -> float:
        world = self.world
        pauses = world.pause_every > 0 and number % world.pause_every == world.pause_every - 1
        pauses |= world.tail_share > 0 and self._random.random() < world.tail_share
        return self._vary(world.cost_at(number) if world.cost_at else world.work_ms) + (
            world.pause_ms if pauses else 0.0
        )

    def _vary(self, mean_ms: float) -> float:
        jitter = self.world.jitter
        return mean_ms * self._random.gammavariate(jitter**-2, jitter**2) if jitter else mean_ms


def share_covered(world: World, runs: int) -> float:
    """How often the 95% interval holds the true stall."""
    truth = Simulation(world, seed=-1).true_stall(200_000)
    truth = round(truth, 9)  # no stall is exactly none
    intervals = (Simulation(world, seed).measure().summary.stall_interval for seed in range(runs))
    return sum(low <= truth <= high for low, high in intervals) / runs
