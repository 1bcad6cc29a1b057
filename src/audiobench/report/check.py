"""The report of `check`."""

from collections.abc import Sequence

from audiobench.findings.labels import reading_labels
from audiobench.findings.units import count, duration
from audiobench.report import shared
from audiobench.report.document import Document, Findings, Part, Table
from audiobench.result.checks import Contents
from audiobench.result.records import CheckRecord


def check_document(result: CheckRecord) -> Document:
    ranks = [
        (rank.rank, f"{rank.clips:,}", f"{rank.batches:,}", f"{rank.audio_seconds:,.1f}", rank.idle_workers)
        for rank in result.coverage.ranks
    ]
    sections: dict[str, Sequence[Part]] = {
        "Findings": [Findings(result.findings)],
        "Bad clips": shared.bad_clips_section(result.corpus.bad),
        "One epoch, by rank": [Table(["Rank", "Clips", "Batches", "Audio seconds", "Idle workers"], ranks)],
        "Placement": shared.placement_section(result.placement),
        **shared.closing_sections(result),
    }
    title, colour = ("The check passed.", "green") if result.passed else ("The check failed.", "red")
    return Document(title, "", [Table(["Check", "Found"], _rows(result), "rows")], sections, colour)


def _rows(result: CheckRecord) -> list[tuple[str, str]]:
    coverage = result.coverage
    statuses = [row.status for row in result.placement]
    steps = sorted({rank.batches for rank in coverage.ranks})
    span = count(steps[0], "batch") if len(steps) == 1 else f"{steps[0]:,} to {steps[-1]:,} batches"
    ranks = count(len(coverage.ranks), "rank")
    devices = "on the CPU, not on a GPU" if result.environment["gpu"] is None else f"on {result.environment['gpu']}"
    tally = ", ".join(f"{statuses.count(status)} {status}" for status in dict.fromkeys(statuses)) or "nothing to check"
    left_out = f"; {result.corpus.out_of_range:,} more are too short or long" if result.corpus.out_of_range else ""
    by: str = result.split.by
    if result.corpus.has_row_groups:
        by = "whole row groups" if by == "whole shards" else "parts of row groups"
    return [
        ("data", f"{result.corpus.path or 'built-in, synthetic'}: {shared.describe_corpus(result.corpus)}{left_out}"),
        *(("reading", label) for label in reading_labels(result.corpus.reading)),
        *(_contents_rows(result.contents) if result.contents else []),
        ("coverage", f"{coverage.unique:,} unique, {coverage.repeated:,} repeated, {coverage.missing:,} missing"),
        ("split", f"by {by}, over {ranks} of {span} (backend={result.backend})"),
        ("placement", f"{tally}; {devices}"),
        *([("parity", shared.describe_parity(result.parity))] if result.parity else []),
        *(("warning", warning) for warning in result.environment.get("warnings", [])),
    ]


def _contents_rows(contents: Contents) -> list[tuple[str, str]]:
    low, _, median, _, high = contents.percentiles.values()
    lengths = f"clips last {low:.1f} to {high:.1f} s, median {median:.1f}"
    encodings = (
        f"{encoding.clips:,} {encoding.codec}, {encoding.rate_hz / 1e3:g} kHz, {count(encoding.channels, 'channel')}"
        for encoding in contents.encodings
    )
    return [
        ("audio", f"{duration(contents.seconds)}; {lengths}; {contents.transcripts:,} have transcripts"),
        ("encodings", "; ".join(encodings)),
    ]
