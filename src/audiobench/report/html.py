"""A document as `report.html`: one file, with its plots inside and no script."""

from base64 import b64encode
from collections.abc import Iterator, Sequence
from html import escape
from pathlib import Path

from audiobench.report.document import Code, Document, Findings, Labels, Part, Plot, Table, finding_title, pasted
from audiobench.report.escaping import printable

BRIEF_CHARACTERS = 14  # a cell this short is a figure, which is not to be broken
POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
STYLE = """\
body { font: 16px/1.5 system-ui, sans-serif; color: #1a1a1a; background: #fff; max-width: 68em; margin: 2em auto;
       padding: 0 1em; overflow-wrap: break-word }
h1 { font-size: 1.6em; line-height: 1.25 }
h2 { font-size: 1.2em; margin-top: 1.8em; border-bottom: 1px solid #ccc }
.lead { font-size: 1.1em }
.brief { white-space: nowrap }
.wide { overflow-x: auto }
table { border-collapse: collapse; font-size: 0.9em; font-variant-numeric: tabular-nums; margin: 1em 0 }
th, td { text-align: left; vertical-align: top; padding: 0.3em 0.7em; border-bottom: 1px solid #ddd }
th { border-bottom: 2px solid #888; vertical-align: bottom }
pre { background: #f3f3f3; padding: 0.6em 0.8em; white-space: pre-wrap }
ul { color: #444 }
img { max-width: 100% }"""


def write_html(document: Document, path: Path) -> None:
    """Its plots must lie beside `path` already, as the markdown leaves them."""
    lines = [
        '<!DOCTYPE html>\n<html lang="en">\n<head>\n<meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{POLICY}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"{_tag('title', document.title)}\n<style>\n{STYLE}\n</style>\n</head>\n<body>",
        _tag("h1", document.title),
        f'<p class="lead">{_text(document.lead)}</p>',
    ]
    for heading, parts in document.all_sections().items():
        if heading:
            lines.append(_tag("h2", heading))
        lines += (line for part in parts if part for line in _draw(part, path.parent))
    path.write_text("\n".join([*lines, "</body>\n</html>\n"]), encoding="utf-8")


def _draw(part: Part, folder: Path) -> Iterator[str]:
    match part:
        case str():
            yield _tag("p", part)
        case Table():
            rows = [_row("th", part.header), *(_row("td", row) for row in part.rows)]
            yield from ['<div class="wide"><table>', *rows, "</table></div>"]
        case Labels():
            yield from ["<ul>", *(_tag("li", item) for item in part.items), "</ul>"]
        case Code():
            yield _tag("pre", part.text)
        case Plot():
            data = b64encode((folder / part.file_name).read_bytes()).decode()
            yield f'<p><img alt="{_text(part.caption)}" src="data:image/png;base64,{data}"></p>'
        case Findings():
            for finding in part.items:
                yield f"<p>{_tag('strong', finding_title(finding) + '.')} {_text(finding.message)}</p>"
                if finding.overrides:
                    yield from [_tag("p", f"Try {finding.where}".rstrip() + ":"), _tag("pre", pasted(finding))]
            if not part.items:
                yield "<p>Nothing to change.</p>"


def _row(cell: str, values: Sequence[object]) -> str:
    cells = ""
    for text in map(str, values):
        is_figure = cell == "td" and len(text) <= BRIEF_CHARACTERS
        cells += _tag(cell, text, "brief" if is_figure else "")
    return f"<tr>{cells}</tr>"


def _tag(name: str, text: str, kind: str = "") -> str:
    opening = f'{name} class="{kind}"' if kind else name
    return f"<{opening}>{_text(text)}</{name}>"


def _text(text: str) -> str:
    return escape(printable(text))
