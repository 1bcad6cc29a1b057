"""Parts of `report.md` that every kind of result has."""

import shlex
from typing import Any

from audiobench.analysis.units import count, percent, size
from audiobench.report.text import code_block, escape, table
from audiobench.result.answer import CorpusFacts, Finding, Setup, Summary
from audiobench.result.checks import Parity, Placement


def describe_corpus(corpus: CorpusFacts) -> str:
    layout = count(corpus.shards, "shard") if corpus.shards else "loose files"
    return f"{count(corpus.clips, 'clip')}, {'/'.join(corpus.formats)}, {size(corpus.size_bytes)}, {layout}"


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
        parts.append(f"**{escape(finding.code.replace('_', ' ').capitalize())}.** {escape(finding.message)}")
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
