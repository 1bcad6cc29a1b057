"""The loader alone, beside the reference workload: what lets two runs be compared when the machine has drifted."""

from collections.abc import Iterator
from statistics import fmean

from audiobench.loader.feed import Feed
from audiobench.result.timings import Lap
from audiobench.timing.clock import Clock
from audiobench.timing.loading import MOST_TIMED_BATCHES, Pace
from audiobench.timing.reference import Reference
from audiobench.timing.stream import BatchStream
from audiobench.timing.workers import workers_between

LAP_MS = 250.0  # within which a core's speed seldom changes
LEAST_LAPS = 8
MOST_LAPS = 200
PLACES = (1 / 8, 3 / 8, 5 / 8, 7 / 8)  # in an epoch whose order can be entered anywhere; the same in every run
OVERRUN = 2.5  # of the time allowed, to reach the least laps


def time_laps(
    feed: Feed, stream: BatchStream, clock: Clock, pace: Pace, reference: Reference, ms: float
) -> Iterator[Lap]:
    """Time laps for about `ms`; or none, if too few would fit. No rank waits for another."""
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
                stream.jump(round(place * stream.order.batches))
            clock.find_children()
            time_lap(feed, stream, clock, reference, pace.capacity + size, size, follows=True)
            for _ in range(laps // len(places)):
                if clock.now_ms() > deadline_ms:
                    return
                if lap := time_lap(feed, stream, clock, reference, pulls, size):
                    yield lap


def time_lap(
    feed: Feed,
    stream: BatchStream,
    clock: Clock,
    reference: Reference,
    pulls: int,
    burst: int,
    *,
    follows: bool = False,
) -> Lap | None:
    """Time so many pulls, without those that waited for new workers. The reference `follows` those that work now."""
    first_pull = stream.pulls
    epochs = len(stream.epoch_starts)
    schedule = reference.others_in(clock.schedule()) if follows else {}
    before = clock.usage()
    spent_before_ms = reference.spent_ms
    marks = [clock.mark()]
    audio_seconds = []
    for _ in range(pulls):
        batch = feed.on_device(stream.pull())
        audio_seconds.append(feed.weigh(batch)[0] if feed.weigh else 0.0)
        marks.append(clock.mark())
    periods_ms = clock.gaps_ms(marks)
    used = clock.usage_since(before)
    reference_ms = reference.take_ms()
    spent_ms = reference.spent_ms - spent_before_ms

    disturbed_ms = 0.0
    has_restarted = len(stream.epoch_starts) != epochs
    if has_restarted:
        clock.find_children()
    if follows or has_restarted:
        after = reference.others_in(clock.schedule())
        reference.follow(schedule, after, used.thread_cpu_ms)
        if follows and (workers := workers_between(schedule, after)):
            disturbed_ms = min(spent_ms, workers.queued_ms)

    starting = stream.starting_pulls(burst)
    steady = [at for at in range(pulls) if first_pull + at not in starting]
    if not steady:
        return None
    return Lap(
        batches=len(steady),
        wall_ms=round(fmean(periods_ms[at] for at in steady), 6),
        cpu_ms=round(max(0.0, used.cpu_ms - spent_ms) / pulls, 6),
        reference_ms=round(reference_ms, 6),
        audio_seconds=round(fmean(audio_seconds[at] for at in steady), 6),
        disturbed_ms=round(disturbed_ms / pulls, 6),
    )
