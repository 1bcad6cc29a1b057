"""The loader alone, at length. It sees far more batches in a second than training does, and so finds what is rare."""

import math
from collections.abc import Callable, Collection
from itertools import pairwise
from statistics import fmean

from audiobench.nested import outer_bytes
from audiobench.result.timings import Stretch
from audiobench.timing.loading import Pace
from audiobench.timing.stream import MIN_PAUSE_MS, BatchStream

STRETCHES = 16
LEAST_ROUNDS = 4  # of the workers in a stretch, beyond their queue
SEEK_RATIO = 3  # of the longest wait of later rounds
PART_MS = 500.0  # between two looks at the clock


def scan(stream: BatchStream, pace: Pace, pulls: int, goes_on: Callable[[], bool]) -> list[Stretch]:
    """Time about `pulls` batches from where the stream is, for as long as it `goes_on`."""
    size = pace.round_batches
    length = max(math.ceil(pulls / STRETCHES), pace.capacity + LEAST_ROUNDS * size)
    part = pace.in_rounds(min(length, PART_MS / max(pace.loader_ms, 1e-3)))
    for _ in range(max(stream.pulls_to_jump(), pace.capacity)):
        stream.pull()  # what is queued already shows nothing of the pace
    stretches = []
    for _ in range(math.ceil(pulls / length)):
        first = stream.pulls
        while stream.pulls == first or (stream.pulls - first < length and goes_on()):
            for _ in range(part):
                stream.pull()
        starting = stream.starting_pulls(pace.burst)
        waits_ms = [0.0 if at in starting else round(stream.waits_ms[at], 3) for at in range(first, stream.pulls)]
        stretches.append(Stretch(stream.position((first + stream.pulls) // 2), first, waits_ms))
        if not goes_on():
            break
    return stretches


def scan_across(
    stream: BatchStream, pace: Pace, places: int, length: int, known: Collection[int] = ()
) -> list[Stretch]:
    """Time `length` batches in the middle of each of so many equal parts of the epoch, but for `known` positions."""
    order = stream.order
    assert order
    starts = [max(0, round((number + 0.5) / places * order.batches - length / 2)) for number in range(places)]
    starts = [start for start in dict.fromkeys(starts) if all(abs(start + length // 2 - at) > 1 for at in known)]
    order.find(starts)
    sizes: dict[int, int] = {}
    first_pulls = []
    starting_pulls = pace.round_batches if order.starts_workers else 0
    for start in starts:
        stream.jump(start)
        first_pulls.append(stream.pulls + stream.pulls_to_jump())
        # The loader has asked ahead for the rest of this part, which comes after the next jump has been ordered.
        asked_ahead = 0 if start == starts[-1] or order.starts_workers else pace.capacity
        end = first_pulls[-1] + starting_pulls + length - asked_ahead
        while stream.pulls < end:
            sizes[stream.pulls - 1] = outer_bytes(stream.pull())
    return [
        Stretch(
            position=start + length // 2,
            first_pull=first + starting_pulls,
            wait_ms=_without_seeking(stream.waits_ms[first + starting_pulls : end].tolist(), pace.burst),
            size_bytes=fmean(sizes[pull] for pull in range(first, end)),
        )
        for start, (first, end) in zip(starts, pairwise([*first_pulls, stream.pulls]), strict=True)
    ]


def _without_seeking(waits_ms: list[float], burst: int) -> list[float]:
    """The first round after a jump may wait for a seek, which training does not."""
    most_ms = SEEK_RATIO * max(waits_ms[burst + 1 :], default=math.inf)
    return [round(ms if ms < max(most_ms, MIN_PAUSE_MS) else most_ms / SEEK_RATIO, 3) for ms in waits_ms]
