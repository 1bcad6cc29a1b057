"""Why a step waits for its batch, and whether more workers would help."""

import math
from collections.abc import Sequence

from audiobench.analysis.load import COPY_BYTES_PER_MS, Load, waiting_stage
from audiobench.analysis.model import Model
from audiobench.findings.units import count, ms, percent, predicted, size
from audiobench.result.answer import Finding, Setup
from audiobench.result.hotspots import Hotspot

WORTHWHILE_GAIN = 1.1  # a prediction is not sure enough to advise a change for less
WAITING_WORKERS_FACTOR = 4  # workers that wait need no core, but each advice goes only this far past what was measured
SPARE_CPU_SHARE = 0.9  # of the step: a CPU bound below this leaves room for one more worker
OWN_CORES_SHARE = 0.6  # workers that queue while they use less of their cores than this are held up by others
COSTLY_HAND_OVER_SHARE = 0.4  # of a batch's CPU time


def more_workers(model: Model, setup: Setup | None) -> Finding | None:
    """The advice to add workers, if they would help."""
    load = model.load
    if model.limit not in ("workers", "latency"):
        return None
    waits = model.limit == "latency"
    wanted = model.fewest_workers(
        WAITING_WORKERS_FACTOR * max(2, load.workers) if waits else max(1, math.floor(load.cores))
    )
    gain = model.end_to_end_ms(load.workers) / model.end_to_end_ms(wanted)
    if wanted <= load.workers or gain < WORTHWHILE_GAIN:
        return None
    cause = "The workers are busy on the CPU, and cores are free."
    if waits:
        stage = setup and waiting_stage(load, setup)
        what = f"in the stage {stage}" if stage else "for storage" if setup else "as for a read, a lock or a sleep"
        cause = f"Loading uses only {ms(load.cpu_ms)} ms of CPU a batch: it mostly waits, {what}."
    return Finding(
        "waiting_for_io" if waits else "too_few_workers",
        f"{cause if load.workers else 'Loading runs in the training thread, between steps.'} "
        f"With {count(wanted, 'worker')}, {predicted(gain)}",
        [f"loader.workers={wanted}"],
    )


def costly_hand_over(model: Model, setup: Setup | None, hotspots: Sequence[Hotspot]) -> list[Finding]:
    """Where the cores are the limit, and much of their time goes on passing batches between processes."""
    load = model.load
    if model.limit != "cpu" or load.in_threads or not load.workers:
        return []
    copying_ms = min(_outside_the_work_ms(load, setup, hotspots), load.batch_bytes / COPY_BYTES_PER_MS)
    if copying_ms < COSTLY_HAND_OVER_SHARE * load.cpu_ms:
        return []
    cause = f"About {ms(copying_ms)} ms of a batch's CPU time goes on handing its {size(load.batch_bytes)} over."
    return [_hand_over(cause, setup)]


def _outside_the_work_ms(load: Load, setup: Setup | None, hotspots: Sequence[Hotspot]) -> float:
    if setup and setup.stage_ms:
        return load.cpu_ms - sum(setup.stage_ms.values())
    return sum(one.ms_per_batch * (1 - one.waiting_share) for one in hotspots if one.category == "hand-over")


def _hand_over(cause: str, setup: Setup | None, *, is_device_copy: bool = False) -> Finding:
    threads_help = not is_device_copy and (setup is None or setup.gains_from_threads)
    cure = "Workers that are threads would pass batches on for free, and fewer" if threads_help else "Fewer"
    overrides = ["backend.pool=thread"] if setup and threads_help else []
    return Finding("hand_over", f"{cause} {cure} or smaller tensors cost less.", overrides)


def why_slower(model: Model, setup: Setup, ranks: int) -> str:
    """Of a loader that was measured to be faster with fewer workers."""
    load, corpus = model.load, setup.corpus
    workers, causes = count(load.workers, "thread" if load.in_threads else "worker"), []
    if corpus.sequential_shards and load.workers * ranks > corpus.shards:
        shards = count(corpus.shards, corpus.sequential_shards)
        causes.append(f"Its {workers} share {shards}, and each reads again all that lies before its own part.")
    if model.limit in ("gil", "storage", "nested_threads", "hand_over", "reader"):
        causes.append(why_not_more_workers(model, setup).message)
    elif load.workers > load.cores:
        gil = ", and for the GIL" if model.shares_gil else ""
        causes.append(f"Its {workers} take turns on {count(round(load.cores, 1), 'core')}{gil}.")
    return " ".join(causes) or "Nothing that was measured shows why."


def why_not_more_workers(model: Model, setup: Setup | None) -> Finding:
    load, workers = model.load, count(model.load.workers, "thread" if model.load.in_threads else "worker")
    if model.limit == "hand_over":
        cause = (
            f"The limit is the hand-over: the training thread spends {ms(load.handover_ms + load.copy_ms)} ms taking "
            f"each batch of {size(load.batch_bytes)}, however many workers make them."
        )
        return _hand_over(cause, setup, is_device_copy=load.copy_ms >= load.handover_ms)
    if model.limit == "shards":
        cause = (
            f"{count(setup.corpus.shards, setup.corpus.sequential_shards or 'shard')} cannot be entered in the middle, "
            "so workers that share one each read it again. Run audiobench pack."
            if setup
            else f"only {load.busy_processes} of {workers} did any work. Give every worker of every rank a shard."
        )
        return Finding("too_few_shards", f"There are too few shards: {cause}")
    if model.limit == "reader":
        return Finding(
            "serial_reader",
            "DALI's reader asks S3 for one clip after another, so more threads gain little or nothing. audiobench's "
            "feeder fetches files side by side, and shards in large ranges.",
            ["backend.reader=external"],
        )
    if model.limit == "nested_threads":
        return Finding(
            "nested_threads",
            f"Each worker runs {load.threads_per_process} busy threads, so they fight over "
            f"{count(round(load.cores, 1), 'core')}. Set OMP_NUM_THREADS=1 and OPENBLAS_NUM_THREADS=1, and do not call "
            "torch.set_num_threads in a worker.",
        )
    if model.limit == "gil":
        return Finding(
            "gil",
            f"Its {workers} keep only {load.busy_cores:.1f} cores busy, and wait for each other: the limit is most "
            "likely the GIL. Processes do not share one.",
            ["backend.pool=process"] if setup else [],
        )
    if model.limit == "storage" and setup:
        return Finding(
            "storage_limit",
            f"The storage is most likely saturated: with {workers}, each waits {ms(load.blocked_ms)} ms for a batch "
            f"that one alone reads in {ms(setup.stage_ms.get('read', 0.0))} ms. More workers will not help. "
            "It takes faster storage, or fewer bytes and opens.",
        )
    bounds = model.bounds(max(1, load.workers) + 1)
    if model.limit != "cpu" and bounds["cpu"] < SPARE_CPU_SHARE * bounds["model"]:
        return Finding(
            "near_balance",
            "The loader only just keeps up, so the wait is the hand-over of each batch, and late batches.",
            [f"loader.workers={load.workers + 1}"] if load.workers + 1 <= load.cores else [],
        )
    if load.workers and load.busy_cores < OWN_CORES_SHARE * load.cores and model.limit == "cpu":
        share = percent(load.queued_ms / (load.queued_ms + load.worker_cpu_ms))
        cause = f"workers wait {share} of the time for cores that others hold."
    else:
        cause = (
            f"a batch costs {ms(load.cpu_ms)} ms of it, and more workers will not help on "
            f"{count(round(load.cores, 1), 'core')} per rank. Keeping up would take about "
            f"{ms(model.cores_needed(model.step_ms))} cores (predicted), or less work per batch."
        )
    return Finding("cpu_limit", f"The limit is the CPU: {cause}")
