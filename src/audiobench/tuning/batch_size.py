"""The knee: the smallest batch that gets within 5% of the most useful audio a second, and fits."""

import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any

from audiobench.budget import rank_budget
from audiobench.ranks.team import Team
from audiobench.result.tuning import BatchTrial
from audiobench.timing.clock import Clock

KNEE = 1.05
MEMORY_LIMIT = 0.9
MAX_DOUBLINGS = 6

Probe = Callable[[float], BatchTrial]


def search_sizes(start: float, probe: Probe, *, on_host: bool) -> list[BatchTrial]:
    """Sizes are whole numbers if `start` is."""
    trials = {start: probe(start)}

    def scaled(size: float, factor: float) -> float:
        return math.floor(size * factor) if isinstance(start, int) else size * factor

    size = start
    for _ in range(MAX_DOUBLINGS if fits(trials[start]) else 0):
        known = trials[size]
        for larger in dict.fromkeys((scaled(size, 2), scaled(size, 1.5))):
            # Running out of a GPU's memory is safe, but a host's kernel kills a process for it.
            if larger > size and (not on_host or _share_at(larger, trials) <= MEMORY_LIMIT):
                trials[larger] = trials.get(larger) or probe(larger)
                if fits(trials[larger]):
                    size = larger
                    break
        if size != scaled(known.size, 2) or trials[size].rate < KNEE * known.rate:
            break
    size = start
    while (knee(list(trials.values())) or size) == size and (size := scaled(size, 0.5)) >= 1:
        trials[size] = probe(size)
        if trials[size].status == "failed":
            break
    return list(trials.values())


def knee(trials: Sequence[BatchTrial]) -> float | None:
    """None if no size fits."""
    usable = list(filter(fits, trials))
    best = max((trial.rate for trial in usable), default=0.0)
    return min((trial.size for trial in usable if KNEE * trial.rate >= best), default=None)


def fits(trial: BatchTrial) -> bool:
    return trial.status == "measured" and trial.memory_share <= MEMORY_LIMIT


def _share_at(size: float, trials: dict[float, BatchTrial]) -> float:
    """Along the line through the two largest sizes that fit, or in proportion to the only one."""
    *smaller, last = sorted(filter(fits, trials.values()), key=lambda trial: trial.size)
    if not smaller:
        return last.memory_share * size / last.size
    slope = (last.memory_share - smaller[-1].memory_share) / (last.size - smaller[-1].size)
    return last.memory_share + slope * (size - last.size)


def is_out_of_memory(reason: str) -> bool:
    return bool(re.search(r"out of memory|OutOfMemory|MemoryError|can't allocate memory|ALLOC_FAILED", reason))


def peak_memory_share(step: Callable[[Any], object], batch: Any, clock: Clock) -> float:
    """Over two steps, since the first makes the optimizer's state. On the CPU it is the peak of the whole process."""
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


def step_ms(step: Callable[[Any], object], batches: Sequence[Any], clock: Clock, team: Team, budget_ms: float) -> float:
    """The mean over whole laps, after one that pays for new shapes."""

    def laps_ms(laps: int) -> float:
        start = clock.mark()
        for batch in list(batches) * laps:
            step(batch)
        return fmean(clock.gaps_ms([start, clock.mark()])) / laps

    lap_ms = max(team.gather(laps_ms(1)))
    return max(team.gather(laps_ms(max(1, min(1000, int(budget_ms / max(lap_ms, 1e-3))))))) / len(batches)
