"""NeMo manifests: one JSON object a line, with `audio_filepath` and perhaps `offset` and `duration`."""

import codecs
import json
import math
from pathlib import Path
from typing import Any

from audiobench.corpus.catalog import Catalog, Clip
from audiobench.errors import InputError


def read_manifest(manifest: Path) -> Catalog:
    clips = []
    # A transcript in another encoding must not stop a run that never reads it.
    with manifest.open(encoding=_encoding(manifest), errors="replace") as lines:
        for number, line in enumerate(lines, 1):
            try:
                if line.strip():
                    clips.append(_clip(line.strip(), manifest.parent))
            except InputError as error:
                raise InputError(f"{manifest}, line {number}: {error}") from None
    return Catalog("local", clips)


def _encoding(manifest: Path) -> str:
    with manifest.open("rb") as file:
        return "utf-16" if file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"


def _clip(line: str, folder: Path) -> Clip:
    try:
        row = json.loads(line.removeprefix("\ufeff"))  # joined files keep each part's byte-order mark
    except json.JSONDecodeError as error:
        raise InputError(
            f"not valid JSON ({error.msg}, column {error.colno}). A manifest has one JSON object on each line."
        ) from None
    if not isinstance(row, dict):
        raise InputError("not a JSON object. A manifest has one object on each line, with no list around them.")
    row = {key.strip().lower(): value for key, value in row.items()}
    written = row.get("audio_filepath")
    if not isinstance(written, str) or not written.strip():
        raise InputError(f"audio_filepath must be a path. The row's keys are: {', '.join(row) or 'none'}.")
    file = _locate(written, folder)
    if file is None and "shard_id" in row:
        raise InputError("this is the manifest of a NeMo tarred set, which is not supported. Use the untarred one.")
    if file is None:
        raise InputError(f"no such file: {written} (looked beside the manifest, then in the working folder).")
    offset = _seconds(row, "offset")
    return Clip(
        id=f"{written}@{offset:.10g}" if offset else written,
        path=str(file.absolute()),
        size_bytes=file.stat().st_size,
        offset_seconds=offset,
        duration_seconds=_seconds(row, "duration") or None,  # NeMo reads 0 as "to the end"
    )


def _locate(written: str, folder: Path) -> Path | None:
    try:
        return next((file for file in (folder / written, Path(written).expanduser()) if file.is_file()), None)
    except (OSError, ValueError, RuntimeError):  # too long, or not a name that a file can have
        return None


def _seconds(row: dict[str, Any], key: str) -> float:
    value = row.get(key)
    try:
        seconds = 0.0 if value is None or value == "" else float(value)
    except (TypeError, ValueError, OverflowError):
        seconds = math.nan
    if isinstance(value, bool) or not 0 <= seconds < 1e9:
        raise InputError(f"{key} must be a number of seconds, zero or more, and is {json.dumps(value)}.")
    return seconds
