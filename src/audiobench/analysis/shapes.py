"""A step that is slow on each new shape, as under `cudnn.benchmark`. That cost hides a stall until it has faded."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import chain
from statistics import fmean, median

from audiobench.analysis.contention import own_steps_ms
from audiobench.analysis.epochs import WAITING_PACE_ERROR
from audiobench.analysis.stall import Stall
from audiobench.result.timings import Timings

LEAST_SHAPES = 3  # that came again. Fewer serve only if their steps were quicker than any on a new shape
LEAST_NEW_SHAPES = 20  # for that
LIKE_SIZE_SHARE = 0.02  # within which another size stands in for one whose first step was not timed
SLOWER_RATIO = 1.4  # of the first step on a shape, over the later ones
SLOWER_SHARE = 0.8  # of those shapes
LEAST_EXTRA_MS = 2.0
NOTABLE_SHARE = 0.02  # of the steps' time
AMPLE_RATIO = 3  # a loader this much quicker than the step is taken to keep up once the step knows its shapes


@dataclass(frozen=True)
class NewShapes:
    """What new shapes cost a step."""

    extra_ms: float  # on a new shape
    mean_ms: float  # over all the steps that were timed


@dataclass(frozen=True)
class _StepsBySize:
    """The timed steps, by their batch's size in bytes."""

    first_ms: dict[int, float]
    later_ms: dict[int, list[float]]

    def pairs_ms(self) -> list[tuple[float, float]]:
        """Pair the first step on each size that came again with the median of its later ones."""
        pairs_ms = []
        for size, later_ms in self.later_ms.items():
            nearest = size if size in self.first_ms else self._nearest_new_size(size)
            if abs(nearest - size) <= LIKE_SIZE_SHARE * size:
                pairs_ms.append((self.first_ms[nearest], median(later_ms)))
        return pairs_ms

    def _nearest_new_size(self, size: int) -> int:
        return min(self.first_ms, key=lambda other: abs(other - size), default=-1)


def find_new_shapes(timings: Timings) -> NewShapes | None:
    """Set the first step on each size of batch against later ones on that size."""
    steps = _steps_by_size(timings)
    pairs_ms = steps.pairs_ms()
    if len(pairs_ms) >= LEAST_SHAPES:
        is_slower = _are_slower(pairs_ms)
    else:  # noise only makes a step slower, so a single one that beats all others is no chance
        quickest_ms = min(steps.first_ms.values(), default=0.0)
        against_quickest_ms = [(quickest_ms, later_ms) for _, later_ms in pairs_ms]
        is_slower = len(steps.first_ms) >= LEAST_NEW_SHAPES and _are_slower(against_quickest_ms)
    if not is_slower:
        return None
    extra_ms = median(first_ms - later_ms for first_ms, later_ms in pairs_ms)
    steps_ms = [*steps.first_ms.values(), *chain(*steps.later_ms.values())]
    mean_ms = extra_ms * len(steps.first_ms) / len(steps_ms)
    return NewShapes(extra_ms, mean_ms) if mean_ms > NOTABLE_SHARE * fmean(steps_ms) else None


def may_hide_a_stall(timings: Timings, step_ms: float) -> bool:
    """Tell whether more training could yet show that the step is quicker on shapes that it knows."""
    steps = _steps_by_size(timings)
    if pairs_ms := steps.pairs_ms():
        return _are_slower(pairs_ms)
    paces_ms = [block.making_ms for rank in timings.ranks for block in rank.blocks if block.making_ms]
    if steps.later_ms or (paces_ms and AMPLE_RATIO * median(paces_ms) < step_ms):
        return False
    return _may_come_twice(list(steps.first_ms), 1e3 * timings.budget_seconds / step_ms)


def _may_come_twice(sizes: list[int], steps: float) -> bool:
    """Tell whether so many steps are likely to meet a size twice, by the birthday bound. Sorted sizes never return."""
    if sizes in (sorted(sizes), sorted(sizes, reverse=True)):
        return False
    offsets = [size - min(sizes) for size in sizes]
    return max(offsets) / math.gcd(*offsets) < steps**2 / 2


def _steps_by_size(timings: Timings) -> _StepsBySize:
    steps = _StepsBySize({}, defaultdict(list))
    for blocks in timings.blocks_across_ranks():
        series = blocks[0].together
        steps_ms = own_steps_ms([block.together for block in blocks]) if series.size_bytes else []
        for at, (size_bytes, step_ms) in enumerate(zip(series.size_bytes, steps_ms, strict=True)):
            if at in series.new_sizes:
                steps.first_ms[size_bytes] = step_ms
            else:
                steps.later_ms[size_bytes].append(step_ms)
    return steps


def _are_slower(pairs_ms: list[tuple[float, float]]) -> bool:
    slower = [first_ms > max(SLOWER_RATIO * later_ms, later_ms + LEAST_EXTRA_MS) for first_ms, later_ms in pairs_ms]
    return bool(slower) and fmean(slower) >= SLOWER_SHARE


def with_known_shapes(stall: Stall, shapes: NewShapes, loader_ms: float) -> Stall:
    """Give the stall once the step knows all shapes. Training then goes no faster than `loader_ms`."""
    step_ms = max(stall.step_ms - shapes.mean_ms, stall.step_ms / 10)

    def afterwards(share: float) -> float:
        stall_ms = stall.step_ms * share / max(1e-9, 1 - share)
        return stall_ms / max(1e-9, step_ms + stall_ms)

    low, high = stall.interval
    end_to_end_ms = stall.end_to_end_ms - stall.step_ms + step_ms
    known = replace(
        stall, step_ms=step_ms, end_to_end_ms=end_to_end_ms, interval=(afterwards(max(0.0, low)), afterwards(high))
    )
    paces_ms = (loader_ms * (1 - WAITING_PACE_ERROR), loader_ms, loader_ms * (1 + WAITING_PACE_ERROR))
    return known.with_cost("queue", *(max(0.0, pace_ms - end_to_end_ms) for pace_ms in paces_ms))
