"""Keep text as text, whatever a file name holds."""

import re
from collections.abc import Iterable, Sequence


def printable(text: str) -> str:
    """Spell out control characters and undecodable bytes, so that they cannot drive a terminal."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)


def escape(text: str) -> str:
    """Give one line of markdown that shows `text` as it is."""
    line = printable(text).replace("\n", "\\n")
    line = re.sub(r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", line)  # `_` within a word is plain
    return line.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def code_block(text: str, language: str = "") -> str:
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}{language}\n{printable(text)}\n{fence}"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *([escape(str(cell)) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
