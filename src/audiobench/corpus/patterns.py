"""Paths, globs, brace patterns and lists of them, to the files and folders that they name."""

import math
import os
import re
from collections.abc import Sequence

from braceexpand import UnbalancedBracesError, braceexpand

from audiobench.corpus.catalog import is_audio
from audiobench.corpus.storage import paths, remote
from audiobench.corpus.storage.columnar import kind_of
from audiobench.corpus.storage.tars import is_tar
from audiobench.errors import InputError, unspaced

MAX_PATTERN_PATHS = 10**6
_TOKENS = re.compile(r"\{(?P<first>-?\d+|[A-Za-z])\.\.(?P<last>-?\d+|[A-Za-z])(?:\.\.(?P<step>-?\d+))?\}|[{},]")
_NEMO_RANGE = re.compile(r"(?:[(\[<{]|_OP_)(\d+\.\.\d+(?:\.\.\d+)?)(?:[)\]>}]|_CL_)")  # any other [ is a glob's
EXPECTED = "Point data.path at audio files, a manifest or table of them, .tar shards, or Parquet or Arrow files."


def expand(given: str | Sequence[str], key: str = "data.path") -> list[list[str]]:
    """List what each entry matches, once. Entries that are all shards, or all audio files, are taken together."""
    entries: list[list[str]] = []
    patterns = map(unspaced, [given] if isinstance(given, str) else given)
    for pattern in (part for whole in patterns for part in _entries(whole)):
        matches: list[str] = []
        if not pattern.strip():
            raise InputError(f"{key} is empty. {EXPECTED}")
        pattern = os.path.expanduser(pattern)  # noqa: PTH111 - a pattern is not yet a path
        if pattern.startswith("pipe:"):
            raise InputError(f"{key} is a command, and commands are never run. Give the URL itself.")
        for alternative in _alternatives(pattern, key):
            if not (found := paths.matches(alternative)):
                raise InputError(f"{key}: {alternative} does not exist (the working folder is {os.getcwd()}).")  # noqa: PTH109
            matches += found
        entries.append(list(map(paths.normal, matches)))
    everything = {match for entry in entries for match in entry}
    seen = set()

    def is_new(match: str) -> bool:
        parts = match.split("/")
        is_covered = match in seen or any("/".join(parts[:end]) in everything for end in range(2, len(parts)))
        seen.add(match)
        return not is_covered  # `**`, for one, matches a folder and also its files

    entries = [kept for entry in entries if (kept := list(filter(is_new, entry)))]
    together = [match for entry in entries for match in entry]
    are_alike = any(all(map(is_kind, together)) for is_kind in (is_tar, is_audio, kind_of))
    return [together] if are_alike else entries


def _entries(pattern: str) -> list[str]:
    """NeMo writes a list with commas between the paths."""
    return [pattern] if os.path.lexists(pattern) or "?" in pattern else re.split(r",(?![^{]*})", pattern)


def _alternatives(pattern: str, key: str) -> list[str]:
    """Expand its braces, in NeMo's spelling too, unless a file is really named so."""
    if os.path.lexists(pattern):
        return [pattern]
    path, mark, query = pattern.partition("?") if remote.is_http(pattern) else (pattern, "", "")
    braced = _NEMO_RANGE.sub(r"{\1}", path).replace("_OP_", "{").replace("_CL_", "}")
    if count_alternatives(braced) > MAX_PATTERN_PATHS:
        raise InputError(f"{key} stands for more than the limit of {MAX_PATTERN_PATHS:,} paths.")
    try:
        return [expanded + mark + query for expanded in braceexpand(braced, escape=False)]
    except (UnbalancedBracesError, RecursionError):
        return [pattern]


def count_alternatives(pattern: str) -> float:
    """Count them without listing them, as braceexpand does with each range before it gives the first path."""
    levels = [[0.0, 1.0]]  # of each open brace: the paths of its earlier alternatives, and of the one being read
    for token in _TOKENS.finditer(pattern):
        if token["first"]:
            first, last = map(_place_in_range, token.group("first", "last"))
            steps = abs(last - first) // (abs(float(token["step"] or 1)) or 1)
            levels[-1][1] *= 1 + steps if math.isfinite(steps) else math.inf
        elif token[0] == "{":
            levels.append([0.0, 1.0])
        elif len(levels) > 1 and token[0] == ",":
            levels[-1] = [sum(levels[-1]), 1.0]
        elif len(levels) > 1:
            inner = sum(levels.pop())
            levels[-1][1] *= inner
    return math.prod(map(sum, levels))


def _place_in_range(end: str) -> float:
    return float(end) if end[-1].isdigit() else ord(end)
