"""The one reader of tables: NeMo's manifests, Common Voice, audiofolders, WeNet, SpeechBrain, fairseq and any other."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import chain, islice

from audiobench.corpus import audio
from audiobench.corpus.catalog import BadClipError, Clip, segment_id
from audiobench.corpus.formats import columns, headless
from audiobench.corpus.formats.base import Listing
from audiobench.corpus.formats.bounds import IN_CELLS, NEMO, Bounds, Length, settle
from audiobench.corpus.formats.locate import Locator
from audiobench.corpus.formats.text import Numbered, Row, each, rows_of, seconds_in, text_of
from audiobench.corpus.storage import paths
from audiobench.corpus.storage.cells import Cell, as_text
from audiobench.corpus.storage.sources import ByteRange, Source
from audiobench.errors import InputError, passing_over, redact, unspaced

FIRST_ROWS = 1000  # among which the meaning of the bounds is settled
AUDIO_FOLDERS = ("clips", "audios", "wavs", "audio", "wav")  # beside a table, where its bare file names may lie
CLIP_DURATIONS = "clip_durations.tsv"
SIDES = {"A": 0, "B": 1}  # of a telephone call, in a column named channel
_PACKED = re.compile(r"(.+\.\w+):(\d+):(\d+)")  # fairseq's: bytes of a zip, or samples of a recording

Find = Callable[[str, Row], Source | None]  # a row's recording, by the path that it gives; None to pass over the row


def rows_in(table: str, listing: Listing) -> Numbered:
    """Give the rows of a text file."""
    return headless.rows_of(table, listing) or rows_of(table)


def name_of(first: Row, listing: Listing) -> str | None:
    """Name what a table with this first row is known as; None if it names no audio."""
    path = columns.path_column(first, listing.wanted.audio_column)
    if path in columns.NEMO_PATHS and "client_id" not in first:
        return NEMO
    if path and path.endswith("file_name"):
        return "audiofolder"
    if path and "client_id" in first:
        return "Common Voice"
    return path and "table"


def read_table(table: str, listing: Listing, rows: Numbered | None = None, find: Find | None = None) -> Iterator[Clip]:
    """A clip's id is its path as the table gives it, with its offset. `find` takes the place of looking for files."""
    rows = iter(rows_in(table, listing) if rows is None else rows)
    first = list(islice(rows, FIRST_ROWS))
    reader = _Reader(table, listing, [row for _, row in first], find)
    return filter(None, each(table, chain(first, rows), reader.clip_of))


@dataclass(frozen=True)
class _Columns:
    path: str
    texts: list[str]
    bounds: Bounds
    has_sides: bool


class _Reader:
    def __init__(self, table: str, listing: Listing, first: list[Row], find: Find | None) -> None:
        self._table = table
        self._listing = listing
        self._first = first
        self._is_in_files = find is None
        self._find: Find = find or (lambda written, _: self._files.find(written))
        self._known: dict[tuple[str, ...], _Columns] = {}  # rows of JSON need not all have the same keys
        self._kind = ""
        self._length_of_source = lru_cache(1024)(_length)
        folder = paths.folder_of(table)
        beside = [paths.join(folder, name) for name in AUDIO_FOLDERS]
        # Common Voice's come first, as its own tools have it.
        in_order = [beside[0], folder, *beside[1:]] if first and "path" in first[0] else [folder, *beside]
        self._files = Locator(*in_order, may_be_missing=listing.wanted.skip_bad, home=folder)
        self._texts = Locator(folder, may_be_missing=False)

    def clip_of(self, row: Row) -> Clip | None:
        keys = tuple(row)
        known = self._known.get(keys) or self._known.setdefault(keys, self._columns_of(row))
        written = _written(row, known.path)
        if row.get(columns.SKIP) and str(row[columns.SKIP]).lower() not in ("0", "0.0", "false", "nan"):
            self._listing.leave_out("row", f"marked {columns.SKIP}", [written])
            return None
        if ":" in written and self._is_in_files and (packed := _PACKED.fullmatch(written)):
            return self._packed(packed)._replace(text=self._text(row, known))
        if (source := self._find(written, row)) is None:
            return None
        length = self._length_of_source(source) if known.bounds.counts_samples else None
        name = redact(unspaced(written)) if "://" in written else written
        try:
            offset, seconds = known.bounds.of(row, length.rate_hz if length else 1)  # with no length it is a bad clip
        except InputError as error:
            if not self._is_in_files:
                raise
            return self._listing.bad_entry(self._table, name, error)
        text = self._text(row, known)
        channel = SIDES.get(row["channel"]) if known.has_sides else None
        if channel is not None:
            name = f"{name}-{row['channel']}"
        if known.bounds.cuts and (offset or seconds):
            return Clip(segment_id(name, offset), source, offset, seconds or None, seconds, channel, text)
        return Clip(name, source, seconds=seconds or self._durations.get(written, 0.0), channel=channel, text=text)

    @cached_property
    def _durations(self) -> dict[str, float]:
        """Common Voice keeps its clips' lengths in a table of their own, which spares opening each."""
        file = paths.join(paths.folder_of(self._table), CLIP_DURATIONS)
        if not (self._kind == "Common Voice" and self._listing.wanted.durations and paths.is_there(file)):
            return {}
        self._listing.use(file)
        return dict(each(file, rows_of(file), _clip_and_seconds))

    def _text(self, row: Row, known: _Columns) -> str | None:
        """Give the first transcript that is not empty."""
        text = None
        for column in known.texts:
            if column == columns.TEXT_FILE and row[column]:
                return text_of(self._texts.find(str(row[column])).path)
            if row[column] is not None and (text := as_text(row[column])):
                break
        return text

    def _columns_of(self, row: Row) -> _Columns:
        wanted = self._listing.wanted
        is_first = not self._known
        path = columns.path_column(row, wanted.audio_column)
        if isinstance(row.get(""), Cell):
            self._kind = IN_CELLS
        self._kind = self._kind or name_of(row, self._listing) or ""
        if path is None or (self._kind == NEMO and path not in columns.NEMO_PATHS):
            usual = next((known.path for known in self._known.values()), "a column such as audio_filepath")
            raise InputError(f"{usual} must be a path. The row's keys are: {columns.listed(row)}.")
        lacks_text = wanted.text_column and wanted.text_column.strip().lower() not in row and not is_first
        texts = [] if lacks_text else columns.text_columns(row, wanted.text_column)
        alike = [other for other in self._first if other.keys() == row.keys()] or [row]
        bounds = settle(alike, lambda row: self._length(row, path), self._listing, self._kind)
        length = self._length(row, path) if str(row.get("channel")) in SIDES else None
        has_sides = bool(length and length.channels == len(SIDES))
        for column in ("channel", "channel_selector"):
            if column in row and not has_sides:
                self._listing.note(f"The column {column} is not used: all of a file's channels are mixed.")
        return _Columns(path, texts, bounds, has_sides)

    def _length(self, row: Row, path: str) -> Length | None:
        with passing_over(InputError):  # which is raised again at that row's turn
            source = self._find(_written(row, path), row)
            return self._length_of_source(source) if source else None
        return None

    def _packed(self, packed: re.Match[str]) -> Clip:
        source = self._files.find(packed[1])
        start = int(packed[2])
        size = int(packed[3])
        if packed[1].lower().endswith(".zip"):
            return Clip(redact(packed[0]), ByteRange(source.path, size, f"the audio at byte {start}", start))
        length = self._length_of_source(source)
        rate_hz = length.rate_hz if length else 1
        seconds = (size + 0.5) / rate_hz
        return Clip(redact(packed[0]), source, start and (start + 0.5) / rate_hz, seconds, seconds)


def _clip_and_seconds(row: Row) -> tuple[str, float]:
    return row.get("clip", ""), seconds_in(row.get("duration[ms]"), "duration[ms]") / 1e3


def _written(row: Row, column: str) -> str:
    written = row[column]
    if not isinstance(written, str) or not written.strip():
        raise InputError(f"{column} must be a path.")
    return written


def _length(source: Source) -> Length | None:
    try:
        header = audio.header(Clip("", source, duration_seconds=1), None)
        frames = header.recording_frames or audio.header(Clip("", source), None).frames
    except BadClipError:
        return None
    return Length(frames / header.rate_hz, header.rate_hz, header.channels)


def first_row(rows: Iterable[tuple[object, Row]]) -> Row:
    return next((row for _, row in rows), {})
