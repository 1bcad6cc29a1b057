"""Results as users get them: a record of `audiobench.result`, which can also save itself and write its report."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast, get_args

from audiobench.analysis.account import account_rows
from audiobench.analysis.analysis import Analysis, pooled
from audiobench.analysis.compare import best_row, with_ratios
from audiobench.analysis.hotspots import with_predictions
from audiobench.analysis.plan import Plan
from audiobench.analysis.stall import MIN_BLOCKS
from audiobench.errors import InputError
from audiobench.findings.account import memory_findings, startup_findings
from audiobench.findings.causes import run_findings
from audiobench.findings.comparison import comparison_findings
from audiobench.findings.plan import plan_findings
from audiobench.findings.recipe import recipe_answers
from audiobench.findings.script import (
    reads_costlier_loader,
    script_findings,
    with_doubts,
)
from audiobench.masking import masked
from audiobench.report.check import check_document
from audiobench.report.compare import compare_document
from audiobench.report.diff import diff_document
from audiobench.report.document import Document
from audiobench.report.hotspots import hotspot_lines
from audiobench.report.html import write_html
from audiobench.report.markdown import write_markdown
from audiobench.report.plan import plan_document
from audiobench.report.prediction import with_what_if
from audiobench.report.profile import profile_document
from audiobench.report.races import compare_scripts_document, tune_script_document
from audiobench.report.recipe import with_recipes_doubts
from audiobench.report.run import run_document, verdict_lines
from audiobench.report.terminal import as_text
from audiobench.report.tune import tune_document
from audiobench.report.watch import watch_document
from audiobench.result.account import AccountRow, MemoryUse, Startup
from audiobench.result.answer import Finding, Setup
from audiobench.result.checks import Placement
from audiobench.result.files import (
    PAGE_FILE,
    REPORT_FILE,
    RESULT_FILE,
    read_record,
    refuse_used_folder,
    saving_in,
    write_record,
)
from audiobench.result.hotspots import Hotspot
from audiobench.result.plans import Conditions, Evidence
from audiobench.result.recipe import RecipeReading
from audiobench.result.records import (
    CheckRecord,
    CompareRecord,
    CompareScriptsRecord,
    DiffRecord,
    PlanRecord,
    ProfileRecord,
    Record,
    RunRecord,
    TuneRecord,
    TuneScriptRecord,
    WatchRecord,
)
from audiobench.result.rows import Row
from audiobench.result.script import ScriptFacts
from audiobench.result.timings import Timings
from audiobench.result.watched import Watched


class _Reported(Record):
    def measured_document(self) -> Document:
        raise NotImplementedError

    def document(self) -> Document:
        prediction = getattr(self, "prediction", None)
        document = with_what_if(self.measured_document(), prediction, getattr(self, "options", []))
        return document if self.kind == "check" else with_recipes_doubts(document, self)

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write `result.json`, `report.md` with its plots, and `report.html` into `folder`. Returns the first's path.

        Secrets in it are masked. A folder that holds another result is refused.
        """
        path = Path(folder) / RESULT_FILE
        shown = masked(self, self.command or "")
        with saving_in(path.parent):
            path.parent.mkdir(parents=True, exist_ok=True)
            if not (path.exists() and open_result(path) == shown):
                refuse_used_folder(path.parent)
                write_record(shown, path.parent, replaces=False)
            with TemporaryDirectory(prefix=".", dir=path.parent) as scratch:  # so that no report is half written
                document = shown.document()
                write_markdown(document, Path(scratch, REPORT_FILE))
                write_html(document, Path(scratch, PAGE_FILE))
                for file in Path(scratch).iterdir():
                    file.replace(path.with_name(file.name))
        return path


class Result(RunRecord, _Reported):
    """One measurement: its `summary` and `findings`, and the raw `timings` that they follow from."""

    measured_document = run_document

    def __str__(self) -> str:
        """Put the verdict, the findings and the costliest lines into words."""
        findings = (f"- {finding.message}" for finding in self.findings)
        return "\n".join([*verdict_lines(self), *findings, *hotspot_lines(self.hotspots, self.summary)])


class ProfileResult(ProfileRecord, _Reported):
    measured_document = profile_document


class CheckResult(CheckRecord, _Reported):
    measured_document = check_document


class CompareResult(CompareRecord, _Reported):
    measured_document = compare_document

    def __str__(self) -> str:
        """Put the recommendation, the ratios, the findings and the labels into words."""
        return as_text(self.document())


class TuneResult(TuneRecord, _Reported):
    measured_document = tune_document


class TuneScriptResult(TuneScriptRecord, _Reported):
    measured_document = tune_script_document


class CompareScriptsResult(CompareScriptsRecord, _Reported):
    measured_document = compare_scripts_document


class PlanResult(PlanRecord, _Reported):
    measured_document = plan_document


class DiffResult(DiffRecord, _Reported):
    measured_document = diff_document


class WatchResult(WatchRecord, _Reported):
    measured_document = watch_document


AnyResult = (
    Result
    | ProfileResult
    | CheckResult
    | CompareResult
    | TuneResult
    | PlanResult
    | DiffResult
    | WatchResult
    | TuneScriptResult
    | CompareScriptsResult
)


def open_result(path: str | os.PathLike[str]) -> AnyResult:
    return cast(AnyResult, read_record(path, get_args(AnyResult)))


def open_run(path: str, command: str, hint: str = "") -> RunRecord:
    """Open a result of `run`, or one of `profile` that has a verdict."""
    try:
        result = open_result(path)
    except InputError as error:
        raise InputError(f"{error} {hint}".strip()) from None
    if not isinstance(result, Result | ProfileResult):
        raise InputError(f"{command} takes results of run or profile, and {path} is one of {result.kind}.")
    if (run := result if isinstance(result, Result) else result.as_run()) is None:
        raise InputError(
            f"{path} has no verdict, so its loader was not timed alone. Profile it with profile.replay=true."
        )
    return run


def conclude(
    timings: Timings,
    environment: dict[str, Any],
    setup: Setup | None = None,
    placement: Sequence[Placement] = (),
    hotspots: Sequence[Hotspot] = (),
) -> Result:
    """Give the result of one measurement."""
    analysis = Analysis(timings, setup)
    return Result(
        summary=analysis.summary,
        findings=run_findings(analysis, placement, hotspots),
        setup=setup,
        placement=list(placement),
        hotspots=with_predictions(hotspots, analysis),
        environment=environment,
        timings=timings,
    )


def conclude_profile(
    script: ScriptFacts,
    timings: Timings | None,
    watched: Watched | None,
    hotspots: list[Hotspot],
    startup: Startup | None,
    environment: dict[str, Any],
) -> ProfileResult:
    """Conclude from a script's `timings` if they hold steps that count, or else from what was `watched`."""
    summary = None
    findings = list[Finding]()
    account = list[AccountRow]()
    memory = list[MemoryUse]()
    if timings and len(timings.ranks[0].blocks) >= MIN_BLOCKS:
        with suppress(InputError):
            analysis = Analysis(timings)
            summary, findings = with_doubts(analysis, script, hotspots, environment["memory_bytes"])
            if not reads_costlier_loader(analysis, script):
                hotspots = with_predictions(hotspots, analysis)
            account = account_rows(timings, analysis.account_ms, hotspots)
            memory = analysis.memory
            findings += run_findings(analysis, (), hotspots, script, account)
    after_losses = max((at + 1 for at, finding in enumerate(findings) if finding.share is not None), default=0)
    findings[after_losses:after_losses] = [*memory_findings(memory), *startup_findings(startup)]
    is_whole = bool(summary and timings and not timings.interrupted)
    return ProfileResult(
        summary=summary,
        findings=[*script_findings(script, is_whole=is_whole), *findings],
        script=script,
        account=account,
        startup=startup,
        memory=memory,
        hotspots=hotspots,
        watched=None if summary and script.replay else watched,
        environment=environment,
        timings=timings if summary else None,
    )


def conclude_comparison(
    rows: Sequence[Row], rounds: int, environment: dict[str, Any], recipe: RecipeReading | None = None
) -> CompareResult:
    """Give the result of a comparison whose `rows` hold their repeats so far."""

    def concluded(row: Row) -> Row:
        analysis = Analysis(pooled(row.repeats), row.setup)
        return replace(with_ratios(row, rows), summary=analysis.summary, findings=run_findings(analysis))

    done = [concluded(row) if row.status == "measured" else row for row in rows]
    best = best_row(done)
    findings = [*recipe_answers(done, recipe), *comparison_findings(done, rounds)]
    recommended = best.overrides if best else []
    return CompareResult(recommended=recommended, findings=findings, rows=done, rounds=rounds, environment=environment)


def conclude_plan(evidence: Evidence, given: Conditions, words: list[str], environment: dict[str, Any]) -> PlanResult:
    plan = Plan(evidence, given)
    return PlanResult(
        recommended=plan.recommended.overrides,
        options=plan.options,
        findings=list(plan_findings(plan)),
        conditions=given,
        words=words,
        evidence=evidence,
        environment=environment,
    )
