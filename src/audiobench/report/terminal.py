"""A result in the terminal."""

import shlex

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from audiobench.analysis.labels import labels
from audiobench.report.headline import experiment_rows, verdict_lines
from audiobench.report.text import printable
from audiobench.result import Finding, Result

_COLOURS = {"data_bound": "red", "compute_bound": "green", "inconclusive": "yellow"}


def show(result: Result, console: Console) -> None:
    verdict, consequence = verdict_lines(result)
    console.print(Text(verdict, f"bold {_COLOURS[result.summary.verdict]}"), soft_wrap=True)
    console.print(Text(consequence), soft_wrap=True)
    experiments = Table.grid(padding=(0, 3))
    experiments.add_column(no_wrap=True)
    experiments.add_column(no_wrap=True)
    experiments.add_column()
    for row in experiment_rows(result):
        experiments.add_row(*(Text(printable(cell)) for cell in row))
    console.print(Padding(experiments, (1, 2), expand=False))
    show_findings(result.findings, console)
    _show_list([Text(printable(label), "dim") for label in labels(result)], console)


def show_findings(findings: list[Finding], console: Console) -> None:
    items = []
    for finding in findings:
        remedy = f"\nTry: {shlex.join(finding.overrides)}" if finding.overrides else ""
        items.append(Text.assemble(printable(finding.message), (printable(remedy), "bold")))
    _show_list(items, console)


def _show_list(items: list[Text], console: Console) -> None:
    if items:
        bullets = Table.grid(padding=(0, 1))
        for item in items:
            bullets.add_row("-", item)
        console.print(bullets)
        console.print()
