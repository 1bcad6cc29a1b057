"""Encoded clips to disk, in either layout."""

import io
import math
import tarfile
from collections.abc import Iterable
from itertools import islice
from pathlib import Path

from audiobench.corpus.catalog import Layout

SHARDS = 8


def write_clips(named: Iterable[tuple[str, bytes]], count: int, layout: Layout, folder: Path) -> None:
    """Write `count` pairs of file name and bytes as loose files, or as a few even shards."""
    folder.mkdir(exist_ok=True)
    if layout == "local":
        for name, encoded in named:
            (folder / name).write_bytes(encoded)
        return
    remaining, per_shard = iter(named), math.ceil(count / SHARDS)
    for number in range(math.ceil(count / per_shard)):
        with tarfile.open(folder / f"shard-{number:06d}.tar", "w", format=tarfile.USTAR_FORMAT) as archive:
            for name, encoded in islice(remaining, per_shard):
                info = tarfile.TarInfo(name)
                info.size = len(encoded)
                archive.addfile(info, io.BytesIO(encoded))
