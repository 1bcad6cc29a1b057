"""What a batch costs a loader, and what holds the loader back, from its own experiment."""

from dataclasses import dataclass
from statistics import fmean, median, median_low
from typing import Literal

from audiobench.result.answer import Setup
from audiobench.result.timings import RankTimings

# With "workers" and "latency", more workers help.
Limit = Literal["workers", "latency", "cpu", "nested_threads", "gil", "hand_over", "storage", "shards", "reader"]

SATURATED = 0.85  # of the cores: a loader that keeps this share busy has no more to gain from them
HANDOVER_SHARE = 0.7  # of the loader's time: beyond it, workers wait for the training thread to take their batches
BLOCKED_SHARE = 0.25  # of a worker's time: less is lost to a full queue, and to the rounding of the scheduler's figures
QUEUED_SHARE = 0.3  # of a worker's time, spent waiting for a core, that shows too few cores
NESTED_QUEUED_SHARE = 0.2  # the same, for a worker that has threads of its own
COPYING_SHARE = 0.3  # of a worker's CPU time, beyond which its thread that hands batches over counts as busy
CROWDED_READ_RATIO = 1.6  # workers that are blocked this much longer than one alone reads hold each other up
POOL_THREADS = 3  # runnable at once in a worker: more than its own thread and the one that sends its batches
LITTLE_READING_SHARE = 0.2  # of preprocessing
COPY_BYTES_PER_MS = 5e5  # into fresh shared memory, on a slow host


@dataclass(frozen=True)
class Load:
    """What loading costs the slowest rank. Times are per batch."""

    workers: int
    in_threads: bool
    cores: float
    loader_ms: float
    cpu_ms: float  # of the workers and the training thread together
    handover_ms: float  # in which the training thread takes a batch that is ready
    copy_ms: float  # in to_device
    own_cpu_ms: float  # the training thread's part of cpu_ms
    queued_ms: float  # in which workers were runnable, but had no core
    step_cpu_share: float  # the cores that the step keeps busy
    busy_processes: int | None
    threads_per_process: int
    batch_bytes: float
    pauses: bool  # workers then also wait for the one that has paused

    @property
    def busy_cores(self) -> float:
        return self.cpu_ms / self.loader_ms

    @property
    def worker_cpu_ms(self) -> float:
        return self.cpu_ms - self.own_cpu_ms if self.workers else self.cpu_ms

    @property
    def blocked_ms(self) -> float:
        """In which a worker neither ran nor wanted to: it waited for storage, the GIL, or room in its queue."""
        making_ms = self.workers * self.loader_ms if self.workers else self.loader_ms - self.copy_ms
        return max(0.0, making_ms - self.worker_cpu_ms - self.queued_ms)

    @property
    def workers_wait(self) -> bool:
        return self.blocked_ms > BLOCKED_SHARE * self.worker_cpu_ms


def load_of(rank: RankTimings, loader_ms: float, setup: Setup | None) -> Load:
    loader_ms = max(1e-6, loader_ms)
    # Starting workers takes CPU time that is no batch's.
    full = [block for block in rank.blocks if block.loader.period_ms]
    blocks = [block for block in full if not block.loader.restarts] or full
    # A series begins on batches that were made before it, but its workers are at work throughout. So rates it is.
    usages = [block.loader.usage for block in blocks]
    batches = max(1e-6, sum(usage.wall_ms for usage in usages)) / loader_ms
    own_cpu_ms = sum(usage.thread_cpu_ms for usage in usages)
    others_cpu_ms = sum(usage.helpers_cpu_ms for usage in usages) / batches
    own_cpu_ms /= sum(len(block.loader.period_ms) for block in blocks)
    is_prefetched = rank.read_ahead.source == "prefetched"  # alone, the training thread did the other thread's work
    if is_prefetched:
        others_cpu_ms += own_cpu_ms
        own_cpu_ms = 0.0
    if setup and blocks[0].loader.restarts:
        others_cpu_ms = min(others_cpu_ms, sum(cost for name, cost in setup.stage_ms.items() if name != "read"))

    seen = [block.workers for block in blocks if block.workers and not block.loader.restarts]
    workers = setup.workers if setup else rank.read_ahead.burst
    capacity = rank.read_ahead.capacity
    queued_ms = sum(sight.queued_ms for sight in seen) if workers else sum(usage.queued_ms for usage in usages)
    # The queue was full. Of a backend's own threads, as DALI has, only its front holds finished batches.
    is_native = setup and setup.traits.native_threads
    ready = min(2, max(1, capacity // 2) if is_native else capacity)
    ready_ms = [ms for block in blocks for ms in block.loader.wait_ms[:ready]]
    # Of so few, one may have met a pause of the training thread.
    handover_ms = 0.0 if is_prefetched else min(loader_ms, median_low(ready_ms or [0.0]))
    alone = [block.model.usage for block in rank.blocks if block.model.period_ms]
    steps = alone or [block.together.usage for block in rank.blocks]
    step_cpu_ms = sum(usage.thread_cpu_ms + usage.background_cpu_ms for usage in steps)
    has_children = any(usage.children_cpu_ms for usage in usages) or any(sight.processes for sight in seen)
    processes = max((sight.processes for sight in seen if sight.processes), default=None)
    # A pool's threads may each do far less than the one that leads them, and still fill the scheduler's queue.
    runnable = (others_cpu_ms + queued_ms / batches) / (processes * loader_ms) if processes and seen else 0.0
    threads = round(median([sight.threads for sight in seen] or [0]))
    if runnable >= POOL_THREADS:
        threads = max(threads, int(runnable))
    return Load(
        workers=workers,
        in_threads=setup.has_threads if setup else bool(seen) and not has_children,
        cores=rank.cores,
        loader_ms=loader_ms,
        cpu_ms=own_cpu_ms + others_cpu_ms,
        handover_ms=handover_ms,
        copy_ms=fmean(ms for block in blocks for ms in block.loader.copy_ms),
        own_cpu_ms=own_cpu_ms,
        queued_ms=queued_ms / batches,
        step_cpu_share=step_cpu_ms / max(1e-6, sum(usage.wall_ms for usage in steps)),
        busy_processes=processes,
        threads_per_process=threads,
        batch_bytes=fmean(batch.size_bytes for block in rank.blocks for batch in block.batches),
        pauses=bool(rank.pauses_ms),
    )


def limit_of(load: Load, setup: Setup | None, ranks: int) -> Limit:
    workers = load.workers
    making_ms = max(1, load.workers) * load.loader_ms
    if workers and load.handover_ms + load.copy_ms > HANDOVER_SHARE * load.loader_ms:
        return "hand_over"
    is_shared = setup and setup.corpus.sequential_shards and workers * ranks > setup.corpus.shards
    if setup and is_shared and (setup.corpus.gzipped or not reads_little(setup)):
        return "shards"
    if not setup and load.busy_processes and load.busy_processes < workers:
        return "shards"
    # A DataLoader's worker has a second thread, which copies each batch out.
    usual_threads = 2 if load.batch_bytes / COPY_BYTES_PER_MS > COPYING_SHARE * load.worker_cpu_ms else 1
    if load.threads_per_process > usual_threads and load.queued_ms > NESTED_QUEUED_SHARE * making_ms:
        return "nested_threads"
    lacks_cores = load.queued_ms > max(QUEUED_SHARE * making_ms, load.blocked_ms)
    if workers and (lacks_cores or load.busy_cores >= SATURATED * load.cores):
        return "cpu"
    if load.blocked_ms < BLOCKED_SHARE * making_ms:
        return "workers"
    if setup and setup.traits.serial_reader:
        return "reader"
    may_be_gil = load.in_threads and workers > 1 and not (setup and setup.traits.native_threads)
    if setup and not may_be_gil and waiting_stage(load, setup):
        return "latency"
    if setup and reads_little(setup):
        return "gil" if may_be_gil else "workers"
    read_ms = setup.stage_ms.get("read", 0.0) if setup else None
    is_unexplained = read_ms is None or load.blocked_ms > CROWDED_READ_RATIO * read_ms
    if may_be_gil and is_unexplained and load.busy_cores >= SATURATED:
        return "gil"
    is_crowded = read_ms is not None and workers * ranks > 1 and is_unexplained and not load.pauses
    return "storage" if is_crowded else "latency"


def waiting_stage(load: Load, setup: Setup) -> str | None:
    """Find the costliest stage but reading, if the stages take far longer than the workers spend on a core."""
    others = {name: ms for name, ms in setup.stage_ms.items() if name != "read"}
    waiting_ms = sum(others.values()) - load.worker_cpu_ms
    is_most = waiting_ms > max(load.blocked_ms / 2, setup.stage_ms.get("read", 0.0))
    return max(others, key=others.__getitem__) if others and is_most else None


def reads_little(setup: Setup) -> bool:
    read_ms = setup.stage_ms.get("read", 0.0)
    return setup.cache == "warm" and read_ms < LITTLE_READING_SHARE * sum(setup.stage_ms.values())
