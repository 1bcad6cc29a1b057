"""The report of `compare`."""

from dataclasses import replace
from pathlib import Path

from audiobench.analysis.compare import HIDDEN_GAIN, best_row, hidden_gain, name_of, pooled, rivals
from audiobench.analysis.labels import labels
from audiobench.analysis.stall import STALL_LIMIT
from audiobench.analysis.units import count, ms, percent, times
from audiobench.report import sections
from audiobench.report.headline import describe_stall
from audiobench.report.text import escape, table
from audiobench.result.rows import Ratio, Row
from audiobench.result.saved import CompareResult

TABLE_HEADER = ("Setup", "Preprocessing", "Training", "Waits")


def recommendation_lines(result: CompareResult) -> tuple[str, str]:
    (baseline, others), best = rivals(result.rows), best_row(result.rows)
    if not (baseline and best and baseline.summary and best.summary):
        measured = sum(row.status == "measured" for row in result.rows)
        return "No two setups could be ranked.", f"{measured} of {count(len(result.rows), 'setup')} ran. See why below."
    if best.training and best.preprocessing:
        loading = f"is {times(best.preprocessing.value)} as fast" if best.preprocessing.differs else "is no different"
        return (
            f"Use {name_of(best)}: it trains {times(best.training.value)} as fast as {name_of(baseline)}.",
            f"Its preprocessing {loading}, and training then waits {describe_stall(best.summary)}.",
        )
    scope = "with this model, " if all(row.model == baseline.model for row in others) else ""
    margin = "even 3%" if any(row.training and row.training.interval[0] > 1 for row in others) else "measurably"
    advice = f"Keep {name_of(baseline)}: {scope}no other setup trains {margin} faster."
    if hidden_gain(result.rows) >= HIDDEN_GAIN and baseline.summary.stall_share > STALL_LIMIT:
        advice = f"Too noisy to choose: {name_of(baseline)} waits for data, but no other setup is surely faster."
    gains = [(r.preprocessing.value, name_of(r)) for r in others if r.preprocessing and r.preprocessing.interval[0] > 1]
    if not gains:
        return advice, "None preprocesses measurably faster either."
    (gain, name), summary = max(gains), baseline.summary
    return advice, (
        f"{name} preprocesses {times(gain)} as fast, which pays for steps under {ms(summary.starves_under_ms)} ms. "
        f"This one takes {ms(summary.step_ms)} ms."
    )


def table_rows(result: CompareResult) -> list[tuple[str, str, str, str]]:
    rows = []
    for number, row in enumerate(result.rows):
        if (summary := row.summary) is None:
            what = sections.describe_parity(row.parity) if row.parity and not row.parity.passed else row.status
            rows.append((name_of(row), what, "not ranked", ""))
            continue
        rank = "baseline" if row.baseline == number else "not ranked"
        loading = f"{ms(summary.loader_ms):>4} ms, {_ratio(row.preprocessing) or rank}"
        training = f"{ms(summary.end_to_end_ms):>4} ms, {_ratio(row.training) or rank}"
        rows.append((name_of(row), loading, training, percent(summary.stall_share)))
    return rows


def comparison_labels(result: CompareResult) -> list[str]:
    """Each row's labels, once; with the rows' names on those that not all of them have."""
    said: dict[str, list[str]] = {}
    measured = [row for row in result.rows if row.status == "measured" and row.setup]
    for row in measured:
        assert row.setup
        # Counts of reads differ by row, and would make as many labels.
        reads = max(other.setup.clips_read for other in measured if other.setup)
        repeated = row.setup.clips_read > row.setup.distinct_clips_read
        setup = replace(row.setup, clips_read=reads) if repeated else row.setup
        for label in labels(pooled(row.repeats), setup, result.environment):
            said.setdefault(label, []).append(name_of(row))
    lead = ["Times are per batch. Ratios are of audio per second, against the baseline."] if measured else []
    return lead + [text if len(names) == len(measured) else f"{_shared(names)}: {text}" for text, names in said.items()]


def compare_parts(result: CompareResult, folder: Path) -> list[str]:
    advice, consequence = recommendation_lines(result)
    return [
        f"# {escape(advice)}",
        escape(consequence),
        table(TABLE_HEADER, table_rows(result)),
        "\n".join(f"- {escape(label)}" for label in comparison_labels(result)),
        *sections.findings_section(result.findings),
        *_details(result, folder),
        *sections.environment_section(result.environment, result.command),
    ]


def _details(result: CompareResult, folder: Path) -> list[str]:
    from audiobench.report.plots import plot_speeds

    names = [name_of(row) for row in result.rows]
    rows = {  # a setup may be set against itself
        f"{name} (row {at + 1})" if names.count(name) > 1 else name: row
        for at, (name, row) in enumerate(zip(names, result.rows, strict=True))
        if row.summary
    }
    if not rows:
        return []
    summaries = {name: row.summary for name, row in rows.items() if row.summary}
    plot_speeds(rows, folder / "report-speeds.png")
    stages = dict.fromkeys(stage for summary in summaries.values() for stage in summary.stage_ms)
    costs = [
        (name, *(ms(one.stage_ms[stage]) if stage in one.stage_ms else "" for stage in stages))
        for name, one in summaries.items()
    ]
    enough_ms = max(summary.starves_under_ms for summary in summaries.values())
    return [
        "## With another model",
        "![Training speed against step time](report-speeds.png)",
        f"With a step over {ms(enough_ms)} ms, every loader here keeps up (predicted). What is left between them then "
        "is the work that they add to the step.",
        "## Where the time goes",
        *sections.time_shares_section(summaries),
        table(["ms per batch, one worker", *stages], costs),
        "## What was measured",
        table(
            ["Setup", "Loader", "Model alone", "Audio-s/s", "Storage", "Stall", "Repeats", "Parity"],
            [(name, *_facts(row)) for name, row in rows.items()],
        ),
        "Each repeat ran in a fresh process, and the setups took turns. A ratio whose interval holds 1 is no "
        "difference. A row's two intervals are both right 95 times in 100.",
    ]


def _facts(row: Row) -> tuple[str, ...]:
    setup, summary = row.setup, row.summary
    assert setup and summary and row.parity
    low, high = summary.stall_interval
    workers = count(setup.workers, "thread" if setup.has_threads else "worker")
    return (
        f"{setup.reader}, {workers}, features on {setup.features_on}, {sections.describe_batches(setup)}",
        f"{ms(summary.step_ms)} ms",
        ms(summary.audio_seconds_per_second or 0),
        sections.describe_storage(summary),
        f"{percent(low)[:-1]}-{percent(high)}, {summary.verdict}",
        str(len(row.repeats)),
        sections.describe_parity(row.parity),
    )


def _ratio(ratio: Ratio | None) -> str:
    if ratio is None:
        return ""
    low, high = ratio.interval
    if high > 10 * low and not ratio.differs:
        return "too noisy to tell"
    span = f"({low:.2f}-{high:.2f})"
    return f"{ratio.value:.2f}x {span}" if ratio.differs else f"no difference {span}"


def _shared(names: list[str]) -> str:
    """The overrides that all these rows have, or else all their names."""
    common = [word for word in names[0].split() if all(word in name.split() for name in names)]
    return " ".join(common) or ", ".join(names)
