"""`report.md`."""

from pathlib import Path
from statistics import fmean

from audiobench.analysis.labels import labels
from audiobench.analysis.steady import counted_steps
from audiobench.analysis.straggler import rank_figures
from audiobench.analysis.units import count, ms, percent
from audiobench.report.check import check_parts
from audiobench.report.compare import compare_parts
from audiobench.report.headline import experiment_rows, verdict_lines
from audiobench.report.plots import plot_ranks, plot_stages, plot_waiting
from audiobench.report.prediction import needs_line, prediction_section
from audiobench.report.sections import (
    bad_clips_section,
    describe_batches,
    describe_corpus,
    describe_storage,
    environment_section,
    findings_section,
    placement_section,
    time_shares_section,
)
from audiobench.report.text import escape, table
from audiobench.report.tune import tune_parts
from audiobench.report.watch import watch_parts
from audiobench.result.saved import AnyResult, CheckResult, CompareResult, Result, TuneResult, WatchResult

_CAUSES = {
    "waiting": "Waiting for a batch",
    "device": "Copying and preprocessing on the device",
    "contention": "Contention for the host",
    "unexplained": "Unexplained",
}


def write_report(result: AnyResult, path: Path) -> None:
    """Write the report, and its plots beside it."""
    match result:
        case Result():
            parts = _run_parts(result, path.parent)
        case CheckResult():
            parts = check_parts(result)
        case CompareResult():
            parts = compare_parts(result, path.parent)
        case TuneResult():
            parts = tune_parts(result, path.parent)
        case WatchResult():
            parts = watch_parts(result, path.parent)
    path.write_text("\n\n".join(parts) + "\n", encoding="utf-8")


def _run_parts(result: Result, folder: Path) -> list[str]:
    plot_stages(result, folder / "report-stages.png")
    plot_waiting(result, folder / "report-waiting.png")
    verdict, consequence = verdict_lines(result)
    return [
        f"# {escape(verdict)}",
        escape(consequence),
        table(["Experiment", "Time", "Detail"], experiment_rows(result)),
        needs_line(result.summary),
        "\n".join(f"- {escape(label)}" for label in labels(result.timings, result.setup, result.environment)),
        *prediction_section(result.prediction),
        *_time(result),
        *_storage(result),
        *_ranks(result, folder),
        *findings_section(result.findings),
        *bad_clips_section(result.setup.corpus.bad if result.setup else []),
        *placement_section(result.placement),
        *_measurement(result),
        *environment_section(result.environment, result.command),
    ]


def _time(result: Result) -> list[str]:
    summary, setup = result.summary, result.setup
    parts = ["## Where the time goes", "![Preprocessing by stage against the step](report-stages.png)"]
    if total_ms := summary.preprocess_ms:
        rows = [(name, ms(cost), percent(cost / total_ms)) for name, cost in summary.stage_ms.items()]
        parts.append(table(["Stage", "ms per batch, one worker", "Share"], rows))
        parts.append(
            "Stages are timed in a separate pass over a sample of clips, without the hand-over of the batch."
            + (" DALI's are differences between longer graphs, and so are rough." if setup and setup.is_dali else "")
            + (" torch_fast's spectrogram includes its mel bands." if setup and setup.backend == "torch_fast" else "")
        )
    stalls = [
        (label, ms(summary.stall_ms[cause]), percent(summary.stall_ms[cause] / summary.end_to_end_ms))
        for cause, label in _CAUSES.items()
    ]
    return [
        *parts,
        "![Waiting over time](report-waiting.png)",
        table(["Stall", "ms per step", "Share of the time"], stalls),
        *time_shares_section({"This run": summary}),
    ]


def _storage(result: Result) -> list[str]:
    setup, figures = result.setup, result.summary.storage
    if not (setup and figures):
        return []
    slowest = [(clip.id, ms(clip.ms), f"{clip.seconds:.1f}") for clip in setup.slowest_clips]
    return [
        "## Storage",
        f"Training read {describe_storage(result.summary)} ({setup.cache}). Of each step's wait for its batch, about "
        f"{ms(figures['storage_stall_ms'])} ms is storage and {ms(figures['preprocessing_stall_ms'])} ms the rest.",
        table(["Slowest clips, of a sample and the largest", "ms to read and decode", "Seconds"], slowest),
    ]


def _ranks(result: Result, folder: Path) -> list[str]:
    if result.summary.world_size == 1:
        return []
    plot_ranks(result, folder / "report-ranks.png")
    rows = [
        (
            one.rank,
            record.host,
            record.device,
            *map(ms, (one.loader_ms, one.step_ms, one.end_to_end_ms, one.loading_ms)),
            ms(one.padded_seconds) if one.padded_seconds else "",
        )
        for one, record in zip(rank_figures(result.timings), result.timings.ranks, strict=True)
    ]
    header = ["Rank", "Host", "Device", "Loader alone", "Model alone", "Together", "Of that, loading", "Padded seconds"]
    return [
        "## By rank",
        table(header, rows),
        "Times are ms per batch. Ranks meet at every step, so a rank's wait for another shows inside its step.",
        "![Each rank's step](report-ranks.png)",
    ]


def _measurement(result: Result) -> list[str]:
    timings, setup = result.timings, result.setup
    blocks, ahead = counted_steps(timings)[0], timings.ranks[0].read_ahead
    rows = []
    if setup:
        corpus = setup.corpus
        rows += [
            ("Data", corpus.path or "built-in, synthetic"),
            ("Timed on", describe_corpus(corpus)),
            ("Backend", f"{setup.backend}, reading with {setup.reader}, features on {setup.features_on}"),
            ("Pipeline", f"{setup.pipeline}, {describe_batches(setup)}"),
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
