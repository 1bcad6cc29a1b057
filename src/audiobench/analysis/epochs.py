"""Where the part of real training that was seen does not stand for the rest: a first epoch, and an uneven one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean, median

from audiobench.analysis.delivery import queue_wait_ms, scanned_ms
from audiobench.analysis.stall import MIN_BLOCKS, Stall
from audiobench.result.timings import Block, RankTimings, Timings

DIFFERENT_SHARE = 0.1  # of the time, by which the waits of the first epoch must differ from those of later ones
UNEVEN_RATIO = 1.5  # between the loader's paces in two parts of an epoch. A shared core's speed varies by a third
PACE_ERROR = 0.15  # of the loader's pace in a part that it was timed in alone
SLOWER_RATIO = 1.03  # of the workers' pace over training's, beyond which their queue is emptying


@dataclass(frozen=True)
class FirstEpoch:
    """The shares of the time spent waiting, at the same places of the first epoch and of later ones."""

    first_share: float
    later_share: float


def find_first_epoch(timings: Timings) -> FirstEpoch | None:
    """Return None unless the first epoch surely differs from later ones, as it does with a cache."""
    trained = [
        blocks
        for blocks in zip(*(rank.blocks for rank in timings.ranks), strict=True)
        if blocks[0].together.period_ms and not blocks[0].is_replayed
    ]
    later = [blocks for blocks in trained if blocks[0].epoch > 0]
    if len(later) < MIN_BLOCKS:
        return None
    reached = max(blocks[0].position or 0 for blocks in later)
    first = [blocks for blocks in trained if blocks[0].epoch == 0 and (blocks[0].position or 0) <= reached]
    if not first:
        return None
    first_shares, later_shares = ([max(map(_waiting_share, blocks)) for blocks in part] for part in (first, later))
    lower, higher = sorted((first_shares, later_shares), key=median)
    if median(higher) - median(lower) < DIFFERENT_SHARE or median(higher) <= max(lower) or median(lower) >= min(higher):
        return None
    return FirstEpoch(fmean(first_shares), fmean(later_shares))


def without_first_epoch(timings: Timings) -> Timings:
    """Keep the blocks of later epochs, and that of the loader alone."""
    kept = [block.epoch > 0 or not block.together.period_ms for block in timings.ranks[0].blocks]
    ranks = [
        replace(rank, blocks=[block for block, is_kept in zip(rank.blocks, kept, strict=True) if is_kept])
        for rank in timings.ranks
    ]
    return replace(timings, ranks=ranks)


def with_emptying_queue(stall: Stall, timings: Timings, loader_ms: float) -> Stall:
    """Add the wait that is to come if the workers make batches more slowly than training takes them from the queue."""
    ratios = [
        [block.making_ms / fmean(block.together.period_ms) for block in rank.blocks if block.making_ms]
        for rank in timings.ranks
    ]
    if all(ratios):
        ratio = max(map(median, ratios))
        wait_ms = (ratio - 1) * stall.end_to_end_ms if ratio > SLOWER_RATIO else 0.0
        return stall.with_cost("queue", (1 - PACE_ERROR) * wait_ms, wait_ms, (1 + PACE_ERROR) * wait_ms)
    if not any(rank.read_ahead.capacity for rank in timings.ranks):
        return stall
    return stall.with_cost("queue", 0.0, 0.0, max(0.0, loader_ms - stall.end_to_end_ms))


def uneven_paces_ms(rank: RankTimings) -> list[float]:
    """List the loader's pace in each part of the epoch that was scanned, if they differ from training's part."""
    alone_ms = [fmean(block.loader.timed_ms) for block in rank.blocks if block.loader.timed_ms]
    if not (rank.epoch and rank.epoch.trained is not None and rank.epoch.drawn == "across" and rank.scan and alone_ms):
        return []
    paces_ms = [fmean(waits_ms) for waits_ms in scanned_ms(rank)]
    return paces_ms if max(*paces_ms, *alone_ms) > UNEVEN_RATIO * min(*paces_ms, *alone_ms) else []


def with_rest_of_epoch(stall: Stall, rank: RankTimings) -> Stall:
    """Add what the parts that training did not reach would wait, beyond what its own part did.

    A step there may take as long as here, or longer in proportion to its batch. The interval holds both.
    """
    if not (rank.epoch and rank.epoch.batches and (paces_ms := uneven_paces_ms(rank))):
        return stall
    here = next(block.loader for block in rank.blocks if block.loader.timed_ms)
    size_here = fmean(size for block in rank.blocks for size in block.together.size_bytes)
    capacity = rank.read_ahead.capacity

    def wait_ms(making_ms: Sequence[float], step_ms: float, slowness: float) -> float:
        making_ms = [ms * slowness for ms in making_ms]
        if not capacity:
            return fmean(making_ms)
        return max(queue_wait_ms(making_ms, step_ms, capacity), fmean(making_ms) - step_ms)

    def added_ms(steps_ms: list[float], slowness: float) -> float:
        waits_ms = [wait_ms(part, step_ms, slowness) for part, step_ms in zip(scanned_ms(rank), steps_ms, strict=True)]
        return stall.step_ms * sum(waits_ms) / sum(steps_ms) - wait_ms(here.timed_ms, stall.step_ms, 1.0)

    constant_ms = [stall.step_ms] * len(paces_ms)
    growing_ms = [stall.step_ms * (1 + stretch.size_bytes) / (1 + size_here) for stretch in rank.scan]
    unseen_share = 1 - (rank.epoch.trained or 0) / rank.epoch.batches
    low_ms = min(added_ms(steps_ms, 1 - PACE_ERROR) for steps_ms in (constant_ms, growing_ms))
    mean_ms = fmean(added_ms(steps_ms, 1.0) for steps_ms in (constant_ms, growing_ms))
    high_ms = max(added_ms(steps_ms, 1 + PACE_ERROR) for steps_ms in (constant_ms, growing_ms))
    gap_ms = (max(paces_ms) - min(paces_ms)) / (2 * len(paces_ms))  # that may lie between the parts' middles
    if max(paces_ms) + gap_ms > stall.step_ms or not capacity:
        low_ms -= gap_ms
        high_ms += gap_ms
    least_ms = -stall.parts_ms["waiting"]
    return stall.with_cost("rest", *(max(least_ms, unseen_share * ms) for ms in (low_ms, mean_ms, high_ms)))


def _waiting_share(block: Block) -> float:
    return sum(block.together.wait_ms) / sum(block.together.period_ms)
