"""The findings of `tune`."""

import math
from collections.abc import Mapping
from dataclasses import replace

from audiobench.analysis.trials import DEVICE_MEMORY_SHARE, Trialled, exceeded
from audiobench.findings.causes import run_findings
from audiobench.findings.limits import why_not_more_workers
from audiobench.findings.units import count, percent, size
from audiobench.result.answer import Finding
from audiobench.result.records import TuneRecord
from audiobench.result.tuning import Setting


def tuning_findings(result: TuneRecord, readings: Mapping[Setting, Trialled]) -> list[Finding]:
    failed = [
        Finding("trial_failed", f"{' '.join(trial.overrides) or 'The setting that you gave'} failed: {trial.reason}")
        for trial in result.trials
        if trial.status == "failed"
    ]
    return _limits(result, readings) + _batch_size(result) + _unconfirmed(result) + failed


def _limits(result: TuneRecord, readings: Mapping[Setting, Trialled]) -> list[Finding]:
    if (chosen := result.chosen) is None:
        return []
    setting = chosen.setting
    budget = result.budget
    findings = []
    load = readings[setting].model.load
    if setting.workers > math.ceil(budget.cores) and result.setup.cache != "warm" and load.workers_wait:
        findings.append(
            Finding(
                "more_workers_than_cores",
                f"{count(setting.workers, 'worker')} pay on {count(round(budget.cores, 1), 'core')} per rank, because "
                "they spend much of their time waiting for storage, which takes no core.",
            )
        )
    if setting.pool == "thread" and not result.setup.traits.native_threads and result.setup.emulated == "sleep":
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
    model = readings[most.setting].model
    setup = readings[most.setting].analysis.setup
    if model.limit not in ("workers", "latency", "hand_over") or model.load.handover_ms > model.load.loader_ms / 2:
        cause = why_not_more_workers(model, setup)
        return [Finding(cause.code, cause.message), *findings]
    is_most = setting.pool == "process" and all(trial.setting.workers <= setting.workers for trial in result.trials)
    like = max(readings.values(), key=lambda reading: reading.worker_bytes)  # as in the search
    lacking = is_most and exceeded(budget, {replace(setting, workers=setting.workers + 1): like})
    if not lacking:
        causes = run_findings(readings[setting].analysis)
        return [cause for cause in causes if cause.code in ("device_work", "contention", "hand_over")] + findings
    each_bytes = like.memory_bytes(replace(setting, workers=1))
    batch_bytes = model.load.batch_bytes
    limit = {
        "memory": f"a worker takes {size(each_bytes)}, and a rank has {size(budget.memory_bytes)} of memory free.",
        "/dev/shm": f"a rank has {size(budget.shared_bytes)} of /dev/shm, for batches of {size(batch_bytes)}.",
    }[lacking]
    return [Finding("memory_limit", f"More workers were not tried: {limit}"), *findings]


def _batch_size(result: TuneRecord) -> list[Finding]:
    if not result.batch_trials:
        message = (
            "The batch size was left alone: an emulated step needs no memory, and would favour the largest. To tune "
            "it, use your model (model=custom) or a built-in one."
        )
        return [] if result.setup.emulated == "no" else [Finding("batch_size_kept", message)]
    first = result.batch_trials[0]
    findings = []
    if first.status == "out_of_memory" or first.memory_share > DEVICE_MEMORY_SHARE:
        how = f"took {percent(first.memory_share)} of memory" if first.status == "measured" else "ran out of memory"
        findings.append(Finding("batch_too_large", f"On the longest clips, the batch size that you gave {how}."))
    if result.finished and result.batch_overrides:
        message = (
            "Batch size changes optimisation: revisit the learning rate and its schedule, or accumulate gradients to "
            "keep the effective size. To tune the loader alone:"
        )
        findings.append(Finding("batch_size_changed", message, ["tune.batch=false"]))
    return findings


def _unconfirmed(result: TuneRecord) -> list[Finding]:
    return [
        Finding(
            "unconfirmed",
            f"The search favoured {' '.join(confirmation.overrides)}, but fresh runs did not confirm it. "
            "Longer trials, or a quieter machine, can tell smaller differences.",
            [f"measure.seconds={3 * result.config['measure']['seconds']:g}"] if result.config else [],
        )
        for confirmation in result.confirmations
        if not confirmation.confirmed
    ]
