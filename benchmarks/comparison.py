"""Whether `compare` calls a setup equal to itself, and finds one that is 15% slower."""

import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import audiobench
from audiobench.result.rows import Row
from audiobench.result.saved import CompareResult

RUNS = 10
LOADER = ["model.step_ms=1", "loader.batch_size=8"]
STEP = ["pipeline=waveform", "loader.batch_size=2", "measure.seconds=3", "compare.repeats=4"]
# What sets the pace, the overrides, and what is planted in each row after the baseline.
CASES = [
    ("the step, a sleep", [*STEP, "model.step_ms=40,40,46"], ["nothing", "15%"]),
    (
        "the loader's CPU work",
        [*LOADER, "timeout_seconds=120,120", "measure.seconds=3", "compare.repeats=4"],
        ["nothing"],
    ),
    ("the loader's CPU work", [*LOADER, "timeout_seconds=120,115", "measure.seconds=15"], ["15%"]),
]


def compare(words: list[str]) -> list[Row]:
    with TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", "benchmarks.handicap", "compare", "device=cpu", "model=emulated", *words]
        subprocess.run([*command, f"output_dir={scratch}"], check=True, capture_output=True)
        result = audiobench.load_result(Path(scratch))
    assert isinstance(result, CompareResult)
    return result.rows


def is_right(row: Row, planted: str) -> bool:
    assert row.training and row.preprocessing
    print(f"{planted}: {row.training}", file=sys.stderr, flush=True)
    return (
        not (row.training.differs or row.preprocessing.differs)
        if planted == "nothing"
        else row.training.interval[1] < 1
    )


def main() -> dict[str, Any]:
    print(f"| Paced by | Planted | Right answers, of {RUNS} | Training ratios |\n" + "| --- " * 4 + "|")
    table: list[dict[str, Any]] = []
    for name, words, plants in CASES:
        runs = [compare([*words, f"seed={seed}"])[1:] for seed in range(RUNS)]
        for planted, rows in zip(plants, zip(*runs, strict=True), strict=True):
            right, ratios = sum(is_right(row, planted) for row in rows), [row.training.value for row in rows]
            table.append({"case": name, "planted": planted, "right": right, "ratios": ratios})
            print(f"| {name} | {planted} | {right} | {min(ratios):.2f} to {max(ratios):.2f} |", flush=True)
    return {"rows": table, "met": all(row["right"] >= 0.9 * RUNS for row in table)}
