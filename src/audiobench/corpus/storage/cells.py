"""Recordings in the cells of a Parquet or Arrow file."""

import io
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass
from typing import Any, BinaryIO, cast

from audiobench.corpus.storage import columnar, paths
from audiobench.corpus.storage.sources import Source, Transcribed
from audiobench.errors import InputError


@dataclass(unsafe_hash=True)
class Cell(Source):
    """Its `size_bytes` is the mean of its row group's, which is all that a footer tells."""

    row: int = 0  # in the file
    group: int = 0
    group_row: int = 0  # the group's first
    group_start: int = 0
    group_bytes: int = 0
    columns: tuple[str, str, str] = ("", "", "")  # of the audio; and of its path and its text, or empty
    extension: str = ""

    in_shard = True
    when_empty = "it holds no audio, and names no file that is there"

    @property
    def file_name(self) -> str:
        return f"row.{self.extension}"

    @property
    def location(self) -> str:
        return f"row {self.row} of {self.path}"

    @property
    def shard(self) -> object:
        return self.path, self.group

    @property
    def is_sequential(self) -> bool:
        return True

    def open(self) -> AbstractContextManager[BinaryIO]:
        return io.BytesIO(self.read())

    def read(self) -> bytes:
        with closing(cast(Any, self.read_many([self]))) as recordings:
            return cast(bytes, next(recordings).recording)

    @classmethod
    def read_many(cls, sources: Sequence["Cell"]) -> Iterator[Transcribed]:
        """Each run of a group's rows is one pass, which ends at its last row."""
        runs: list[list[Cell]] = []
        for cell in sources:
            if not runs or cell.group != runs[-1][-1].group or cell.row < runs[-1][-1].row:
                runs.append([])
            runs[-1].append(cell)
        first = sources[0]
        groups = [(run[0].group, run[0].group_start) for run in runs]
        tables_of_runs = columnar.read_groups(first.path, groups, [name for name in first.columns if name])
        for tables, run in zip(tables_of_runs, runs, strict=True):
            with closing(cast(Any, tables)):
                yield from _recordings(tables, run)

    @classmethod
    def stored_ranges(cls, sources: Sequence["Cell"]) -> Iterator[tuple[int, int]]:
        return iter(dict.fromkeys((cell.group_start, cell.group_bytes) for cell in sources))

    def _linked(self, written: str | None) -> bytes:
        """A row with no bytes may name a file."""
        places = [paths.join(paths.folder_of(self.path), written), written] if written else []
        found = paths.first_found(places)
        return paths.read_file(found[0]) if found else b""


def _recordings(tables: Iterator[Any], run: list[Cell]) -> Iterator[Transcribed]:
    start = end = run[0].group_row
    for cell in run:
        while cell.row >= end:
            if (table := next(tables, None)) is None:
                raise InputError(f"{cell.path} changed while it was being read: row {cell.row} is gone.")
            start = end
            end = end + len(table)
            arrays = {name: table[name].chunk(0) for name in cell.columns if name}
        values = {name: array[cell.row - start].as_py() for name, array in arrays.items()}
        stored, linked, said = map(values.get, cell.columns)
        yield Transcribed(cell._linked(linked) if stored is None else stored, as_text(said))


def as_text(value: object) -> str | None:
    """Read a cell as a transcript. A list of captions, or of words, is joined."""
    if isinstance(value, str):
        return value
    if isinstance(value, list):
        return " ".join(filter(None, map(as_text, value))) or None
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return None if value is None or isinstance(value, dict) else str(value)
