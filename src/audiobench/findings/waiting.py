"""Why a step waits for its batch. A cure is named only where the timings show that it would work."""

import math
from dataclasses import replace
from itertools import cycle, islice

from audiobench.analysis.analysis import Analysis
from audiobench.analysis.delivery import delivered_ms, queue_wait_ms, uneven_steps_wait_ms
from audiobench.analysis.load import COPY_BYTES_PER_MS
from audiobench.analysis.stall import STALL_LIMIT
from audiobench.findings.cause import Cause
from audiobench.findings.limits import WORTHWHILE_GAIN, more_workers, why_not_more_workers
from audiobench.findings.units import count, ms, predicted, size

UNEVEN_RATIO = 2  # between the costliest and the cheapest part of an epoch
EXPLAINED_SHARE = 0.5  # of the wait, that a cause must account for
CURED_SHARE = 0.8  # of the wait for late batches, that a deeper queue should remove
DEEPER = (2, 4, 8, 16, 32, 64)  # times the queue in use
COSTLY_RUN = 2  # batches in a row on one worker, which a shuffled order often has and its queue must ride out


def explain_waiting(cost_ms: float, analysis: Analysis) -> Cause:
    """Find the first cause whose evidence accounts for a wait of `cost_ms`."""
    model = analysis.model
    summary = analysis.summary
    load = model.load
    if cause := _slow_sampler(cost_ms, analysis):
        return cause
    if load.workers:
        if cause := _uneven_epoch(analysis):
            return cause
        if summary.loader_ms < summary.step_ms and (cause := _uneven_delivery(cost_ms, analysis)):
            return cause
        is_slow_to_take = load.handover_ms >= cost_ms / 2
        if not is_slow_to_take and summary.loader_ms < (1 - STALL_LIMIT) * summary.step_ms:
            # The loader is quick alone. So the step slows it, or else each batch is ready and slow to take.
            is_small = load.in_threads or load.batch_bytes / COPY_BYTES_PER_MS < EXPLAINED_SHARE * cost_ms
            if is_small and cost_ms > STALL_LIMIT * summary.end_to_end_ms:  # a brief wait shows nothing of its pace
                return _slowed_by_step(analysis)
            is_slow_to_take = True
        if is_slow_to_take:
            model = replace(model, limit="hand_over", load=replace(load, handover_ms=max(load.handover_ms, cost_ms)))
    return more_workers(model, analysis.setup) or why_not_more_workers(model, analysis.setup)


def _slow_sampler(cost_ms: float, analysis: Analysis) -> Cause | None:
    sampler_ms = analysis.timings.ranks[analysis.straggler.rank].sampler_ms
    if sampler_ms < EXPLAINED_SHARE * cost_ms:
        return None
    gain = analysis.stall.end_to_end_ms / (analysis.stall.end_to_end_ms - min(sampler_ms, cost_ms))
    return Cause(
        "slow_sampler",
        f"The sampler takes {ms(sampler_ms)} ms to choose each batch. It runs in the training process, whatever the "
        "number of workers.",
        f"With its batches worked out beforehand, {predicted(gain)}",
    )


def _uneven_epoch(analysis: Analysis) -> Cause | None:
    """Find a loader that would keep up better if its costly batches did not come together."""
    stall = analysis.stall
    setup = analysis.setup
    paces = analysis.epoch_paces_ms
    fed_ms = max(stall.step_ms + analysis.load.handover_ms, analysis.summary.loader_ms)
    gain = stall.end_to_end_ms / fed_ms
    if not paces or analysis.pauses.mean_ms > EXPLAINED_SHARE * stall.parts_ms["waiting"]:
        return None
    if max(paces) < max(UNEVEN_RATIO * min(paces), stall.step_ms) or gain < WORTHWHILE_GAIN:
        return None
    change = "the batches in shuffled order"
    overrides = ["loader.shuffle=true"]
    queued_ms = fed_ms * max(1, analysis.timings.ranks[analysis.straggler.rank].read_ahead.capacity)
    factor = math.ceil(COSTLY_RUN * analysis.load.workers * max(paces) / queued_ms)
    if factor > 1:
        queue, override = _deeper_queue(factor, analysis)
        change = f"{change}, and {queue} to ride out the costly ones"
        overrides = [*overrides, override]
    cure = f"With {change}, {predicted(gain)}"
    if not analysis.uneven_paces_ms:  # training alone cannot tell a place from a moment
        cure += " If the order is random already, the storage or the cores were slow for a while: measure again."
    return Cause(
        "uneven_epoch",
        f"The loader takes from {ms(min(paces))} to {ms(max(paces))} ms a batch across the epoch, and training waits "
        "in the costly part.",
        cure,
        overrides if setup else [],
    )


def _deeper_queue(factor: int, analysis: Analysis) -> tuple[str, str]:
    """Give the words and the override for a queue of `factor` times the one in use."""
    capacity = analysis.timings.ranks[analysis.straggler.rank].read_ahead.capacity
    load = analysis.load
    prefetch = factor * (analysis.setup.prefetch if analysis.setup else max(1, capacity // load.workers))
    memory = f", in {size(factor * capacity * load.batch_bytes)}" if load.batch_bytes else ""
    words = f"a queue of {count(factor * capacity, 'batch')} (a prefetch of {prefetch}{memory})"
    return words, f"loader.prefetch={prefetch}"


def _uneven_delivery(cost_ms: float, analysis: Analysis) -> Cause | None:
    """The batches that the loader delivered alone are put through the queue in use, and through deeper ones."""
    rank = analysis.timings.ranks[analysis.straggler.rank]
    stall = analysis.stall
    load = analysis.load
    making_ms = delivered_ms(rank)
    capacity = rank.read_ahead.capacity
    if rank.pauses_ms:  # most of them came during training
        usual_ms = [ms for ms in making_ms if ms < min(rank.pauses_ms)] or making_ms
        between = round(analysis.pauses.every or rank.pulls / len(rank.pauses_ms)) - 1
        making_ms = [*islice(cycle(usual_ms), between), max(rank.pauses_ms)]
    steps_ms = [step_ms for steps in analysis.steps[analysis.straggler.rank] for step_ms in steps.alone_ms]

    def wait_ms(queued: int) -> float:
        return uneven_steps_wait_ms(making_ms, steps_ms, max(1, queued))

    now_ms = wait_ms(capacity)
    if now_ms < EXPLAINED_SHARE * cost_ms:
        return None
    for factor in DEEPER:
        cured = 1 - wait_ms(factor * capacity) / now_ms
        if cured >= CURED_SHARE:
            break
    gain = stall.end_to_end_ms / (stall.end_to_end_ms - cured * (cost_ms - load.handover_ms))
    queue, override = _deeper_queue(factor, analysis)
    is_steps_doing = queue_wait_ms(making_ms, stall.step_ms, capacity) < EXPLAINED_SHARE * now_ms
    cause = "the steps take batches in bursts, as under accumulation" if is_steps_doing else "some batches come late"
    return Cause(
        "uneven_delivery",
        f"The loader keeps up on average ({ms(analysis.loader_ms)} ms a batch), but {cause}.",
        f"With {queue}, {predicted(gain)}",
        [override],
    )


def _slowed_by_step(analysis: Analysis) -> Cause:
    setup = analysis.setup
    shares_gil = analysis.model.shares_gil
    if shares_gil:
        cause = "Its threads most likely wait for the GIL, which the step holds. Worker processes do not share it."
    else:
        cause = "They most likely compete for cores or for storage. It takes more of those, or less work per batch."
    return Cause(
        "loader_slowed",
        f"Alone the loader makes a batch in {ms(analysis.loader_ms)} ms, but beside the step it takes "
        f"{ms(analysis.stall.end_to_end_ms)}, so a deeper queue will not help.",
        cause,
        ["backend.pool=process"] if setup and shares_gil else [],
        needs_idle_cores=True,
    )
