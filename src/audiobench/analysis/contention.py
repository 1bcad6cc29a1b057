"""How much longer a step takes while the loader works, in training whose every batch is another."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from audiobench.analysis.intervals import Values, margin_of
from audiobench.result.timings import RankTimings, Series, Timings

# Of a step's CPU time, the most that may be due to busy neighbours: a core's two hardware threads slow each other.
SLOWED_SHARE = 0.3
ODD_RATIO = 2  # a step that takes this much longer than its batch explains did something else too, such as logging
MOST_SHARE = 0.95  # of a step, that is ever put down to contention
UNEXPLAINED_SHARE = 0.03  # of a step: less is within what two stretches of one step differ by
LEAST_SIZE_SPREAD = 0.02  # of the logarithms of the batches' sizes, to tell what size does to a step


@dataclass(frozen=True)
class Contention:
    """Shares of the step's time beside the loader."""

    share: float = 0.0
    low: float = 0.0
    high: float = 0.0
    is_measured: bool = False  # otherwise it follows from the scheduler's figures alone
    unexplained: float = 0.0  # of `share`: more than the loader's work can account for


def own_steps_ms(ranks: Sequence[Series]) -> list[float]:
    """Work out each step's time without any rank's loading. A rank waits inside its step for another's late batch."""
    periods_ms = np.array([series.period_ms for series in ranks])
    loading_ms = np.array([series.wait_ms for series in ranks]) + np.array([series.copy_ms for series in ranks])
    after_latest_ms = periods_ms.min(axis=0) - loading_ms.max(axis=0)
    return list(map(float, np.maximum(after_latest_ms, (periods_ms - loading_ms).min(axis=0)).clip(min=1e-6)))


def find_contention(timings: Timings, alpha: float) -> Contention:
    """Set the steps that were taken while the loader was idle against those just before, at equal batch size."""
    likely, plausible, possible = map(max, zip(*map(_bounds_of, timings.ranks), strict=True))
    held = [blocks for blocks in timings.blocks_across_ranks() if blocks[0].model.wait_ms]
    if len(held) < min(2, len(timings.ranks[0].blocks)):  # a single one serves only a trial of one block
        return Contention(likely, 0.0, plausible)
    together = [[block.together for block in blocks] for blocks in held]
    alone = [[block.model for block in blocks] for blocks in held]
    means_ms = _means_at_equal_size_ms([*together, *alone])
    together_ms = means_ms[: len(held)]
    alone_ms = means_ms[len(held) :]
    share = min(MOST_SHARE, 1 - float(alone_ms.sum() / together_ms.sum()))
    margin, _ = margin_of(alone_ms, together_ms, np.full(len(held), 1 / len(held)), alpha, None)
    if share - margin > possible + UNEXPLAINED_SHARE:
        return Contention(share, share - margin, min(MOST_SHARE, share + margin), True, share - possible)
    low = float(np.clip(share - margin, 0.0, possible))
    high = float(np.clip(share + margin, low, possible if low > plausible else plausible))
    return Contention(float(np.clip(share, low, high)), low, high, is_measured=True)


def _bounds_of(rank: RankTimings) -> tuple[float, float, float]:
    """Give the shares of a step that the scheduler's figures make likely, plausible, and possible at all."""
    series = [block.together for block in rank.blocks if block.together.period_ms]
    if not (series and rank.read_ahead.capacity):
        return 0.0, 0.0, 0.0
    usages = [part.usage for part in series]
    steps_ms = max(1e-6, sum(sum(part.period_ms) - sum(part.wait_ms) for part in series))
    thread_ms = sum(usage.thread_cpu_ms for usage in usages)
    queued_ms = sum(usage.queued_ms for usage in usages)
    loading_ms = sum(usage.children_cpu_ms for usage in usages)
    background_ms = sum(usage.background_cpu_ms for usage in usages)
    threads_ms = 0.0 if any(block.making_ms for block in rank.blocks) else background_ms  # that may be the loader's
    possible = min(MOST_SHARE, max(1, len(rank.neighbours)) * (loading_ms + threads_ms) / steps_ms)
    gil_ms = 0.0
    if not loading_ms:  # with no process at work, the loader works in threads
        loading_ms = threads_ms
        gil_ms = min(thread_ms, threads_ms)
    busy_share = min(1.0, 2 * loading_ms / rank.cores / max(1e-6, sum(usage.wall_ms for usage in usages)))
    # The step's other threads are among the helpers, and wait for a core only if they run.
    others_queued_ms = sum(min(usage.helpers_queued_ms, usage.background_cpu_ms) for usage in usages)
    plausible_ms = queued_ms + others_queued_ms + gil_ms + SLOWED_SHARE * busy_share * thread_ms
    if rank.loads_on_device:  # it slows the step's own kernels, which leaves no trace on the host
        return min(possible, queued_ms / steps_ms), MOST_SHARE, MOST_SHARE
    return min(possible, queued_ms / steps_ms), min(possible, plausible_ms / steps_ms), possible


def _means_at_equal_size_ms(parts: Sequence[Sequence[Series]]) -> Values:
    """Give each part's mean step, had all batches been of one size.

    A step may be on the batch before the last that was pulled, as under Accelerate, so that one's size counts too.
    """
    steps_ms = [np.array(own_steps_ms(ranks)) for ranks in parts]
    sizes = [np.log1p(np.max([series.size_bytes for series in ranks], axis=0)) for ranks in parts]
    usual_size = fmean(np.concatenate(sizes))
    terms = [np.column_stack([part, [part.mean(), *part[:-1]]]) - usual_size for part in sizes]
    if np.concatenate(sizes).std() > LEAST_SIZE_SPREAD:
        within_terms = np.concatenate([part - part.mean(axis=0) for part in terms])
        within_steps = np.concatenate([np.log(part) - np.log(part).mean() for part in steps_ms])
        slopes = np.linalg.lstsq(within_terms, within_steps, rcond=None)[0].clip(0, 2)
        steps_ms = [part / np.exp(own @ slopes) for part, own in zip(steps_ms, terms, strict=True)]
    most_ms = ODD_RATIO * np.median(np.concatenate(steps_ms))
    return np.array([fmean(part[part <= most_ms]) if part.min() <= most_ms else part.min() for part in steps_ms])
