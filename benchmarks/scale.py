"""The start-up time and memory of a million-row manifest, and of a timed run on 2,000 shards."""

import io
import json
import os
import subprocess
import sys
import tarfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from multiprocessing import get_context, set_start_method
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import psutil
import soundfile

import audiobench
from audiobench.corpus.packing.write import add_member
from audiobench.report.results import Result

ROWS, SHARDS = 1_000_000, 2000
WORKER_BATCHES = 1000
WORDS = "the quick brown fox jumps over the lazy dog and then runs off into the forest before anyone has seen it go"


def write_manifest(folder: Path, rows: int) -> Path:
    """Each row has a path of its own, through links, and a transcript of a usual length."""
    if not (folder / "audio").exists():
        (folder / "audio").mkdir()
        for number in range(1000):
            soundfile.write(folder / f"audio/utterance-{number:04d}.wav", np.zeros(1600), 16_000)
            (folder / f"speaker-{number:04d}").symlink_to("audio")
    with (manifest := folder / f"{rows}.json").open("w") as file:
        for number in range(rows):
            name = f"speaker-{number // 1000:04d}/utterance-{number % 1000:04d}.wav"
            file.write(json.dumps({"audio_filepath": name, "duration": 0.1, "text": WORDS}) + "\n")
    return manifest


def first_batch(manifest: Path, backend: str) -> tuple[float, float, float]:
    """Seconds to it; the peak MB of this process; and the MB that a worker has to itself after many more batches."""
    import resource

    import torch  # noqa: F401 - importing it is no part of the time

    set_start_method("fork", force=True)
    start = time.perf_counter()
    words = [f"backend={backend}", f"data.path={manifest}", "device=cpu", "loader.workers=2", "pipeline=waveform"]
    with audiobench.build_loader(*words) as loader:
        next(batches := iter(loader))
        seconds = time.perf_counter() - start
        for _ in islice(batches, WORKER_BATCHES):
            pass
        own = [worker.memory_full_info().uss for worker in psutil.Process().children()]
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3, max(own, default=0) / 1e6


def brief_wav() -> bytes:
    soundfile.write(encoded := io.BytesIO(), np.zeros(160), 16_000, format="WAV")
    return encoded.getvalue()


def write_shard(path: Path, clips: int) -> None:
    with tarfile.open(path, "w") as archive:
        for number in range(clips):
            add_member(archive, f"{number}.wav", brief_wav())


def timed_run(folder: Path) -> tuple[float, int]:
    """Seconds until it is measuring, and the shards that it looked into."""
    write_shard(folder / "0.tar", 1000)
    for number in range(1, SHARDS):
        os.link(folder / "0.tar", folder / f"{number}.tar")
    words = [
        f"data.path={folder}/*.tar",
        "device=cpu",
        "model=emulated",
        "measure.seconds=1",
        f"output_dir={folder}/out",
    ]
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, "-m", "audiobench", *words], stdout=-1, stderr=-1, text=True) as run:
        assert run.stderr
        next(line for line in run.stderr if line.startswith("Measuring"))
        seconds = time.perf_counter() - start
        run.communicate()
    result = audiobench.load_result(folder / "out")
    assert isinstance(result, Result) and result.setup
    return seconds, result.setup.corpus.shards


def main() -> dict[str, Any]:
    print("| Backend | First batch | More memory at its peak | More in each worker |\n" + "| --- " * 4 + "|")
    rows: list[dict[str, Any]] = []
    with TemporaryDirectory() as scratch:
        manifests = [write_manifest(Path(scratch), count) for count in (20 * WORKER_BATCHES, ROWS)]
        for backend in ("torch", "dali"):
            figures = []
            for manifest in manifests:
                with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as fresh:
                    figures.append(fresh.submit(first_batch, manifest, backend).result())
            (_, *small), (seconds, *large) = figures
            peak, worker = (ours - theirs for ours, theirs in zip(large, small, strict=True))
            rows.append({"backend": backend, "seconds": seconds, "megabytes": peak, "worker_megabytes": worker})
            in_worker = f"{worker:.0f} MB" if backend == "torch" else "it has none"
            print(f"| {backend} | {seconds:.1f} s | {peak:.0f} MB | {in_worker} |", flush=True)
        seconds, scanned = timed_run(Path(scratch))
    print(
        f"\nOn {SHARDS:,} shards of 1,000 clips, a run looked into {scanned}, and was measuring after {seconds:.0f} s."
    )
    is_lean = all(row["seconds"] < 20 and row["megabytes"] < 500 and row["worker_megabytes"] < 100 for row in rows)
    return {"rows": rows, "shards_seconds": seconds, "met": is_lean and scanned < SHARDS}
