"""The laps that `plan` timed, to a model of each way of loading."""

import math
from dataclasses import replace
from statistics import fmean

import numpy as np

from audiobench.analysis.intervals import Values
from audiobench.analysis.laps import conditions_of, lap_level, undisturbed
from audiobench.analysis.load import Load
from audiobench.analysis.model import USABLE_SHARE, Model
from audiobench.analysis.predict import (
    Way,
    requests_for,
)
from audiobench.result.plans import Cost, Evidence
from audiobench.result.timings import Lap

SAME_AUDIO_SHARE = 0.15  # within which the timed batches are only a draw from the corpus, and were not cropped
PROCESS_MARGIN = 0.05  # by which two processes of one loader may differ


def measured_ways(evidence: Evidence, step_ms: float) -> list[tuple[Cost, Way]]:
    """At the mean speed of this machine, and for a batch of the corpus's mean length."""
    if not (survey := evidence.survey) or not (costs := [one for one in evidence.costs if one.laps]):
        return []
    laps = [lap for one in costs for lap in one.laps]
    conditions, timed_seconds = conditions_of(laps, True).mean(axis=0), fmean(lap.audio_seconds for lap in laps)
    is_drawn = abs(timed_seconds / survey.batch_seconds - 1) < SAME_AUDIO_SHARE
    conditions = np.array([conditions[0], math.log(survey.batch_seconds if is_drawn else timed_seconds)])
    return [
        (one, _way(evidence, one, _with_like_laps(evidence, one, costs, conditions), conditions, step_ms))
        for one in costs
    ]


def scaled(way: Way, batches: float, speed: float, recorded: Model) -> Way:
    """For a batch so many times as large, on cores that take `speed` times as long, beside the `recorded` step."""
    model, load = way.model, way.model.load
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
    same = {
        "auto",
        *evidence.survey.setup.corpus.formats[: len(evidence.survey.setup.corpus.formats) == 1],
    }
    pair = {one.is_packed: one for one in costs if one.backend == cost.backend and one.store in same}.values()
    if cost.store not in same or len(pair) < 2:
        return undisturbed(cost.laps)
    first, second = (_way(evidence, one, undisturbed(one.laps), conditions, 0.0) for one in pair)
    differs = abs(math.log(first.model.worker_ms / second.model.worker_ms)) > math.hypot(
        first.noise, second.noise, PROCESS_MARGIN
    )
    return [lap for one in ([cost] if differs else pair) for lap in undisturbed(one.laps)]


def _way(evidence: Evidence, cost: Cost, laps: list[Lap], conditions: Values, step_ms: float) -> Way:
    survey, setup = evidence.survey, cost.setup
    assert survey and setup
    busy = sum(lap.batches * lap.cpu_ms for lap in laps) / sum(
        lap.batches * (lap.wall_ms - lap.disturbed_ms) for lap in laps
    )
    level = lap_level(laps, conditions[: 1 if setup.fixed_seconds else 2], min(1.0, busy))
    kept, is_native = next(one for one in survey.kept if one.store == cost.store), setup.traits.native_threads
    size_bytes, step_share = kept.audio_second_bytes * survey.batch_seconds, evidence.step_cpu_share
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
    return Way(model, noise, survey.batch_seconds, size_bytes, requests, setup, client_ms=client_ms)
