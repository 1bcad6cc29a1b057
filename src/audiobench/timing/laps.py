"""The loader alone, beside the reference workload: what lets two runs be compared when the machine has drifted."""

from collections.abc import Iterator
from statistics import fmean

from audiobench.loader.feed import Feed
from audiobench.result.timings import Lap
from audiobench.timing.clock import Clock
from audiobench.timing.loading import MOST_TIMED_BATCHES, Pace
from audiobench.timing.reference import Reference
from audiobench.timing.stream import Stream
from audiobench.timing.workers import workers_between

LAP_MS = 250.0  # within which a core's speed seldom changes
LEAST_LAPS, MOST_LAPS = 8, 200
PLACES = (1 / 8, 3 / 8, 5 / 8, 7 / 8)  # in an epoch whose order can be entered anywhere; the same in every run
OVERRUN = 2.5  # of the time allowed, to reach the least laps


def time_laps(feed: Feed, stream: Stream, clock: Clock, pace: Pace, reference: Reference, ms: float) -> Iterator[Lap]:
    """For about `ms`; none if too few would fit. No rank waits for another."""
    size = pace.round_batches
    places = PLACES if stream.order else [0.0]
    pulls = pace.in_rounds(min(MOST_TIMED_BATCHES, min(LAP_MS, ms / LEAST_LAPS) / pace.loader_ms))
    arriving_ms = len(places) * (pace.capacity + size) * pace.loader_ms
    laps = min(MOST_LAPS, max(LEAST_LAPS, int((ms - arriving_ms) / (pulls * pace.loader_ms))))
    if arriving_ms + laps * pulls * pace.loader_ms > OVERRUN * ms:
        return
    deadline_ms = clock.now_ms() + OVERRUN * ms
    with reference:
        for place in places:
            if stream.order:
                stream.order.prepare(position := round(place * stream.order.batches))
                stream.jump(position, 0)
            clock.find_children()
            time_lap(feed, stream, clock, reference, pace.capacity + size, size, follows=True)
            for _ in range(laps // len(places)):
                if clock.now_ms() > deadline_ms:
                    return
                if lap := time_lap(feed, stream, clock, reference, pulls, size):
                    yield lap


def time_lap(
    feed: Feed, stream: Stream, clock: Clock, reference: Reference, pulls: int, burst: int, *, follows: bool = False
) -> Lap | None:
    """Without the pulls that waited for new workers; None if all did. The reference `follows` those that work now."""
    first, epochs, audio = stream.pulls, len(stream.epoch_starts), []
    schedule = reference.others_in(clock.schedule()) if follows else {}
    before, spent_ms, marks = clock.usage(), reference.spent_ms, [clock.mark()]
    for _ in range(pulls):
        batch = feed.on_device(stream.pull())
        audio.append(feed.weigh(batch)[0] if feed.weigh else 0.0)
        marks.append(clock.mark())
    periods_ms, used, reference_ms = clock.gaps_ms(marks), clock.usage_since(before), reference.take_ms()
    spent_ms, disturbed_ms = reference.spent_ms - spent_ms, 0.0
    if has_restarted := len(stream.epoch_starts) != epochs:
        clock.find_children()
    if follows or has_restarted:
        reference.follow(schedule, after := reference.others_in(clock.schedule()), used.thread_cpu_ms)
        if follows and (workers := workers_between(schedule, after)):
            disturbed_ms = min(spent_ms, workers.queued_ms)
    starting = stream.starting_pulls(burst)
    if not (steady := [at for at in range(pulls) if first + at not in starting]):
        return None
    cpu_ms = max(0.0, used.thread_cpu_ms + used.helpers_cpu_ms - spent_ms)
    wall_ms, audio_seconds = (fmean(values[at] for at in steady) for values in (periods_ms, audio))
    figures = wall_ms, cpu_ms / pulls, reference_ms, audio_seconds, disturbed_ms / pulls
    return Lap(len(steady), *(round(figure, 6) for figure in figures))
