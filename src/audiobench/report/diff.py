"""The report of `diff`."""

from collections.abc import Sequence

from audiobench.findings.units import ms
from audiobench.report.document import Code, Document, Findings, Labels, Part, Table
from audiobench.report.run import describe_stall
from audiobench.result.changes import Change
from audiobench.result.records import DiffRecord
from audiobench.result.rows import Ratio

_BASES = {
    "reference": "The machine's speed drifts, so each loader was also timed beside a fixed workload on the same cores. "
    "The ratio is corrected by that, and can differ from the ratio of the two times.",
    "other_host": "The CPU, Python or NumPy differ, so the fixed workload that stands for the machine's speed is a "
    "rough guide, and the interval is wider.",
    "blocks": "One result has no timings of the fixed workload that stands for the machine's speed: it is older, "
    "or too brief. The interval is wider, to allow for the machine's drift.",
}
OUTCOME_COLOURS = {"met": "green", "exceeded": "red", "too_noisy": "yellow", None: ""}


def diff_document(result: DiffRecord) -> Document:
    loader, *causes = result.changes
    before, after = result.summaries
    assert loader.ratio and loader.interval
    header = ["ms per batch", "Before", "After", "Ratio, corrected for drift"]
    said = [
        f'The earlier result is "{result.paths[0]}", and the later one is "{result.paths[1]}".',
        _BASES[result.basis],
        "Each end of the interval is wrong 1 time in 20.",
    ]
    if result.machine_ratio:
        said.append(f"In the later run, that workload took {result.machine_ratio:.2f}x as long.")
    if causes:
        said.append("Stages and hotspots are one worker's, are timed once, and have no interval.")
    unlike = [
        (difference.area, difference.name, difference.before, difference.after) for difference in result.differences
    ]
    lead = f"Training waited {describe_stall(before)} before, and {describe_stall(after)} after."
    if not unlike:
        lead += " The config, data, versions and machine are the same, as far as they were recorded."
    if any(area == "data" or name.startswith("loader.batch_") for area, name, _, _ in unlike):
        lead += " The data or the batches differ, so a batch may not hold as much audio as before."
    sections: dict[str, Sequence[Part]] = {
        "Findings": [Findings(result.findings)] if result.findings else [],
        "What else differs": [Table(["Area", "What", "Before", "After"], unlike, "with header")] if unlike else [],
        "Method": [Labels(said), *([Code(result.command, "sh")] if result.command else [])],
    }
    table = Table(header, list(map(_row, result.changes)), "with header")
    return Document(
        _title(Ratio(loader.ratio, loader.interval), causes), lead, [table], sections, OUTCOME_COLOURS[result.outcome]
    )


def _title(ratio: Ratio, causes: list[Change]) -> str:
    low, high = ratio.interval
    if not ratio.differs:
        what = "No difference in" if ratio.is_narrow else "Too noisy to tell of a change in"
        return f"{what} the loader: a batch takes {low:.2f} to {high:.2f} times as long."
    most = ""
    if causes and (causes[0].ratio is None or causes[0].ratio > 1) == (low > 1):
        most = f", most of all in {causes[0].name}"
    if low > 1:
        return (
            f"The loader is slower: a batch takes {ratio.value - 1:.0%} longer ({low - 1:.0%} to {high - 1:.0%}){most}."
        )
    return (
        f"The loader is faster: a batch takes {1 - ratio.value:.0%} less time ({1 - high:.0%} to {1 - low:.0%}){most}."
    )


def _row(change: Change) -> tuple[str, ...]:
    if change.ratio and change.interval:
        ratio = f"{change.ratio:.2f}x ({change.interval[0]:.2f}-{change.interval[1]:.2f})"
        return "loader alone", ms(change.before), ms(change.after), ratio
    ratio = "new" if change.ratio is None else "gone"
    if change.ratio:
        ratio = f"about {change.ratio:.1f}x"
    return change.name, ms(change.before), ms(change.after), ratio
