"""`audiobench report` with `what_if` keys: a prediction from a saved result."""

from dataclasses import asdict, replace

from pydantic import Field

from audiobench.analysis.analysis import Analysis, pooled
from audiobench.analysis.compare import rivals
from audiobench.analysis.plan import least_change
from audiobench.analysis.predict import machine_like, predict, way_of
from audiobench.analysis.trials import setup_with
from audiobench.errors import InputError
from audiobench.findings.caveats import with_caveats
from audiobench.report.results import (
    AnyResult,
    CompareResult,
    PlanResult,
    ProfileResult,
    Result,
    TuneResult,
    conclude_plan,
)
from audiobench.result.plans import Conditions, Option, Prediction
from audiobench.schema import Section

STORAGE_KEYS = ("storage_mb_per_second", "latency_ms")


class WhatIf(Section):
    """The `what_if` keys, each with a range well beyond real use."""

    step_ms: float | None = Field(None, gt=0, le=1e7, description="the model's step, on a batch of loader.batch_size")
    workers: int | None = Field(None, ge=0, le=1024, description="per rank; null: the fewest that do as well as any")
    ranks: int | None = Field(None, ge=1, le=65_536, description="GPUs in all")
    hosts: int | None = Field(None, ge=1, le=65_536, description="hosts that the GPUs are spread over")
    cores: float | None = Field(None, gt=0, le=65_536, description="physical cores of one host")
    memory_gb: float | None = Field(None, gt=0, le=1e6, description="of one host")
    hours: float | None = Field(None, gt=0, le=1e9, description="of audio in the corpus")
    storage_mb_per_second: float | None = Field(None, ge=1e-3, le=1e8, description="for all ranks together")
    latency_ms: float | None = Field(None, ge=0, le=1e5, description="of one request to storage")
    gpu_hour_cost: float | None = Field(None, ge=0, le=1e9, description="in any currency")

    def conditions(self, earlier: Conditions | None = None) -> Conditions:
        return Conditions(**(asdict(earlier) if earlier else {}) | self.model_dump(exclude_unset=True))


def with_prediction(result: AnyResult, what_if: WhatIf) -> AnyResult:
    """Give the result with a prediction for these conditions, in place of any that it had."""
    given = what_if.conditions()
    unknown = [(path, value) for path, value in result.unknown if path[0] not in ("prediction", "options")]
    result = replace(result, unknown=unknown)
    match result:
        case PlanResult(evidence=evidence):
            if not (evidence.survey or (evidence.recorded and evidence.recorded.setup)):
                require_known_reads(given)
            again = conclude_plan(evidence, what_if.conditions(result.conditions), result.words, result.environment)
            return replace(
                again, command=result.command, config=result.config, tracebacks=result.tracebacks, unknown=unknown
            )
        case CompareResult() if any(row.summary for row in result.rows):
            return _for_each_row(result, given)
        case Result():
            analysis = Analysis(result.timings, result.setup)
        case ProfileResult() if result.timings:
            analysis = Analysis(result.timings)
        case TuneResult() if result.chosen:
            analysis = Analysis(pooled(result.chosen.repeats), setup_with(result.setup, result.chosen.setting))
        case _:
            raise InputError(
                "what_if needs a loader that was timed alone, by run, profile, compare, tune, plan or measure(). "
                f"This {result.kind} result has none."
            )
    return replace(result, prediction=_predicted(analysis, given))


def require_known_reads(given: Conditions) -> None:
    """Refuse the storage's keys for a loader of the user's own, whose reading was not seen."""
    if key := next((key for key in STORAGE_KEYS if getattr(given, key) is not None), None):
        raise InputError(
            f"what_if.{key} needs to know what a batch reads, which this result does not say.\n"
            "Give its data too: audiobench plan <the result> data.path=... what_if..."
        )


def _predicted(analysis: Analysis, given: Conditions) -> Prediction:
    way = way_of(analysis)
    machine = machine_like(analysis, given)
    if given.workers == 0 and analysis.setup and analysis.setup.traits.native_threads:
        raise InputError("what_if.workers must be 1 or more for DALI: they are its CPU threads.")
    if not way.size_bytes:
        require_known_reads(given)
    return with_caveats(predict(way, machine, given.workers), analysis, machine)


def _for_each_row(result: CompareResult, given: Conditions) -> CompareResult:
    """Predict each measured row. The best is one of those that do the baseline's work."""
    measured = [row for row in result.rows if row.summary]
    baseline, others = rivals(result.rows)
    baseline = baseline or measured[0]
    options = []
    ranked = []
    for row in measured:
        prediction = _predicted(Analysis(pooled(row.repeats), row.setup), given)
        words = [word for word in row.overrides if not word.startswith("loader.workers=")]
        if row.setup:
            words.append(f"loader.workers={prediction.workers}")
        options.append(Option(**vars(prediction), name=row.name, overrides=words))
        if any(row is rival for rival in (baseline, *others)):
            ranked.append((len(set(row.overrides) - set(baseline.overrides)), options[-1]))
    return replace(result, prediction=least_change(ranked), options=options)
