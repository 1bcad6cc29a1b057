"""Repeats of several setups, to rows with ratios and a recommendation."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import stdtrit

from audiobench.analysis.audit import parity_findings
from audiobench.analysis.conclude import conclude
from audiobench.analysis.stall import estimate_stall
from audiobench.analysis.throughput import loading_rate, paced_by, training_rate
from audiobench.analysis.units import count, times
from audiobench.result.answer import Finding
from audiobench.result.rows import Ratio, Row
from audiobench.result.saved import CompareResult
from audiobench.result.timings import Timings

RATIO_ALPHA = 0.025  # a row has two ratios, which share the 5% chance of a wrong interval
LEAST_MARGIN = 0.01  # a few rounds can agree more closely by chance than two processes ever do
WORTHWHILE_GAIN = 1.03
HIDDEN_GAIN = 1.15  # "no difference" is a poor answer while the interval leaves room for this


def conclude_comparison(rows: Sequence[Row], rounds: int, environment: dict[str, Any]) -> CompareResult:
    """`rows` hold their repeats so far; everything else about them is worked out here."""
    done = list(rows)
    for at, row in enumerate(rows):
        if row.status == "measured":
            whole, baseline = conclude(pooled(row.repeats), environment, row.setup), _baseline(row, rows)
            done[at] = replace(row, summary=whole.summary, findings=whole.findings, baseline=baseline)
            if baseline != at:
                preprocessing = paired_ratio(*(list(map(loading_rate, one.repeats)) for one in (row, rows[baseline])))
                training = _training_ratio(row, rows[baseline])
                done[at] = replace(done[at], preprocessing=preprocessing, training=training)
    best = best_row(done)
    return CompareResult(
        recommended=best.overrides if best else [],
        findings=_findings(done, rounds),
        rows=done,
        rounds=rounds,
        environment=environment,
    )


def pooled(repeats: Sequence[Timings]) -> Timings:
    """As one measurement, with each repeat a block of it."""
    ranks = [
        replace(
            records[0],
            pulls=sum(record.pulls for record in records),
            pauses_ms=[ms for record in records for ms in record.pauses_ms],
            blocks=[block for record in records for block in record.blocks],
        )
        for records in zip(*(timings.ranks for timings in repeats), strict=True)
    ]
    budget, elapsed = sum(one.budget_seconds for one in repeats), sum(one.elapsed_seconds for one in repeats)
    return Timings(ranks, repeats[0].look, budget, elapsed)


def paired_ratio(rates: Sequence[float], baseline: Sequence[float]) -> Ratio | None:
    """Student's interval for the mean log ratio within rounds, which cancels a machine's slow drift."""
    logs = np.log([ours / theirs for ours, theirs in zip(rates, baseline, strict=False)])
    if len(logs) < 2:
        return None
    margin = stdtrit(len(logs) - 1, 1 - RATIO_ALPHA / 2) * logs.std(ddof=1) / np.sqrt(len(logs))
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
    winners = [row for gain, row in sorted(gains, key=lambda pair: -pair[0]) if gain >= WORTHWHILE_GAIN]
    if not (base and winners):
        return base
    tied = [row for row in winners if not ((ratio := _training_ratio(row, winners[0])) and ratio.differs)]
    return min(tied, key=lambda row: len(set(row.overrides) - set(base.overrides)))


def hidden_gain(rows: Sequence[Row]) -> float:
    """If the baseline is to be kept, the largest gain that the other rows' intervals leave room for."""
    baseline, others = rivals(rows)
    tied = [row.training.interval[1] for row in others if row.training and not row.training.differs]
    return max(tied, default=1.0) if best_row(rows) is baseline else 1.0


def name_of(row: Row) -> str:
    return " ".join(row.overrides)


def _baseline(row: Row, rows: Sequence[Row]) -> int:
    """The first row with the same work and model. A model that only one row has is itself what is compared."""
    alike = [at for at, other in enumerate(rows) if other.status == "measured" and other.work == row.work]
    peers = [at for at in alike if rows[at].model == row.model]
    return (peers if len(peers) > 1 else alike)[0]


def _training_ratio(*pair: Row) -> Ratio | None:
    paces = [paced_by(pooled(row.repeats), row.setup) for row in pair]
    if set(paces) == {"neither"} and not any(row.setup and row.setup.batch_seconds for row in pair):
        # Their batches are the same size, and no length sets the pace. Counting the audio would only add its noise.
        rates = ([len(one.ranks) / estimate_stall(one).end_to_end_ms for one in row.repeats] for row in pair)
    else:
        rates = (
            [training_rate(one, pace) or 0.0 for one in row.repeats] for row, pace in zip(pair, paces, strict=True)
        )
    return paired_ratio(*rates)


def _findings(rows: list[Row], rounds: int) -> list[Finding]:
    findings = []
    left_out: dict[tuple[str, str], list[str]] = {}
    for row in rows:
        if row.status != "measured":
            left_out.setdefault((row.status, row.reason or ""), []).append(name_of(row))
    for (status, reason), names in left_out.items():
        findings.append(Finding(f"row_{status}", f"{status.capitalize()} {' and '.join(names)}: {reason}"))
    measured = [row for row in rows if row.status == "measured"]
    noted: dict[tuple[str, str], list[str]] = {}
    for row in measured:
        for note in parity_findings(row.parity) if row.parity else ():
            noted.setdefault((note.code, note.message), []).append(name_of(row))
    findings += [Finding(code, f"{' and '.join(names)}: {message}") for (code, message), names in noted.items()]
    if measured and (fewest := min(len(row.repeats) for row in measured)) < rounds:
        findings.append(Finding("unfinished", f"The comparison stopped after {fewest} of {count(rounds, 'round')}."))
    if len(baselines := sorted({row.baseline or 0 for row in measured})) > 1:
        bests = [name_of(best) for at in baselines if (best := best_row(rows, at))]
        message = (
            "Each setup is ranked only against the first of its own kind: with the same clips, pipeline, file system "
            "and model; and with the same batches, if the step is emulated and ignores their size."
        )
        advice = f" The one to use of each kind: {'; '.join(bests)}." if len(bests) > 1 else ""
        findings.append(Finding("different_work", message + advice))
    if (room := hidden_gain(rows)) >= HIDDEN_GAIN:
        gain = f"a gain of up to {times(room)}" if room < 10 else "any gain"
        message = f'Timings were noisy, so {gain} in training speed could hide behind "no difference".'
        findings.append(Finding("undecided", message, [f"compare.repeats={3 * rounds}"]))
    # What the recommended setup still loses; but not its noise, nor advice on a key that the table has just tried.
    best, swept = best_row(rows), {word.partition("=")[0] for row in rows for word in row.overrides}
    return findings + [
        one
        for one in (best.findings if best else [])
        if one.code != "undecided" and swept.isdisjoint(word.partition("=")[0] for word in one.overrides)
    ]
