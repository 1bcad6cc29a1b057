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
WORTHWHILE_GAIN = 1.03
HIDDEN_GAIN = 1.15  # "no difference" is a poor answer while the interval leaves room for this


def conclude_comparison(rows: Sequence[Row], rounds: int, environment: dict[str, Any]) -> CompareResult:
    """`rows` hold their repeats so far; everything else about them is worked out here."""
    done: list[Row] = []
    for row in rows:
        if row.status == "measured":
            whole = conclude(pooled(row.repeats), environment, row.setup)
            alike = (at for at, other in enumerate(done) if other.status == "measured" and other.work == row.work)
            baseline = next(alike, len(done))
            row = replace(row, summary=whole.summary, findings=whole.findings, baseline=baseline)
            if baseline < len(done):
                preprocessing, training = map(paired_ratio, _rates(row), _rates(done[baseline]))
                row = replace(row, preprocessing=preprocessing, training=training)
        done.append(row)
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
    margin = min(50, stdtrit(len(logs) - 1, 1 - RATIO_ALPHA / 2) * logs.std(ddof=1) / np.sqrt(len(logs)))
    value, low, high = np.exp(logs.mean() + np.array([0, -margin, margin])).tolist()
    return Ratio(value, (low, high))


def rivals(rows: Sequence[Row]) -> tuple[Row | None, list[Row]]:
    """The first baseline that has ranked rows, and those rows."""
    first = min((row.baseline for row in rows if row.training and row.baseline is not None), default=None)
    return (None, []) if first is None else (rows[first], [r for r in rows if r.training and r.baseline == first])


def best_row(rows: Sequence[Row]) -> Row | None:
    """The baseline, unless another is surely and usefully faster to train with."""
    baseline, others = rivals(rows)
    gains = [(row.training.value, at) for at, row in enumerate(others) if row.training and row.training.differs]
    gain, at = max(gains, default=(1.0, 0))
    return others[at] if gain >= WORTHWHILE_GAIN else baseline


def name_of(row: Row) -> str:
    return " ".join(row.overrides)


def _rates(row: Row) -> tuple[list[float], list[float]]:
    """For each repeat: the loader alone, and end to end."""
    pace = paced_by(estimate_stall(pooled(row.repeats)), row.setup)
    return list(map(loading_rate, row.repeats)), [training_rate(timings, pace) or 0.0 for timings in row.repeats]


def _findings(rows: list[Row], rounds: int) -> list[Finding]:
    findings = []
    left_out: dict[tuple[str, str], list[str]] = {}
    for row in rows:
        if row.status != "measured":
            left_out.setdefault((row.status, row.reason or ""), []).append(name_of(row))
    for (status, reason), names in left_out.items():
        findings.append(Finding(f"row_{status}", f"{status.capitalize()} {' and '.join(names)}: {reason}"))
    measured = [row for row in rows if row.status == "measured"]
    noted = {name_of(row): note for row in measured if row.parity for note in parity_findings(row.parity)}
    for note in {one.code: one for one in noted.values()}.values():
        findings.append(replace(note, message=f"{' and '.join(noted)}: {note.message}"))
    if measured and (fewest := min(len(row.repeats) for row in measured)) < rounds:
        findings.append(Finding("unfinished", f"The comparison stopped after {fewest} of {count(rounds, 'round')}."))
    if len({row.work for row in measured}) > 1:
        message = (
            "These setups do not all do the same work: their clips, pipelines or file systems differ. Each is ranked "
            "only against the first of its own kind."
        )
        findings.append(Finding("different_work", message))
    baseline, others = rivals(rows)
    room = max((row.training.interval[1] for row in others if row.training and not row.training.differs), default=1)
    if room >= HIDDEN_GAIN and best_row(rows) is baseline:
        message = f'Timings were noisy, so training up to {times(room)} as fast could hide behind "no difference".'
        budget = 3 * rounds * measured[0].repeats[0].budget_seconds
        findings.append(Finding("undecided", message, [f"compare.repeats={3 * rounds}", f"measure.seconds={budget:g}"]))
    # What the setup that is recommended still loses, apart from noise, which was dealt with above.
    best = best_row(rows)
    return findings + [one for one in (best.findings if best else []) if one.code != "undecided"]
