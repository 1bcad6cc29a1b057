"""A document in the terminal: its answer, its findings and main tables, and its labels."""

import io
import textwrap
from collections.abc import Sequence
from typing import TypeVar

from rich.console import Console
from rich.text import Text

from audiobench.report.document import AS_MEASURED, Code, Document, Findings, Labels, Table, pasted
from audiobench.report.escaping import printable

B = TypeVar("B")


def show(document: Document, console: Console) -> None:
    parts = [*document.summary, *(part for parts in document.sections.values() for part in parts)]

    def each(kind: type[B]) -> list[B]:
        return [part for part in parts if isinstance(part, kind)]

    console.print(Text(printable(document.title), f"bold {document.colour}"), soft_wrap=True)
    if document.lead:
        _show_wrapped("", document.lead, console)
    console.print()
    for part in parts:
        if isinstance(part, Findings):
            _show_findings(part, console)
        elif isinstance(part, Table) and part.in_terminal != "no":
            _show_rows([part.header, *part.rows] if part.in_terminal == "with header" else part.rows, console)
    for code in each(Code):
        if code.in_terminal:
            console.print(Text(printable(code.text) + "\n"), soft_wrap=True)
    for labels in each(Labels):
        if labels.heading:
            console.print(Text(labels.heading, "bold"))
        _show_labels(labels.items, console)
    if document.measured:
        console.print(f"{AS_MEASURED}:")
        show(document.measured, console)


def as_text(document: Document) -> str:
    text = io.StringIO()
    show(document, Console(file=text, force_terminal=False))
    return text.getvalue().rstrip()


def _show_findings(findings: Findings, console: Console) -> None:
    for finding in findings.items:
        _show_wrapped("- ", finding.message, console)
        if finding.overrides:
            advice = f"  Try: {pasted(finding)}   {finding.where}".rstrip()
            console.print(Text(printable(advice), "bold"), soft_wrap=True)
    if findings.items:
        console.print()


def _show_labels(said: Sequence[str], console: Console) -> None:
    for label in said:
        _show_wrapped("- ", label, console, "dim")
    console.print()


def _show_rows(rows: Sequence[Sequence[object]], console: Console) -> None:
    """Print columns, of which the last wraps."""
    cells = [list(map(str, row)) for row in rows]
    widths = [max(map(len, column)) + 3 for column in zip(*cells, strict=True)]
    for *lead, last in cells:
        _show_wrapped(printable("  " + "".join(map(str.ljust, lead, widths))), last, console)
    console.print()


def _show_wrapped(lead: str, text: str, console: Console, style: str = "") -> None:
    """Print with a hanging indent. A log file gets whole lines, which can be searched."""
    width = max(20, console.width - len(lead)) if console.is_terminal else 10**6
    lines = textwrap.wrap(printable(text), width, break_long_words=False, break_on_hyphens=False)
    console.print(Text((lead + f"\n{' ' * len(lead)}".join(lines)).rstrip(), style), soft_wrap=True)
