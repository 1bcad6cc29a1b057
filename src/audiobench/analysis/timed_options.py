"""What the timing of an option corrects in its model, so that only the step to more ranks and cores is predicted."""

import math
from dataclasses import replace
from statistics import fmean

import numpy as np

from audiobench.analysis.intervals import Values, margin_of
from audiobench.analysis.model import TOLERANCE, binding_limit
from audiobench.analysis.predict import CPU_MARGIN, SIDES, WAIT_MARGIN, Correction, Machine, Way, grouped, placed
from audiobench.defaults import SHARD_BLOCK_BYTES
from audiobench.result.plans import Conditions, RankShare, Stretch, TimedOption

ALPHA = 0.05
LEAST_STRETCHES = 3
SETTLED_WAIT_SHARE = 0.15  # of the step: an even wait of less than that is the hand-over
LEAST_NOISE = 0.02  # by which two starts of one loader differ, however steady each is
MOST_OTHER_SHARE = 0.15  # of the cores, that other programs may keep busy during a timing that counts
HANDOVER_RATIO = 3  # of a ready batch's cost in training over its cost alone. A longer wait is for the workers
HANDOVER_SLACK_MS = 1.0
SEEN_BLOCKS = 2  # of a shard, that each worker must have fetched to show what fetching costs


def rank_share(way: Way, machine: Machine) -> RankShare:
    """Give the step and the part of the storage that one of the machine's ranks has."""
    assert machine.step_ms
    if machine.caches(way):
        return RankShare(machine.step_ms)
    rate = machine.megabytes_per_second
    return RankShare(machine.step_ms, machine.latency_ms, rate and rate / machine.ranks)


def is_settled(stretches: list[Stretch], step_ms: float) -> bool:
    """Tell whether the loader kept up in every stretch, so that a longer look would show the same."""
    is_even = all(stretch.wait_ms - stretch.median_wait_ms < (TOLERANCE - 1) * step_ms for stretch in stretches)
    return is_even and all(stretch.wait_ms < SETTLED_WAIT_SHARE * step_ms for stretch in stretches)


def correction_of(way: Way, option: TimedOption, cores: float) -> Correction | None:
    """Fit the way to the option as it ran on this machine's `cores`. Give None if other programs disturbed that."""
    stretches = option.stretches
    if len(stretches) < LEAST_STRETCHES or fmean(map(_other_cores, stretches)) > MOST_OTHER_SHARE * cores:
        return None
    sleeping = replace(way.model, load=replace(way.model.load, step_cpu_share=0.0))
    way = replace(way, model=sleeping, client_ms=0.0)  # as it ran: neither the step nor the link took CPU time
    if _is_mostly_ready(way, _bounds_here(way, option, cores, 0)):
        way = _with_added_costs(way, stretches, option.share.step_ms)
    bounds = {side: _bounds_here(way, option, cores, side) for side in SIDES}
    expected = bounds[0]

    timed_ms, noise = _pace(stretches, way)
    pace_ms = timed_ms
    if block_noise := _block_noise(way, option):
        pace_ms, noise = _weighed_with_model(timed_ms, math.hypot(noise, block_noise), expected)
    paces_ms = {side: pace_ms * (1 + noise) ** side for side in SIDES}

    should_keep_up = binding_limit(expected) == "model"
    is_fed = pace_ms <= TOLERANCE * expected.get("model", 0.0)
    limit = None
    late_ms = {}
    if is_fed:
        if should_keep_up and block_noise:  # its blocks may only have been lucky
            late_ms = {1: paces_ms[1]}
    elif should_keep_up and option.share.has_link:
        late_ms = paces_ms
    else:
        limit = binding_limit({group: bound_ms for group, bound_ms in expected.items() if group != "model"})

    groups = {"work"}
    if _saw_storage(way, option) or (limit == "storage" and pace_ms > expected["storage"]):
        groups.add("storage")
    ratios = {
        side: {group: paces_ms[side] / bound_ms for group, bound_ms in bounds[side].items() if group in groups}
        for side in SIDES
    }
    limit = limit if limit in groups else None
    return Correction(timed_ms, way.model.added_ms, way.model.contention, ratios, limit, late_ms)


def _bounds_here(way: Way, option: TimedOption, cores: float, side: int) -> dict[str, float]:
    """Give what the model expects of the option as it was timed, by group."""
    share = option.share
    storage = Conditions(latency_ms=share.latency_ms, storage_mb_per_second=share.megabytes_per_second)
    here = Machine(share.step_ms, 1, 1, cores, storage)
    return grouped(placed(way, here, side).bounds(option.workers, share.step_ms, cores))


def _is_mostly_ready(way: Way, bounds: dict[str, float]) -> bool:
    """Tell whether most batches should be ready when they are asked for. A late block holds up only a few."""
    if way.requests < 1:
        bounds = bounds | {"storage": 0.0}
    return binding_limit(bounds) == "model"


def _weighed_with_model(timed_ms: float, noise: float, expected: dict[str, float]) -> tuple[float, float]:
    """Give the pace of shards and its noise, from a timing and the model, each weighted by its precision.

    A few seconds hold too few blocks to show how often one is late. A timing that contradicts the model stands alone.
    """
    limit = binding_limit(expected)
    margin = CPU_MARGIN if limit == "work" else WAIT_MARGIN
    gap = math.log(timed_ms / expected[limit])
    if abs(gap) > math.hypot(margin, noise):
        return timed_ms, noise
    weight = margin**2 / (margin**2 + noise**2)
    return expected[limit] * math.exp(weight * gap), math.sqrt(weight) * noise


def _other_cores(stretch: Stretch) -> float:
    usage = stretch.usage
    return (usage.host_cpu_ms - usage.cpu_ms) / max(1e-9, usage.wall_ms)


def _pace(stretches: list[Stretch], way: Way) -> tuple[float, float]:
    """Give the time of a step, and half its interval as a share.

    Batches pass the link as fast as they pass the step. Where the link is full they pass it evenly, and reach the step
    in bursts. So the pace is taken from the steadier of the two counts.
    """
    steps = np.array([float(stretch.steps) for stretch in stretches])
    totals_ms = steps * [stretch.step_ms + stretch.wait_ms for stretch in stretches]
    paces = [_ratio(totals_ms, steps)]
    fetched = np.array([stretch.link_bytes for stretch in stretches]) / max(1.0, way.size_bytes)
    if fetched.all():
        paces.append(_ratio(totals_ms, fetched))
    return min(paces, key=lambda pace: pace[1])


def _ratio(totals_ms: Values, batches: Values) -> tuple[float, float]:
    pace_ms = float(totals_ms.sum() / batches.sum())
    weights = np.full(len(batches), 1 / len(batches))
    margin_ms, _ = margin_of(totals_ms, batches, weights, ALPHA, None)
    return pace_ms, math.hypot(margin_ms / pace_ms, LEAST_NOISE)


def _block_noise(way: Way, option: TimedOption) -> float:
    """Give the share by which the pace of shards is uncertain, however steady the stretches were.

    A block holds training up only if it meets others on the link, and then for up to the time that it takes. So the
    margin of n blocks is about the time of sqrt(n), where all n took the link's busy share of the timing.
    """
    fetched_bytes = _fetched_bytes(option)
    if way.requests >= 1 or not (fetched_bytes and option.share.megabytes_per_second):
        return 0.0
    busy_ms = fetched_bytes / option.share.megabytes_per_second / 1e3
    busy_share = busy_ms / sum(stretch.usage.wall_ms for stretch in option.stretches)
    return min(1.0, busy_share) / math.sqrt(max(1.0, fetched_bytes / SHARD_BLOCK_BYTES))


def _with_added_costs(way: Way, stretches: list[Stretch], step_ms: float) -> Way:
    """Take the hand-over and the contention from training, where the loader was expected to keep up."""
    steps = [stretch.steps for stretch in stretches]
    handover_ms = np.average([stretch.median_wait_ms for stretch in stretches], weights=steps)
    timed_step_ms = np.average([stretch.step_ms for stretch in stretches], weights=steps)
    added_ms = min(float(handover_ms), HANDOVER_RATIO * way.model.added_ms + HANDOVER_SLACK_MS)
    contention = max(0.0, float(timed_step_ms) / step_ms - 1)
    return replace(way, model=replace(way.model, added_ms=added_ms, contention=contention))


def _fetched_bytes(option: TimedOption) -> float:
    return sum(stretch.link_bytes for stretch in option.stretches)


def _saw_storage(way: Way, option: TimedOption) -> bool:
    return way.requests >= 1 or _fetched_bytes(option) >= SEEN_BLOCKS * max(1, option.workers) * SHARD_BLOCK_BYTES
