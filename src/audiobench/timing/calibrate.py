"""First looks at a loader, which size what is timed next. Nothing here enters the verdict."""

import math
from collections.abc import Callable
from itertools import pairwise, takewhile
from statistics import fmean, median_low
from typing import Any

from audiobench.analysis.intervals import typical_ms
from audiobench.result.timings import ReadAhead, Series
from audiobench.timing.clock import Clock
from audiobench.timing.stream import BatchStream

SAMPLE_MS = 400.0
MAX_SAMPLE_PULLS = 128
QUEUED_RATIO = 5  # of a sample's time, over that of its first half or of all but its longest wait
LONG_WAIT_MS = 1000.0
INSTANT_MS = 0.2  # a loader this quick has nothing to gain from a queue
READY_SHARE = 0.6  # a pull that takes under this share of a batch's time found its batch ready
HANDOVER_SHARE = 0.05  # and one that takes under this share surely did, even if the loader is uneven
GROWING_SHARE = 0.6  # a loader that made this share of what its idle time allowed has not yet filled its queue
BURST_START_SHARE = 0.7  # a pull that takes over this share of a batch's time waited for a new burst
LEAST_PREFETCH = 2  # batches for each worker, as in a DataLoader by default


def sample_loader_ms(stream: BatchStream, burst: int) -> float:
    """Time a batch roughly. A sample that began on queued batches, or may have met a pause, is taken again."""
    waits = _sample_waits_ms(stream, burst)
    is_lopsided = QUEUED_RATIO * min(sum(waits[: len(waits) // 2]), sum(waits) - max(waits)) < sum(waits)
    if max(waits) > LONG_WAIT_MS or (is_lopsided and len(waits) > 4 * max(2, burst)):
        waits = _sample_waits_ms(stream, burst)
    return fmean(waits)


def _sample_waits_ms(stream: BatchStream, burst: int) -> list[float]:
    """It ends on a slow pull, so as to span whole bursts."""
    start = stream.pulls
    while True:
        stream.pull()
        waits = stream.steady_waits_ms(start)
        spent_ms = sum(stream.waits_ms[start:])
        enough = len(waits) >= max(3, burst) and spent_ms >= SAMPLE_MS and stream.waits_ms[-1] >= fmean(waits)
        if enough or len(waits) >= max(MAX_SAMPLE_PULLS, 4 * burst):
            return waits


def probe_read_ahead(stream: BatchStream, clock: Clock, loader_ms: float, limit_ms: float) -> ReadAhead:
    """Leave the loader idle for longer and longer, until the batches that pile up stop growing in number."""
    if loader_ms < INSTANT_MS:
        return ReadAhead(0, 0, "probed")
    recent = max(0, stream.pulls - MAX_SAMPLE_PULLS)
    # Workers that have drifted apart give their round in pieces, so only the longest wait tells how long it may be.
    longest_ms = max(stream.steady_waits_ms(recent))
    idle_ms = max(4 * loader_ms, 2 * typical_ms(stream.steady_waits_ms()), min(2 * longest_ms, LONG_WAIT_MS))
    while True:
        clock.sleep(idle_ms)
        could_make = idle_ms / loader_ms
        start = stream.pulls
        for _ in range(math.ceil(2 * could_make)):
            stream.pull()
        waits = stream.steady_waits_ms(start)
        piled_up = _piled_up(waits, loader_ms)
        still_growing = piled_up - sum(waits[:piled_up]) / loader_ms > GROWING_SHARE * could_make
        if not still_growing or idle_ms >= limit_ms:
            break
        idle_ms *= 2
    if piled_up == 0:
        return ReadAhead(0, 0, "probed")
    slow = [index for index, wait in enumerate(waits) if wait > BURST_START_SHARE * loader_ms]
    usual_gap = median_low([later - earlier for earlier, later in pairwise(slow)] or [1])
    longest_gap = round(max(longest_ms, *waits) / loader_ms)
    burst = max(usual_gap, min(longest_gap, piled_up // LEAST_PREFETCH))
    return ReadAhead(burst, piled_up + burst, "unbounded" if still_growing else "probed")


def _piled_up(waits_ms: list[float], loader_ms: float) -> int:
    """Count how many pulls came at once. One slow pull among quick ones is a hiccup, and not the end of them."""
    for index, wait_ms in enumerate(waits_ms):
        following_ms = fmean(waits_ms[index : index + max(3, index // 2)])
        if min(wait_ms, following_ms) > READY_SHARE * loader_ms:
            return index
    return len(waits_ms)


def hidden_read_ahead(ahead: ReadAhead, alone: Series) -> ReadAhead:
    """Take the queue that the loader showed `alone`, if far more batches were ready than `ahead` allows for."""
    instant_ms = HANDOVER_SHARE * fmean(alone.timed_ms or [0.0])
    found = len(list(takewhile(lambda ms: ms < instant_ms, alone.wait_ms[: alone.timed_from])))
    if ahead.source == "unbounded" or found <= ahead.capacity + 2 * max(1, ahead.burst):
        return ahead
    return ReadAhead(ahead.burst, found, "probed")


def call_ms(function: Callable[[Any], object], argument: Any, clock: Clock, calls: int = 3) -> float:
    marks = [clock.mark()]
    for _ in range(calls):
        function(argument)
        marks.append(clock.mark())
    return min(clock.gaps_ms(marks))
