"""`result.json`: writing a record to it, and reading it back."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, fields, is_dataclass, replace
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any, TypeVar
from uuid import uuid4

from audiobench.errors import InputError
from audiobench.result.damage import MAX_DEPTH, require_consistent, require_plain
from audiobench.result.migrations import with_traits
from audiobench.result.records import FORMAT_VERSION, FieldPath, Record
from audiobench.schema import parse

RESULT_FILE = "result.json"
REPORT_FILE = "report.md"
PAGE_FILE = "report.html"
MAX_BYTES = 2**28  # a run of 64 ranks takes a few million

R = TypeVar("R", bound=Record)


def refuse_used_folder(folder: Path) -> None:
    """Raise InputError if saving into `folder` would overwrite a result or a report."""
    for name in (RESULT_FILE, REPORT_FILE, PAGE_FILE):
        if (folder / name).exists():
            raise InputError(f"{folder / name} already exists, and is never overwritten. Choose another folder.")


@contextmanager
def saving_in(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot save the result in {folder}: {error.strerror}.") from None


def write_record(record: Record, folder: Path, *, replaces: bool) -> None:
    """It is whole or absent, whatever fails. It `replaces` only the result that the same command saved earlier."""
    partial = folder / f".{RESULT_FILE}.{uuid4().hex}"
    with saving_in(folder):
        try:
            partial.write_text(to_json(record), encoding="utf-8")
            (folder / RESULT_FILE).touch(exist_ok=replaces)  # of two runs, one is refused here
            partial.replace(folder / RESULT_FILE)
        finally:
            partial.unlink(missing_ok=True)


def read_record(path: str | os.PathLike[str], kinds: Sequence[type[R]]) -> R:
    """Read `result.json`, given the file or its folder, as the one of `kinds` that it names; or else the first."""
    file = Path(path) / RESULT_FILE if Path(path).is_dir() else Path(path)
    try:
        with file.open("rb") as opened:
            is_large = file.stat().st_size > MAX_BYTES
            text = b"" if is_large else opened.read(MAX_BYTES + 1)  # a pipe has no size
        is_large = is_large or len(text) > MAX_BYTES
        data = None if is_large else json.loads(text)
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from None
    except RecursionError:
        raise InputError(f"{file} is damaged: it is nested more than {MAX_DEPTH} deep.") from None
    except ValueError as error:
        hint = f" Give the {RESULT_FILE} beside it." if file.name in (REPORT_FILE, PAGE_FILE) else ""
        raise InputError(f"{file} is not valid JSON: {error}.{hint}") from None
    if is_large:
        raise InputError(f"{file} is over the limit of {MAX_BYTES:,} bytes for a result.")
    if not isinstance(data, dict) or "format_version" not in data:
        raise InputError(f"{file} is not an audiobench result: it has no format_version.")
    if data["format_version"] != FORMAT_VERSION:
        raise InputError(
            f"{file} has format version {data['format_version']!r}, and this audiobench reads {FORMAT_VERSION}. "
            "Upgrade audiobench."
        )
    try:
        kind = next((known for known in kinds if getattr(known, "kind", None) == data.get("kind")), kinds[0])
        require_plain(data)
        record = parse(kind, with_traits(data) | {"unknown": []})
        require_consistent(record)
        return replace(record, unknown=sorted(_unknown_fields(data, record, ()), key=lambda unknown: repr(unknown[0])))
    except InputError as error:
        raise InputError(f"{file} is damaged, or from a later audiobench: {error}") from None


def _unknown_fields(data: Any, known: Any, path: FieldPath) -> Iterator[tuple[FieldPath, Any]]:
    if is_dataclass(known):
        names = {field.name for field in fields(known)} - {"unknown"}
        for key, part in data.items():
            if key in names:
                yield from _unknown_fields(part, getattr(known, key), (*path, key))
            else:
                yield (*path, key), part
    elif isinstance(known, list | tuple) and known and is_dataclass(known[0]):
        for at, pair in enumerate(zip(data, known, strict=True)):
            yield from _unknown_fields(*pair, (*path, at))


def to_json(record: Record) -> str:
    data = asdict(record)
    for (*parents, name), value in data.pop("unknown"):
        with suppress(LookupError, TypeError):  # what held it is gone
            reduce(getitem, parents, data)[name] = value
    text = json.dumps(data, indent=1, allow_nan=False)
    # One line per list of numbers. A string cannot match, since JSON escapes its line breaks.
    return re.sub(r"\[\n[-+\d.e,\s]+\]", lambda numbers: "".join(numbers[0].split()), text) + "\n"
