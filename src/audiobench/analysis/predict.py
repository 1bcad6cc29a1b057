"""What-if: a measured way of loading under another step, with other workers, on another host or other storage."""

import math
from bisect import bisect_left
from dataclasses import dataclass, replace

from audiobench.analysis.analysis import Analysis
from audiobench.analysis.model import MAX_WORKERS, Model
from audiobench.analysis.storage import Reads
from audiobench.defaults import SHARD_BLOCK_BYTES
from audiobench.result.answer import Setup
from audiobench.result.plans import Conditions, Prediction, Storage

SEGMENT_REQUESTS = 3  # for a part of a recording: its size, its header, and the part
CACHE_SHARE = 0.8  # of a host's memory, that can hold the corpus
WORKERS_PER_CORE, LEAST_MOST_WORKERS = 4, 8  # the most that are chosen, since each takes memory
CLOSE_RATIO = 1.02  # of paces: more workers than come this close to the best are not worth having
# The interval moves each cost by this share, beside the noise of its measurement:
CPU_MARGIN, WAIT_MARGIN = 0.25, 0.10
ADDED_MARGIN, STEP_MARGIN = 1.0, 0.015  # of what loading adds to a step; and of the step, for what that may be besides
CLIENT_REQUEST_MS, CLIENT_MEGABYTE_MS = 3.0, 2.0  # of CPU time: the most that is allowed for an unmeasured client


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
        return (
            3600 * self.hours * way.size_bytes / way.audio_seconds
            if self.hours and way.audio_seconds and way.size_bytes
            else None
        )

    def caches(self, way: Way) -> bool:
        """Ranks get other clips in each epoch, so every host has to hold them all."""
        size_bytes = self.corpus_bytes(way)
        return bool(size_bytes and self.memory_bytes and size_bytes <= CACHE_SHARE * self.memory_bytes)


def requests_for(clips: float, size_bytes: float, *, in_shards: bool, has_segments: bool = False) -> float:
    return size_bytes / SHARD_BLOCK_BYTES if in_shards else clips * (SEGMENT_REQUESTS if has_segments else 1)


def way_of(analysis: Analysis) -> Way:
    model, summary, setup, (low, high) = analysis.model, analysis.summary, analysis.setup, analysis.stall.interval
    audio_seconds = (summary.audio_seconds_per_second or 0.0) * summary.end_to_end_ms / 1e3 / summary.world_size
    noise = min(1.0, (high - low) / 2 / (1 - summary.stall_share))
    if setup is None:
        return Way(model, noise, audio_seconds, 0.0, 0.0, None, summary.world_size)
    size_bytes = (
        setup.audio_second_bytes * audio_seconds if setup.audio_second_bytes and not setup.fixed_seconds else 0.0
    )
    size_bytes = size_bytes or setup.batch_bytes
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
    )


def measured_host(analysis: Analysis) -> tuple[int, float]:
    """The hosts that were measured, and the cores of one."""
    hosts = len({rank.host for rank in analysis.timings.ranks})
    return hosts, analysis.load.cores * math.ceil(len(analysis.ranks) / hosts)


def machine_like(analysis: Analysis, given: Conditions) -> Machine:
    """What is not given stays as it was measured."""
    (hosts, cores), way, hours = measured_host(analysis), way_of(analysis), given.hours
    if not hours and (setup := way.setup) and setup.corpus.path and setup.store == "auto" and way.size_bytes:
        hours = setup.corpus.source_bytes / way.size_bytes * way.audio_seconds / 3600
    is_remote = bool(way.setup and way.setup.cache == "remote")
    memory_bytes = None if is_remote else given.memory_gb and 1e9 * given.memory_gb
    return Machine(
        given.step_ms, given.ranks or way.ranks, given.hosts or hosts, given.cores or cores, given, hours, memory_bytes
    )


def predict(way: Way, machine: Machine, workers: int | None = None) -> Prediction:
    """With no caveats yet. With no `workers`, it takes the fewest that do as well as any number, even at worst."""
    best, model, worst = (_placed(way, machine, side) for side in (-1, 0, 1))
    step_ms, cores = machine.step_ms or model.step_ms, machine.rank_cores

    def pace_ms(one: Model, workers: int) -> float:
        return max(one.bounds(workers, machine.step_ms, cores).values())

    def fewest(one: Model) -> int:
        most = min(MAX_WORKERS, max(LEAST_MOST_WORKERS, round(WORKERS_PER_CORE * cores)))
        enough_ms = CLOSE_RATIO * pace_ms(one, most)
        return 1 + bisect_left(range(1, most), True, key=lambda workers: pace_ms(one, workers) <= enough_ms)

    workers = max(fewest(model), fewest(worst)) if workers is None else workers
    bounds = model.bounds(workers, machine.step_ms, cores)
    end_to_end_ms = bounds[limit := max(bounds, key=bounds.__getitem__)]
    ends_ms = min(end_to_end_ms, pace_ms(best, workers)), max(end_to_end_ms, pace_ms(worst, workers))
    rate, stall = 1e3 * way.audio_seconds * machine.ranks / end_to_end_ms, 1 - step_ms / end_to_end_ms
    epoch_hours, size_bytes = machine.hours / rate if machine.hours and rate else None, machine.corpus_bytes(way)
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
        stall_interval=(1 - step_ms / ends_ms[0], 1 - step_ms / ends_ms[1]),
        epoch_hours=epoch_hours,
        gpu_hours_lost=lost_hours,
        money_lost=None if price is None or lost_hours is None else price * lost_hours,
        terabytes=size_bytes and size_bytes / 1e12,
        megabytes_per_second=way.size_bytes * machine.ranks / end_to_end_ms / 1e3 or None,
    )


def _placed(way: Way, machine: Machine, side: int) -> Model:
    """The model on that machine's storage, with its costs at their least (-1), as expected (0) or at their most (1)."""
    model, is_cached, rate = way.model, machine.caches(way), machine.megabytes_per_second
    if is_cached or machine.has_storage:
        # A figure that is not given stays as it was measured, so the measured wait goes only if both are replaced.
        is_known = machine.storage is not None or (rate is not None and machine.latency_ms is not None)
        is_replaced = is_cached or is_known or not way.read_ms
        is_freed = model.limit in ("storage", "reader") and (is_replaced or rate is not None)
        model = replace(
            model, worker_ms=model.worker_ms - way.read_ms * is_replaced, floor_ms=model.floor_ms * (not is_freed)
        )
    if model.limit == "storage":  # all ranks share it
        model = replace(model, floor_ms=model.floor_ms * machine.ranks / way.ranks)
    if side > 0 and model.shares_gil and not model.floor_ms:  # at worst, more threads than were measured gain no CPU
        model = replace(model, limit="gil", floor_ms=min(model.load.worker_cpu_ms, model.load.loader_ms))
    cpu_share = min(1.0, model.cpu_ms / max(1e-9, model.worker_ms))
    factor = (1 + math.hypot(way.noise, max(WAIT_MARGIN, CPU_MARGIN * cpu_share))) ** side
    client_ms, reads = 0.0, None
    if not is_cached and machine.has_storage:
        slower, is_one = (1 + WAIT_MARGIN) ** side, bool(way.setup and way.setup.traits.one_reader)
        transfer_ms = way.size_bytes / rate / 1e3 if rate else 0.0
        unknown_ms = (CLIENT_REQUEST_MS * way.requests + CLIENT_MEGABYTE_MS * way.size_bytes / 1e6) * (1 + side) / 2
        client_ms = unknown_ms if way.client_ms is None else way.client_ms
        latency_ms = slower * (machine.latency_ms or 0.0)
        reads = Reads(way.requests, latency_ms, slower * transfer_ms, machine.ranks, is_one, client_ms, side)
    load = replace(model.load, step_cpu_share=0.0) if side < 0 and not machine.is_step_known else model.load
    return replace(
        model,
        load=load,
        worker_ms=factor * (model.worker_ms + client_ms * (not model.shared_clips)),
        cpu_ms=(1 + math.hypot(way.noise, CPU_MARGIN)) ** side * (model.cpu_ms + client_ms),
        floor_ms=factor * model.floor_ms,
        added_ms=model.added_ms * (1 + ADDED_MARGIN * side)
        + STEP_MARGIN * (machine.step_ms or model.step_ms) * (side > 0),
        contention=model.contention * (1 + ADDED_MARGIN * side),
        reads=reads,
    )
