"""What a table's starts, ends and durations mean. Their names seldom say, so a few rows are held against their audio.

They may count seconds, milliseconds or samples; and they may only tell where a clip, already cut, once lay.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import median
from typing import NamedTuple

from audiobench.corpus.formats.base import Listing
from audiobench.corpus.formats.columns import NESTED_BOUNDS, Bound, Unit, bounds_among
from audiobench.corpus.formats.text import Row, seconds_in
from audiobench.errors import InputError, passing_over

JUDGED_ROWS = 6
SHORTEST_SECONDS = 0.05  # a unit that makes most clips shorter is the wrong one
SHORTEST_CUT_SECONDS = 0.4  # a duration that would cut a file shorter is in some other unit
# A clip's length may differ from its bounds' by this much.
ROUNDING_SECONDS = 0.06
ROUNDING_SHARE = 0.02
LONG_SECONDS = 200  # a clip this long is more likely a short one, in milliseconds
SLACK_SECONDS = 1.0  # by which a stated end may pass the real one, or a duration be rounded
NEMO = "NeMo manifest"
IN_CELLS = "cells"
WHOLE_FILES = ("audiofolder", "Common Voice", IN_CELLS)  # their own tools never cut by a duration
_UNITS: tuple[Unit, ...] = ("seconds", "samples", "milliseconds")
_REMEDY = "If they are not bounds in these files, name them in data.ignore_columns."


class Length(NamedTuple):
    """Of a row's recording."""

    seconds: float
    rate_hz: int
    channels: int


@dataclass(frozen=True)
class Bounds:
    start: Bound | None = None
    end: Bound | None = None
    duration: Bound | None = None
    cuts: bool = True  # False: they only state a clip's length

    @cached_property
    def counts_samples(self) -> bool:
        return any(bound and bound.unit == "samples" for bound in (self.start, self.end, self.duration))

    def of(self, row: Row, rate_hz: int) -> tuple[float, float]:
        """Give the row's offset and duration in seconds. A duration of zero means to the end."""
        states_duration = self.duration and _is_number(row.get(self.duration.column))
        if not (self.cuts or self.start or self.end or states_duration):
            return 0.0, 0.0  # the file's header will give its length
        start = _seconds(row, self.start, rate_hz)
        if self.end is None or str(row.get(self.end.column)).rstrip("0").rstrip(".") in ("-1", "", "None"):
            seconds = _seconds(row, self.duration, rate_hz)
        elif self.start and row.get(self.start.column) in (None, ""):
            raise InputError(f"it has {self.end.column}, and its {self.start.column} is empty.")
        elif (seconds := round(_seconds(row, self.end, rate_hz) - start, 9)) <= 0:
            raise InputError("the segment must end after it starts.")
        if not self.counts_samples:
            return start, seconds
        return start and start + 0.5 / rate_hz, seconds and seconds + 0.5 / rate_hz  # since readers round down

    def in_unit(self, unit: Unit) -> "Bounds":
        """Use this unit where a name gives none. Beside an end, a duration is only a comment, and is in seconds."""
        duration_unit: Unit = "seconds" if self.end else unit
        return Bounds(_in(self.start, unit), _in(self.end, unit), _in(self.duration, duration_unit), self.cuts)


def _in(bound: Bound | None, unit: Unit) -> Bound | None:
    return bound and bound._replace(unit=bound.unit or unit)


def settle(rows: Sequence[Row], length_of: Callable[[Row], Length | None], listing: Listing, kind: str) -> Bounds:
    """Decide how to read the bounds of `rows`, the first that have these columns in a table of this `kind`."""
    found = [bound for bound in bounds_among(rows[0], listing.wanted.ignore_columns) if _holds_times(bound, rows)]
    nested = (name for name in NESTED_BOUNDS if name not in listing.wanted.ignore_columns)
    found += [Bound(name, "unknown", None) for name in nested if isinstance(rows[0].get(name), list)]
    if kind != NEMO:
        return _settle(found, rows, length_of, listing, kind)
    # NeMo reads offset and duration, and manifests keep all sorts beside them. Others are used only if they fit.
    names = {bound.column for bound in found}
    known = [bound for bound in found if bound.role != "unknown"]
    if not {"offset", "duration"} <= names and {bound.column for bound in known} - {"offset", "duration"}:
        with passing_over(InputError):
            return _settle(known, rows, length_of, listing, kind)
    if others := sorted(names - {"offset", "duration"}):
        listing.note(f"As in NeMo, offset and duration give the segments, and not {' or '.join(others)}.")
    own = {name: Bound(name, name, "seconds") for name in names & {"offset", "duration"}}
    return Bounds(own.get("offset"), None, own.get("duration"))


def _settle(
    found: list[Bound], rows: Sequence[Row], length_of: Callable[[Row], Length | None], listing: Listing, kind: str
) -> Bounds:
    starts, ends, durations, unknown = (
        [bound for bound in found if bound.role == role] for role in ("start", "end", "duration", "unknown")
    )
    if doubtful := unknown or next((alike for alike in (starts, ends) if len(alike) > 1), []):
        columns = " and ".join(bound.column for bound in doubtful)
        raise InputError(f"{columns} may bound a segment, and it is unclear how. Rename to start and end. {_REMEDY}")
    start, end, duration = (next(iter(alike), None) for alike in (starts, ends, durations))
    if end and duration and not any(_is_number(row.get(duration.column)) for row in rows):
        duration = None  # it was only a comment, and must not keep the rows from being judged
    named = Bounds(start, end, duration)
    if not found:
        return named
    # Rows that start late tell the readings apart, and the latest tells the most.
    used = [bound.column for bound in (start, end, duration) if bound]
    sound = (row for row in rows if all(row.get(name) in (None, "") or _is_number(row[name]) for name in used))
    late = sorted(sound, key=lambda row: -_seconds(row, named.start and named.start._replace(unit="seconds"), 1))
    judged = [(row, length) for row in late[:JUDGED_ROWS] if (length := length_of(row))]
    if kind == NEMO and duration:
        is_agreed = _agrees(named.in_unit("seconds"), judged) if end else bool(start)
        if not is_agreed:
            raise InputError("its duration is another than its other bounds give.")
    if not (start or end):
        return _durations_alone(named, judged, listing, may_cut=kind not in WHOLE_FILES)
    return _with_unit(named, judged, listing)


def _with_unit(named: Bounds, judged: list[tuple[Row, Length]], listing: Listing) -> Bounds:
    columns = " and ".join(bound.column for bound in (named.start, named.end or named.duration) if bound)
    stated = next((bound.unit for bound in (named.start, named.end) if bound and bound.unit), None)
    values = (row.get(bound.column) for row, _ in judged for bound in (named.start, named.end) if bound)
    is_whole = all(seconds_in(abs(float(value or 0)), columns).is_integer() for value in values if _is_number(value))
    is_speechbrain = bool(named.end and named.end.column == "stop" and is_whole)
    unlikely = None if is_whole else "samples"
    if is_speechbrain:
        unlikely = "milliseconds"
    units = [stated] if stated else [unit for unit in _UNITS if unit != unlikely]
    readings = {unit: named.in_unit(unit) for unit in units}
    spans = {
        unit: [(*bounds.of(row, at.rate_hz), at.seconds) for row, at in judged] for unit, bounds in readings.items()
    }

    for unit, found in spans.items():
        overhangs = any(start and start + seconds > length + ROUNDING_SECONDS for start, seconds, length in found)
        if overhangs and all(_is_near(*span[1:]) for span in found):
            listing.note(f"Each clip is as long as its {columns} say, so it is already cut, and is read whole.")
            return replace(readings[unit], cuts=False)
    fitting = [unit for unit, found in spans.items() if _fits(found, is_only_unit=len(units) == 1)]
    agreeing = [unit for unit in fitting if named.end and named.duration and _agrees(readings[unit], judged)]
    if agreeing:
        fitting = agreeing
    elif fitting and fitting[0] != "seconds" and named.end and _has_other_durations(readings[fitting[0]], judged):
        raise InputError(f"{columns} do not agree with the durations. Were they counted at another sample rate?")
    if is_speechbrain and "samples" in fitting:
        fitting = ["samples"]
    if not fitting and all(start < seconds for start, _, seconds in spans[units[0]]) and (stated or not is_whole):
        fitting = units[:1]  # their ends lie past those of the files, where they are cut
    if not (named.end or named.duration or stated):  # a start alone fits any unit that is small enough
        fitting = [unit for unit in fitting if unit == "seconds"]
    if not fitting:
        raise InputError(f"{columns} lie outside the audio, whatever they count. {_REMEDY}")
    is_plain = fitting[0] == "seconds" and all(seconds < LONG_SECONDS for _, seconds, _ in spans["seconds"])
    if not (is_plain or stated or len(agreeing) == 1 or fitting in (["seconds"], ["samples"])):
        could = " or ".join(fitting) if fitting[1:] else f"{fitting[0]}, or something else"
        raise InputError(f"{columns} may count {could}. End their names in _seconds, _samples or _ms.")
    listing.note(f"Segments are cut by {columns}, in {fitting[0]}.")
    return readings[fitting[0]]


def _durations_alone(named: Bounds, judged: list[tuple[Row, Length]], listing: Listing, *, may_cut: bool) -> Bounds:
    assert named.duration
    column = named.duration.column
    if not any(_is_number(row.get(column)) for row, _ in judged):
        return Bounds()
    for unit in _UNITS:
        reading = named.in_unit(unit)
        pairs = [(reading.of(row, length.rate_hz)[1], length.seconds) for row, length in judged]
        if all(_is_rounded(stated, seconds) for stated, seconds in pairs if stated):
            return replace(reading, cuts=False)
        are_cuts = all(SHORTEST_CUT_SECONDS < stated < seconds + SLACK_SECONDS for stated, seconds in pairs)
        if may_cut and unit == "seconds" and are_cuts:
            listing.note(f"The files are longer than their {column}, so each is cut to that.")
            return reading
    listing.note(f"The column {column} does not fit the files in any unit, so their own lengths are used.")
    return Bounds()


def _fits(spans: list[tuple[float, float, float]], *, is_only_unit: bool) -> bool:
    """Each is a start, a duration and the recording's length."""
    if not spans:
        return True
    inside = sum(start < length and start + seconds <= length + SLACK_SECONDS for start, seconds, length in spans)
    typical = median(seconds or SHORTEST_SECONDS for _, seconds, _ in spans)
    return 2 * inside > len(spans) and (is_only_unit or typical >= SHORTEST_SECONDS)


def _agrees(reading: Bounds, judged: list[tuple[Row, Length]]) -> bool:
    return all(
        _is_near(reading.of(row, length.rate_hz)[1], _seconds(row, reading.duration, length.rate_hz))
        for row, length in judged
    )


def _has_other_durations(reading: Bounds, judged: list[tuple[Row, Length]]) -> bool:
    """Tell whether the durations are other than those of the whole recordings, which SpeechBrain's tables may give."""
    stated = ((_seconds(row, reading.duration, length.rate_hz), length.seconds) for row, length in judged)
    return any(seconds and not _is_near(seconds, whole) for seconds, whole in stated)


def _is_rounded(stated: float, seconds: float) -> bool:
    return abs(stated - seconds) < (SLACK_SECONDS if stated.is_integer() else min(SLACK_SECONDS, seconds / 3))


def _is_near(seconds: float, other: float) -> bool:
    return abs(seconds - other) <= ROUNDING_SECONDS + ROUNDING_SHARE * other


def _holds_times(bound: Bound, rows: Sequence[Row]) -> bool:
    """Take a column for times, unless it holds only words or truth values, as a column `to` of languages does."""
    column = bound.column
    values = [value for row in rows if (value := row.get(column)) not in (None, "")]
    if bound.role == "unknown" and (not values or "date" in column):
        return False
    if column in ("from", "to"):
        return any(map(_is_number, values))
    return not values or column in ("offset", "duration") or any(re.search(r"\d", str(value)) for value in values)


def _is_number(value: object) -> bool:
    return bool(re.fullmatch(r"\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*", str(value)))


def _seconds(row: Row, bound: Bound | None, rate_hz: int) -> float:
    if bound is None:
        return 0.0
    value = seconds_in(row.get(bound.column), bound.column)
    if bound.unit == "seconds":
        return value
    return value / (rate_hz if bound.unit == "samples" else 1000)
