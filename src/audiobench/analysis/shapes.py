"""A step that is slow on each new shape, as under `cudnn.benchmark`. That cost hides a stall until it has faded."""

from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import chain
from statistics import fmean, median

from audiobench.analysis.contention import own_steps_ms
from audiobench.analysis.epochs import WAITING_PACE_ERROR
from audiobench.analysis.stall import Stall
from audiobench.result.timings import Timings

LEAST_SHAPES = 3  # that came again
SLOWER_RATIO = 1.4  # of the first step on a shape, over the later ones
SLOWER_SHARE = 0.8  # of those shapes
LEAST_EXTRA_MS = 2.0
NOTABLE_SHARE = 0.02  # of the steps' time


@dataclass(frozen=True)
class NewShapes:
    """What they cost a step."""

    extra_ms: float  # on a new shape
    mean_ms: float  # over all the steps that were timed


def find_new_shapes(timings: Timings, least_shapes: int = LEAST_SHAPES) -> NewShapes | None:
    """Set the first step on each size of batch against later ones on that size."""
    first_ms: dict[int, float] = {}
    later_ms: dict[int, list[float]] = defaultdict(list)
    for blocks in zip(*(rank.blocks for rank in timings.ranks), strict=True):
        series = blocks[0].together
        steps_ms = own_steps_ms([block.together for block in blocks]) if series.size_bytes else []
        for at, (size_bytes, step_ms) in enumerate(zip(series.size_bytes, steps_ms, strict=True)):
            if at in series.new_sizes:
                first_ms[size_bytes] = step_ms
            else:
                later_ms[size_bytes].append(step_ms)
    pairs_ms = [(first, median(later_ms[size])) for size, first in first_ms.items() if size in later_ms]
    slower = [first > max(SLOWER_RATIO * later, later + LEAST_EXTRA_MS) for first, later in pairs_ms]
    if len(slower) < least_shapes or fmean(slower) < SLOWER_SHARE:
        return None
    extra_ms = median(first - later for first, later in pairs_ms)
    steps_ms = [*first_ms.values(), *chain(*later_ms.values())]
    mean_ms = extra_ms * len(first_ms) / len(steps_ms)
    return NewShapes(extra_ms, mean_ms) if mean_ms > NOTABLE_SHARE * fmean(steps_ms) else None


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
