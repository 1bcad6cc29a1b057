"""Where the part of real training that was seen does not stand for the rest: a first epoch, and an uneven one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean, median

import numpy as np

from audiobench.analysis.delivery import queue_wait_ms, scanned_ms
from audiobench.analysis.stall import MIN_BLOCKS, STALL_LIMIT, Stall
from audiobench.analysis.steady import nearest_batches
from audiobench.result.timings import Block, RankTimings, Timings

DIFFERENT_SHARE = 0.1  # of the time, by which the waits of the first epoch must differ from those of later ones
UNEVEN_RATIO = 1.5  # between the loader's paces in two parts of an epoch. A shared core's speed varies by a third
PACE_ERROR = 0.15  # of the loader's pace in a part that it was timed in alone
WAITING_PACE_ERROR = 0.05  # the same, for a loader that hardly uses a core, whose speed varies
EXPLAINED_SHARE = 0.5  # of training's wait
TRAINED_PARTS = 8  # of an epoch: each is long enough that one late batch does not set its pace
TRAINED_UNEVEN_RATIO = 3  # between the paces in two of those, which the step's use of the cores can double
SLOWER_RATIO = 1.03  # of the workers' pace over training's, beyond which their queue is emptying


@dataclass(frozen=True)
class FirstEpoch:
    """The shares of the time spent waiting, at the same places of the first epoch and of later ones."""

    first_share: float
    later_share: float


def find_first_epoch(timings: Timings) -> FirstEpoch | None:
    """Return None unless the first epoch surely differs from later ones, as it does with a cache."""
    trained = [
        blocks for blocks in timings.blocks_across_ranks() if blocks[0].together.period_ms and not blocks[0].is_replayed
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


def without_restarts(timings: Timings) -> Timings:
    """Each rank has left its own restarts out of real training. Another's it waited for, inside its next step."""
    blocks_by_rank: list[list[Block]] = [[] for _ in timings.ranks]
    follows_restart = False
    for blocks in timings.blocks_across_ranks():
        disturbed = {restart + 1 for block in blocks for restart in block.together.restarts}
        if follows_restart:
            disturbed.add(0)
        follows_restart = len(blocks[0].together.period_ms) in disturbed
        for own, block in zip(blocks_by_rank, blocks, strict=True):
            periods_ms = list(block.together.period_ms)
            for at in disturbed.intersection(range(len(periods_ms))):
                step_ms = min(peer.together.period_ms[at] - peer.together.wait_ms[at] for peer in blocks)
                periods_ms[at] = step_ms + block.together.wait_ms[at]
            own.append(replace(block, together=replace(block.together, period_ms=periods_ms, restarts=[])))
    ranks = [replace(rank, blocks=blocks) for rank, blocks in zip(timings.ranks, blocks_by_rank, strict=True)]
    return replace(timings, ranks=ranks)


def with_emptying_queue(stall: Stall, timings: Timings, loader_ms: float) -> Stall:
    """Add the wait that is to come if the workers make batches more slowly than training takes them from the queue.

    Where they did not tell their pace, it goes by `loader_ms`, the loader's time alone in a like part of the epoch.
    """
    ratios = [
        [block.making_ms / fmean(block.together.period_ms) for block in rank.blocks if block.making_ms]
        for rank in timings.ranks
    ]
    if all(ratios):
        ratio = max(map(median, ratios))
        wait_ms = (ratio - 1) * stall.end_to_end_ms if ratio > SLOWER_RATIO else 0.0
        return stall.with_cost("queue", (1 - PACE_ERROR) * wait_ms, wait_ms, (1 + PACE_ERROR) * wait_ms)
    is_trial = timings.ranks[0].epoch is None  # whose queue was emptied before each block
    if is_trial or not any(rank.read_ahead.capacity for rank in timings.ranks):
        return stall
    if _waited_from_the_start(timings) and loader_ms < UNEVEN_RATIO * stall.end_to_end_ms:
        return stall
    wait_ms = max(0.0, loader_ms - stall.end_to_end_ms)
    least_ms = max(0.0, wait_ms - PACE_ERROR * loader_ms)
    return stall.with_cost("queue", least_ms, wait_ms if least_ms else 0.0, wait_ms)


def _waited_from_the_start(timings: Timings) -> bool:
    shares = [
        max(map(_waiting_share, blocks)) for blocks in timings.blocks_across_ranks() if blocks[0].together.period_ms
    ]
    return fmean(shares[:MIN_BLOCKS]) > max(STALL_LIMIT / 2, fmean(shares) / 2)


def uneven_paces_ms(rank: RankTimings) -> list[float]:
    """List the loader's pace in each part of the epoch that was scanned, if they differ from training's part."""
    alone_ms = [fmean(block.loader.timed_ms) for block in rank.blocks if block.loader.timed_ms]
    if not (rank.epoch and rank.epoch.trained is not None and rank.epoch.drawn == "across" and rank.scan and alone_ms):
        return []
    paces_ms = [fmean(waits_ms) for waits_ms in scanned_ms(rank)]
    return paces_ms if max(*paces_ms, *alone_ms) > UNEVEN_RATIO * min(*paces_ms, *alone_ms) else []


def trained_paces_ms(rank: RankTimings, step_ms: float) -> list[float]:
    """List the pace that the workers noted in each part of a whole epoch of training, if only some parts starve it."""
    blocks = sorted(rank.blocks, key=lambda block: block.position or 0)
    by_step_ms = [block.making_ms for block in blocks if block.making_ms for _ in block.together.period_ms]
    if not rank.epoch or rank.epoch.trained != rank.epoch.batches or len(by_step_ms) < TRAINED_PARTS:
        return []
    paces_ms = [float(part.mean()) for part in np.array_split(np.array(by_step_ms), TRAINED_PARTS)]
    is_uneven = max(paces_ms) > TRAINED_UNEVEN_RATIO * min(paces_ms) and min(paces_ms) < step_ms < max(paces_ms)
    return paces_ms if is_uneven else []


def with_rest_of_epoch(stall: Stall, rank: RankTimings) -> Stall:
    """Take the part of the epoch that training did not reach to wait as the scan of that part predicts.

    A step there may take as long as here, or longer in proportion to its batch. The interval holds both.
    """
    if not (rank.epoch and rank.epoch.batches and (paces_ms := uneven_paces_ms(rank))):
        return stall
    trained = rank.epoch.trained or 0
    unseen_share = 1 - trained / rank.epoch.batches
    weights = np.array(nearest_batches([stretch.position for stretch in rank.scan], trained, rank.epoch.batches))
    here = next(block.loader for block in rank.blocks if block.loader.timed_ms)
    size_here = fmean(size for block in rank.blocks for size in block.together.size_bytes)
    capacity = rank.read_ahead.capacity
    waited_ms = stall.parts_ms["waiting"]
    # A wait that the loader's pace does not explain, such as a hand-over or a second loader's, goes on throughout.
    late_ms = fmean(here.timed_ms) - stall.step_ms if capacity else fmean(here.timed_ms)
    is_explained = late_ms > EXPLAINED_SHARE * waited_ms
    least_ms = min(waited_ms, here.wait_ms[0]) if is_explained else waited_ms
    # A GPU works through some of the host's loading.
    offset_ms = waited_ms - late_ms if rank.device != "cpu" or not is_explained else 0.0

    def wait_ms(making_ms: Sequence[float], step_ms: float, slowness: float) -> float:
        making_ms = [ms * slowness for ms in making_ms]
        if not capacity:
            return max(0.0, fmean(making_ms) + offset_ms)
        return max(least_ms, queue_wait_ms(making_ms, step_ms, capacity), fmean(making_ms) - step_ms)

    def added_ms(steps_ms: list[float], slowness: float) -> float:
        waits_ms = [wait_ms(part, step_ms, slowness) for part, step_ms in zip(scanned_ms(rank), steps_ms, strict=True)]
        return stall.step_ms * fmean(weights * waits_ms) / fmean(weights * steps_ms) - waited_ms

    constant_ms = [stall.step_ms] * len(paces_ms)
    growing_ms = [stall.step_ms * (1 + stretch.size_bytes) / (1 + size_here) for stretch in rank.scan]
    cpu_share = min(1.0, here.usage.cpu_ms / max(1e-9, here.usage.wall_ms))
    error = WAITING_PACE_ERROR + cpu_share * (PACE_ERROR - WAITING_PACE_ERROR)
    low_ms = min(added_ms(steps_ms, 1 - error) for steps_ms in (constant_ms, growing_ms))
    mean_ms = fmean(added_ms(steps_ms, 1.0) for steps_ms in (constant_ms, growing_ms))
    high_ms = max(added_ms(steps_ms, 1 + error) for steps_ms in (constant_ms, growing_ms))
    unfed_ms = max(min(paces_ms), stall.step_ms) if capacity else min(paces_ms)
    gap_ms = max(0.0, max(paces_ms) - unfed_ms) / (2 * len(paces_ms))  # that may lie between the parts' middles
    costs_ms = [unseen_share * max(-waited_ms, ms) for ms in (low_ms - gap_ms, mean_ms, high_ms + gap_ms)]
    if not is_explained:
        return stall.with_cost("rest", *costs_ms)
    whole = _with_noise_of_a_part(stall, 1 - unseen_share).with_cost("rest", *costs_ms)
    # Unless the scan finds the epoch's start slow too, it may have been the moment that was slow, and not the place.
    start_ms = min(zip(rank.scan, paces_ms, strict=True), key=lambda pair: pair[0].position)[1]
    is_confirmed = UNEVEN_RATIO * start_ms > fmean(here.timed_ms)
    return whole if is_confirmed else whole.widened("rest", whole.share, stall.interval[1])


def _with_noise_of_a_part(stall: Stall, trained_share: float) -> Stall:
    """The blocks' own noise is that of the waits in their part. What else has widened the interval holds throughout."""
    low, high = stall.interval
    noise = max(0.0, high - low - sum(stall.doubts.values())) / 2
    spared = min((1 - trained_share) * noise, stall.share - low, high - stall.share)
    return replace(stall, interval=(low + spared, high - spared))


def _waiting_share(block: Block) -> float:
    return sum(block.together.wait_ms) / sum(block.together.period_ms)
