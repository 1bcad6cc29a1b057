"""Parts of `report.md` that every kind of result has."""

import shlex
from typing import Any

from audiobench.analysis.units import count, size
from audiobench.report.text import code_block, escape, table
from audiobench.result import CorpusFacts, Finding, Placement


def describe_corpus(corpus: CorpusFacts) -> str:
    layout = count(corpus.shards, "shard") if corpus.shards else "loose files"
    return f"{count(corpus.clips, 'clip')}, {'/'.join(corpus.formats)}, {size(corpus.size_bytes)}, {layout}"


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
