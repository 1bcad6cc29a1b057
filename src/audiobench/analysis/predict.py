"""What-if: a measured way of loading under another step, with other workers, on another host or other storage."""

import math
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from audiobench.analysis.analysis import Analysis
from audiobench.analysis.model import MAX_WORKERS, Model, binding_limit
from audiobench.analysis.storage import Reads
from audiobench.defaults import PACKED_SHARD_BYTES, SHARD_BLOCK_BYTES
from audiobench.result.answer import Setup
from audiobench.result.plans import Conditions, Prediction, Storage

SEGMENT_REQUESTS = 3  # for a part of a recording: its size, its header, and the part
CACHE_SHARE = 0.8  # of a host's memory, that can hold the corpus
WORKERS_PER_CORE = 4  # the most that are chosen, since each takes memory
LEAST_MOST_WORKERS = 8
CLOSE_RATIO = 1.02  # of paces: more workers than come this close to the best are not worth having
# The interval moves each cost by this share, beside the noise of its measurement:
CPU_MARGIN = 0.25
WAIT_MARGIN = 0.10
ADDED_MARGIN = 1.0  # of what loading adds to a step
STEP_MARGIN = 0.015  # of the step, for what that may be besides
CLIENT_REQUEST_MS = 3.0  # of CPU time: the most that is allowed for a storage client that was not measured
CLIENT_MEGABYTE_MS = 2.0
# Timing an option removes those margins, but not the share by which its work or its storage changes within minutes.
DRIFTS = {"work": 0.2, "storage": 0.08}
SIDES = (-1, 0, 1)  # costs at their least, as expected, and at their most


@dataclass(frozen=True)
class Correction:
    """What timing a way with some number of workers showed."""

    timed_ms: float
    added_ms: float
    contention: float
    ratios: Mapping[int, Mapping[str, float]]  # of the pace over the model's bounds, by side and by `group_of`
    limit: str | None  # the group that set the pace; None if none of the loader's did
    late_ms: Mapping[int, float]  # by side: a pace that the storage set, where the model saw no such limit


@dataclass(frozen=True)
class Way:
    """A way of loading, as it was measured. Amounts are of one batch, and 0 where they are not known."""

    model: Model
    noise: float  # half the interval of its pace, as a share
    audio_seconds: float
    size_bytes: float
    requests: float
    setup: Setup | None
    ranks: int = 1
    read_ms: float = 0.0  # of the model's `worker_ms`, in which it waited for the storage that it was measured on
    client_ms: float | None = None  # CPU time that reading from the target's storage adds; None if it is not known
    tar_bytes: float | None = None  # of a shard; None for one that `pack` would write
    corrections: Mapping[int, Correction] = field(default_factory=dict)  # by the workers that it was timed with


@dataclass(frozen=True)
class Machine:
    """The conditions, with all that was not given filled in."""

    step_ms: float | None  # None: each way's own, as it was measured
    ranks: int
    hosts: int
    cores: float  # of one host
    given: Conditions
    hours: float | None = None
    memory_bytes: float | None = None  # None: nothing that was read is taken to stay there
    storage: Storage | None = None  # measured, for what was not given
    is_step_known: bool = True  # in how much of a core it uses

    @property
    def rank_cores(self) -> float:
        return self.cores / math.ceil(self.ranks / self.hosts)

    @property
    def latency_ms(self) -> float | None:
        given = self.given.latency_ms
        return self.storage.latency_ms if given is None and self.storage else given

    @property
    def megabytes_per_second(self) -> float | None:
        measured = self.storage.megabytes_per_second if self.storage and self.storage.is_saturated else None
        return self.given.storage_mb_per_second or measured

    @property
    def has_storage(self) -> bool:
        """Whether a figure of it was given or measured."""
        return self.latency_ms is not None or self.megabytes_per_second is not None

    def corpus_bytes(self, way: Way) -> float | None:
        """Work out the size of the corpus, if it is kept in this way."""
        if not (self.hours and way.audio_seconds and way.size_bytes):
            return None
        return 3600 * self.hours * way.size_bytes / way.audio_seconds

    def caches(self, way: Way) -> bool:
        """Ranks get other clips in each epoch, so every host has to hold them all."""
        size_bytes = self.corpus_bytes(way)
        return bool(size_bytes and self.memory_bytes and size_bytes <= CACHE_SHARE * self.memory_bytes)


def requests_for(clips: float, size_bytes: float, *, in_shards: bool, has_segments: bool = False) -> float:
    if in_shards:
        return size_bytes / SHARD_BLOCK_BYTES
    return clips * SEGMENT_REQUESTS if has_segments else clips


def way_of(analysis: Analysis) -> Way:
    model = analysis.model
    summary = analysis.summary
    setup = analysis.setup
    low, high = analysis.stall.interval
    audio_seconds = (summary.audio_seconds_per_second or 0.0) * summary.end_to_end_ms / 1e3 / summary.world_size
    noise = min(1.0, (high - low) / 2 / (1 - summary.stall_share))
    if setup is None:
        return Way(model, noise, audio_seconds, 0.0, 0.0, None, summary.world_size)
    size_bytes = setup.audio_second_bytes * audio_seconds
    if setup.fixed_seconds or not size_bytes:
        size_bytes = setup.batch_bytes
    return Way(
        replace(model, prefetch=setup.prefetch),
        noise,
        audio_seconds,
        size_bytes,
        requests_for(setup.batch_opens, size_bytes, in_shards=setup.corpus.layout != "local"),
        setup,
        summary.world_size,
        read_ms=0.0 if setup.cache == "warm" else model.waiting_ms,
        client_ms=0.0 if setup.cache == "remote" else None,
        tar_bytes=setup.corpus.tar_bytes,
    )


def measured_host(analysis: Analysis) -> tuple[int, float]:
    """Give the hosts that were measured, and the cores of one."""
    hosts = len({rank.host for rank in analysis.timings.ranks})
    return hosts, analysis.load.cores * math.ceil(len(analysis.ranks) / hosts)


def machine_like(analysis: Analysis, given: Conditions) -> Machine:
    """What is not given stays as it was measured."""
    hosts, cores = measured_host(analysis)
    way = way_of(analysis)
    hours = given.hours
    if not hours and (setup := way.setup) and setup.corpus.path and setup.store == "auto" and way.size_bytes:
        hours = setup.corpus.source_bytes / way.size_bytes * way.audio_seconds / 3600
    is_remote = bool(way.setup and way.setup.cache == "remote")
    memory_bytes = None if is_remote else given.memory_gb and 1e9 * given.memory_gb
    return Machine(
        given.step_ms, given.ranks or way.ranks, given.hosts or hosts, given.cores or cores, given, hours, memory_bytes
    )


def predict(way: Way, machine: Machine, workers: int | None = None) -> Prediction:
    """Predict, with no caveats yet. With no `workers`, it takes the fewest that do as well as any, even at worst."""
    model = placed(way, machine, 0)
    step_ms = machine.step_ms or model.step_ms
    cores = machine.rank_cores
    if workers is None:
        workers = max(_fewest_workers(model, machine), _fewest_workers(placed(way, machine, 1), machine))
    by_side = [_bounds(way, machine, workers, side) for side in SIDES]
    bounds = by_side[1]
    limit = binding_limit(bounds)
    end_to_end_ms = bounds[limit]
    paces_ms = [max(side_bounds.values()) for side_bounds in by_side]
    if workers in way.corrections:
        paces_ms += [_drifted_ms(bounds, -1), _drifted_ms(bounds, 1)]
    rate = 1e3 * way.audio_seconds * machine.ranks / end_to_end_ms
    stall = 1 - step_ms / end_to_end_ms
    epoch_hours = machine.hours / rate if machine.hours and rate else None
    size_bytes = machine.corpus_bytes(way)
    lost_hours = None if epoch_hours is None else epoch_hours * machine.ranks * stall
    price = machine.given.gpu_hour_cost
    return Prediction(
        step_ms=step_ms,
        workers=workers,
        ranks=machine.ranks,
        cores=machine.cores,
        loader_ms=model.loader_ms(workers, cores),
        end_to_end_ms=end_to_end_ms,
        stall_share=stall,
        audio_seconds_per_second=rate or None,
        limit=limit,
        beyond_measured=[],
        stall_interval=(1 - step_ms / max(step_ms, min(paces_ms)), 1 - step_ms / max(paces_ms)),
        epoch_hours=epoch_hours,
        gpu_hours_lost=lost_hours,
        money_lost=None if price is None or lost_hours is None else price * lost_hours,
        terabytes=size_bytes and size_bytes / 1e12,
        megabytes_per_second=way.size_bytes * machine.ranks / end_to_end_ms / 1e3 or None,
    )


def group_of(limit: str) -> str:
    """Name what a limit is one of: the model, the storage, or the loader's own work."""
    if limit in ("latency", "storage", "reader"):
        return "storage"
    return "model" if limit == "model" else "work"


def grouped(bounds: Mapping[str, float]) -> dict[str, float]:
    """Give the largest bound of each group."""
    return {group_of(limit): bounds[limit] for limit in sorted(bounds, key=bounds.__getitem__)}


def _fewest_workers(model: Model, machine: Machine) -> int:
    def pace_ms(workers: int) -> float:
        return max(model.bounds(workers, machine.step_ms, machine.rank_cores).values())

    most = min(MAX_WORKERS, max(LEAST_MOST_WORKERS, round(WORKERS_PER_CORE * machine.rank_cores)))
    enough_ms = CLOSE_RATIO * pace_ms(most)
    return 1 + bisect_left(range(1, most), True, key=lambda workers: pace_ms(workers) <= enough_ms)


def _bounds(way: Way, machine: Machine, workers: int, side: int) -> dict[Any, float]:
    """Give the least time for a step that each limit allows, as corrected by the way's timings."""
    if not way.corrections:
        return placed(way, machine, side).bounds(workers, machine.step_ms, machine.rank_cores)
    correction = way.corrections.get(workers) or way.corrections[max(way.corrections)]
    timed = replace(way.model, added_ms=correction.added_ms, contention=correction.contention)
    model = placed(replace(way, model=timed), machine, side)
    bounds = {
        limit: bound_ms * _factor(way, workers, group_of(limit), side)
        for limit, bound_ms in model.bounds(workers, machine.step_ms, machine.rank_cores).items()
    }
    if workers in way.corrections and side in correction.late_ms:
        bounds["latency"] = max(bounds.get("latency", 0.0), correction.late_ms[side])
    if model.reads and machine.megabytes_per_second:  # a brief timing can beat the link, on what its workers held
        link_ms = way.size_bytes * machine.ranks / machine.megabytes_per_second / 1e3
        bounds["storage"] = max(bounds.get("storage", 0.0), link_ms)
    return bounds


def _factor(way: Way, workers: int, group: str, side: int) -> float:
    """Give the factor that corrects a group's bounds.

    A timing shows it if that group set the pace, or was expected to be slower than the pace. It is interpolated between
    the numbers of workers that showed it. Any other timing says only that the bound is no more than its pace.
    """
    shown = {
        timed_workers: correction.ratios[0][group]
        for timed_workers, correction in sorted(way.corrections.items())
        if group == correction.limit or correction.ratios[0].get(group, 1.0) < 1
    }
    factor = float(np.interp(workers, list(shown), list(shown.values()))) if shown else 1.0
    if not (correction := way.corrections.get(workers)):
        return factor
    ratio = correction.ratios[side].get(group, math.inf)
    return ratio if group == correction.limit else min(ratio, factor)


def _drifted_ms(bounds: Mapping[str, float], side: int) -> float:
    return max(bound_ms * (1 + DRIFTS.get(group, 0.0)) ** side for group, bound_ms in grouped(bounds).items())


def placed(way: Way, machine: Machine, side: int) -> Model:
    """Put the model on that machine's storage, with its costs at their least (-1), as expected (0) or at most (1)."""
    model = _without_measured_storage(way, machine)
    if model.limit == "storage":  # all ranks share it
        model = replace(model, floor_ms=model.floor_ms * machine.ranks / way.ranks)
    if side > 0 and model.shares_gil and not model.floor_ms:  # at worst, more threads than were measured gain no CPU
        model = replace(model, limit="gil", floor_ms=min(model.load.worker_cpu_ms, model.load.loader_ms))
    if side < 0 and not machine.is_step_known:
        model = replace(model, load=replace(model.load, step_cpu_share=0.0))
    cpu_share = min(1.0, model.cpu_ms / max(1e-9, model.worker_ms))
    factor = (1 + math.hypot(way.noise, max(WAIT_MARGIN, CPU_MARGIN * cpu_share))) ** side
    reads = _reads(way, machine, side) if machine.has_storage and not machine.caches(way) else None
    client_ms = reads.client_ms if reads else 0.0
    unknown_added_ms = STEP_MARGIN * (machine.step_ms or model.step_ms) if side > 0 else 0.0
    return replace(
        model,
        worker_ms=factor * (model.worker_ms if model.shared_clips else model.worker_ms + client_ms),
        cpu_ms=(1 + math.hypot(way.noise, CPU_MARGIN)) ** side * (model.cpu_ms + client_ms),
        floor_ms=factor * model.floor_ms,
        added_ms=model.added_ms * (1 + ADDED_MARGIN * side) + unknown_added_ms,
        contention=model.contention * (1 + ADDED_MARGIN * side),
        reads=reads,
    )


def _without_measured_storage(way: Way, machine: Machine) -> Model:
    """A figure that is not given stays as it was measured, so the measured wait goes only if both are replaced."""
    model = way.model
    if not (machine.caches(way) or machine.has_storage):
        return model
    has_rate = machine.megabytes_per_second is not None
    is_known = machine.storage is not None or (has_rate and machine.latency_ms is not None)
    is_replaced = machine.caches(way) or is_known or not way.read_ms
    if is_replaced:
        model = replace(model, worker_ms=model.worker_ms - way.read_ms)
    if model.limit in ("storage", "reader") and (is_replaced or has_rate):
        model = replace(model, floor_ms=0.0)
    return model


def _reads(way: Way, machine: Machine, side: int) -> Reads:
    slowness = (1 + WAIT_MARGIN) ** side
    rate = machine.megabytes_per_second
    unknown_client_ms = (CLIENT_REQUEST_MS * way.requests + CLIENT_MEGABYTE_MS * way.size_bytes / 1e6) * (1 + side) / 2
    return Reads(
        requests=way.requests,
        latency_ms=slowness * (machine.latency_ms or 0.0),
        transfer_ms=slowness * (way.size_bytes / rate / 1e3) if rate else 0.0,
        ranks=machine.ranks,
        by_one_thread=bool(way.setup and way.setup.traits.one_reader),
        client_ms=unknown_client_ms if way.client_ms is None else way.client_ms,
        shards=way.size_bytes / (way.tar_bytes or PACKED_SHARD_BYTES),
        bunching=side,
    )
