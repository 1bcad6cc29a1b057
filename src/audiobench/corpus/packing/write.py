"""Encoded clips to disk, in any layout."""

import io
import math
import tarfile
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

from audiobench.corpus.catalog import Layout

SHARDS = 8
GROUP_ROWS = 100  # as the datasets library writes audio


def write_clips(
    named: Iterable[tuple[str, bytes]], count: int, layout: Layout, folder: Path, group_rows: int = GROUP_ROWS
) -> None:
    """Write `count` pairs of file name and bytes as loose files, as a few even shards, or as row groups."""
    folder.mkdir(exist_ok=True)
    if layout == "local":
        for name, encoded in named:
            (folder / name).write_bytes(encoded)
        return
    if layout != "tarred":
        _write_groups(iter(named), min(group_rows, math.ceil(count / SHARDS)), folder / f"sample.{layout}")
        return
    remaining = iter(named)
    per_shard = math.ceil(count / SHARDS)
    for number in range(math.ceil(count / per_shard)):
        with tarfile.open(folder / f"shard-{number:06d}.tar", "w", format=tarfile.USTAR_FORMAT) as archive:
            for name, encoded in islice(remaining, per_shard):
                add_member(archive, name, encoded)


def _write_groups(named: Iterator[tuple[str, bytes]], rows: int, file: Path) -> None:
    """Write them as the datasets library does: the audio is not compressed again."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    schema = pa.schema({"audio": pa.struct({"bytes": pa.large_binary(), "path": pa.string()})})
    plainly = {"compression": "none", "use_dictionary": False}
    is_parquet = file.suffix == ".parquet"
    with pq.ParquetWriter(file, schema, **plainly) if is_parquet else pa.ipc.new_stream(str(file), schema) as writer:
        while group := [{"bytes": encoded, "path": name} for name, encoded in islice(named, rows)]:
            writer.write_table(pa.table({"audio": group}, schema))


def add_member(archive: tarfile.TarFile, name: str, data: bytes) -> int:
    """Add a member with no owner or time, so that equal clips give equal tars. Return its data's offset."""
    info = tarfile.TarInfo(name)
    info.size = len(data)
    archive.addfile(info, io.BytesIO(data))
    return archive.offset - math.ceil(len(data) / tarfile.BLOCKSIZE) * tarfile.BLOCKSIZE
