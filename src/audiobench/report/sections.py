"""Parts of `report.md` that every kind of result has."""

import shlex
from typing import Any

from audiobench.analysis.units import count, ms, percent, size
from audiobench.report.text import code_block, escape, table
from audiobench.result.answer import BadClip, CorpusFacts, Finding, Setup, Summary
from audiobench.result.checks import Parity, Placement

LISTED_CLIPS = 200


def describe_corpus(corpus: CorpusFacts) -> str:
    layout = count(corpus.shards, "shard") if corpus.shards else "loose files"
    source = "" if corpus.source in ("", "folder") else f" ({corpus.source})"
    return f"{count(corpus.clips, 'clip')}, {'/'.join(corpus.formats)}, {size(corpus.size_bytes)}, {layout}{source}"


def bad_clips_section(bad: list[BadClip]) -> list[str]:
    rows = [(clip.id, clip.location, clip.cause) for clip in bad[:LISTED_CLIPS]]
    rest = [f"result.json lists all {len(bad):,}."] if len(bad) > LISTED_CLIPS else []
    return ["## Bad clips", table(["Clip", "Where", "Cause"], rows), *rest] if bad else []


def describe_storage(summary: Summary) -> str:
    if not (figures := summary.storage):
        return ""
    return f"{ms(figures['megabytes_per_second'])} MB/s, {ms(figures['opens_per_second'])} opens/s"


def describe_batches(setup: Setup) -> str:
    amount = f"{setup.batch_seconds:g} s of audio" if setup.batch_seconds else count(setup.batch_size, "clip")
    return f"{amount} a batch" + (f", from {setup.buckets} buckets" if setup.buckets > 1 else "")


def time_shares_section(summaries: dict[str, Summary]) -> list[str]:
    kinds = ("useful_audio", "padding", "waiting_for_data", "waiting_for_ranks", "unexplained")
    rows = [
        (name, *(percent(summary.time_shares[kind]) for kind in kinds))
        for name, summary in summaries.items()
        if summary.time_shares
    ]
    header = [
        "The device's time",
        "Useful audio",
        "Padding",
        "Waiting for data",
        "Waiting for other ranks",
        "Unexplained",
    ]
    note = "This split is an estimate. It takes a step's cost to be in proportion to its padded audio."
    return [table(header, rows), note] if rows else []


def describe_parity(parity: Parity) -> str:
    if not parity.passed:
        return f"diverges at {parity.stage}"
    mean, most = (max(getattr(error, kind) for error in parity.errors) for kind in ("mean", "max"))
    resampling = f"; resampling error {parity.resample_db:.0f} dB below the signal" if parity.resample_db else ""
    return (
        f"matches the reference on {count(parity.clips, 'clip')} (error: mean {mean:.0e}, most {most:.0e}{resampling})"
    )


def findings_section(findings: list[Finding]) -> list[str]:
    parts = ["## Findings"]
    for finding in findings:
        title = " ".join(word.upper() if word in ("cpu", "gil", "io") else word for word in finding.code.split("_"))
        parts.append(f"**{escape(title[:1].upper() + title[1:])}.** {escape(finding.message)}")
        if finding.overrides:
            parts += ["Try:", code_block(shlex.join(finding.overrides))]
    return parts if findings else [*parts, "Nothing to change."]


def placement_section(placement: list[Placement]) -> list[str]:
    rows = [(row.rank, row.item, row.found, row.expected, row.status, row.note) for row in placement]
    return ["## Placement", table(["Rank", "What", "Found on", "Expected", "Status", "Note"], rows)] if rows else []


def environment_section(facts: dict[str, Any], command: str | None) -> list[str]:
    rows = [
        ("CPU", f"{facts['cpu']}, {count(facts['cores'], 'usable core')}, {size(facts['memory_bytes'])} of memory"),
        ("GPU", facts["gpu"] or "none used"),
        ("System", f"{facts['system']}, Python {facts['python']}"),
        ("Packages", ", ".join(f"{name} {version}" for name, version in facts["packages"].items())),
        ("Time", facts["time"]),
    ]
    parts = ["## Environment", table(["Item", "Value"], rows)]
    return [*parts, "To repeat this run:", code_block(command, "sh")] if command else parts
