"""The report of `tune`."""

import shlex
from pathlib import Path

from audiobench.analysis.compare import pooled
from audiobench.analysis.labels import labels
from audiobench.analysis.units import count, ms, percent, size, times
from audiobench.report import sections
from audiobench.report.prediction import LIMITS, needs_line, prediction_section
from audiobench.report.text import code_block, escape, table
from audiobench.result.answer import Summary
from audiobench.result.saved import TuneResult
from audiobench.result.tuning import Confirmation

TRIALS_HEADER = ("Workers", "Pool", "Prefetch", "Together", "Waits", "Memory", "Limit")


def tune_lines(result: TuneResult) -> tuple[str, str]:
    summary = result.summary
    if not result.finished:
        return "Tuning was interrupted.", "These are the trials so far. Nothing in them is confirmed."
    if summary is None:
        return "No setting could be measured.", "See why below."
    share = _wait_share(result, summary, result.chosen.pace_ms if result.chosen else None)
    waits = f"Going by short trials, training waits {percent(share)} of the time with that setting."
    too_large = any(finding.code == "batch_too_large" for finding in result.findings)
    if too_large and not any(word.startswith("loader.batch_") for word in result.recommended):
        return (
            "No batch size that was tried fits on the longest clips.",
            "Cut them, or leave them out with loader.max_seconds.",
        )
    if not result.recommended:
        return "Change nothing: no other setting is surely faster, or as fast for less.", waits
    gains = [f"{' '.join(one.overrides)}: {_gain(one)}" for one in result.confirmations if one.confirmed]
    unusable = "The batch that you gave needs too much memory." if too_large else "The setting that you gave failed."
    why = f"Confirmed by fresh runs. {'; '.join(gains)}." if gains else unusable
    return f"Use {shlex.join(result.recommended)}", f"{why} {waits}"


def trial_table(result: TuneResult) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = []
    for trial in sorted(result.trials, key=lambda one: (one.setting.pool, one.setting.workers, one.setting.prefetch)):
        setting, marks = trial.setting, [("given", result.trials[0]), ("chosen", result.chosen)]
        note = ", ".join(name for name, marked in marks if marked is trial)
        queue = (setting.pool, str(setting.prefetch)) if setting.workers else ("", "")
        lead = (f"{setting.workers} ({note})" if note else str(setting.workers), *queue)
        if trial.summary and trial.pace_ms and trial.limit:
            waits = percent(_wait_share(result, trial.summary, trial.pace_ms))
            figures = (f"{ms(trial.pace_ms)} ms", waits, size(trial.memory_bytes or 0))
            rows.append((*lead, *figures, LIMITS.get(trial.limit, trial.limit)))
        else:
            rows.append((*lead, "failed", "", "", ""))
    return rows


def batch_table(result: TuneResult) -> list[tuple[str, ...]]:
    """With its header."""
    rows = [
        (f"{one.size:g}", ms(one.rate), percent(one.memory_share))
        if one.status == "measured"
        else (f"{one.size:g}", "", "out of memory" if one.status == "out_of_memory" else f"failed: {one.reason}")
        for one in sorted(result.batch_trials, key=lambda one: one.size)
    ]
    unit = "Batch seconds" if result.setup.batch_seconds else "Batch size"
    return [(unit, "Model alone, audio-s/s", "Memory, on the longest clips"), *rows] if rows else []


def tune_labels(result: TuneResult) -> list[str]:
    chosen = result.chosen
    return labels(pooled(chosen.repeats), result.setup, result.environment) if chosen else []


def tune_parts(result: TuneResult, folder: Path) -> list[str]:
    from audiobench.report.plots import plot_scaling

    advice, consequence = tune_lines(result)
    parts = [f"# {escape(advice)}", escape(consequence)]
    if result.recommended and result.finished:
        parts += ["Add this to your command:", code_block(shlex.join(result.recommended))]
    parts += ["\n".join(f"- {escape(label)}" for label in tune_labels(result))]
    parts += [*prediction_section(result.prediction), *sections.findings_section(result.findings)]
    if result.summary:
        plot_scaling(result, folder / "report-scaling.png")
        parts += ["## Trials", "![Speed and memory against workers](report-scaling.png)"]
        parts += [table(TRIALS_HEADER, trial_table(result)), needs_line(result.summary)]
        parts += [
            "Each trial is a short run in a fresh process. The times of close ones are corrected by timing them in "
            "turns. Memory is that of one rank's workers and their queue."
        ]
    if rows := batch_table(result):
        parts += ["## Batch size", table(rows[0], rows[1:])]
    if result.confirmations:
        header = ["Proposal", "Gain in the search", "Gain in fresh runs", "Rounds", "Confirmed"]
        checks = [
            (
                " ".join(one.overrides),
                times(one.predicted_gain),
                _ratio(one),
                one.rounds,
                "yes" if one.confirmed else "no",
            )
            for one in result.confirmations
        ]
        parts += ["## Confirmation", table(header, checks)]
    budget = result.budget
    shares = [
        ("Ranks on a host", budget.local_ranks),
        ("Cores for each", f"{budget.cores:g} logical, {budget.physical_cores:g} physical"),
        ("Free memory for each", f"{size(budget.memory_bytes)}, and {size(budget.shared_bytes)} of /dev/shm"),
        ("Data", sections.describe_corpus(result.setup.corpus)),
        ("Trials", count(sum(len(trial.repeats) for trial in result.trials), "run")),
    ]
    parts += ["## Budget", table(["Item", "Value"], shares)]
    return [*parts, *sections.environment_section(result.environment, result.command)]


def _wait_share(result: TuneResult, summary: Summary, pace_ms: float | None) -> float:
    """From the corrected pace, if the step's time is known at any length. A real one varies too much between trials."""
    return 1 - summary.step_ms / pace_ms if pace_ms and result.setup.step_is_fixed else summary.stall_share


def _gain(confirmation: Confirmation) -> str:
    if confirmation.gain and confirmation.gain.interval[0] <= 1:
        return f"as fast, {_ratio(confirmation)}, for less"
    whose = "the model" if confirmation.overrides[0].startswith("loader.batch_") else "training"
    return f"{whose} is {_ratio(confirmation)} as fast, against {times(confirmation.predicted_gain)} predicted"


def _ratio(confirmation: Confirmation) -> str:
    gain = confirmation.gain
    return f"{gain.value:.2f}x ({gain.interval[0]:.2f}-{gain.interval[1]:.2f})" if gain else "a run failed"
