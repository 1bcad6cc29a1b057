"""Time and memory of whole commands, as a user runs them."""

import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil

import audiobench

LIMIT_SECONDS, LIMIT_BYTES, COMPARE_LIMIT_SECONDS, TUNE_LIMIT_SECONDS = 60, 3e9, 240, 180
# overrides, and the verdict that they must give. The first also makes the built-in corpus.
RUNS: list[tuple[list[str], str | None]] = [
    ([], None),
    (["backend=dali", "data=tarred"], None),
    (["model=emulated", "model.step_ms=1"], "data_bound"),
    (["model=emulated", "model.step_ms=1000"], "compute_bound"),
]


def run_command(overrides: list[str], output: Path) -> tuple[float, int]:
    """Wall seconds, and the peak resident memory of all its processes, with shared pages counted in each."""
    command = [sys.executable, "-m", "audiobench", *overrides, f"output_dir={output}"]
    start, peak_bytes = time.perf_counter(), 0
    process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.Error):
            family = [process, *process.children(recursive=True)]
            peak_bytes = max(peak_bytes, sum(member.memory_info().rss for member in family))
        time.sleep(0.2)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return time.perf_counter() - start, peak_bytes


def main() -> dict[str, Any]:
    print("| Overrides | Seconds | Peak memory | Verdict | Stall |\n" + "| --- " * 5 + "|")
    rows: list[dict[str, Any]] = []
    with TemporaryDirectory() as scratch:
        for number, (overrides, expected) in enumerate(RUNS):
            output = Path(scratch, str(number))
            seconds, peak_bytes = run_command([*overrides, f"data.cache_dir={scratch}"], output)
            summary = audiobench.load_result(output).summary
            assert summary
            rows.append({"seconds": seconds, "bytes": peak_bytes, "right": expected in (None, summary.verdict)})
            print(
                f"| {' '.join(overrides) or 'none (first run)'} | {seconds:.0f} | {peak_bytes / 1e9:.1f} GB "
                f"| {summary.verdict} | {summary.stall_share:.3f} |",
                flush=True,
            )
        compare_seconds, _ = run_command(["compare", f"data.cache_dir={scratch}"], Path(scratch, "compare"))
        tune_seconds, _ = run_command(["tune", f"data.cache_dir={scratch}"], Path(scratch, "tune"))
    print(f"\nThe default compare takes {compare_seconds:.0f} s, and the default tune {tune_seconds:.0f} s.")
    within = rows[0]["seconds"] < LIMIT_SECONDS and rows[0]["bytes"] < LIMIT_BYTES
    within &= tune_seconds < TUNE_LIMIT_SECONDS
    return {
        "tune_seconds": tune_seconds,
        "rows": rows,
        "compare_seconds": compare_seconds,
        "met": within and compare_seconds < COMPARE_LIMIT_SECONDS and all(row["right"] for row in rows),
    }
