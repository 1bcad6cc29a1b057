"""A result in the terminal."""

import shlex
import textwrap
from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from audiobench.analysis.labels import labels
from audiobench.report.check import check_rows, check_verdict
from audiobench.report.compare import TABLE_HEADER, comparison_labels, recommendation_lines, table_rows
from audiobench.report.headline import experiment_rows, verdict_lines
from audiobench.report.prediction import prediction_lines
from audiobench.report.text import printable
from audiobench.report.tune import TRIALS_HEADER, batch_table, trial_table, tune_labels, tune_lines
from audiobench.report.watch import UNSEEN
from audiobench.result.answer import Finding
from audiobench.result.saved import AnyResult, CheckResult, CompareResult, Result, TuneResult, WatchResult

_COLOURS = {"data_bound": "red", "compute_bound": "green", "inconclusive": "yellow"}


def show(result: AnyResult, console: Console) -> None:
    if isinstance(result, Result | TuneResult) and result.prediction:
        lead, *caveats = prediction_lines(result.prediction)
        _show_wrapped("", lead, console, "bold")
        _show_labels(caveats, console)
        console.print("As it was measured:")
    match result:
        case Result():
            _show_run(result, console)
        case CheckResult():
            console.print(Text(check_verdict(result), "bold green" if result.passed else "bold red"))
            _show_rows(check_rows(result), console)
            _show_findings(result.findings, console)
        case CompareResult():
            _show_comparison(result, console)
        case TuneResult():
            _show_tuning(result, console)
        case WatchResult():
            _show_wrapped("", str(result.watched), console, "bold")
            _show_labels(UNSEEN, console)


def _show_run(result: Result, console: Console) -> None:
    verdict, consequence = verdict_lines(result)
    console.print(Text(verdict, f"bold {_COLOURS[result.summary.verdict]}"), soft_wrap=True)
    console.print(Text(consequence), soft_wrap=True)
    _show_rows(experiment_rows(result), console)
    _show_findings(result.findings, console)
    _show_labels(labels(result.timings, result.setup, result.environment), console)


def _show_tuning(result: TuneResult, console: Console) -> None:
    advice, consequence = tune_lines(result)
    console.print(Text(printable(advice), "bold"), soft_wrap=True)
    _show_wrapped("", consequence, console)
    _show_rows([TRIALS_HEADER, *trial_table(result)], console)
    if result.batch_trials:
        _show_rows(batch_table(result), console, spaced=False)
    _show_findings(result.findings, console)
    _show_labels(tune_labels(result), console)


def _show_comparison(result: CompareResult, console: Console) -> None:
    advice, consequence = recommendation_lines(result)
    _show_wrapped("", advice, console, "bold")
    _show_wrapped("", consequence, console)
    _show_rows([TABLE_HEADER, *table_rows(result)], console)
    _show_findings(result.findings, console)
    _show_labels(comparison_labels(result), console)


def _show_labels(said: list[str], console: Console) -> None:
    for label in said:
        _show_wrapped("- ", label, console, "dim")
    console.print()


def _show_rows(rows: Sequence[Sequence[str]], console: Console, *, spaced: bool = True) -> None:
    """Columns, of which the last wraps."""
    widths = [max(map(len, column)) + 3 for column in zip(*rows, strict=True)]
    if spaced:
        console.print()
    for *lead, last in rows:
        _show_wrapped(printable("  " + "".join(map(str.ljust, lead, widths))), last, console)
    console.print()


def _show_findings(findings: list[Finding], console: Console) -> None:
    for finding in findings:
        _show_wrapped("- ", finding.message, console)
        if finding.overrides:
            console.print(Text(printable(f"  Try: {shlex.join(finding.overrides)}"), "bold"), soft_wrap=True)
    if findings:
        console.print()


def _show_wrapped(lead: str, text: str, console: Console, style: str = "") -> None:
    """With a hanging indent. A log file gets whole lines, which can be searched."""
    width = max(20, console.width - len(lead)) if console.is_terminal else 10**6
    lines = textwrap.wrap(printable(text), width, break_long_words=False, break_on_hyphens=False)
    console.print(Text((lead + f"\n{' ' * len(lead)}".join(lines)).rstrip(), style), soft_wrap=True)
