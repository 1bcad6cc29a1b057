"""The knee: the smallest batch that gets within 5% of the most useful audio a second, and fits."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any

from audiobench.analysis.trials import DEVICE_MEMORY_SHARE
from audiobench.distributed.budget import rank_budget
from audiobench.distributed.group import RankGroup
from audiobench.result.tuning import BatchTrial
from audiobench.timing.clock import Clock

KNEE = 1.05  # a larger batch must be this much faster to be worth its change to optimisation
MAX_DOUBLINGS = 6
MAX_LAPS = 1000

Probe = Callable[[float], BatchTrial]


def search_sizes(start: float, probe: Probe, *, on_host: bool) -> list[BatchTrial]:
    """Try sizes around `start`: larger ones while they gain, and then smaller ones. They are whole if `start` is."""
    trials = {start: probe(start)}

    def scaled(size: float, factor: float) -> float:
        return math.floor(size * factor) if isinstance(start, int) else size * factor

    def is_usable(size: float) -> bool:
        # Running out of a GPU's memory is safe, but a host's kernel kills a process for it.
        if on_host and _share_at(size, trials) > DEVICE_MEMORY_SHARE:
            return False
        trials[size] = trials.get(size) or probe(size)
        return fits(trials[size])

    size = start
    for _ in range(MAX_DOUBLINGS if fits(trials[start]) else 0):
        doubled = scaled(size, 2)
        if not is_usable(doubled):
            if scaled(size, 1.5) > size:
                is_usable(scaled(size, 1.5))
            break
        if trials[doubled].rate < KNEE * trials[size].rate:
            break
        size = doubled

    size = start
    while knee(list(trials.values())) in (None, size) and scaled(size, 0.5) >= 1:
        size = scaled(size, 0.5)
        trials[size] = probe(size)
        if trials[size].status == "failed":
            break
    return list(trials.values())


def knee(trials: Sequence[BatchTrial]) -> float | None:
    """Find the smallest size that is about as fast as the best; None if no size fits."""
    usable = list(filter(fits, trials))
    best = max((trial.rate for trial in usable), default=0.0)
    return min((trial.size for trial in usable if KNEE * trial.rate >= best), default=None)


def fits(trial: BatchTrial) -> bool:
    return trial.status == "measured" and trial.memory_share <= DEVICE_MEMORY_SHARE


def _share_at(size: float, trials: dict[float, BatchTrial]) -> float:
    """Find the memory that `size` would take, going by the two largest sizes that fit, or by the only one."""
    *smaller, last = sorted(filter(fits, trials.values()), key=lambda trial: trial.size)
    if not smaller:
        return last.memory_share * size / last.size
    slope = (last.memory_share - smaller[-1].memory_share) / (last.size - smaller[-1].size)
    return last.memory_share + slope * (size - last.size)


def probe_size(
    size: float,
    step: Callable[[Any], object],
    ordinary: Callable[[], Sequence[tuple[Any, float]]],
    worst: Iterable[Any],
    clock: Clock,
    group: RankGroup,
    budget_ms: float,
) -> BatchTrial:
    """Measure the model alone at one size: its memory on the `worst` batches, and its speed on `ordinary` ones.

    Each of those comes with its amount of audio. They are timed in whole laps, after one that pays for new shapes.
    """
    share = max((_peak_memory_share(step, batch, clock) for batch in worst), default=0.0)
    batches, amounts = zip(*ordinary(), strict=True)

    def step_ms(laps: int) -> float:
        group.gather(None)
        start = clock.mark()
        for batch in batches * laps:
            step(batch)
        (total_ms,) = clock.gaps_ms([start, clock.mark()])
        return max(group.gather(total_ms)) / (laps * len(batches))

    lap_ms = max(step_ms(laps=1) * len(batches), 1e-3)
    pace_ms = step_ms(laps=max(1, min(MAX_LAPS, int(budget_ms / lap_ms))))
    means, shares = zip(*group.gather((fmean(amounts), share)), strict=True)
    return BatchTrial(size, "measured", None, 1e3 * sum(means) / pace_ms, max(shares))


def is_out_of_memory(reason: str) -> bool:
    return bool(re.search(r"out of memory|OutOfMemory|MemoryError|can't allocate memory|ALLOC_FAILED", reason))


def _peak_memory_share(step: Callable[[Any], object], batch: Any, clock: Clock) -> float:
    """Take two steps, since the first makes the optimizer's state. On the CPU it is the whole process's."""
    if clock.device == "cpu":
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
        step(batch)
        step(batch)
        peak_bytes = 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
        return peak_bytes / (peak_bytes + rank_budget().memory_bytes)
    import torch

    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(clock.device)
    step(batch)
    step(batch)
    free_bytes, total_bytes = torch.cuda.mem_get_info(clock.device)
    others_bytes = total_bytes - free_bytes - torch.cuda.memory_reserved(clock.device)  # the context, NCCL and DALI
    return float((torch.cuda.max_memory_reserved(clock.device) + others_bytes) / total_bytes)
