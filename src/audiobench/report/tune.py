"""The report of `tune`."""

import shlex
from collections.abc import Sequence
from functools import partial

from audiobench.findings.labels import labels, what_was_seen
from audiobench.findings.units import count, ms, percent, size, times
from audiobench.report.document import Code, Document, Findings, Labels, Part, Plot, Table
from audiobench.report.plots import plot_scaling
from audiobench.report.prediction import LIMITS, needs_line
from audiobench.report.shared import closing_sections, describe_corpus
from audiobench.result.answer import Summary
from audiobench.result.records import TuneRecord
from audiobench.result.tuning import Confirmation


def tune_document(result: TuneRecord) -> Document:
    chosen = result.chosen
    budget = result.budget
    pasted: list[Part] = ["Add this to your command:", Code(shlex.join(result.recommended))]
    said = []
    if chosen:
        said = [*labels(chosen.repeats[0], result.setup, result.environment), what_was_seen(chosen.repeats[0])]
    header = ["Workers", "Pool", "Prefetch", "Together", "Waits", "Memory", "Limit"]
    trials: list[Part] = [Table(header, trial_table(result), "with header")] if result.trials else []
    if result.summary:
        trials = [
            Plot("Speed and memory against workers", "report-scaling.png", partial(plot_scaling, result)),
            *trials,
            needs_line(result.summary),
            "Each trial is a short run in a fresh process. The times of close ones are corrected by timing them in "
            "turns. Memory is that of one rank's workers and their queue.",
        ]
    checks = [
        (
            " ".join(confirmation.overrides),
            times(confirmation.predicted_gain),
            _ratio(confirmation),
            confirmation.rounds,
            "yes" if confirmation.confirmed else "no",
        )
        for confirmation in result.confirmations
    ]
    shares = [
        ("Ranks on a host", budget.local_ranks),
        ("Cores for each", f"{budget.cores:g} logical, {budget.physical_cores:g} physical"),
        ("Free memory for each", f"{size(budget.memory_bytes)}, and {size(budget.shared_bytes)} of /dev/shm"),
        ("Data", describe_corpus(result.setup.corpus)),
        ("Trials", count(sum(len(trial.repeats) for trial in result.trials), "run")),
    ]
    header = ["Proposal", "Gain in the search", "Gain in fresh runs", "Repeats", "Confirmed"]
    sections: dict[str, Sequence[Part]] = {
        "Findings": [Findings(result.findings)],
        "Trials": trials,
        "Batch size": _batch_sizes(result),
        "Confirmation": [Table(header, checks)] if checks else [],
        "Budget": [Table(["Item", "Value"], shares)],
        **closing_sections(result),
    }
    summary = [*(pasted if result.recommended and result.finished else []), Labels(said)]
    return Document(*tune_lines(result), summary, sections)


def tune_lines(result: TuneRecord) -> tuple[str, str]:
    summary = result.summary
    if not result.finished:
        return "Tuning was interrupted.", "These are the trials so far. Nothing in them is confirmed."
    if summary is None:
        return "No setting could be measured.", "See why below."
    share = _wait_share(result, summary, result.chosen.pace_ms if result.chosen else None)
    waits = f"Going by short trials, training waits {percent(share)} of the time with that setting."
    too_large = any(finding.code == "batch_too_large" for finding in result.findings)
    if too_large and not result.batch_overrides:
        return (
            "No batch size that was tried fits on the longest clips.",
            "Cut them, or leave them out with loader.max_seconds.",
        )
    if not result.recommended:
        return "Change nothing: no other setting is surely faster, or as fast for less.", waits
    gains = [
        f"{' '.join(confirmation.overrides)}: {_gain(confirmation)}"
        for confirmation in result.confirmations
        if confirmation.confirmed
    ]
    unusable = "The batch that you gave needs too much memory." if too_large else "The setting that you gave failed."
    why = f"Confirmed by fresh runs. {'; '.join(gains)}." if gains else unusable
    return f"Use {shlex.join(result.recommended)}", f"{why} {waits}"


def trial_table(result: TuneRecord) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = []
    for trial in sorted(
        result.trials, key=lambda trial: (trial.setting.pool, trial.setting.workers, trial.setting.prefetch)
    ):
        setting = trial.setting
        marks = [("given", result.trials[0]), ("chosen", result.chosen)]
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


def _batch_sizes(result: TuneRecord) -> list[Table]:
    rows = []
    for trial in sorted(result.batch_trials, key=lambda trial: trial.size):
        if trial.status == "measured":
            rows.append((f"{trial.size:g}", ms(trial.rate), percent(trial.memory_share)))
        else:
            why = "out of memory" if trial.status == "out_of_memory" else f"failed: {trial.reason}"
            rows.append((f"{trial.size:g}", "", why))
    unit = "Batch seconds" if result.setup.batch_seconds else "Batch size"
    header = [unit, "Model alone, audio-s/s", "Memory, on the longest clips"]
    return [Table(header, rows, "with header")] if rows else []


def _wait_share(result: TuneRecord, summary: Summary, pace_ms: float | None) -> float:
    """Give the stall: from the corrected pace if the step is fixed. A real one varies too much between trials."""
    return 1 - summary.step_ms / pace_ms if pace_ms and result.setup.step_is_fixed else summary.stall_share


def _gain(confirmation: Confirmation) -> str:
    if confirmation.gain and confirmation.gain.interval[0] <= 1:
        return f"as fast, {_ratio(confirmation)}, for less"
    whose = "the model" if confirmation.overrides[0].startswith("loader.batch_") else "training"
    return f"{whose} is {_ratio(confirmation)} as fast, against {times(confirmation.predicted_gain)} predicted"


def _ratio(confirmation: Confirmation) -> str:
    gain = confirmation.gain
    return f"{gain.value:.2f}x ({gain.interval[0]:.2f}-{gain.interval[1]:.2f})" if gain else "a run failed"
