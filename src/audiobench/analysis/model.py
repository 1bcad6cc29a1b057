"""The one model behind every prediction.

Training goes at the pace of the slowest of three: the loader, the step with what loading adds to it, and the cores.
On other storage than was measured, the loader also waits for that.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from audiobench.analysis.load import SATURATED, Limit, Load, limit_of
from audiobench.analysis.stall import STALL_LIMIT, Stall
from audiobench.analysis.storage import Reads, shared_pace_ms
from audiobench.result.answer import Setup

LimitName = TypeVar("LimitName", bound=str)

MAX_WORKERS = 128
TOLERANCE = 1.03  # paces this close are equal: no short trial tells them apart
USABLE_SHARE = 0.95  # of the cores: batches come in order, so a saturated loader still leaves gaps
HARD_LIMITS = ("gil", "hand_over", "storage", "shards", "reader")  # that neither workers nor cores lift


@dataclass(frozen=True)
class Model:
    load: Load
    limit: Limit
    step_ms: float
    worker_ms: float  # for a batch, on a core of its own
    cpu_ms: float
    added_ms: float  # to a step whose batch is ready
    shares_gil: bool
    shared_clips: float | None  # in a batch, if the workers share each one, as DALI's threads do
    floor_ms: float = 0.0  # that the measured limit puts under the loader, whatever its workers
    contention: float = 0.0  # by this share, the step is slower while the loader runs
    reads: Reads | None = None  # of other storage than was measured. `worker_ms` then holds no wait for storage
    prefetch: int = 2

    @property
    def waiting_ms(self) -> float:
        """Of `worker_ms`, off the CPU."""
        return max(0.0, self.worker_ms - self.load.worker_cpu_ms)

    def loader_ms(self, workers: int, cores: float | None = None) -> float:
        if self.reads and workers:
            return max(self.bounds(workers, 1e-9, cores).values())
        return max(self._loader_bounds(workers, cores or self.load.cores).values())

    def end_to_end_ms(self, workers: int, step_ms: float | None = None) -> float:
        return max(self.bounds(workers, step_ms).values())

    def bounds(self, workers: int, step_ms: float | None = None, cores: float | None = None) -> dict[Any, float]:
        """Give the least time per step that each limit allows."""
        cores = cores or self.load.cores
        # A step of another length is another device's, whose host has one thread to run.
        step_cpu_share = self.load.step_cpu_share if step_ms is None else min(1.0, self.load.step_cpu_share)
        if step_ms is None:
            step_ms = self.step_ms
        if not workers:
            alone = self._loader_bounds(0, cores)
            alone["workers"] += step_ms
            if "cpu" in alone:
                alone["cpu"] += step_cpu_share * step_ms / cores
            return alone
        shared_ms = (self.cpu_ms + step_cpu_share * step_ms) / cores
        # More cores relieve the step, but not of threads that hold the GIL.
        crowding = 1.0 if self.shares_gil else min(1.0, self.load.cores / cores)
        model_ms = step_ms * (1 + self.contention * crowding) + self.added_ms
        bounds = {"model": model_ms} | self._loader_bounds(workers, cores) | {"cpu": shared_ms}
        if self.reads:
            bounds = self._with_reads(bounds, workers, max(1e-3, self.cpu_ms / max(1e-9, shared_ms)), self.reads)
        return bounds

    def _with_reads(self, bounds: dict[Any, float], workers: int, cores: float, reads: Reads) -> dict[Any, float]:
        """`cores` are those that the step leaves. The pace goes by the name of what is nearly full, if any is."""
        fed_ms = max(bounds["model"], bounds["cpu"], bounds["workers"])
        if self.shared_clips or reads.by_one_thread:  # its readers are threads of their own, with a queue
            name, readers = ("reader", 1) if reads.by_one_thread else ("latency", workers)
            pace_ms = reads.pace_ms(readers, reads.client_ms)
            covered_ms = 2 * self.prefetch * fed_ms
        else:
            on_cpu_ms = min(self.worker_ms, self.cpu_ms)
            on_cores_ms = shared_pace_ms(workers, cores, on_cpu_ms, reads.alone_ms + self.worker_ms - on_cpu_ms)
            pace_ms = max(reads.pace_ms(workers, self.worker_ms), on_cores_ms)
            name = "latency" if reads.alone_ms > self.worker_ms / 2 else "workers"
            if bounds["cpu"] > SATURATED * pace_ms:
                name = "cpu"
            readers = workers
            covered_ms = workers * self.prefetch * fed_ms - self.worker_ms
        if reads.floor_ms > SATURATED * pace_ms:
            name = "storage"
        bounds = bounds | {name: max(pace_ms, bounds.get(name, 0.0))}
        late_ms = reads.late_ms(readers, fed_ms, covered_ms)
        if late_ms > (TOLERANCE - 1) * fed_ms:
            name = "storage" if reads.floor_ms > fed_ms else "latency"
            bounds[name] = max(bounds.get(name, 0.0), fed_ms + late_ms)
        return bounds

    def _loader_bounds(self, workers: int, cores: float) -> dict[Any, float]:
        own_ms = self.load.handover_ms + self.load.copy_ms
        if not workers:
            alone = {"workers": self.worker_ms + self.load.copy_ms}
            if self.reads:
                alone["workers"] = self.reads.pace_ms(1, alone["workers"])
            if cores < 1:  # one thread needs no more
                alone["cpu"] = self.load.worker_cpu_ms / cores
            if self.limit == "storage" and self.load.workers:
                alone["storage"] = self.floor_ms
            return alone
        bounds = {
            "workers": self.worker_ms * _turn_share(workers, self.shared_clips),
            "cpu": self.cpu_ms / cores,
            "hand_over": own_ms,
        }
        if self.floor_ms:
            bounds[self.limit] = self.floor_ms
        return bounds

    def fewest_workers(self, most: int = MAX_WORKERS, least: int = 1) -> int:
        """Find the fewest workers that come within 3% of what `most` would give."""
        best_ms = TOLERANCE * self.end_to_end_ms(max(least, most))
        return next(workers for workers in range(least, max(least, most) + 1) if self.end_to_end_ms(workers) <= best_ms)

    def cores_needed(self, step_ms: float) -> float:
        """Give the cores that keep a step fed, with one for the training process."""
        return 1 + self.load.worker_cpu_ms / step_ms

    def needs(self, setup: Setup | None) -> dict[str, float]:
        """Give what each device needs to be kept fed, at the measured step."""
        step_ms = max(1e-6, self.step_ms)
        needed = {"cores": self.cores_needed(step_ms)}
        if self.floor_ms <= TOLERANCE * step_ms:
            needed["workers"] = max(1, math.ceil(self.worker_ms / step_ms / TOLERANCE))
        if setup and setup.stage_ms:
            needed["megabytes_per_second"] = setup.batch_bytes / step_ms / 1e3
        return needed


def binding_limit(bounds: Mapping[LimitName, float]) -> LimitName:
    """Name the bound that sets the pace."""
    return max(bounds, key=bounds.__getitem__)


def fit(load: Load, stall: Stall, setup: Setup | None, ranks: int) -> Model:
    """The model that gives the measured time at the measured point, but for any unexplained part of the stall."""
    limit = limit_of(load, setup, ranks)
    workers = load.workers
    is_native = bool(setup and setup.traits.native_threads)
    shared_clips = setup.batch_size if setup and is_native and not setup.batch_seconds else None
    worker_ms = load.loader_ms / _turn_share(workers, shared_clips) if workers else load.loader_ms - load.copy_ms
    if limit in ("cpu", "nested_threads"):
        worker_ms = min(worker_ms, load.worker_cpu_ms + min(load.blocked_ms, _read_ms(setup, math.inf)))
    elif limit in HARD_LIMITS:
        worker_ms = min(worker_ms, load.worker_cpu_ms + _read_ms(setup, 0.0))
    model = Model(
        load=load,
        limit=limit,
        step_ms=stall.step_ms,
        worker_ms=worker_ms,
        # Cores that count as saturated give no more than they gave.
        cpu_ms=load.loader_ms * load.cores if limit in ("cpu", "nested_threads") else load.cpu_ms / USABLE_SHARE,
        added_ms=load.handover_ms + load.copy_ms,
        shares_gil=load.in_threads and not is_native,
        shared_clips=shared_clips,
        floor_ms=load.loader_ms if limit in HARD_LIMITS else 0.0,
    )
    measured_ms = stall.end_to_end_ms - stall.parts_ms["unexplained"]
    bounds = model.bounds(workers)
    if not workers:
        return replace(model, worker_ms=max(0.0, measured_ms - stall.step_ms - load.copy_ms))
    if binding_limit(bounds) == "model" or stall.share < STALL_LIMIT / 2:
        contention_ms = stall.parts_ms["contention"]
        added_ms = max(0.0, measured_ms - stall.step_ms - contention_ms)
        model = replace(model, added_ms=added_ms, contention=contention_ms / max(1e-9, stall.step_ms))
        scale = min(1.0, measured_ms / max(1e-9, *(ms for name, ms in bounds.items() if name != "model")))
    else:
        scale = measured_ms / max(bounds.values())
    # While cores are left over, the two experiments are equal witnesses of a batch's CPU time.
    cpu_ms = model.cpu_ms * (math.sqrt(scale) if bounds["cpu"] < SATURATED * min(1, scale) * measured_ms else scale)
    return replace(model, worker_ms=worker_ms * scale, cpu_ms=cpu_ms, floor_ms=model.floor_ms * scale)


def _turn_share(workers: int, shared_clips: float | None) -> float:
    """Give the share of one worker's time.

    Threads that share a batch wait for its last clip, on average for half of it.
    """
    if not shared_clips:
        return 1 / workers
    return max(1 / shared_clips, 1 / workers + (1 - 1 / workers) / (2 * shared_clips))


def _read_ms(setup: Setup | None, unknown: float) -> float:
    if setup is None:
        return unknown
    return 0.0 if setup.cache == "warm" else setup.stage_ms.get("read", 0.0)
