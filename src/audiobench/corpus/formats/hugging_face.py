"""Parquet and Arrow files with an audio column: alone, as on the Hub, or as `datasets` saves and caches them."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, groupby

from audiobench.corpus.catalog import AUDIO_FORMATS, Clip, format_of
from audiobench.corpus.formats import columns
from audiobench.corpus.formats.base import Found, Listing, Wanted
from audiobench.corpus.formats.tables import read_table
from audiobench.corpus.formats.tarred import some
from audiobench.corpus.formats.text import Numbered, Row
from audiobench.corpus.storage import columnar, paths
from audiobench.corpus.storage.cells import Cell
from audiobench.corpus.storage.columnar import Footer
from audiobench.errors import InputError, passing_over, redact

LISTED_ROWS = 4096  # at a time, of columns other than the audio
SMALL_ROW_BYTES = 2048  # rows this small may hold paths in place of audio
_BYTES_NAMES = {*AUDIO_FORMATS, "audio", "audio_bytes", "audio_data", "speech", "bytes"}
_NUMBERED = re.compile(r"(.*)-(\d{5})-of-(\d{5})\b.*")
_SPLIT = re.compile(r"(?<![a-z])(train|test|validation|valid|dev|eval)(?![a-z])")


@dataclass(frozen=True)
class _File:
    path: str
    footer: Footer
    name: str  # of the audio's column, as the user knows it
    audio: str  # the column of its bytes; empty if it has none
    link: str  # the column of its path, if any
    text: str
    is_linked: bool  # no row holds audio


def holds_audio(path: str, wanted: Wanted) -> bool:
    """Tell whether the audio is inside it."""
    found = _describe(path, Listing(wanted))
    return bool(found and found.audio and not found.is_linked)


def is_surely_speech(path: str, wanted: Wanted) -> bool:
    """Judge a file that lies among audio files or tars, and may only be some table about them."""
    with passing_over(InputError):
        if found := _describe(path, Listing(wanted)):
            is_told = bool(wanted.audio_column) or f"{found.name}.bytes" in found.footer.types
            return is_told or (found.name.lower() in _BYTES_NAMES if found.audio else bool(found.text))
    return False


def read_files(files: Sequence[str], root: str, listing: Listing, *, are_named: bool) -> Found | None:
    """Give None if none of them has an audio column. A clip's id is its file's path below `root`, with its row."""
    files = _data_files(files, root, listing, are_named=are_named)
    chosen = some(files, listing.wanted)
    with ThreadPoolExecutor(paths.THREADS) as pool:
        footers = dict(zip(chosen, pool.map(columnar.footer_of, chosen), strict=True))
        empty = [file for file, footer in footers.items() if not any(group.rows for group in footer.groups)]
        filled = [file for file in chosen if file not in empty]
        described = list(pool.map(lambda file: _describe(file, listing, footers[file]), filled))
    listing.leave_out("list", "it has no rows", empty)
    without = [file for file, found in zip(filled, described, strict=True) if not found]
    if without and are_named:
        raise no_audio_column(without[0])
    listing.leave_out("list", "it has no audio column", without)
    if not (found := list(filter(None, described))):
        return None
    kind = columnar.kind_of(found[0].path)
    assert kind
    if other := next((file for file in found if columnar.kind_of(file.path) != kind), None):
        raise InputError(f"{found[0].path} and {other.path} may hold the same clips. Point data.path at one kind.")
    for name, text in ((file.name, file.text) for file in found):
        said = f"the transcripts in {text}" if text else "there are no transcripts (data.text_column)"
        listing.note(f"The audio is in the column {name}, and {said}.")
    if all(file.is_linked for file in found):
        tables = [file for file in files if file not in without + empty]
        listing.use(*tables)
        return Found(
            kind.title(), chain.from_iterable(read_table(table, listing, rows_of(table, listing)) for table in tables)
        )
    if other := next((file for file in found if not file.audio), None):
        raise InputError(f"{other.path} only names its audio, and other files here hold theirs. Time them apart.")
    groups = sum(len(file.footer.groups) for file in found)
    return Found(kind.title(), _clips(found, root, listing), kind, groups * (len(files) - len(chosen)) // len(chosen))


def no_audio_column(path: str) -> InputError:
    found = columns.listed(columnar.footer_of(path).tops)
    return InputError(
        f"{path} has no column of audio or of its paths. Name one with data.audio_column. Found: {found}."
    )


def rows_of(path: str, listing: Listing) -> Numbered:
    """Give the rows of a file whose rows name their audio."""
    if (found := _describe(path, listing)) is None:
        raise no_audio_column(path)
    for number, row in enumerate(_small_columns(found, listing)):
        yield f"row {number}", row


def _small_columns(file: _File, listing: Listing) -> Iterator[Row]:
    """Read the small columns, under names that the table reader knows.

    The audio's path stands under that of its column.
    """
    wanted = listing.wanted
    names = {name: name.lower() for name in _marks(file, wanted, with_durations=True)}
    names |= {file.text: file.text.lower()} if file.text else {}
    names |= {file.link: _path_key(wanted)} if file.link else {}
    groups = [(number, group.start) for number, group in enumerate(file.footer.groups)]
    for tables in columnar.read_groups(file.path, groups, list(names), LISTED_ROWS):
        for table in tables:
            yield from table.select(list(names)).rename_columns(list(names.values())).to_pylist()


def _path_key(wanted: Wanted) -> str:
    return (wanted.audio_column or "audio").strip().lower()


def _marks(file: _File, wanted: Wanted, *, with_durations: bool) -> list[str]:
    """Name the columns that say which part of the audio a row stands for, if any."""
    flat = {name.lower(): name for name, kind in file.footer.types.items() if not kind.num_fields and "." not in name}
    bounds = columns.bounds_among(flat, wanted.ignore_columns)
    names = [bound.column for bound in bounds if with_durations or bound.role != "duration"]
    return [flat[name] for name in (*names, columns.SKIP) if name in flat]


def _clips(files: list[_File], root: str, listing: Listing) -> Iterator[Clip]:
    """List the clips from the footers alone, unless some columns say more of which clips there are."""
    wanted = listing.wanted
    for are_marked, alike in groupby(files, lambda file: bool(_marks(file, wanted, with_durations=wanted.durations))):
        if not are_marked:
            yield from (Clip(name, cell) for file in alike for name, cell in _cells(file, root))
            continue
        marked = list(alike)
        rows = (
            (cell.location, row | {_path_key(wanted): name, "": cell})
            for file in marked
            for (name, cell), row in zip(_cells(file, root), _small_columns(file, listing), strict=True)
        )
        yield from read_table(root, listing, rows, lambda _, row: row[""])


def _cells(file: _File, root: str) -> Iterator[tuple[str, Cell]]:
    name = paths.readable(redact(file.path).removeprefix(redact(root)).lstrip("/"))
    first = 0
    extension = format_of(file.footer.examples.get(file.link, ""))
    shared = ((file.audio, file.link, file.text), extension if extension in AUDIO_FORMATS else "audio")
    for number, group in enumerate(file.footer.groups):
        size_bytes = group.column_bytes.get(file.audio, group.size) // max(1, group.rows)
        for row in range(first, first + group.rows):
            yield f"{name}#{row}", Cell(file.path, size_bytes, row, number, first, group.start, group.size, *shared)
        first += group.rows


def _describe(path: str, listing: Listing, footer: Footer | None = None) -> _File | None:
    footer = footer or columnar.footer_of(path)
    wanted = listing.wanted
    by_lower = {name.lower(): name for name in footer.types}
    try:
        if (name := _audio_column(footer, listing)) is None:
            return None
        texts = columns.text_columns(by_lower, wanted.text_column)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    audio = next((column for column in (f"{name}.bytes", name) if column in footer.types), "")
    link = f"{name}.path" if f"{name}.path" in footer.types else ""
    if audio and not _is_binary(footer.types[audio]):
        link = link or audio
        audio = ""
    is_linked = not audio or bool(link and _is_all_null(path, footer, audio))
    usable = (by_lower[column] for column in texts if is_linked or column != columns.TEXT_FILE)
    text = next((column for column in usable if wanted.text_column or "struct<" not in str(footer.types[column])), "")
    return _File(path, footer, name, audio, link, text, is_linked)


def _likeliest_audio(footer: Footer, tops: dict[str, str], listing: Listing) -> str | None:
    """Choose a column, given their names by those in lower case. One that holds audio comes before one of paths."""
    types = footer.types
    stored = [name for name in tops.values() if _is_binary(types.get(f"{name}.bytes", types.get(name)))]
    stored = [name for name in stored if footer.features.get(name) not in ("Image", "Pdf")]
    stored = [name for name in stored if footer.features.get(name) == "Audio"] or stored
    # Bare bytes of another name, beside a column of paths, are more likely a checksum.
    likely = [name for name in stored if f"{name}.bytes" in types or name.lower() in _BYTES_NAMES]
    if likely or columns.path_column(tops):
        stored = likely
    if not stored:
        return tops.get(columns.path_column(tops) or "")
    usual = [name for name in stored if name.lower() in ("audio", "wav")]
    if len(stored) > 1 and not usual:
        raise InputError(f"the columns {' and '.join(stored)} may each be the audio. Choose with data.audio_column.")
    chosen = (usual or stored)[0]
    for other in stored:
        if other != chosen:
            listing.note(f"The column {other} is not read. To time that one, set data.audio_column={other}.")
    return chosen


def _audio_column(footer: Footer, listing: Listing) -> str | None:
    types = footer.types
    tops = {name.lower(): name for name in footer.tops}
    chosen = listing.wanted.audio_column
    name = (
        tops[columns.require(chosen, tops, "data.audio_column")] if chosen else _likeliest_audio(footer, tops, listing)
    )
    if not name:
        return None
    kinds = [str(types[column]) for column in (name, f"{name}.bytes", f"{name}.path") if column in types]
    is_file = any(re.match(r"(large_|dictionary<values=)?(binary|string)", kind) for kind in kinds)
    if f"{name}.array" in types or not is_file:
        raise InputError(
            f"the column {name} holds decoded samples, a list or something else, and not an audio file or its path. "
            "Cast it to datasets.Audio, and save it again."
        )
    return name


def _is_binary(kind: object) -> bool:
    return str(kind) in ("binary", "large_binary", "binary_view")


def _is_all_null(path: str, footer: Footer, column: str) -> bool:
    if all(column in group.nulls for group in footer.groups):
        return all(group.nulls[column] == group.rows for group in footer.groups) and bool(footer.groups)
    if any(group.column_bytes.get(column, group.size) > SMALL_ROW_BYTES * (group.rows + 8) for group in footer.groups):
        return False
    groups = columnar.read_groups(path, [(at, group.start) for at, group in enumerate(footer.groups)], [column])
    return all(table[column].null_count == len(table) for tables in groups for table in tables)


def _data_files(files: Sequence[str], root: str, listing: Listing, *, are_named: bool) -> list[str]:
    """List those that make up the set."""
    kept: list[str] = []
    for home, group in groupby(sorted(files, key=paths.folder_of), paths.folder_of):
        here = list(group)
        own = _saved_files(home, listing) if columnar.kind_of(here[0]) == "arrow" and not are_named else None
        own = own or [file for file in here if not re.match(r"(cache-.*|indices)\.arrow$", paths.name_of(file))] or here
        listing.leave_out(
            "other file", "it is a result that datasets cached beside the set", sorted(set(here) - set(own))
        )
        kept += own
    copies: dict[str, str] = {}
    for file in kept:  # the library's and the Hub's caches keep each revision in a folder named by its hash
        place = re.sub(r"/[0-9a-f]{16,64}(?=/)", "/", file.removeprefix(root))
        if (other := copies.setdefault(place, file)) != file:
            raise InputError(f"{other} and {file} are two revisions of one file. Point data.path at one's folder.")
    numbered = filter(None, map(_NUMBERED.fullmatch, kept))
    for (stem, total), present in Counter((match[1], int(match[3])) for match in numbered).items():
        if present < total:
            listing.note(f"Only {present:,} of the {total:,} files of {paths.name_of(stem)} are there.")
    splits = sorted({found[1] for file in kept if (found := _SPLIT.search(file.removeprefix(root).lower()))})
    if len(splits) > 1:
        listing.note(f"The splits {' and '.join(splits)} are read together. For one, point data.path at its files.")
    return kept


def _saved_files(home: str, listing: Listing) -> list[str] | None:
    """List those that `save_to_disk` lists."""
    state = paths.join(home, "state.json")
    if not paths.is_there(state):
        return None
    with suppress(LookupError, TypeError, json.JSONDecodeError, UnicodeError):  # another program's file of that name
        files = [paths.join(home, entry["filename"]) for entry in json.loads(paths.read_file(state))["_data_files"]]
        if gone := next((file for file, size in zip(files, paths.sizes_of(files), strict=True) if size is None), None):
            raise InputError(f"{state} lists {paths.name_of(gone)}, which is not there. Copy the whole set.")
        listing.use(state)
        return files
    return None
