"""Repeats of several setups, to rows with ratios and a recommendation."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np
import scipy

from audiobench.analysis.analysis import Analysis, pooled
from audiobench.analysis.intervals import Values
from audiobench.analysis.model import TOLERANCE
from audiobench.analysis.steady import steady_pulls
from audiobench.analysis.throughput import counts_audio, loading_rate
from audiobench.result.rows import Ratio, Row
from audiobench.result.timings import Timings

RATIO_ALPHA = 0.025  # a row has two ratios, which share the 5% chance of a wrong interval
FEW_ROUNDS, MOST_TURN_FREEDOM = 3, 6  # to so few rounds, their turns may add so many degrees of freedom
PROCESS_SPREAD = 0.02  # two processes of one setup differ by so much, in every turn alike
LEAST_MARGIN = 0.01  # a few rounds can agree more closely by chance than two processes ever do


def with_ratios(row: Row, rows: Sequence[Row]) -> Row:
    """A measured `row`, with its baseline among `rows` and its ratios against that."""
    baseline = _baseline(row, rows)
    if rows[baseline] is row:
        return replace(row, baseline=baseline)
    preprocessing = loading_ratio(row, rows[baseline])
    return replace(row, baseline=baseline, preprocessing=preprocessing, training=_training_ratio(row, rows[baseline]))


def loading_ratio(*pair: Row) -> Ratio | None:
    by_turn = ([list(map(loading_rate, _turns(one))) for one in row.repeats] for row in pair)
    turns = [np.log([a / b for a, b in zip(*one, strict=False)]) for one in zip(*by_turn, strict=False)]
    rates, baseline = (list(map(loading_rate, row.repeats)) for row in pair)
    return paired_ratio(rates, baseline, turns)


def paired_ratio(rates: Sequence[float], baseline: Sequence[float], turns: Sequence[Values] = ()) -> Ratio | None:
    """Student's interval for the mean log ratio within rounds, which cancels a machine's slow drift.

    A few rounds say little of their own spread. The log ratios of each one's `turns` say more, but can only raise it.
    """
    logs = np.log([ours / theirs for ours, theirs in zip(rates, baseline, strict=False)])
    if len(logs) < 2:
        return None
    freedom, variance = len(logs) - 1, float(logs.var(ddof=1))
    if len(logs) <= FEW_ROUNDS and (several := [one for one in turns if len(one) > 1]):
        more = min(MOST_TURN_FREEDOM, sum(len(one) - 1 for one in several))
        expected = fmean(one.var(ddof=1) / len(one) for one in several) + 2 * PROCESS_SPREAD**2
        freedom, variance = freedom + more, max(variance, (freedom * variance + more * expected) / (freedom + more))
    margin = scipy.special.stdtrit(freedom, 1 - RATIO_ALPHA / 2) * np.sqrt(variance / len(logs))
    margin = np.clip(margin, LEAST_MARGIN, 50)
    value, low, high = np.exp(logs.mean() + np.array([0, -margin, margin])).tolist()
    return Ratio(value, (low, high))


def rivals(rows: Sequence[Row], baseline: int | None = None) -> tuple[Row | None, list[Row]]:
    """A baseline, by default the first that has any, and the rows that are ranked against it."""
    ranked = [row for row in rows if row.training and baseline in (None, row.baseline)]
    first = min((row.baseline for row in ranked if row.baseline is not None), default=None)
    return (None, []) if first is None else (rows[first], [row for row in ranked if row.baseline == first])


def best_row(rows: Sequence[Row], baseline: int | None = None) -> Row | None:
    """The baseline, unless others surely and usefully train faster; then the least change among the best."""
    base, others = rivals(rows, baseline)
    gains = [(row.training.value, row) for row in others if row.training and row.training.differs]
    winners = [row for gain, row in sorted(gains, key=lambda pair: -pair[0]) if gain >= TOLERANCE]
    if not (base and winners):
        return base
    tied = [row for row in winners if not ((ratio := _training_ratio(row, winners[0])) and ratio.differs)]
    return min(tied, key=lambda row: len(set(row.overrides) - set(base.overrides)))


def hidden_gain(rows: Sequence[Row]) -> float:
    """If the baseline is to be kept, the largest gain that the other rows' intervals leave room for."""
    baseline, others = rivals(rows)
    tied = [row.training.interval[1] for row in others if row.training and not row.training.differs]
    return max(tied, default=1.0) if best_row(rows) is baseline else 1.0


def _turns(timings: Timings) -> list[Timings]:
    """Each block in which the loader was timed alone, as a measurement of its own."""
    blocks = range(len(timings.ranks[0].blocks))
    each = ([replace(rank, blocks=[rank.blocks[at]]) for rank in timings.ranks] for at in blocks)
    return [replace(timings, ranks=ranks) for ranks in each if all(map(steady_pulls, ranks))]


def _baseline(row: Row, rows: Sequence[Row]) -> int:
    """The first row with the same work and model. A model that only one row has is itself what is compared."""
    alike = [at for at, other in enumerate(rows) if other.status == "measured" and other.work == row.work]
    peers = [at for at in alike if rows[at].model == row.model]
    return (peers if len(peers) > 1 else alike)[0]


def _training_ratio(*pair: Row) -> Ratio | None:
    paces = [Analysis(pooled(row.repeats), row.setup).paced_by for row in pair]
    is_fixed = set(paces) == {"neither"} and not any(row.setup and row.setup.batch_seconds for row in pair)
    if is_fixed or not all(counts_audio(row.repeats[0]) for row in pair):
        # Their batches are the same size. Where no length sets the pace, counting the audio would only add its noise.
        rates = ([len(one.ranks) / Analysis(one).stall.end_to_end_ms for one in row.repeats] for row in pair)
    else:
        rates = (
            [Analysis(one).training_rate(pace) or 0.0 for one in row.repeats]
            for row, pace in zip(pair, paces, strict=True)
        )
    ours, theirs = rates
    return paired_ratio(ours, theirs)
