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
from audiobench.report.text import printable
from audiobench.result.answer import Finding
from audiobench.result.saved import AnyResult, CheckResult, CompareResult

_COLOURS = {"data_bound": "red", "compute_bound": "green", "inconclusive": "yellow"}


def show(result: AnyResult, console: Console) -> None:
    if isinstance(result, CompareResult):
        _show_comparison(result, console)
        return
    if isinstance(result, CheckResult):
        console.print(Text(check_verdict(result), "bold green" if result.passed else "bold red"))
        _show_rows(check_rows(result), console)
        _show_findings(result.findings, console)
        return
    verdict, consequence = verdict_lines(result)
    console.print(Text(verdict, f"bold {_COLOURS[result.summary.verdict]}"), soft_wrap=True)
    console.print(Text(consequence), soft_wrap=True)
    _show_rows(experiment_rows(result), console)
    _show_findings(result.findings, console)
    _show_labels(labels(result.timings, result.setup, result.environment), console)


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


def _show_rows(rows: Sequence[Sequence[str]], console: Console) -> None:
    """Columns, of which the last wraps."""
    widths = [max(map(len, column)) + 3 for column in zip(*rows, strict=True)]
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
