"""The findings of `compare`."""

from collections.abc import Iterable, Iterator
from statistics import fmean
from typing import TypeVar

from audiobench.analysis.analysis import Analysis, pooled
from audiobench.analysis.compare import best_row, hidden_gain, loading_ratio
from audiobench.analysis.model import TOLERANCE
from audiobench.analysis.throughput import counts_audio, loading_rate
from audiobench.findings.doubts import MORE_EVIDENCE, undecided, unfinished
from audiobench.findings.limits import why_slower
from audiobench.findings.units import count, size, times
from audiobench.result.answer import Finding
from audiobench.result.rows import NARROW_RATIO, Row

K = TypeVar("K")

UNLIKE_RATIO = 1.2  # of two mean sizes; a few dozen batches of one loader differ by less


def comparison_findings(rows: list[Row], rounds: int) -> Iterator[Finding]:
    """List the findings, once `rows` have their ratios, and findings of their own."""
    measured = [row for row in rows if row.status == "measured"]
    for (status, reason), names in names_by((row, (row.status, row.reason)) for row in rows if not row.summary):
        yield Finding(f"row_{status}", f"{status.capitalize()} {' and '.join(names)}: {reason or ''}")
    yield from _slower_with_more_workers(measured)
    yield from _unlike_batches(measured)
    if measured and (fewest := min(len(row.repeats) for row in measured)) < rounds:
        yield unfinished(f"The comparison stopped after {fewest} of {count(rounds, 'repeat')}.")
    baselines = sorted({row.baseline or 0 for row in measured})
    if len(baselines) > 1:
        bests = [best.name for at in baselines if (best := best_row(rows, at))]
        message = (
            "Each setup is ranked only against the first of its own kind: with the same clips, pipeline, file system "
            "and model; and with the same batches, if the step is emulated and ignores their size."
        )
        each = f" The one to use of each kind: {'; '.join(bests)}." if len(bests) > 1 else ""
        yield Finding("different_work", message + each)
    if (room := hidden_gain(rows)) > NARROW_RATIO:
        gain = f"up to {times(room)} as fast" if room < 10 else "many times as fast"
        doubt = f"Timings were noisy, so another setup may still train {gain}."
        yield undecided(doubt, [f"compare.repeats={MORE_EVIDENCE * rounds}"] if rows[0].setup else [])
    # What the recommended setup still loses; but not its noise, nor advice on a key that the table has just tried.
    best = best_row(rows)
    swept = {word.partition("=")[0] for row in rows for word in row.overrides}
    if best:
        for finding in best.findings:
            if finding.code != "undecided" and swept.isdisjoint(word.partition("=")[0] for word in finding.overrides):
                yield finding


def _unlike_batches(rows: list[Row]) -> Iterator[Finding]:
    """Ratios of batches a second mean little if one loader's batches hold more."""
    sizes = {
        row.name: Analysis(pooled(row.repeats)).load.batch_bytes for row in rows if not counts_audio(row.repeats[0])
    }
    if sizes and max(sizes.values()) > UNLIKE_RATIO * min(sizes.values()):
        said = ", ".join(f"{name} {size(size_bytes)}" for name, size_bytes in sizes.items())
        yield Finding(
            "unlike_batches",
            f"The batches differ in size ({said}), and the ratios are of batches. If they hold different amounts of "
            "audio, the ranking is wrong: give describe, so that audio is counted.",
        )


def _slower_with_more_workers(rows: list[Row]) -> Iterator[Finding]:
    """Of rows that differ in nothing else, set the one with the most workers against the fastest with fewer."""
    alike: dict[tuple[str, ...], list[Row]] = {}
    for row in rows:
        alike.setdefault(tuple(word for word in row.overrides if not word.startswith("loader.workers=")), []).append(
            row
        )
    for group in alike.values():
        *fewer, most = sorted(group, key=lambda row: row.setup.workers if row.setup else 0)
        if not (fewer and most.setup):
            continue
        best = max(fewer, key=lambda row: fmean(map(loading_rate, row.repeats)))
        ratio = loading_ratio(most, best)
        if ratio and ratio.differs and ratio.value * TOLERANCE < 1:
            why = why_slower(Analysis(pooled(most.repeats), most.setup).model, most.setup, len(most.repeats[0].ranks))
            yield Finding(
                "more_workers_slower", f"{most.name} loads only {times(ratio.value)} as fast as {best.name}. {why}"
            )


def names_by(pairs: Iterable[tuple[Row, K]]) -> Iterable[tuple[K, list[str]]]:
    """Give each thing that is said of rows, with the names of the rows that it is said of."""
    names: dict[K, list[str]] = {}
    for row, said in pairs:
        names.setdefault(said, []).append(row.name)
    return names.items()
