"""Text files as people save them. Every error names the file and the line."""

import csv
import io
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain, count, zip_longest
from typing import Any, TypeVar

from xopen import xopen

from audiobench.corpus.catalog import is_audio
from audiobench.corpus.storage import paths
from audiobench.errors import InputError, StorageError

T = TypeVar("T")
U = TypeVar("U")
Row = dict[str, Any]  # with keys in lower case
Place = int | str  # a line's number; or words, such as "row 3"
Numbered = Iterable[tuple[Place, Row]]

MAX_LINE_CHARACTERS = 2**25  # a Lhotse cut of a long meeting, with word alignments, takes a few million
MAX_DOCUMENT_CHARACTERS = 2**29  # of JSON that must be parsed in one piece
MAX_EXPANSION = 200  # of a compressed file; real ones have 30
CHECKED_CHARACTERS = 2**27  # between two checks of that
MAX_SECONDS = 1e12  # or samples, or milliseconds
_SEPARATORS = "\t,;|"
_NOT_BLANK = re.compile(r"\S")
_QUOTED_FOR_ITS_QUOTES = re.compile(r'"([^"]*(?:""[^"]*)+)"')


def lines_of(path: str) -> Iterator[tuple[int, str]]:
    """Give each line that is not blank, with its number. The file may be gzipped, and in UTF-8 or UTF-16."""
    number = 0
    characters = 0
    unchecked = CHECKED_CHARACTERS
    with paths.open_file(path) as file:
        file.name = ""  # type: ignore[misc]  # xopen then goes by the content, and not by a name that may be wrong
        binary = io.BufferedReader(xopen(file, "rb", threads=0), 2**20)
        try:
            text = io.TextIOWrapper(binary, json.detect_encoding(binary.peek()), "surrogateescape")
            while line := text.readline(MAX_LINE_CHARACTERS + 1):
                number += 1
                if len(line) > MAX_LINE_CHARACTERS:
                    raise line_error(
                        path, number, f"it is longer than the limit of {MAX_LINE_CHARACTERS:,} characters."
                    )
                characters += len(line)
                if characters > unchecked:
                    unchecked += CHECKED_CHARACTERS
                    if characters > MAX_EXPANSION * file.tell():
                        cause = (
                            f"it unpacks to over {MAX_EXPANSION} times its size, which is the limit. Unpack it first."
                        )
                        raise line_error(path, number, cause)
                if not line.isascii():
                    line = line.lstrip("\ufeff")  # joined files keep each part's byte-order mark
                    line.encode()
                if "\0" in line:
                    raise UnicodeError
                if line.strip():
                    yield number, line.rstrip("\n")
        except UnicodeError:
            raise line_error(path, max(1, number), "it is not UTF-8 text. Save the file as UTF-8.") from None
        except InputError:
            raise
        except Exception as error:  # each of xopen's decompressors has errors of its own
            if isinstance(error, OSError) and error.errno:
                raise
            raise line_error(path, number + 1, f"the gzip stream is cut short or damaged ({error}).") from None


def text_of(path: str) -> str:
    """Read a transcript that is a file of its own, on one line."""
    return " ".join(line.strip() for _, line in lines_of(path))


def keyed_lines(path: str) -> dict[str, str]:
    """Map each line's first word to the rest. It is empty if there is no such file."""
    texts: dict[str, str] = {}
    if paths.is_there(path):
        for number, line in lines_of(path):
            name, text = key_and_rest(line)
            if texts.setdefault(name, text) != text:
                raise line_error(path, number, f"{name} has another transcript on an earlier line.")
    return texts


def key_and_rest(line: str) -> tuple[str, str]:
    key, *rest = line.split(maxsplit=1)
    return key, "".join(rest).strip()


def line_error(path: str, place: Place, cause: object) -> InputError:
    kind = StorageError if isinstance(cause, StorageError) else InputError
    return kind(f"{path}, {f'line {place}' if isinstance(place, int) else place}: {cause}")


def each(path: str, numbered: Iterable[tuple[Place, T]], convert: Callable[[T], U]) -> Iterator[U]:
    """Yield `convert` of each item, with the file and line put before any error that it raises."""
    for place, item in numbered:
        try:
            converted = convert(item)
        except InputError as error:
            raise line_error(path, place, error) from None
        yield converted


def rows_of(path: str) -> Numbered:
    """Read JSON Lines, one JSON list or object of rows, or a table with a header, as its first line shows."""
    lines = lines_of(path)
    if (first := next(lines, None)) is None:
        return
    opening = first[1].strip()
    if not (opening.startswith(("{", "[")) or ".json" in paths.name_of(path).lower()):
        yield from _table_rows(path, first, lines)
        return
    if re.match(r'\[|\{\s*($|"[^"]*"\s*:\s*\{)', opening) and not _is_row(opening):
        yield from _document_rows(path, chain([first], lines))
        return
    for number, line in chain([first], lines):
        try:
            row = json.loads(line)
        except (ValueError, RecursionError) as error:
            cause = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else "too large"
            raise line_error(path, number, f"not valid JSON ({cause}). Each line must be one JSON object.") from None
        yield number, _as_row(path, number, row)


def _is_row(line: str) -> bool:
    """Tell whether a line is a whole object that holds more than other objects."""
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return False
    return isinstance(row, dict) and not all(isinstance(value, dict) for value in row.values())


def _document_rows(path: str, lines: Iterator[tuple[int, str]]) -> Numbered:
    """Read a list of rows; SpeechBrain's object of them, by id; or rows that each take several lines."""
    text = io.StringIO()
    last = 1
    for number, line in lines:
        text.write("\n" * (number - last) + line)
        last = number
        if text.tell() > MAX_DOCUMENT_CHARACTERS:
            limit = f"{MAX_DOCUMENT_CHARACTERS:,} characters"
            raise line_error(path, number, f"one JSON document may have {limit}. Write one row on each line.")
    document = text.getvalue()
    at = 0
    entries = count(1)
    while start := _NOT_BLANK.search(document, at):
        try:
            value, at = json.JSONDecoder().raw_decode(document, start.start())
        except (ValueError, RecursionError) as error:
            number, cause = (error.lineno, error.msg) if isinstance(error, json.JSONDecodeError) else (1, "too large")
            raise line_error(path, number, f"not valid JSON ({cause}).") from None
        holds_only_objects = isinstance(value, dict) and all(isinstance(row, dict) for row in value.values())
        if holds_only_objects and set(value) - {"audio"}:
            value = list(value.values())
        for row in value if isinstance(value, list) else [value]:
            place = f"entry {next(entries)}"
            yield place, _as_row(path, place, row)


def _as_row(path: str, place: Place, value: object) -> Row:
    if not isinstance(value, dict):
        raise line_error(path, place, "not a JSON object, which each row must be.")
    keys = "".join(value)
    is_tidy = keys.islower() and keys.isidentifier()
    row: Row = value if is_tidy else {key.strip().lower(): part for key, part in value.items()}
    if "wav" not in row and "audio" not in row and "segment" not in row:
        return row
    # As SpeechBrain gives a segment, and as the datasets library exports an audio column.
    for key in ("wav", "audio", "segment"):
        if isinstance(row.get(key), dict):
            inner = _as_row(path, place, row.pop(key))
            written = inner.pop("file", None) or inner.pop("path", None)
            row = inner | row
            if key != "segment" or written is not None:
                row[key] = written
    return row


def seconds_in(value: Any, name: str) -> float:
    """A missing value is zero."""
    if type(value) is float and 0 <= value < MAX_SECONDS:
        return value
    try:
        seconds = 0.0 if value is None or value == "" else float(value)
    except (TypeError, ValueError, OverflowError):
        seconds = math.nan
    if isinstance(value, bool) or not 0 <= seconds < MAX_SECONDS:
        raise InputError(f"{name} must be a number, zero or more, and is {json.dumps(value, default=str)[:60]}.")
    return seconds


def _table_rows(path: str, first: tuple[int, str], lines: Iterator[tuple[int, str]]) -> Iterator[tuple[int, Row]]:
    if first[1].lower().startswith("sep="):  # Excel's hint
        first = next(lines, first)
    number = first[0]
    separator = max(_SEPARATORS, key=first[1].count)
    # Common Voice's sentences hold quotes that pair with nothing, so a TSV is quoted only if its header is.
    quoting: Any = csv.QUOTE_NONE if separator == "\t" and '"' not in first[1] else csv.QUOTE_MINIMAL

    def remembering_the_line() -> Iterator[str]:
        nonlocal number
        for number, line in chain([first], lines):  # noqa: B007 - read by the caller
            yield line + "\n"

    records = csv.reader(
        remembering_the_line(), delimiter=separator, quoting=quoting, skipinitialspace=True, strict=True
    )
    try:
        names = [name.strip().lower() for name in next(records)]
        if twice := next((name for name in names if name and names.count(name) > 1), None):
            raise line_error(path, number, f"it has two columns named {twice}.")
        for values in records:
            if quoting == csv.QUOTE_NONE:  # but pandas quotes just the fields that hold a quote or a tab
                values = with_quoted_tabs(values) or list(map(_unquoted, values))
            stripped = [value.strip() for value in values]
            if any(stripped[len(names) :]):
                cause = f"it has {len(values)} fields, and the header {len(names)}. Quote any that holds {separator!r}."
                raise line_error(path, number, cause)
            if any(is_audio(rest.partition(separator)[0]) for value in values for rest in value.split("\n")[1:]):
                raise line_error(path, number, "a quote on an earlier line is open, and swallows the rows up to here.")
            is_header_again = [value.lower() for value in stripped] == names
            if any(stripped) and not is_header_again:
                yield number, dict(zip_longest(names, stripped[: len(names)]))
    except csv.Error as error:
        raise line_error(path, number, f"its quotes do not pair up, or a field is too long ({error}).") from None


def with_quoted_tabs(fields: list[str]) -> list[str] | None:
    """Split a line's `fields` again, if a pair of quotes holds a tab between them."""
    if not any(field.startswith('"') for field in fields):
        return None
    with suppress(csv.Error):  # its quotes are the text's own
        quoted = next(csv.reader(["\t".join(fields)], delimiter="\t", strict=True))
        return quoted if len(quoted) < len(fields) else None
    return None


def _unquoted(field: str) -> str:
    found = '""' in field and _QUOTED_FOR_ITS_QUOTES.fullmatch(field.strip())
    return found[1].replace('""', '"') if found else field
