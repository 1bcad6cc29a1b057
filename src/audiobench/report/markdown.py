"""A document as `report.md`."""

from collections.abc import Iterator
from pathlib import Path

from audiobench.report.document import Code, Document, Findings, Labels, Part, Plot, Table, finding_title, pasted
from audiobench.report.escaping import code_block, escape, table


def write_markdown(document: Document, path: Path) -> None:
    """Write the report, and its plots beside it."""
    lines = [f"# {escape(document.title)}", escape(document.lead)]
    for heading, parts in document.all_sections().items():
        if heading:
            lines.append(f"## {heading}")
        lines += (line for part in parts for line in _draw(part, path.parent))
    path.write_text("\n\n".join(filter(None, lines)) + "\n", encoding="utf-8")


def _draw(part: Part, folder: Path) -> Iterator[str]:
    match part:
        case str():
            yield escape(part)
        case Table():
            yield table(part.header, part.rows)
        case Labels():
            yield "\n".join(f"- {escape(item)}" for item in part.items)
        case Code():
            yield code_block(part.text, part.language)
        case Plot():
            part.draw(folder / part.file_name)
            yield f"![{part.caption}]({part.file_name})"
        case Findings():
            for finding in part.items:
                yield f"**{escape(finding_title(finding))}.** {escape(finding.message)}"
                if finding.overrides:
                    yield from [escape(f"Try {finding.where}".rstrip()) + ":", code_block(pasted(finding))]
            if not part.items:
                yield "Nothing to change."
