"""Repeats of several setups, to rows with ratios and a recommendation."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np

from audiobench.analysis.analysis import Analysis, pooled
from audiobench.analysis.intervals import Values
from audiobench.analysis.model import TOLERANCE
from audiobench.analysis.quantiles import student_quantile
from audiobench.analysis.steady import steady_pulls
from audiobench.analysis.throughput import PacedBy, counts_audio, loading_rate
from audiobench.result.rows import Ratio, Row
from audiobench.result.timings import Timings

RATIO_ALPHA = 0.025  # a row has two ratios, which share the 5% chance of a wrong interval
FEW_ROUNDS = 3
MOST_TURN_FREEDOM = 6  # degrees of freedom, that the turns of so few rounds may add
PROCESS_SPREAD = 0.02  # two processes of one setup differ by so much, in every turn alike
LEAST_MARGIN = 0.01  # a few rounds can agree more closely by chance than two processes ever do


def with_ratios(row: Row, rows: Sequence[Row]) -> Row:
    """Give a measured `row`, with its baseline among `rows` and its ratios against that."""
    baseline = _baseline(row, rows)
    if rows[baseline] is row:
        return replace(row, baseline=baseline)
    preprocessing = loading_ratio(row, rows[baseline])
    return replace(row, baseline=baseline, preprocessing=preprocessing, training=_training_ratio(row, rows[baseline]))


def loading_ratio(row: Row, baseline: Row) -> Ratio | None:
    """Work out how much faster a row's loader is alone than the baseline's."""
    turn_logs = []
    for ours, theirs in zip(row.repeats, baseline.repeats, strict=False):
        pairs = zip(_turns(ours), _turns(theirs), strict=False)
        turn_logs.append(np.log([loading_rate(our_turn) / loading_rate(their_turn) for our_turn, their_turn in pairs]))
    return paired_ratio(list(map(loading_rate, row.repeats)), list(map(loading_rate, baseline.repeats)), turn_logs)


def paired_ratio(rates: Sequence[float], baseline: Sequence[float], turns: Sequence[Values] = ()) -> Ratio | None:
    """Give Student's interval for the mean log ratio within rounds, which cancels a machine's slow drift.

    A few rounds say little of their own spread. The log ratios of each one's `turns` say more, but can only raise it.
    """
    logs = np.log([ours / theirs for ours, theirs in zip(rates, baseline, strict=False)])
    if len(logs) < 2:
        return None
    freedom = len(logs) - 1
    variance = float(logs.var(ddof=1))
    if len(logs) <= FEW_ROUNDS and (several := [turn_logs for turn_logs in turns if len(turn_logs) > 1]):
        more = min(MOST_TURN_FREEDOM, sum(len(turn_logs) - 1 for turn_logs in several))
        expected = fmean(turn_logs.var(ddof=1) / len(turn_logs) for turn_logs in several) + 2 * PROCESS_SPREAD**2
        variance = max(variance, (freedom * variance + more * expected) / (freedom + more))
        freedom += more
    margin = student_quantile(freedom, 1 - RATIO_ALPHA / 2) * np.sqrt(variance / len(logs))
    margin = np.clip(margin, LEAST_MARGIN, 50)
    value, low, high = np.exp(logs.mean() + np.array([0, -margin, margin])).tolist()
    return Ratio(value, (low, high))


def rivals(rows: Sequence[Row], baseline: int | None = None) -> tuple[Row | None, list[Row]]:
    """Give a baseline, by default the first that has any, and the rows that are ranked against it."""
    ranked = [row for row in rows if row.training and baseline in (None, row.baseline)]
    first = min((row.baseline for row in ranked if row.baseline is not None), default=None)
    return (None, []) if first is None else (rows[first], [row for row in ranked if row.baseline == first])


def best_row(rows: Sequence[Row], baseline: int | None = None) -> Row | None:
    """Find the baseline, unless others surely and usefully train faster; then the least change among the best."""
    base, others = rivals(rows, baseline)
    gains = [(row.training.value, row) for row in others if row.training and row.training.differs]
    winners = [row for gain, row in sorted(gains, key=lambda pair: -pair[0]) if gain >= TOLERANCE]
    if not (base and winners):
        return base
    against_best = [(row, _training_ratio(row, winners[0])) for row in winners]
    tied = [row for row, ratio in against_best if not (ratio and ratio.differs)]
    return min(tied, key=lambda row: len(set(row.overrides) - set(base.overrides)))


def hidden_gain(rows: Sequence[Row]) -> float:
    """If the baseline is to be kept, the largest gain that the other rows' intervals leave room for."""
    baseline, others = rivals(rows)
    tied = [row.training.interval[1] for row in others if row.training and not row.training.differs]
    return max(tied, default=1.0) if best_row(rows) is baseline else 1.0


def _turns(timings: Timings) -> list[Timings]:
    """Give each block in which the loader was timed alone, as a measurement of its own."""
    blocks = range(len(timings.ranks[0].blocks))
    each = ([replace(rank, blocks=[rank.blocks[at]]) for rank in timings.ranks] for at in blocks)
    return [replace(timings, ranks=ranks) for ranks in each if all(map(steady_pulls, ranks))]


def _baseline(row: Row, rows: Sequence[Row]) -> int:
    """Find the first row with the same work and model. A model that only one row has is itself what is compared."""
    alike = [at for at, other in enumerate(rows) if other.status == "measured" and other.work == row.work]
    peers = [at for at in alike if rows[at].model == row.model]
    return (peers if len(peers) > 1 else alike)[0]


def _training_ratio(row: Row, baseline: Row) -> Ratio | None:
    pair = (row, baseline)
    paces = [Analysis(pooled(side.repeats), side.setup).paced_by for side in pair]
    # Where batches are of one size and no length sets the pace, counting the audio would only add its noise.
    is_fixed = set(paces) == {"neither"} and not any(side.setup and side.setup.batch_seconds for side in pair)
    is_of_audio = not is_fixed and all(counts_audio(side.repeats[0]) for side in pair)

    def rate(timings: Timings, pace: PacedBy) -> float:
        if is_of_audio:
            return Analysis(timings).training_rate(pace) or 0.0
        return len(timings.ranks) / Analysis(timings).stall.end_to_end_ms

    ours = [rate(timings, paces[0]) for timings in row.repeats]
    return paired_ratio(ours, [rate(timings, paces[1]) for timings in baseline.repeats])
