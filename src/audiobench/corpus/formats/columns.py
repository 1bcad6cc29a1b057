"""The names that tables give their columns, in one place."""

import re
from collections.abc import Collection
from typing import Literal, NamedTuple

from audiobench.corpus.storage.cells import as_text
from audiobench.errors import InputError

Unit = Literal["seconds", "milliseconds", "samples"]

NEMO_PATHS = ("audio_filepath", "audio_filename", "audio_file")
# Of each kind, the first that a table has is taken.
PATHS = (
    *NEMO_PATHS[:2], "file_name", "path", NEMO_PATHS[2], "wav", "audio", "audio_path", "wav_path", "wav_filename",
    "wav_file", "audio_file_path", "filepath", "file_path", "filename", "file",
)  # fmt: skip
TEXT_FILE = "text_filepath"
TEXTS = (
    "text", "sentence", "transcription", "transcript", TEXT_FILE, "txt", "wrd", "words", "normalized_text",
    "text_normalized", "raw_transcription", "raw_text", "text_original", "tgt_text",
    "src_text", "utterance", "caption",
)  # fmt: skip
SKIP = "_skipme"

_ROLES = {
    "start": "starts?|begin|beg|onset|offset|from|stime",
    "end": "ends?|stop|to|etime",
    "duration": "duration|dur",
}
_UNITS: dict[Unit, str] = {
    "seconds": "s|secs?|seconds?",
    "milliseconds": "ms|msec|millis|milliseconds",
    "samples": "samples?",
}
_ANY_UNIT = "|".join(_UNITS.values())
_BOUND = re.compile(
    rf"(?:(?:segment|seg|audio|clip|utt|utterance|chunk|time|t)_?|(?P<before>{_ANY_UNIT})_)?"
    rf"(?:{'|'.join(f'(?P<{role}>{names})' for role, names in _ROLES.items())})"
    rf"(?:_?(?:time|timestamp|ts|offset))?(?:_?(?:in_)?(?P<after>{_ANY_UNIT}))?"
)
_EDGES = "start|begin|onset|offset|end|stop"
_LIKE_A_BOUND = re.compile(rf"(^|_)({_EDGES})|({_EDGES})(_|$)|^(t0|t1|[tx]min|[tx]max|st|et|te)$")
# Beside a start, with no end and no duration, these give the segment's length.
_LENGTHS: dict[str, Unit | None] = {"length": None, "len": None} | {
    f"{count}_{things}": "samples" for count in ("n", "num") for things in ("samples", "frames")
}
NESTED_BOUNDS = ("segments", "timestamp", "timestamps", "span", "interval")  # if they hold lists


class Bound(NamedTuple):
    column: str
    role: str  # "start", "end" or "duration"; or "unknown", if it only looks like one of the first two
    unit: Unit | None  # if its name says


def path_column(names: Collection[str], chosen: str | None = None) -> str | None:
    if chosen:
        return require(chosen, names, "data.audio_column")
    if known := next((name for name in PATHS if name in names), None):
        return known
    found = [name for name in names if name.endswith("_file_name")]
    if len(found) > 1:
        raise InputError(f"the columns {' and '.join(found)} all name files. Choose one with data.audio_column.")
    return next(iter(found), None)


def text_columns(names: Collection[str], chosen: str | None = None) -> list[str]:
    return [require(chosen, names, "data.text_column")] if chosen else [name for name in TEXTS if name in names]


def require(chosen: str, names: Collection[str], key: str) -> str:
    if (name := chosen.strip().lower()) not in names:
        raise InputError(f"{key}={chosen}, and there is no such column. Found: {listed(names)}.")
    return name


def listed(names: Collection[str]) -> str:
    return ", ".join(names)[:200] or "none"


def bounds_among(names: Collection[str], ignored: Collection[str] = ()) -> list[Bound]:
    bounds = []
    ignored = {name.strip().lower() for name in ignored}
    for name in (name for name in names if name not in ignored):
        plain = re.sub(r"[^a-z0-9]+", "_", name).strip("_")
        if found := _BOUND.fullmatch(plain):
            spelt = found["before"] or found["after"] or ""
            unit = next((unit for unit, spellings in _UNITS.items() if re.fullmatch(spellings, spelt)), None)
            ends_an_onset = plain.startswith("offset") and any(other.startswith("onset") for other in names)
            bounds.append(Bound(name, "end" if ends_an_onset else next(filter(found.group, _ROLES)), unit))
        elif _LIKE_A_BOUND.search(plain):
            bounds.append(Bound(name, "unknown", None))
    if {bound.role for bound in bounds} - {"unknown"} == {"start"}:
        bounds += [
            Bound(name, "duration", _LENGTHS[name]) for name in names if name in _LENGTHS and name not in ignored
        ]
    return bounds


def transcript_in(sidecar: object, chosen: str | None = None) -> str | None:
    """Find the transcript in a clip's own JSON, under the `chosen` key or else a usual one."""
    if not isinstance(sidecar, dict):
        return None
    row = {key.strip().lower(): value for key, value in sidecar.items()}
    if chosen:
        return as_text(row[chosen]) if row.get(chosen) is not None else None
    texts = (as_text(row[name]) for name in text_columns(row) if name != TEXT_FILE)
    return next(filter(None, texts), None)
