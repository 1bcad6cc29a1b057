"""`report.md`."""

import shlex
from pathlib import Path
from statistics import fmean

from audiobench.analysis.labels import labels
from audiobench.analysis.steady import counted_steps
from audiobench.analysis.units import count, ms, percent, size
from audiobench.report.headline import experiment_rows, verdict_lines
from audiobench.report.plots import plot_stages, plot_waiting
from audiobench.report.text import code_block, escape, table
from audiobench.result import Finding, Result

_CAUSES = {
    "waiting": "Waiting for a batch",
    "device": "Copying and preprocessing on the device",
    "contention": "Contention for the host",
    "unexplained": "Unexplained",
}


def write_report(result: Result, path: Path) -> None:
    """Write the report, and its plots beside it."""
    plot_stages(result, path.with_name("report-stages.png"))
    plot_waiting(result, path.with_name("report-waiting.png"))
    verdict, consequence = verdict_lines(result)
    parts = [
        f"# {escape(verdict)}",
        escape(consequence),
        table(["Experiment", "Time", "Detail"], experiment_rows(result)),
        "\n".join(f"- {escape(label)}" for label in labels(result)),
        *_time(result),
        *_findings(result.findings),
        *_measurement(result),
        *_environment(result),
    ]
    path.write_text("\n\n".join(parts) + "\n", encoding="utf-8")


def _time(result: Result) -> list[str]:
    summary = result.summary
    parts = ["## Where the time goes", "![Preprocessing by stage against the step](report-stages.png)"]
    if total_ms := summary.preprocess_ms:
        rows = [(name, ms(cost), percent(cost / total_ms)) for name, cost in summary.stage_ms.items()]
        parts.append(table(["Stage", "ms per batch, one worker", "Share"], rows))
        parts.append("Stages are timed in a separate pass over a sample of clips, without the hand-over of the batch.")
    stalls = [
        (label, ms(summary.stall_ms[cause]), percent(summary.stall_ms[cause] / summary.end_to_end_ms))
        for cause, label in _CAUSES.items()
    ]
    return [
        *parts,
        "![Waiting over time](report-waiting.png)",
        table(["Stall", "ms per step", "Share of the time"], stalls),
    ]


def _findings(findings: list[Finding]) -> list[str]:
    parts = ["## Findings"]
    for finding in findings:
        parts.append(f"**{escape(finding.code.replace('_', ' ').capitalize())}.** {escape(finding.message)}")
        if finding.overrides:
            parts += ["Try:", code_block(shlex.join(finding.overrides))]
    return parts if findings else [*parts, "Nothing to change."]


def _measurement(result: Result) -> list[str]:
    timings, setup = result.timings, result.setup
    blocks, ahead = counted_steps(timings)[0], timings.ranks[0].read_ahead
    rows = []
    if setup:
        corpus = setup.corpus
        layout = count(corpus.shards, "shard") if corpus.shards else "loose files"
        rows += [
            ("Data", corpus.path or "built-in, synthetic"),
            (
                "Timed on",
                f"{count(corpus.clips, 'clip')}, {'/'.join(corpus.formats)}, {size(corpus.size_bytes)}, {layout}",
            ),
            ("Backend", f"{setup.backend}, reading with {setup.reader}, features on {setup.features_on}"),
            ("Pipeline", f"{setup.pipeline}, {count(setup.batch_size, 'clip')} a batch"),
        ]
    steps = sum(len(block.indices) for block in blocks)
    restarts_ms = [restart for rank in timings.ranks for restart in rank.restart_ms]
    rows += [
        ("Sample", f"{steps:,} end-to-end steps in {len(blocks)} blocks, over {timings.elapsed_seconds:.0f} s"),
        ("Loader's queue", f"{count(ahead.capacity, 'batch')} ({ahead.source})"),
        ("First batch (not stall)", f"{ms(max(rank.first_batch_ms for rank in timings.ranks))} ms"),
        ("First step (not stall)", f"{ms(max(rank.first_step_ms for rank in timings.ranks))} ms"),
        ("Epoch restart (not stall)", f"{ms(fmean(restarts_ms))} ms" if restarts_ms else "none seen"),
    ]
    meaning = (
        "The stall is 1 - model alone / together, with its 95% interval in brackets. Loading is the bottleneck when "
        "the whole interval lies above 10%."
    )
    return ["## What was measured", table(["Item", "Value"], rows), meaning]


def _environment(result: Result) -> list[str]:
    facts = result.environment
    rows = [
        ("CPU", f"{facts['cpu']}, {count(facts['cores'], 'usable core')}, {size(facts['memory_bytes'])} of memory"),
        ("GPU", facts["gpu"] or "none used"),
        ("System", f"{facts['system']}, Python {facts['python']}"),
        ("Packages", ", ".join(f"{name} {version}" for name, version in facts["packages"].items())),
        ("Time", facts["time"]),
    ]
    parts = ["## Environment", table(["Item", "Value"], rows)]
    return [*parts, "To repeat this run:", code_block(result.command, "sh")] if result.command else parts
