"""Parquet and Arrow files, a row group at a time. Arrow's record batches are called row groups too.

A field of a struct is a column of its own, named as in `audio.bytes`.
"""

import io
import json
import mmap
import os
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any, BinaryIO, Literal, NamedTuple

from audiobench.corpus.storage import paths, remote
from audiobench.errors import InputError

Kind = Literal["parquet", "arrow"]

KINDS: dict[str, Kind] = {"parquet": "parquet", "pq": "parquet", "arrow": "arrow", "feather": "arrow"}
DECODED_ROWS = 8  # of audio at a time, so that a group is never all in memory as an array
LOCAL_BUFFER_BYTES = 2**16
MAX_HEADER_BYTES = 2**26  # of one Arrow message
MAX_ROWS = 2 * 10**7  # of a file
MAX_GROUP_BYTES = 16 * 10**9  # of a row group, uncompressed
_RECORD_BATCH = 3  # the number of that kind of Arrow message


class Group(NamedTuple):
    rows: int
    start: int  # where it is stored
    size: int
    column_bytes: dict[str, int]  # as stored; empty for Arrow
    nulls: dict[str, int]  # of those columns for which the footer says
    unpacked_size: int


class Footer(NamedTuple):
    """What a file says of itself, without its rows."""

    tops: list[str]  # its columns, before structs are taken apart
    types: dict[str, Any]  # each column's
    features: dict[str, str]  # what the datasets library calls each top column, such as Audio or Image
    groups: list[Group]
    examples: dict[str, str]  # a value of some text columns


def kind_of(path: str) -> Kind | None:
    return KINDS.get(paths.name_of(path).lower().rpartition(".")[2])


def footer_of(path: str) -> Footer:
    """Read a file's footer. An Arrow stream has none, so its groups' headers are read, and their bodies skipped."""
    _parquet_metadata.cache_clear()  # the file may have changed
    with _opened(path) as file:
        if kind_of(path) == "parquet":
            footer = _parquet_footer(file)
        else:
            groups = list(_arrow_groups(file))
            footer = _footer(_arrow_reader(file).schema, groups, {})
    if (rows := sum(group.rows for group in footer.groups)) > MAX_ROWS:
        raise InputError(f"{path} has {rows:,} rows, and the limit for one file is {MAX_ROWS:,}. Split it.")
    if (size := max((group.unpacked_size for group in footer.groups), default=0)) > MAX_GROUP_BYTES:
        raise InputError(
            f"{path} has a row group of {size / 1e9:.1f} GB, and the limit is {MAX_GROUP_BYTES / 1e9:.0f} GB. "
            "Write it with fewer rows to a group."
        )
    return footer


def read_groups(
    path: str, groups: Sequence[tuple[int, int]], columns: Sequence[str], rows: int = DECODED_ROWS
) -> Iterator[Iterator[Any]]:
    """Read each group, given as its number and start, in tables of `columns`, `rows` at a time."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    def from_parquet(parquet: Any, number: int, start: int) -> Iterator[Any]:
        with _blaming(path):
            if number >= parquet.num_row_groups or _stored_range(parquet.metadata.row_group(number))[0] != start:
                raise InputError(f"{path} changed while it was being read: its row groups are not where they were.")
            pa.default_memory_pool().release_unused()  # the last group's pages, which it would keep beside these
            # pyarrow's own threads would take cores from the other workers, and be counted as none's.
            for batch in parquet.iter_batches(rows, [number], list(columns), use_threads=False):
                yield pa.Table.from_batches([batch]).flatten()

    def from_arrow(start: int) -> Iterator[Any]:
        with _blaming(path), paths.open_file(path, 0) as stored:
            # A local file is mapped, as the datasets library does.
            mapped = None if paths.is_remote(path) else mmap.mmap(stored.fileno(), 0, access=mmap.ACCESS_READ)
            file = stored if mapped is None else pa.BufferReader(mapped)
            reader = _arrow_reader(file)
            if "dictionary<" in str(reader.schema):  # the dictionaries come with the first batch
                reader.read_next_batch()
            file.seek(start)
            table = pa.Table.from_batches([reader.read_next_batch()]).flatten().select(columns)
            table.validate(full=True)  # Arrow trusts its offsets
            for at in range(0, len(table), rows):
                yield table.slice(at, rows)
                if mapped is not None:  # or the pages that were read would count as this worker's memory
                    mapped.madvise(mmap.MADV_DONTNEED)

    if kind_of(path) == "arrow":
        yield from (from_arrow(start) for _, start in groups)
        return
    with _opened(path) as file:
        buffer_bytes = remote.SHARD_BLOCK_BYTES if paths.is_remote(path) else LOCAL_BUFFER_BYTES
        options = {"buffer_size": buffer_bytes, "pre_buffer": False, "page_checksum_verification": True}
        parquet = pq.ParquetFile(file, metadata=_parquet_metadata(path, file.seek(0, io.SEEK_END)), **options)
        yield from (from_parquet(parquet, *group) for group in groups)


@contextmanager
def _opened(path: str) -> Iterator[BinaryIO]:
    """Do not read ahead, which would fetch other columns. pyarrow reads a file of its own without the GIL."""
    import pyarrow as pa

    with _blaming(path), paths.open_file(path, 0) if paths.is_remote(path) else pa.OSFile(os.fsencode(path)) as file:
        yield file


@contextmanager
def _blaming(path: str) -> Iterator[None]:
    """Damage to a file is never skipped, since it may hide any number of clips."""
    import pyarrow as pa

    try:
        yield
    except InputError:
        raise
    except (pa.ArrowException, OSError, struct.error, EOFError, StopIteration, KeyError) as error:
        if isinstance(error, OSError) and error.errno:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from None
        if paths.read_head(path, 64).startswith(b"version https://git-lfs"):
            raise InputError(f"{path} is a Git LFS pointer, and not the data. Run git lfs pull.") from None
        kind = str(kind_of(path)).title()
        cause = " ".join(str(error).split())[:200].rstrip(".")
        raise InputError(f"{path} is not a whole {kind} file: {cause}. Copy or write it again.") from None


@lru_cache(256)
def _parquet_metadata(path: str, size: int) -> Any:
    """An epoch comes back to a file for each of its groups."""
    import pyarrow.parquet as pq

    with paths.open_file(path, 0) as file:
        return pq.read_metadata(file)


def _parquet_footer(file: BinaryIO) -> Footer:
    import pyarrow.parquet as pq

    parquet = pq.ParquetFile(file, pre_buffer=False)
    groups = []
    examples = dict[str, str]()
    for group in map(parquet.metadata.row_group, range(parquet.num_row_groups)):
        chunks = {chunk.path_in_schema: chunk for chunk in map(group.column, range(group.num_columns))}
        sizes = {name: chunk.total_compressed_size for name, chunk in chunks.items()}
        facts = {name: chunk.statistics for name, chunk in chunks.items() if chunk.is_stats_set}
        nulls = {name: column.null_count for name, column in facts.items() if column.has_null_count}
        groups.append(Group(group.num_rows, *_stored_range(group), sizes, nulls, group.total_byte_size))
        named = ((name, column) for name, column in facts.items() if column.has_min_max and name.endswith("path"))
        examples = examples or {name: str(column.min) for name, column in named}
    return _footer(parquet.schema_arrow, groups, examples)


def _stored_range(group: Any) -> tuple[int, int]:
    chunks = list(map(group.column, range(group.num_columns)))
    start = min(chunk.dictionary_page_offset or chunk.data_page_offset for chunk in chunks)
    return start, sum(chunk.total_compressed_size for chunk in chunks)


def _footer(schema: Any, groups: list[Group], examples: dict[str, str]) -> Footer:
    features: dict[str, str] = {}
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        told = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        features = {name: str(feature.get("_type")) for name, feature in told.items() if isinstance(feature, dict)}
    types = {field.name: field.type for top in schema for field in top.flatten()}
    return Footer(schema.names, types, features, groups, examples)


def _arrow_start(file: BinaryIO) -> int:
    """A file, as against a stream, starts with a name and some padding."""
    file.seek(0)
    head = bytes(file.read(128))
    return len(head) - len(head[6:].lstrip(b"\0")) if head.startswith(b"ARROW1") else 0


def _arrow_reader(file: BinaryIO) -> Any:
    import pyarrow as pa

    file.seek(_arrow_start(file))
    return pa.ipc.open_stream(file, options=pa.ipc.IpcReadOptions(use_threads=False))


def _arrow_groups(file: BinaryIO) -> Iterator[Group]:
    """pyarrow cannot skip a message's body, so the two fields that this takes are read from its FlatBuffer."""
    at = _arrow_start(file)
    end = file.seek(0, io.SEEK_END)
    while at < end:
        file.seek(at)
        mark, size = struct.unpack("<iI", file.read(8))
        if mark != -1 or size > MAX_HEADER_BYTES:
            raise EOFError(f"no message starts at byte {at}")
        if not size:
            return
        header = file.read(size)
        message = struct.unpack_from("<I", header)[0]
        kind, _ = _field(header, message, 1, "B")
        offset, place = _field(header, message, 2, "I")
        body, _ = _field(header, message, 3, "Q")
        if at + 8 + size + body > end:
            raise EOFError("it is cut short")
        if kind == _RECORD_BATCH:
            yield Group(_field(header, place + offset, 0, "Q")[0], at, 8 + size + body, {}, {}, body)
        at += 8 + size + body


def _field(buffer: bytes, table: int, number: int, code: str) -> tuple[int, int]:
    """Give the value of a FlatBuffer table's field, which is zero if it is left out; and its place."""
    fields = table - struct.unpack_from("<i", buffer, table)[0]
    is_listed = 4 + 2 * number < struct.unpack_from("<H", buffer, fields)[0]
    offset = struct.unpack_from("<H", buffer, fields + 4 + 2 * number)[0] if is_listed else 0
    return struct.unpack_from(f"<{code}", buffer, table + offset)[0] if offset else 0, table + offset
