"""The laps that `plan` timed, to a model of each way of loading."""

import math
from dataclasses import replace
from statistics import fmean

import numpy as np

from audiobench.analysis.intervals import Values
from audiobench.analysis.laps import conditions_of, lap_level, undisturbed
from audiobench.analysis.load import Load
from audiobench.analysis.model import USABLE_SHARE, Model
from audiobench.analysis.predict import Way, requests_for
from audiobench.result.plans import Cost, Evidence
from audiobench.result.timings import Lap

SAME_AUDIO_SHARE = 0.15  # within which the timed batches are only a draw from the corpus, and were not cropped
PROCESS_MARGIN = 0.05  # by which two processes of one loader may differ
PACKED_CLIP_BYTES = 2816  # that `pack` adds to a clip: three tar headers, its two small fields, and padding


def measured_ways(evidence: Evidence, step_ms: float) -> list[tuple[Cost, Way]]:
    """Model each way at the mean speed of this machine, and for a batch of the corpus's mean length."""
    survey = evidence.survey
    costs = [cost for cost in evidence.costs if cost.laps]
    if not (survey and costs):
        return []
    laps = [lap for cost in costs for lap in cost.laps]
    conditions = conditions_of(laps, True).mean(axis=0)
    timed_seconds = fmean(lap.audio_seconds for lap in laps)
    is_drawn = abs(timed_seconds / survey.batch_seconds - 1) < SAME_AUDIO_SHARE
    conditions = np.array([conditions[0], math.log(survey.batch_seconds if is_drawn else timed_seconds)])
    return [
        (cost, _way(evidence, cost, _with_like_laps(evidence, cost, costs, conditions), conditions, step_ms))
        for cost in costs
    ]


def scaled(way: Way, batches: float, speed: float, recorded: Model) -> Way:
    """Scale a way for so many `batches`, on cores that take `speed` times as long, beside the `recorded` step."""
    model = way.model
    load = way.model.load
    model = replace(
        model,
        load=replace(load, cores=recorded.load.cores, handover_ms=batches * load.handover_ms),
        worker_ms=batches * (model.waiting_ms + speed * (model.worker_ms - model.waiting_ms)),
        cpu_ms=batches * speed * model.cpu_ms,
        added_ms=batches * model.added_ms,
        contention=0.0 if recorded.shares_gil else recorded.contention,
    )
    amounts = {name: batches * getattr(way, name) for name in ("audio_seconds", "size_bytes", "requests")}
    return replace(way, model=model, client_ms=way.client_ms and batches * way.client_ms, **amounts)


def _with_like_laps(evidence: Evidence, cost: Cost, costs: list[Cost], conditions: Values) -> list[Lap]:
    """The corpus as it is and in shards of the same codec share their laps, unless they surely differ. Otherwise
    noise alone would recommend rewriting it."""
    assert evidence.survey
    formats = evidence.survey.setup.corpus.formats
    same = {"auto", *formats} if len(formats) == 1 else {"auto"}
    pair = {timed.is_packed: timed for timed in costs if timed.backend == cost.backend and timed.store in same}.values()
    if cost.store not in same or len(pair) < 2:
        return undisturbed(cost.laps)
    first, second = (_way(evidence, timed, undisturbed(timed.laps), conditions, 0.0) for timed in pair)
    margin = math.hypot(first.noise, second.noise, PROCESS_MARGIN)
    differs = abs(math.log(first.model.worker_ms / second.model.worker_ms)) > margin
    witnesses = [cost] if differs else pair
    return [lap for timed in witnesses for lap in undisturbed(timed.laps)]


def _way(evidence: Evidence, cost: Cost, laps: list[Lap], conditions: Values, step_ms: float) -> Way:
    survey = evidence.survey
    setup = cost.setup
    assert survey and setup
    wall_ms = sum(lap.batches * (lap.wall_ms - lap.disturbed_ms) for lap in laps)
    busy = sum(lap.batches * lap.cpu_ms for lap in laps) / wall_ms
    level = lap_level(laps, conditions[: 1 if setup.fixed_seconds else 2], min(1.0, busy))
    kept = next(kept_store for kept_store in survey.kept if kept_store.store == cost.store)
    is_native = setup.traits.native_threads
    size_bytes = kept.audio_second_bytes * survey.batch_seconds
    if cost.is_packed:
        size_bytes += PACKED_CLIP_BYTES * survey.batch_clips
    step_share = evidence.step_cpu_share
    in_shards = cost.is_packed or survey.setup.corpus.layout != "local"
    requests = requests_for(survey.batch_clips, size_bytes, in_shards=in_shards, has_segments=survey.has_segments)
    load = Load(
        workers=1,
        in_threads=setup.has_threads,
        cores=evidence.cores,
        loader_ms=level.ms,
        cpu_ms=busy * level.ms,
        handover_ms=min(level.ms, cost.handover_ms),
        copy_ms=0.0,
        own_cpu_ms=0.0,
        queued_ms=0.0,
        step_cpu_share=1.0 if step_share is None else step_share,
        busy_processes=None,
        threads_per_process=1,
        batch_bytes=0.0,
        pauses=False,
    )
    model = Model(
        load=load,
        limit="workers",
        step_ms=step_ms,
        worker_ms=level.ms,
        cpu_ms=load.cpu_ms / USABLE_SHARE,
        added_ms=load.handover_ms,
        shares_gil=setup.has_threads and not is_native,
        shared_clips=survey.batch_clips if is_native else None,
        prefetch=setup.prefetch,
    )
    probed = survey.storage
    client_ms = probed.request_cpu_ms * requests + probed.megabyte_cpu_ms * size_bytes / 1e6 if probed else None
    noise = 2 * math.sqrt(level.variance + level.unseen_variance)
    tar_bytes = None if cost.is_packed else survey.setup.corpus.tar_bytes
    return Way(
        model, noise, survey.batch_seconds, size_bytes, requests, setup, client_ms=client_ms, tar_bytes=tar_bytes
    )
