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
# Each has three rows: the baseline, the same again, and the slower one.
CASES = {
    "the loader's CPU work": [
        "model.step_ms=1", "timeout_seconds=120,120,115", "loader.batch_size=4", "measure.seconds=9",
        "compare.repeats=13",  # what two setups get by default
    ],
    "the step, a sleep": [
        "model.step_ms=40,40,46", "pipeline=waveform", "loader.batch_size=2", "measure.seconds=3", "compare.repeats=6",
    ],
}  # fmt: skip


def compare(words: list[str]) -> list[Row]:
    with TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", "benchmarks.handicap", "compare", "device=cpu", "model=emulated", *words]
        subprocess.run([*command, f"output_dir={scratch}"], check=True, capture_output=True)
        result = audiobench.load_result(Path(scratch))
    assert isinstance(result, CompareResult)
    return result.rows


def main() -> dict[str, Any]:
    print(f"| 15% planted in | Itself: no difference, of {RUNS} | Planted: found | Its ratio |\n" + "| --- " * 4 + "|")
    rows: list[dict[str, Any]] = []
    for name, words in CASES.items():
        equal, ratios = 0, []
        for seed in range(RUNS):
            _, same, slower = compare([*words, f"seed={seed}"])
            assert same.training and same.preprocessing and slower.training
            equal += not (same.training.differs or same.preprocessing.differs)
            ratios.append(slower.training)
            print(f"itself {same.training}, planted {slower.training}", file=sys.stderr, flush=True)
        found, values = sum(ratio.interval[1] < 1 for ratio in ratios), [ratio.value for ratio in ratios]
        rows.append({"case": name, "equal": equal, "found": found, "ratios": values})
        print(f"| {name} | {equal} | {found} | {min(values):.2f} to {max(values):.2f} |", flush=True)
    return {"rows": rows, "met": all(min(row["equal"], row["found"]) >= 0.9 * RUNS for row in rows)}
