"""A search's trials as rows, and what they explain."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from audiobench.analysis.compare import pooled
from audiobench.analysis.conclude import conclude
from audiobench.analysis.limits import why_not_more_workers
from audiobench.analysis.load import load_of
from audiobench.analysis.predict import fit
from audiobench.analysis.trials import Reading, setup_with
from audiobench.analysis.units import count, percent, size
from audiobench.result.answer import Finding, Setup
from audiobench.result.saved import TuneResult
from audiobench.result.timings import Timings
from audiobench.result.tuning import Setting, Trial


def changes_between(start: Setting, setting: Setting) -> dict[str, object]:
    keys = {"workers": "loader.workers", "pool": "backend.pool", "prefetch": "loader.prefetch"}
    return {key: getattr(setting, name) for name, key in keys.items() if getattr(setting, name) != getattr(start, name)}


def overrides_between(start: Setting, setting: Setting) -> list[str]:
    return [f"{key}={value}" for key, value in changes_between(start, setting).items()]


def trial_rows(
    repeats: Mapping[Setting, Sequence[Timings]],
    found: Mapping[Setting, Reading],
    reasons: Mapping[Setting, str],
    setup: Setup,
    facts: dict[str, Any],
) -> list[Trial]:
    """The first setting is the one that the user gave."""
    rows = []
    for setting, timings in repeats.items():
        row = Trial(setting, overrides_between(next(iter(repeats)), setting), "failed", reasons.get(setting))
        if reading := found.get(setting):
            row = replace(
                row,
                status="measured",
                summary=conclude(pooled(timings), facts, setup_with(setup, setting)).summary,
                pace_ms=reading.pace_ms,
                limit="model" if reading.is_fed else reading.model.limit,
                memory_bytes=reading.memory_bytes(setting),
                repeats=list(timings),
            )
        rows.append(row)
    return rows


def tuning_findings(result: TuneResult) -> list[Finding]:
    failed = [
        Finding("trial_failed", f"{' '.join(trial.overrides) or 'The setting that you gave'} failed: {trial.reason}")
        for trial in result.trials
        if trial.status == "failed"
    ]
    return _limits(result) + _batch_size(result) + _unconfirmed(result) + failed


def _limits(result: TuneResult) -> list[Finding]:
    if (chosen := result.chosen) is None:
        return []
    setting, budget, findings = chosen.setting, result.budget, []
    load = load_of(pooled(chosen.repeats), setup_with(result.setup, setting))
    if setting.workers > math.ceil(budget.cores) and result.setup.cache != "warm" and load.workers_wait:
        findings.append(
            Finding(
                "more_workers_than_cores",
                f"{count(setting.workers, 'worker')} pay on {count(round(budget.cores, 1), 'core')} per rank, because "
                "they spend much of their time waiting for storage, which takes no core.",
            )
        )
    if setting.pool == "thread" and not result.setup.is_dali and result.setup.emulated == "sleep":
        message = (
            "The step was a mere sleep. A real one holds the GIL for part of its time, which slows threads and is "
            "slowed by them. Check with your model's share."
        )
        findings.append(Finding("sleeping_step", message, ["model.host_share=0.3"]))
    if chosen.limit == "model":
        return [Finding("model_limit", "The model is kept fed, so more workers cannot help."), *findings]
    # The first trial to meet a limit shows best what more workers run into.
    alike = [trial for trial in result.trials if trial.repeats and trial.setting.pool == setting.pool]
    most = max(alike, key=lambda trial: (trial.limit not in ("workers", "latency"), -trial.setting.workers))
    setup = setup_with(result.setup, most.setting)
    model = fit(pooled(most.repeats), setup)
    if model.limit not in ("workers", "latency", "hand_over") or model.load.handover_ms > 0.5 * model.load.loader_ms:
        return [replace(why_not_more_workers(model, setup), overrides=[]), *findings]
    each_bytes = (chosen.memory_bytes or 0) / max(1, setting.workers)
    is_most = setting.pool == "process" and all(trial.setting.workers <= setting.workers for trial in result.trials)
    if is_most and (setting.workers + 1) * each_bytes > 0.6 * budget.memory_bytes:
        limit = f"a worker takes {size(each_bytes)}, and a rank has {size(budget.memory_bytes)} of memory free."
    elif is_most and (setting.workers + 1) * 3 * model.load.batch_bytes > 0.6 * budget.shared_bytes:
        limit = f"a rank has {size(budget.shared_bytes)} of /dev/shm, for batches of {size(model.load.batch_bytes)}."
    else:
        whole = conclude(pooled(chosen.repeats), result.environment, setup_with(result.setup, setting))
        return [one for one in whole.findings if one.code in ("device_work", "contention", "hand_over")] + findings
    return [Finding("memory_limit", f"More workers were not tried: {limit}"), *findings]


def _batch_size(result: TuneResult) -> list[Finding]:
    if not result.batch_trials:
        message = (
            "The batch size was left alone: an emulated step needs no memory, and would favour the largest. To tune "
            "it, use your model (model=custom) or a built-in one."
        )
        return [] if result.setup.emulated == "no" else [Finding("batch_size_kept", message)]
    first, findings = result.batch_trials[0], []
    if first.status == "out_of_memory" or first.memory_share > 0.9:
        how = (
            "ran out of memory" if first.status == "out_of_memory" else f"took {percent(first.memory_share)} of memory"
        )
        findings.append(Finding("batch_too_large", f"On the longest clips, the batch size that you gave {how}."))
    if result.finished and any(word.startswith("loader.batch_") for word in result.recommended):
        message = (
            "Batch size changes optimisation: revisit the learning rate and its schedule, or accumulate gradients to "
            "keep the effective size. To tune the loader alone:"
        )
        findings.append(Finding("batch_size_changed", message, ["tune.batch=false"]))
    return findings


def _unconfirmed(result: TuneResult) -> list[Finding]:
    return [
        Finding(
            "unconfirmed",
            f"The search favoured {' '.join(one.overrides)}, but fresh runs did not confirm it. Longer trials, or a "
            "quieter machine, can tell smaller differences.",
            [f"measure.seconds={3 * result.config['measure']['seconds']:g}"] if result.config else [],
        )
        for one in result.confirmations
        if not one.confirmed
    ]
