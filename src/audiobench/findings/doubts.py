"""What was seen that makes the answer less sure, and how long a measurement would settle it."""

from collections.abc import Iterator

from audiobench.analysis.analysis import Analysis
from audiobench.analysis.stall import STALL_LIMIT, Doubt
from audiobench.findings.units import count, ms, percent
from audiobench.result.answer import Finding

MORE_EVIDENCE = 3  # times as much narrows an interval by about two fifths
SETTLING_CYCLES = 10  # of a pause, of which training and the scan then meet enough to find how often it comes
UNKNOWN_EPOCH_BUDGETS = 10
NOTABLE_WIDTH = 0.01  # that a doubt adds to the interval

_SIGNS: dict[Doubt, str] = {
    "pauses": "Too few of the loader's pauses were seen to tell how often they come.",
    "scan": "Some batches from elsewhere in the epoch are costlier than those that training met.",
    "drift": "The loader's pace changes as the epoch goes on.",
    "first_wait": "The long wait for the first batch may come again.",
    "restart": "The time of a restart varies.",
    "first_sight": "Repeated clips may have flattered the loader, which only a larger corpus or sample settles.",
    "contention": "How much the loader slows the step is not known well enough.",
    "queue": "The loader may be slower than the step, which its queue has hidden so far.",
    "copy": "The script may hide its copy to the GPU on another stream, which audiobench.measure would see.",
    "preparing": "The script's work on its batches, before the model, was seen too seldom.",
    "rest": "The loader's pace differs across the epoch, and the steps in its other parts were not timed.",
}


def find_doubts(analysis: Analysis) -> list[Finding]:
    finders = (_first_epoch, _pauses, _costlier_scan, _drift, _first_wait, _first_sight, _near_the_mark)
    return [finding for finder in finders for finding in finder(analysis)]


def undecided(doubt: str, overrides: list[str]) -> Finding:
    """The answer is open. The `overrides` buy more evidence."""
    return Finding("undecided", doubt, overrides)


def unfinished(message: str) -> Finding:
    return Finding("unfinished", message)


def _widens(analysis: Analysis, doubt: Doubt) -> bool:
    return analysis.epoch.doubts.get(doubt, 0.0) >= NOTABLE_WIDTH


def interruption(analysis: Analysis) -> Iterator[Finding]:
    """Say that the measurement was cut short, if it was."""
    if analysis.timings.interrupted:
        blocks = count(len(analysis.steps[0]), "window")
        seconds = analysis.timings.elapsed_seconds
        yield unfinished(
            f"The measurement was interrupted. This is what its first {blocks} showed, in {seconds:.0f} s."
        )


def _first_epoch(analysis: Analysis) -> Iterator[Finding]:
    if first := analysis.first_epoch:
        yield Finding(
            "first_epoch",
            f"The first epoch differs from later ones, as with a cache: training waited {percent(first.first_share)} "
            f"of the time in it, and {percent(first.later_share)} at the same places afterwards. The verdict is on the "
            "later ones.",
        )


def _pauses(analysis: Analysis) -> Iterator[Finding]:
    rank = max(analysis.timings.ranks, key=lambda rank: sum(rank.pauses_ms))
    if rank.pauses_ms:
        few = " The stall counts them at that rate. Its interval is wider, since so few were seen."
        how = few if _widens(analysis, "pauses") else ""
        yield Finding(
            "pauses",
            f"The loader paused {count(len(rank.pauses_ms), 'time')} in {rank.pulls:,} batches, for up to "
            f"{ms(max(rank.pauses_ms))} ms. Opening a shard or refilling a shuffle buffer can do that.{how}",
        )


def _costlier_scan(analysis: Analysis) -> Iterator[Finding]:
    if _widens(analysis, "scan"):
        yield Finding(
            "checks_disagree",
            f"Training waited {percent(analysis.block_stall.share)} of the time, but the batches that the loader made "
            f"alone would have it wait {percent(analysis.scanned_share)}. The interval was widened for that.",
        )


def _drift(analysis: Analysis) -> Iterator[Finding]:
    if (drift := analysis.drift) and _widens(analysis, "drift"):
        yield Finding(
            "drift",
            f"The loader's time for a batch went from {ms(drift.early_ms)} to {ms(drift.late_ms)} ms during the run, "
            "as on a sorted corpus or a cache that runs out. The stall is that of the part that was seen, and its "
            "interval allows for the trend going on.",
        )


def _first_wait(analysis: Analysis) -> Iterator[Finding]:
    least = NOTABLE_WIDTH if analysis.verdict == "inconclusive" else STALL_LIMIT / 2
    if analysis.epoch.doubts.get("first_wait", 0.0) >= least:
        first_ms = max(rank.first_batch_ms for rank in analysis.timings.ranks)
        yield Finding(
            "long_first_wait",
            f"The first batch took {ms(first_ms)} ms. A stream may pay that again, when it ends or refills a buffer. "
            "The interval allows for that happening right after the last batch that was seen.",
        )


def _first_sight(analysis: Analysis) -> Iterator[Finding]:
    if (setup := analysis.setup) and _widens(analysis, "first_sight"):
        yield Finding(
            "repeated_clips",
            f"A batch costs a worker {ms(setup.first_sight_ms)} ms more the first time that it meets its clips, and "
            "this corpus is so small that they were repeated. The interval allows for training paying that each time.",
        )


def _near_the_mark(analysis: Analysis) -> Iterator[Finding]:
    low, high = analysis.epoch.interval
    doubts = analysis.epoch.doubts
    if not low <= STALL_LIMIT <= high or analysis.timings.interrupted or analysis.crowding:
        return
    doubt = max(doubts, key=doubts.__getitem__, default=None)
    doubt = doubt if doubt and doubts[doubt] > high - low - sum(doubts.values()) else None
    noise = f"It varies over the run, by {'noise or across the epoch' if analysis.span else 'noise'}."
    seconds = f"{_settling_seconds(analysis, doubt):.0f}"
    message = (
        f"The stall lies between {percent(low)} and {percent(high)}, on both sides of the {percent(STALL_LIMIT)} mark. "
        f"{_SIGNS[doubt] if doubt else noise}"
    )
    if doubt in ("first_sight", "rest", "copy"):
        yield undecided(message, [])
    else:
        budget = f"{seconds} s" if analysis.setup else f"seconds={seconds}"
        advice = f"A budget of {budget} should settle it, unless the stall is at the mark itself."
        yield undecided(f"{message} {advice}", [f"measure.seconds={seconds}"])


def _settling_seconds(analysis: Analysis, doubt: Doubt | None) -> float:
    timings = analysis.timings
    stall = analysis.stall
    epoch = analysis.timings.ranks[0].epoch
    spent_s = max(1.0, timings.budget_seconds, timings.elapsed_seconds)
    wanted_ms = 0.0
    if doubt == "pauses":
        wanted_ms = SETTLING_CYCLES * analysis.pauses.every * stall.end_to_end_ms
    elif doubt == "first_wait":  # so many batches that one more such wait would cost half of the mark
        batches = 2 * max(rank.first_batch_ms for rank in timings.ranks) / STALL_LIMIT / max(1e-3, stall.step_ms)
        wanted_ms = 2 * batches * analysis.loader_ms
    elif doubt == "drift" and epoch and analysis.drift:  # a whole epoch
        pace_ms = max(stall.end_to_end_ms, (analysis.drift.late_ms + analysis.drift.end_ms) / 2)
        wanted_ms = 2 * epoch.batches * pace_ms if epoch.batches else 1e3 * UNKNOWN_EPOCH_BUDGETS * spent_s
    return float(f"{max(MORE_EVIDENCE * spent_s, wanted_ms / 1e3):.2g}")
