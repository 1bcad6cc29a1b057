"""The one model of a report, which markdown, HTML and the terminal all draw. Its text is plain, and not escaped."""

import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from audiobench.result.answer import Finding

AS_MEASURED = "As it was measured"

# Where a finding's code would read badly as its title.
_TITLES = {
    "does_dali_help": "DALI",
    "do_shards_help": "Shards",
    "stall_met": "Limit on the stall",
    "slowdown_met": "Limit on the slowdown",
}


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    in_terminal: Literal["no", "rows", "with header"] = "no"


@dataclass(frozen=True)
class Labels:
    """What a reader must know before trusting the answer."""

    items: Sequence[str]
    heading: str = ""  # for the terminal, which shows no section's


@dataclass(frozen=True)
class Findings:
    items: Sequence[Finding]


@dataclass(frozen=True)
class Code:
    text: str
    language: str = ""
    in_terminal: bool = False


@dataclass(frozen=True)
class Plot:
    caption: str
    file_name: str
    draw: Callable[[Path], None]


Part = str | Table | Labels | Findings | Code | Plot  # a string is a paragraph, which the terminal leaves out


@dataclass(frozen=True)
class Document:
    title: str
    lead: str  # the sentence or two under the title
    summary: Sequence[Part]
    sections: Mapping[str, Sequence[Part]]  # by heading. One with no parts is left out
    colour: str = ""  # of the title, in the terminal
    measured: "Document | None" = None  # the report that this prediction was made from

    def all_sections(self) -> dict[str, Sequence[Part]]:
        """Give the summary first, with no heading."""
        own: dict[str, Sequence[Part]] = {"": self.summary, **self.sections}
        if measured := self.measured:
            own |= {AS_MEASURED: [f"{measured.title} {measured.lead}", *measured.summary], **measured.sections}
        return {heading: parts for heading, parts in own.items() if parts}


def pasted(finding: Finding) -> str:
    """Write a finding's overrides. Those for a script are in its own syntax already."""
    return " ".join(finding.overrides) if finding.where else shlex.join(finding.overrides)


def finding_title(finding: Finding) -> str:
    if finding.code in _TITLES:
        return _TITLES[finding.code]
    title = re.sub(r"\b(cpu|gil|io|dali)\b", lambda acronym: acronym[0].upper(), finding.code.replace("_", " "))
    return title[:1].upper() + title[1:]
