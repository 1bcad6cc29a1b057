"""The loader alone, at length. It sees far more batches in a second than training does, and so finds what is rare."""

import math
import random
from collections.abc import Callable, Collection
from itertools import pairwise
from statistics import fmean

from audiobench.nested import outer_bytes
from audiobench.result.timings import Stretch
from audiobench.timing.block_plan import Pace
from audiobench.timing.stream import Stream

STRETCHES = 16  # a power of two
LEAST_ROUNDS = 8  # of the workers in a stretch, beyond their queue
OFFSETS = (0.25, 0.75)  # within its part. Evenly spaced stretches could all fall between a loader's regular pauses
PART_MS = 500.0  # between two looks at the clock and at the other ranks

# The parts of the epoch, in an order of which any beginning is spread over it.
_PARTS = sorted(range(STRETCHES), key=lambda number: f"{number:08b}"[::-1])


def scan(stream: Stream, pace: Pace, pulls: int, jumps: bool, goes_on: Callable[[list[float]], bool]) -> list[Stretch]:
    """About `pulls` batches, for as long as it `goes_on`, which is given the waits of the stretch so far.

    With `jumps`, each stretch lies in another part of the epoch.
    """
    size, stretches = max(1, pace.burst), []
    length = max(math.ceil(pulls / STRETCHES), pace.capacity + LEAST_ROUNDS * size)
    part = size * math.ceil(min(length, PART_MS / max(pace.loader_ms, 1e-3)) / size)
    for number in range(math.ceil(pulls / length)):
        if jumps and stream.order:
            middle = (_PARTS[number] + random.Random(number).uniform(*OFFSETS)) / STRETCHES * stream.order.batches
            stream.order.prepare(position := max(0, round(middle - length / 2)))
            stream.jump(position, 0)
        for _ in range(max(stream.pulls_to_jump(), 0 if number else pace.capacity)):
            stream.pull()  # what is queued already shows nothing of the pace
        first, waits, is_over = stream.pulls, list[float](), False
        while len(waits) < length and not is_over:
            for _ in range(part):
                stream.pull()
            starting = stream.starting_pulls(pace.burst)
            waits = [0.0 if at in starting else round(stream.waits_ms[at], 3) for at in range(first, stream.pulls)]
            is_over = not goes_on(waits)
        stretches.append(Stretch(stream.position((first + stream.pulls) // 2), first, waits))
        if is_over:
            break
    return stretches


def scan_across(stream: Stream, pace: Pace, places: int, length: int, known: Collection[int] = ()) -> list[Stretch]:
    """Time `length` batches in the middle of each of so many equal parts of the epoch, but for `known` positions."""
    order = stream.order
    assert order
    starts = [max(0, round((number + 0.5) / places * order.batches - length / 2)) for number in range(places)]
    starts = [start for start in dict.fromkeys(starts) if all(abs(start + length // 2 - at) > 1 for at in known)]
    order.find(starts)
    sizes: dict[int, int] = {}
    first_pulls = []
    for start in starts:
        order.prepare(start)
        stream.jump(start, 0)
        first_pulls.append(stream.pulls + stream.pulls_to_jump())
        # The loader has asked ahead for the rest of this part, which comes after the next jump has been ordered.
        end = first_pulls[-1] + length - (0 if start == starts[-1] else pace.capacity)
        while stream.pulls < end:
            sizes[stream.pulls - 1] = outer_bytes(stream.pull())
    return [
        Stretch(
            position=start + length // 2,
            first_pull=first,
            wait_ms=[round(ms, 3) for ms in stream.waits_ms[first:end]],
            size_bytes=fmean(sizes[pull] for pull in range(first, end)),
        )
        for start, (first, end) in zip(starts, pairwise([*first_pulls, stream.pulls]), strict=True)
    ]
