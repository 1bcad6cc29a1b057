"""Why a step waits for its batch, and whether more workers would help."""

import math
from collections.abc import Sequence

from audiobench.analysis.load import COPY_BYTES_PER_MS, Load, waiting_stage
from audiobench.analysis.model import Model
from audiobench.findings.cause import Cause
from audiobench.findings.units import count, ms, percent, predicted, size
from audiobench.result.answer import Finding, Setup
from audiobench.result.hotspots import Hotspot

WORTHWHILE_GAIN = 1.1  # a prediction is not sure enough to advise a change for less
WAITING_WORKERS_FACTOR = 4  # workers that wait need no core, but each advice goes only this far past what was measured
SPARE_CPU_SHARE = 0.9  # of the step: a CPU bound below this leaves room for one more worker
OWN_CORES_SHARE = 0.6  # workers that queue while they use less of their cores than this are held up by others
COSTLY_HAND_OVER_SHARE = 0.4  # of a batch's CPU time


def more_workers(model: Model, setup: Setup | None) -> Cause | None:
    """Advise more workers, if they would help."""
    load = model.load
    if model.limit not in ("workers", "latency"):
        return None
    waits = model.limit == "latency"
    most = WAITING_WORKERS_FACTOR * max(2, load.workers) if waits else max(1, math.floor(load.cores))
    if setup and setup.whole_tars:
        most = min(most, setup.whole_tars)
    wanted = model.fewest_workers(most)
    gain = model.end_to_end_ms(load.workers) / model.end_to_end_ms(wanted)
    if wanted <= load.workers or gain < WORTHWHILE_GAIN:
        return None
    if not load.workers:
        evidence = "Loading runs in the training thread, between steps."
    elif waits:
        evidence = f"Loading uses only {ms(load.cpu_ms)} ms of CPU a batch: it mostly waits, {_awaited(load, setup)}."
    else:
        evidence = "The workers are busy on the CPU, and cores are free."
    return Cause(
        code="waiting_for_io" if waits else "too_few_workers",
        evidence=evidence,
        cure=f"With {count(wanted, 'worker')}, {predicted(gain)}",
        overrides=[f"loader.workers={wanted}"],
        needs_idle_cores=load.workers > 0 and not waits,
    )


def _awaited(load: Load, setup: Setup | None) -> str:
    if setup is None:
        return "as for a read, a lock or a sleep"
    stage = waiting_stage(load, setup)
    return f"in the stage {stage}" if stage else "for storage"


def costly_hand_over(model: Model, setup: Setup | None, hotspots: Sequence[Hotspot]) -> list[Finding]:
    """Say so where the cores are the limit, and much of their time goes on passing batches between processes."""
    load = model.load
    if model.limit != "cpu" or load.in_threads or not load.workers:
        return []
    copying_ms = min(_outside_the_work_ms(load, setup, hotspots), load.batch_bytes / COPY_BYTES_PER_MS)
    if copying_ms < COSTLY_HAND_OVER_SHARE * load.cpu_ms:
        return []
    evidence = f"About {ms(copying_ms)} ms of a batch's CPU time goes on handing its {size(load.batch_bytes)} over."
    cause = _hand_over(evidence, setup)
    return [Finding(cause.code, cause.message, cause.overrides)]


def _outside_the_work_ms(load: Load, setup: Setup | None, hotspots: Sequence[Hotspot]) -> float:
    if setup and setup.stage_ms:
        return load.cpu_ms - sum(setup.stage_ms.values())
    return sum(
        hotspot.ms_per_batch * (1 - hotspot.waiting_share) for hotspot in hotspots if hotspot.category == "hand-over"
    )


def _hand_over(evidence: str, setup: Setup | None, *, is_device_copy: bool = False) -> Cause:
    if is_device_copy or (setup and not setup.gains_from_threads):
        return Cause("hand_over", evidence, "Fewer or smaller tensors cost less.")
    cure = "Workers that are threads would pass batches on for free, and fewer or smaller tensors cost less."
    return Cause("hand_over", evidence, cure, ["backend.pool=thread"] if setup else [])


def describe_whole_tars(setup: Setup) -> str:
    """Say how a recipe's tars limit its workers."""
    idle = f", so {setup.idle_workers} of its {setup.workers + setup.idle_workers} workers get none" * bool(
        setup.idle_workers
    )
    return f"NeMo gives each worker whole tars, and a rank has {count(setup.whole_tars or 0, 'tar')}{idle}."


def idle_workers_finding(setup: Setup) -> Finding:
    """Say that some of a recipe's workers would have no tar."""
    return Finding("too_few_shards", f"{describe_whole_tars(setup)} It was timed without those.")


def why_slower(model: Model, setup: Setup, ranks: int) -> str:
    """Explain why a loader was measured to be faster with fewer workers."""
    load = model.load
    corpus = setup.corpus
    workers = count(load.workers, "thread" if load.in_threads else "worker")
    causes = []
    if corpus.sequential_shards and load.workers * ranks > corpus.shards:
        shards = count(corpus.shards, corpus.sequential_shards)
        causes.append(f"Its {workers} share {shards}, and each reads again all that lies before its own part.")
    if model.limit in ("gil", "storage", "nested_threads", "hand_over", "reader"):
        causes.append(why_not_more_workers(model, setup).message)
    elif load.workers > load.cores:
        gil = ", and for the GIL" if model.shares_gil else ""
        causes.append(f"Its {workers} take turns on {count(round(load.cores, 1), 'core')}{gil}.")
    return " ".join(causes) or "Nothing that was measured shows why."


def why_not_more_workers(model: Model, setup: Setup | None) -> Cause:
    """Name the limit of a loader that more workers would not lift."""
    load = model.load
    workers = count(load.workers, "thread" if load.in_threads else "worker")
    match model.limit:
        case "workers" | "latency" if setup and setup.whole_tars and load.workers >= setup.whole_tars:
            return Cause("too_few_shards", describe_whole_tars(setup), "More workers will not help. Write more shards.")
        case "hand_over":
            evidence = (
                f"The limit is the hand-over: the training thread spends {ms(load.handover_ms + load.copy_ms)} ms "
                f"taking each batch of {size(load.batch_bytes)}, however many workers make them."
            )
            return _hand_over(evidence, setup, is_device_copy=load.copy_ms >= load.handover_ms)
        case "shards" if setup:
            shards = count(setup.corpus.shards, setup.corpus.sequential_shards or "shard")
            return Cause(
                "too_few_shards",
                f"There are too few shards: {shards} cannot be entered in the middle, so workers that share one each "
                "read it again.",
                "Run audiobench pack.",
            )
        case "shards":
            return Cause(
                "too_few_shards",
                f"There are too few shards: only {load.busy_processes} of {workers} did any work.",
                "Give every worker of every rank a shard.",
            )
        case "reader":
            return Cause(
                "serial_reader",
                "DALI's reader asks S3 for one clip after another, so more threads gain little or nothing.",
                "audiobench's feeder fetches files side by side, and shards in large ranges.",
                ["backend.reader=external"],
            )
        case "nested_threads":
            return Cause(
                "nested_threads",
                f"Each worker runs {load.threads_per_process} busy threads, so they fight over "
                f"{count(round(load.cores, 1), 'core')}.",
                "Set OMP_NUM_THREADS=1 and OPENBLAS_NUM_THREADS=1, and do not call torch.set_num_threads in a worker.",
                needs_idle_cores=True,
            )
        case "gil":
            return Cause(
                "gil",
                f"Its {workers} keep only {load.busy_cores:.1f} cores busy, and wait for each other: the limit is "
                "most likely the GIL.",
                "Processes do not share one.",
                ["backend.pool=process"] if setup else [],
                needs_idle_cores=True,
            )
        case "storage" if setup:
            return Cause(
                "storage_limit",
                f"The storage is most likely saturated: with {workers}, each waits {ms(load.blocked_ms)} ms for a "
                f"batch that one alone reads in {ms(setup.stage_ms.get('read', 0.0))} ms.",
                "More workers will not help. It takes faster storage, or fewer bytes and opens.",
            )
    return _short_of_cores(model)


def _short_of_cores(model: Model) -> Cause:
    load = model.load
    bounds = model.bounds(max(1, load.workers) + 1)
    if model.limit != "cpu" and bounds["cpu"] < SPARE_CPU_SHARE * bounds["model"]:
        return Cause(
            "near_balance",
            "The loader only just keeps up, so the wait is the hand-over of each batch, and late batches.",
            overrides=[f"loader.workers={load.workers + 1}"] if load.workers + 1 <= load.cores else [],
            needs_idle_cores=True,
        )
    if load.workers and load.busy_cores < OWN_CORES_SHARE * load.cores and model.limit == "cpu":
        share = percent(load.queued_ms / (load.queued_ms + load.worker_cpu_ms))
        evidence = f"The limit is the CPU: workers wait {share} of the time for cores that others hold."
        return Cause("cpu_limit", evidence, needs_idle_cores=True)
    return Cause(
        "cpu_limit",
        f"The limit is the CPU: a batch costs {ms(load.cpu_ms)} ms of it, and more workers will not help on "
        f"{count(round(load.cores, 1), 'core')} per rank.",
        f"Keeping up would take about {ms(model.cores_needed(model.step_ms))} cores (predicted), or less work per "
        "batch.",
        needs_idle_cores=True,
    )
