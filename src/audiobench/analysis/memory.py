"""Whether a process's memory goes on growing, and when the host would be full."""

from statistics import median

from audiobench.result.account import MemoryTrace, MemoryUse
from audiobench.result.timings import RankTimings

PARTS = 4  # into which the readings are cut. The first is left to allocators and first sights
LEAST_GROWTH_BYTES = 8e6  # over the later parts: less is within what an allocator wavers by
STEADY_RATIO = 0.6  # of the earlier growth, that the later must reach. A cache or an allocator slows down
ALARMING_HOURS = 48


def may_be_growing(trace: MemoryTrace) -> bool:
    """Tell whether it has lately grown by enough to be worth following for longer."""
    _, middle_bytes = trace.readings[(len(trace.readings) - 1) // 2]
    return trace.readings[-1][1] - middle_bytes > LEAST_GROWTH_BYTES / 2


def growth_per_step(trace: MemoryTrace) -> float:
    """Give the bytes that each step adds, or 0 unless that is steady.

    A leak adds as much in the last part as before, and adds it throughout a part, where an allocator makes a few jumps.
    """
    size = len(trace.readings) // PARTS
    if size < 2:
        return 0.0
    later = trace.readings[-(PARTS - 1) * size :]
    parts = [later[start : start + size] for start in range(0, len(later), size)]
    steps = [median(step for step, _ in part) for part in parts]
    sizes = [median(size_bytes for _, size_bytes in part) for part in parts]
    if not steps[0] < steps[1] < steps[2] or later[-1][1] - later[0][1] < LEAST_GROWTH_BYTES:
        return 0.0
    earlier_rate = (sizes[1] - sizes[0]) / (steps[1] - steps[0])
    later_rate = (sizes[2] - sizes[1]) / (steps[2] - steps[1])
    usual_rate = median(_rates(later, size))
    last_rate = median(_rates(parts[-1], size // 2))
    is_steady = min(later_rate, usual_rate, last_rate) > STEADY_RATIO * max(earlier_rate, later_rate)
    return later_rate if earlier_rate > 0 and is_steady else 0.0


def _rates(readings: list[tuple[int, int]], apart: int) -> list[float]:
    pairs = zip(readings, readings[max(1, apart // 2) :], strict=False)
    return [(after - before) / max(1, end - start) for (start, before), (end, after) in pairs]


def memory_use(rank: RankTimings, ranks_on_host: int, step_ms: float) -> list[MemoryUse]:
    """Describe a rank's processes. All ranks of its host are taken to grow alike."""
    if not rank.vitals:
        return []
    uses = []
    for trace in rank.vitals.memory:
        growth = growth_per_step(trace)
        hours_left = None
        if growth:
            steps_left = rank.vitals.free_bytes / (growth * trace.copies * ranks_on_host)
            hours_left = steps_left * step_ms / 3.6e6
            epoch = rank.epoch
            if trace.process == "worker" and epoch and not epoch.keeps_workers and steps_left > (epoch.batches or 1e30):
                hours_left = None  # the epoch's end frees it
        uses.append(MemoryUse(trace.process, trace.readings[-1][1], growth, hours_left))
    return uses
