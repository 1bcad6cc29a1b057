"""Whether time and memory grow no faster than the input: a usual size, against ten times that."""

import resource
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

import audiobench
from benchmarks.fresh import in_fresh_processes
from benchmarks.scale import brief_wav, write_manifest, write_shard

FACTOR, MOST_RATIO = 10, 11  # with a tenth for noise
SHARD_CLIPS, GROUP_ROWS = 100, 50
SCRIPT = """
import sys, torch
weight = torch.zeros(1, requires_grad=True)
for batch in torch.utils.data.DataLoader(range(int(sys.argv[1]))):
    (weight * batch).sum().backward()
"""


def shards(folder: Path, count: int) -> Path:
    write_shard(folder / "0.tar", SHARD_CLIPS)
    for number in range(1, count):
        (folder / f"{number}.tar").hardlink_to(folder / "0.tar")
    return folder


def row_groups(folder: Path, count: int) -> Path:
    table = pa.table({"audio": [{"bytes": brief_wav(), "path": "a.wav"}] * GROUP_ROWS})
    with pq.ParquetWriter(folder / "a.parquet", table.schema) as writer:
        for _ in range(count):
            writer.write_table(table)
    return folder


# name: what writes so many, and the usual number
CORPORA: dict[str, tuple[Callable[[Path, int], Path], int]] = {
    "Clips": (write_manifest, 10_000),
    "Shards": (shards, 100),
    "Row groups": (row_groups, 200),
}


def epoch(path: Path) -> tuple[float, float]:
    """The seconds of listing it and reading a whole epoch, and this process's peak MB."""
    start, words = time.perf_counter(), ["device=cpu", "backend=torch_fast", "pipeline=waveform", "loader.workers=0"]
    with audiobench.build_loader(f"data.path={path}", *words) as loader:
        assert sum(1 for _ in loader)
    return time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3


def watched(folder: Path, steps: int) -> tuple[float, float]:
    """The same, of a whole passive profile."""
    (folder / "train.py").write_text(SCRIPT)
    start, words = time.perf_counter(), ["profile", "profile.replay=false", "train.py", str(steps)]
    subprocess.run([sys.executable, "-m", "audiobench", *words], cwd=folder, check=True, capture_output=True)
    return time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e3


def main() -> dict[str, Any]:
    print("| Input | Usual | Seconds | At ten times | MB | At ten times |\n" + "| --- " * 6 + "|")
    found = {}
    for name, (write, usual) in [*CORPORA.items(), ("Steps of a passive profile", (None, 20_000))]:
        figures: list[tuple[float, float]] = []
        for count in (usual, FACTOR * usual):
            with TemporaryDirectory() as scratch:
                case = (write(Path(scratch), count),) if write else (Path(scratch), count)
                figures += in_fresh_processes(epoch if write else watched, [case], 1)
        (seconds, megabytes), (more_seconds, more_megabytes) = found[name] = figures
        print(
            f"| {name} | {usual:,} | {seconds:.1f} | {more_seconds:.1f} | {megabytes:.0f} | {more_megabytes:.0f} |",
            flush=True,
        )
    return found | {
        "met": all(large <= MOST_RATIO * small for one in found.values() for small, large in zip(*one, strict=True))
    }
