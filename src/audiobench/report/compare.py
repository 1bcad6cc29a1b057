"""The report of `compare`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from audiobench.analysis.compare import best_row, hidden_gain, rivals
from audiobench.analysis.stall import STALL_LIMIT
from audiobench.analysis.throughput import counts_audio
from audiobench.findings.comparison import names_by
from audiobench.findings.labels import labels, what_was_seen
from audiobench.findings.units import count, ms, percent, percent_range, times
from audiobench.report import shared
from audiobench.report.document import Document, Findings, Labels, Part, Plot, Table
from audiobench.report.plots import plot_speeds
from audiobench.report.run import describe_stall
from audiobench.result.answer import Setup, Summary
from audiobench.result.records import CompareRecord
from audiobench.result.rows import NARROW_RATIO, Ratio, Row

WIDE_STALL = 0.2
UNSURE = "cannot tell"
NO_PARITY = "There was no parity check: nothing shows that these loaders give the same clips or features."


def compare_document(result: CompareRecord) -> Document:
    table = Table(["Setup", "Preprocessing", "Training", "Waits"], table_rows(result), "with header")
    sections: dict[str, Sequence[Part]] = {
        "Findings": [Findings(result.findings)],
        "What each store needs": _stores(result),
        **_details(result),
        **shared.closing_sections(result),
    }
    return Document(*recommendation_lines(result), [table, Labels(_labels(result))], sections)


def recommendation_lines(result: CompareRecord) -> tuple[str, str]:
    baseline, others = rivals(result.rows)
    best = best_row(result.rows)
    if not (baseline and best and baseline.summary and best.summary):
        measured = sum(row.status == "measured" for row in result.rows)
        return "No two setups could be ranked.", f"{measured} of {count(len(result.rows), 'setup')} ran. See why below."
    if best.training and best.preprocessing:
        loading = (
            f"{times(best.preprocessing.value)} as fast" if best.preprocessing.differs else "not measurably changed"
        )
        return (
            f"Use {best.name}: it trains {times(best.training.value)} as fast as {baseline.name}.",
            f"Its preprocessing is {loading}, and training then waits {describe_stall(best.summary)}.",
        )
    scope = "with this model, " if all(row.model == baseline.model for row in others) else ""
    is_any_faster = any(row.training and row.training.interval[0] > 1 for row in others)
    margin = "even 3%" if is_any_faster else "measurably"
    advice = f"Keep {baseline.name}: {scope}no other setup trains {margin} faster."
    if hidden_gain(result.rows) > NARROW_RATIO and baseline.summary.stall_interval[1] > STALL_LIMIT:
        waits = "waits" if baseline.summary.stall_interval[0] > STALL_LIMIT else "may wait"
        advice = f"Too noisy to choose: {baseline.name} {waits} for data, but no other setup is surely faster."
    gains = [
        (row.preprocessing.value, row.name) for row in others if row.preprocessing and row.preprocessing.interval[0] > 1
    ]
    if not gains:
        return advice, "None preprocesses measurably faster either."
    gain, name = max(gains)
    summary = baseline.summary
    return advice, (
        f"{name} preprocesses {times(gain)} as fast, which pays for steps under {ms(summary.starves_under_ms)} ms. "
        f"This model's step takes {ms(summary.step_ms)} ms."
    )


def table_rows(result: CompareRecord) -> list[tuple[str, str, str, str]]:
    rows = []
    for number, row in enumerate(result.rows):
        if (summary := row.summary) is None:
            what = shared.describe_parity(row.parity) if row.parity and not row.parity.passed else row.status
            rows.append((row.name, what, "not ranked", ""))
            continue
        rank = "baseline" if row.baseline == number else "not ranked"
        loading = f"{ms(summary.loader_ms):>4} ms, {_ratio(row.preprocessing) or rank}"
        training = f"{ms(summary.end_to_end_ms):>4} ms, {_ratio(row.training) or rank}"
        rows.append((row.name, loading, training, _waits(summary)))
    return rows


def _waits(summary: Summary) -> str:
    """Give only the range, if it is too wide for one figure to stand for it."""
    low, high = summary.stall_interval
    is_wide = high - max(0.0, low) > WIDE_STALL
    return percent_range(low, high) if is_wide else percent(summary.stall_share)


def _labels(result: CompareRecord) -> list[str]:
    """Give each row's labels, once; with the rows' names on those that not all of them have."""
    measured = [(row, row.setup) for row in result.rows if row.status == "measured"]
    if not measured:
        return []
    reads = max((setup.clips_read for _, setup in measured if setup), default=0)  # or each row would have a label

    def of(row: Row, setup: Setup | None) -> list[str]:
        if setup is None:
            return [NO_PARITY, *labels(row.repeats[0], None, result.environment)]
        repeated = replace(setup, clips_read=reads) if setup.clips_read > setup.distinct_clips_read else setup
        return labels(row.repeats[0], repeated, result.environment)

    first = measured[0][0].repeats[0]
    unit = "audio" if counts_audio(first) else "batches"
    key = f"Times are per batch. Ratios are of {unit} per second, against the baseline."
    if any(UNSURE in cell for cells in table_rows(result) for cell in cells[1:]):
        key += f' "{UNSURE.capitalize()}" means that noise hides whether the row is faster or slower.'
    said = [key, what_was_seen(first)]
    for text, names in names_by((row, label) for row, setup in measured for label in of(row, setup)):
        said.append(text if len(names) == len(measured) else f"{_shared(names)}: {text}")
    return said


def _details(result: CompareRecord) -> dict[str, list[Part]]:
    names = [row.name for row in result.rows]
    rows = {}
    for number, row in enumerate(result.rows, 1):
        is_namesake = names.count(row.name) > 1  # a setup may be set against itself
        if row.summary:
            rows[f"{row.name} (row {number})" if is_namesake else row.name] = row
    if not rows:
        return {}
    summaries = {name: row.summary for name, row in rows.items() if row.summary}
    stages = dict.fromkeys(stage for summary in summaries.values() for stage in summary.stage_ms)
    costs = [(name, *_stage_cells(row, list(stages))) for name, row in rows.items()]
    notes = dict.fromkeys(row.setup.traits.stage_note for row in rows.values() if row.setup)
    enough_ms = max(summary.starves_under_ms for summary in summaries.values())
    header = ["Setup", "Loader", "Model alone", "Audio-s/s", "Storage", "Stall", "Repeats", "Parity"]
    return {
        "With another model": [
            Plot("Waiting against step time", "report-speeds.png", partial(plot_speeds, rows)),
            f"With a step over {ms(enough_ms)} ms, every loader here keeps up (predicted). What is left between them "
            "then is the work that they add to the step.",
        ],
        "Where the time goes": [
            *shared.time_shares_section(summaries),
            *([Table(["ms per batch, one worker", *stages], costs)] if stages else []),
            *filter(None, notes),
        ],
        "What was measured": [
            Table(header, [(name, *_facts(row)) for name, row in rows.items()]),
            "Each repeat started its loaders afresh, and they took brief turns. A ratio whose interval holds 1 is no "
            "difference if that lies within 10%, and otherwise tells nothing. "
            "A row's two intervals are both right 95 times in 100.",
        ],
    }


def _stage_cells(row: Row, stages: list[str]) -> list[str]:
    """The cost of stages that cannot be told apart stands under the one that seems costliest."""
    cells: dict[str, str] = {}
    for group, cost in shared.stage_groups(row.setup).items():
        main = max(group, key=row.setup.stage_ms.__getitem__) if row.setup else ""
        cells |= dict.fromkeys(group, f"with {main}") | {main: f"{ms(cost)} in all" if len(group) > 1 else ms(cost)}
    return [cells.get(stage, "") for stage in stages]


def _stores(result: CompareRecord) -> list[Part]:
    if not any(row.setup and (row.setup.store != "auto" or row.setup.ruled_out) for row in result.rows):
        return []
    rows = []
    for row in result.rows:
        if row.setup and (summary := row.summary) and "megabytes_per_second" in summary.needs:
            gigabytes = row.setup.audio_second_bytes * 3600 * 1000 / 1e9
            needs = (ms(summary.needs[name]) for name in ("megabytes_per_second", "cores"))
            error = row.setup.feature_error
            rows.append((row.name, ms(gigabytes), *needs, "" if error is None else f"{error:.2g}"))
    header = ["Setup", "GB per 1,000 hours", "MB/s per GPU", "Cores per GPU", "Features move by"]
    note = (
        "What a GPU needs is for this step. Features move by their mean absolute change on 12 clips, over their "
        "standard deviation."
    )
    return [Table(header, rows, "with header"), note] if rows else []


def _facts(row: Row) -> tuple[str, ...]:
    setup = row.setup
    summary = row.summary
    assert summary
    low, high = summary.stall_interval
    loader = "your own"
    if setup:
        workers = shared.describe_workers(setup)
        features = "no features" if setup.left_to_gpu else f"features on {setup.features_on}"
        loader = f"{setup.reader}, {workers}, {features}, {shared.describe_batches(setup)}"
    return (
        loader,
        f"{ms(summary.step_ms)} ms",
        ms(summary.audio_seconds_per_second) if summary.audio_seconds_per_second else "",
        shared.describe_storage(summary),
        f"{percent_range(low, high)}, {summary.verdict}",
        str(len(row.repeats)),
        shared.describe_parity(row.parity) if row.parity else "not checked",
    )


def _ratio(ratio: Ratio | None) -> str:
    if ratio is None:
        return ""
    low, high = ratio.interval
    if high > 10 * low and not ratio.differs:
        return UNSURE
    span = f"({low:.2f}-{high:.2f})"
    if ratio.differs:
        return f"{ratio.value:.2f}x {span}"
    return f"{'no difference' if ratio.is_narrow else UNSURE} {span}"


def _shared(names: list[str]) -> str:
    """Give the overrides that all these rows have, or else all their names."""
    common = [word for word in names[0].split() if all(word in name.split() for name in names)]
    return " ".join(common) or ", ".join(names)
