"""What follows from the times at which the loader alone delivered its batches."""

import math
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import cycle, islice, pairwise
from statistics import fmean, median

from audiobench.analysis.steady import steady_indices
from audiobench.result.timings import Epoch, RankTimings, Stretch

WAITING_CYCLES = 10  # of a queue's capacity, so that its full start hides little
MIN_DRIFT_POINTS = 6
DRIFT_RATIO = 1.5  # between the first and last third. A shared core's speed varies by up to a third
HINT_RATIO = 1.08  # which is only a reason to read on
STEADY_DRIFT_RATIO = 1.3  # where many points all follow the trend
LEAST_TREND_BLOCKS = 5
TREND_SHARE = 0.7  # of all changes from block to block, that the net change makes up in a trend
NOTABLE_DRIFT = 0.05  # of the step
UNKNOWN_REACH = 10  # a stream of unknown length is taken to go on for this many times what was seen


def queue_wait_ms(making_ms: Sequence[float], step_ms: float, capacity: int) -> float:
    """Give a step's mean wait by Lindley's recursion, if its batches take so long and `capacity` of them can queue."""
    lead_ms = most_ms = capacity * step_ms
    total_ms = 0.0
    for ms in making_ms:
        lead_ms = min(most_ms, lead_ms + step_ms) - ms
        total_ms = total_ms + max(0.0, -lead_ms)
        lead_ms = max(0.0, lead_ms)
    return total_ms / max(1, len(making_ms))


def uneven_steps_wait_ms(making_ms: Sequence[float], steps_ms: Sequence[float], capacity: int) -> float:
    """Work out the same for steps that differ, as under accumulation. The shorter list is gone through again."""
    taken_at_ms = deque([-math.inf] * capacity, maxlen=capacity)
    ready_at_ms = -sum(islice(cycle(making_ms), capacity))  # so that the queue starts full
    free_at_ms = total_ms = 0.0
    count = max(len(making_ms), len(steps_ms), WAITING_CYCLES * capacity)
    for making, step in islice(zip(cycle(making_ms), cycle(steps_ms)), count):
        ready_at_ms = max(ready_at_ms, taken_at_ms[0]) + making
        total_ms += max(0.0, ready_at_ms - free_at_ms)
        taken_at_ms.append(max(ready_at_ms, free_at_ms))
        free_at_ms = taken_at_ms[-1] + step
    return total_ms / count


def unpaused_ms(stretch: Stretch, pause_pulls: Collection[int]) -> list[float]:
    """Give a stretch's waits, with its pauses read as zero."""
    return [0.0 if pull in pause_pulls else ms for pull, ms in enumerate(stretch.wait_ms, stretch.first_pull)]


def scanned_ms(rank: RankTimings) -> list[list[float]]:
    """Give those of each stretch of the scan."""
    return [unpaused_ms(stretch, set(rank.pause_pulls)) for stretch in rank.scan]


def steady_stretches_ms(rank: RankTimings) -> list[list[float]]:
    """Give the waits of the stretches that followed real training, but for those that hold a pause or a restart."""
    return [] if rank.blocks[0].is_replayed else [waits_ms for waits_ms in scanned_ms(rank) if all(waits_ms)]


def delivered_ms(rank: RankTimings) -> list[float]:
    """List every timed wait of the loader alone, pauses too."""
    in_blocks = [ms for block in rank.blocks for ms in block.loader.wait_ms[block.loader.timed_from :]]
    return in_blocks + [ms for stretch in rank.scan for ms in stretch.wait_ms]


@dataclass(frozen=True)
class Drift:
    """A loader whose pace changed as a stream went on."""

    early_ms: float
    late_ms: float
    end_ms: float  # where the trend would take it by the end of the epoch
    seen_shares: tuple[float, float]  # of the epoch: in training, and in all
    is_sure: bool  # otherwise it is only a reason to go on measuring


def find_drift(rank: RankTimings, step_ms: float) -> Drift | None:
    """Look at the loader alone, and apart from that at the pace that its workers noted in training."""
    epoch = rank.epoch
    if epoch is None or epoch.drawn != "start" or epoch.seen == epoch.batches:
        return None
    points = [(stretch.position, fmean(waits)) for stretch, waits in zip(rank.scan, scanned_ms(rank), strict=True)]
    for block in rank.blocks:
        if indices := steady_indices([block.loader], rank.read_ahead.burst, rank.pause_pulls):
            points.append((block.position or 0, fmean(block.loader.period_ms[at] for at in indices)))
    noted = [(block.position or 0, block.making_ms) for block in rank.blocks if block.making_ms and not block.epoch]
    drifts = filter(None, (_drift_of(series, epoch, step_ms) for series in (points, noted)))
    return max(drifts, key=lambda drift: drift.is_sure, default=None)


def _drift_of(points: list[tuple[int, float]], epoch: Epoch, step_ms: float) -> Drift | None:
    third = len(points) // 3
    if not third:
        return None
    points.sort()
    thirds = points[:third], points[third:-third], points[-third:]
    (_, early_ms), (middle_at, middle_ms), (late_at, late_ms) = (
        map(median, zip(*part, strict=True)) for part in thirds
    )
    if len(points) >= MIN_DRIFT_POINTS and (last_ms := min(ms for _, ms in points[-2:])) > DRIFT_RATIO * late_ms:
        # It has only just changed.
        thirds = (*thirds[:2], points[-2:])
        late_at = points[-2][0]
        late_ms = last_ms
    low, high = sorted(([ms for _, ms in part] for part in (thirds[0], thirds[2])), key=median)
    if max(low) >= min(high) or median(high) < HINT_RATIO * median(low):
        return None
    batches = epoch.batches or UNKNOWN_REACH * epoch.seen
    end_ms = max(0.0, late_ms + (late_ms - middle_ms) * (batches - late_at) / max(1.0, late_at - middle_at))
    is_steady = len(points) >= 2 * MIN_DRIFT_POINTS and all(max(low) < ms < min(high) for _, ms in thirds[1][1:-1])
    least_ratio = STEADY_DRIFT_RATIO if is_steady else DRIFT_RATIO
    is_sure = len(points) >= MIN_DRIFT_POINTS and median(high) > least_ratio * median(low)
    if abs(late_ms - early_ms) < NOTABLE_DRIFT * step_ms and end_ms < max(early_ms, step_ms):
        return None
    return Drift(early_ms, late_ms, end_ms, ((epoch.trained or epoch.seen) / batches, epoch.seen / batches), is_sure)


def may_be_drifting(rank: RankTimings, step_ms: float) -> bool:
    """Tell whether there is any sign that a stream's pace is changing, which is a reason to read on."""
    paces_ms = [fmean(waits_ms) for waits_ms in scanned_ms(rank)] or [0.0]
    has_just_slowed = paces_ms[-1] > max(DRIFT_RATIO * median(paces_ms), step_ms / DRIFT_RATIO)
    return has_just_slowed or _has_trend_in_training(rank) or find_drift(rank, step_ms) is not None


def _has_trend_in_training(rank: RankTimings) -> bool:
    """Tell the waits rose or fell notably, and with hardly a step back."""
    series = [block.together for block in rank.blocks if block.together.period_ms]
    changes_ms = [later - earlier for earlier, later in pairwise(fmean(part.wait_ms) for part in series)]
    net_ms = abs(sum(changes_ms))
    is_steady = len(series) >= LEAST_TREND_BLOCKS and net_ms > TREND_SHARE * sum(map(abs, changes_ms))
    return is_steady and net_ms > NOTABLE_DRIFT * fmean(series[0].period_ms)
