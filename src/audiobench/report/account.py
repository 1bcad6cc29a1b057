"""The account of a script's time, its start-up and its memory."""

from collections.abc import Sequence
from functools import partial

from audiobench.findings.account import startup_sentence
from audiobench.findings.units import duration, ms, percent, size
from audiobench.findings.whereabouts import audio_words, costliest_function, described, library_part, name_of
from audiobench.report.document import Part, Plot, Table
from audiobench.report.plots import plot_account, plot_memory
from audiobench.result.account import AccountRow, Startup, TimeCategory
from audiobench.result.records import ProfileRecord

LEAST_SHARE = 0.01  # for a row on the first screen
LINES_OF_A_ROW = 4
NAMES: dict[TimeCategory, str] = {
    "loader": "waiting for the loader",
    "preparing": "preparing batches in the training thread",
    "model": "the model",
    "host": "metrics, logging and other host work",
    "validation": "validation",
    "saving": "saving",
    "ranks": "waiting for other ranks",
    "unexplained": "unexplained",
}


def account_table(rows: Sequence[AccountRow]) -> list[Part]:
    """Make the table that follows the verdict."""
    shown = [_row(row) for row in rows if row.share >= LEAST_SHARE]
    return [Table(["Of the time", "Goes to", "Costliest part"], shown, "with header")] if shown else []


def _row(row: AccountRow) -> tuple[str, str, str]:
    hotspot = costliest_function(row.hotspots)
    notes = []
    if hotspot and row.category != "model":
        where = name_of(hotspot) if hotspot.is_own else described(hotspot)
        notes = [where, audio_words(hotspot.audio)]
    if row.loading_share >= LEAST_SHARE:
        notes.append(f"its loader takes {percent(row.loading_share)} of the time")
    return percent(row.share).rjust(4), NAMES[row.category], "; ".join(filter(None, notes))


def account_labels(result: ProfileRecord) -> list[str]:
    """Say how the rows relate to the verdict where that is not plain, and how long start-up took."""
    said = []
    ranks = result.timings.ranks if result.timings else []
    aside_ms = sum(part.ms for rank in ranks for part in rank.spending if part.when == "aside") / max(1, len(ranks))
    if result.summary and aside_ms > LEAST_SHARE * result.summary.end_to_end_ms:
        said.append("The verdict leaves out validation and saving, and the table includes them.")
    if result.account and not result.script.has_found_model:
        said.append(
            "The model's place in the step was not found, so any work on a batch before it counts as the model's."
        )
    if result.startup and all(finding.code != "slow_startup" for finding in result.findings):
        said.append(startup_sentence(result.startup))
    return said


def account_sections(result: ProfileRecord) -> dict[str, list[Part]]:
    """Make the report's sections."""
    return {"The account": _account(result.account), "Start-up": _startup(result.startup), "Memory": _memory(result)}


def _account(rows: Sequence[AccountRow]) -> list[Part]:
    if not rows:
        return []
    lines = [
        (
            NAMES[row.category],
            ms(line.ms_per_batch),
            name_of(line),
            line.source,
            library_part(line),
        )
        for row in rows
        if row.category != "loader" and row.share >= LEAST_SHARE
        for line in row.hotspots[:LINES_OF_A_ROW]
    ]
    shares = {NAMES[row.category]: (row.category, row.share) for row in rows if row.share >= LEAST_SHARE / 2}
    return [
        Plot("The wall time of training, as one bar", "report-account.png", partial(plot_account, shares)),
        Table(["Row", "ms a step", "Where", "Line", "Library"], lines),
        "Lines come from looks at the training thread's stack. On a GPU, a line outside the model is charged only for "
        "the time that the device is idle. Validation and saving have a row only if the run came to them.",
    ]


def _startup(startup: Startup | None) -> list[Part]:
    if not startup:
        return []
    rows = [
        (f"{line.ms_per_batch / 1e3:.1f}", name_of(line), line.source, library_part(line)) for line in startup.hotspots
    ]
    return [
        f"From the command to the first step took {startup.seconds:.1f} s.",
        Table(["Seconds", "Where", "Line", "Library"], rows),
    ]


def _memory(result: ProfileRecord) -> list[Part]:
    if not (result.memory and result.timings and (vitals := result.timings.ranks[0].vitals)):
        return []
    rows = [
        (
            use.process,
            size(use.bytes),
            size(use.bytes_per_step) if use.bytes_per_step else "no steady growth",
            "" if use.hours_left is None else duration(3600 * use.hours_left),
        )
        for use in result.memory
    ]
    return [
        Plot("Memory over time", "report-memory.png", partial(plot_memory, vitals.memory)),
        Table(["Process", "Memory of its own", "Growth a step", "Full in"], rows),
    ]
