"""The second part of `accuracy`: verdicts on whole epochs that are not the same throughout, over five seeds."""

import math
from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import fmean, median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import soundfile

import audiobench
from audiobench.cli.main import main as command
from benchmarks.fresh import in_fresh_processes
from benchmarks.uneven_loaders import Uneven, plain_training

SEEDS, AT_ONCE = 5, 8
MARK, DECISIVE_ERROR = 0.10, 0.05
MOST_INCONCLUSIVE = 20
TRUTH_ERROR = 0.01  # of the plain loop itself
OWN_LOADER = "`build_loader`: 400 short clips in shards, 1 worker"

# These must get a verdict, within DECISIVE_ERROR.
DECISIVE = {
    "cost rises from 20 to 300 ms": Uneven(lambda at: 20 + 280 * at / 2000, 2000),
    "costly first": Uneven(lambda at: 10 + 190 * math.exp(-at / 400), 2000),
    "a cache runs out at 600 of 1,500": Uneven(lambda at: 20 if at < 600 else 200, 1500),
    "epochs of 300, 5 s to start": Uneven(lambda at: 40, 300, start_ms=5000, truth_steps=900),
    "epochs of 40, 2 s to start": Uneven(lambda at: 40, 40, start_ms=2000, truth_steps=400),
    "every 50th step takes 1 s": Uneven(lambda at: 120, step_ms=30, slow_step=(50, 1000), truth_steps=500),
    OWN_LOADER: Uneven(lambda at: 0, 25, truth_steps=300),
}
HARD = {
    "stream: 8 s pause every 400": Uneven(
        lambda at: 20 + 8000 * (at % 400 == 0), None, 1, source="stream", truth_steps=1200
    ),
    "stream: buffer refills for 15 s": Uneven(
        lambda at: 20 + 15_000 * (at % 500 < 2), source="stream", truth_steps=1000
    ),
    "8 workers, 0.4% take 5 s more": Uneven(lambda at: 100, workers=8, tail=(0.004, 5000), truth_steps=1500),
    "every 100th step takes 4 s": Uneven(lambda at: 72, step_ms=30, slow_step=(100, 4000), truth_steps=800),
}
# Variations that the method was not tuned on.
HELD_OUT = {
    "4 workers, cost falls from 500 to 40 ms": Uneven(lambda at: 500 - 460 * at / 1000, 1000, workers=4),
    "no workers, cost rises from 0 to 20 ms": Uneven(lambda at: at / 50, 1000, workers=0),
    "costly in the middle": Uneven(lambda at: 20 + 250 * math.sin(math.pi * at / 1200) ** 4, 1200),
    "three corpora, the second costly": Uneven(lambda at: 700 if 500 < at < 900 else 80, 1400, workers=8, step_ms=40),
    "rises, and always keeps up": Uneven(lambda at: 10 + 70 * at / 1500, 1500),
    "epochs of 120, 0.3 s to start": Uneven(lambda at: 30, 120, start_ms=300, step_ms=80, truth_steps=480),
    "stream: epochs of 200, 3 s to start": Uneven(lambda at: 40, 200, source="stream", start_ms=3000, truth_steps=600),
    "stream: cost rises from 30 to 250 ms": Uneven(lambda at: 30 + 220 * at / 1200, 1200, source="stream"),
    "3 s pause every 250": Uneven(lambda at: 30 + 3000 * (at % 250 == 249), truth_steps=1000),
    "4 x 4, every 20th step takes 0.4 s": Uneven(lambda at: 320, None, 4, 4, 40, slow_step=(20, 400), truth_steps=600),
    "slow, behind a hidden queue": Uneven(lambda at: 140, source="hidden", truth_steps=500),
}
LARGE = {
    "batches of 16 MB": Uneven(lambda at: 5, step_ms=20, megabytes=16, truth_steps=700),
    "batches of 64 MB": Uneven(lambda at: 5, step_ms=100, megabytes=64, truth_steps=150),
}
SCENARIOS = DECISIVE | HARD | HELD_OUT | LARGE
ALONE = (OWN_LOADER, *LARGE)  # they need the cores


def short_clips_in_shards(folder: Path) -> Path:
    rng = np.random.default_rng(0)
    for number in range(400):
        soundfile.write(folder / f"{number}.flac", rng.uniform(-0.1, 0.1, rng.integers(8000, 24_000)), 16_000)
    assert command(["pack", f"data.path={folder}/*.flac", f"pack.to={folder / 'shards'}"]) == 0
    return folder / "shards"


def _parts(name: str, seed: int | None, shards: Path) -> tuple[Iterable[Any], Callable[[Any], None]]:
    scenario = SCENARIOS[name]
    if name != OWN_LOADER:
        return scenario.loader(seed), scenario.step(seed)
    words = [f"data.path={shards}", "loader.workers=1", "device=cpu", f"seed={seed or 0}"]
    return audiobench.build_loader(*words), scenario.step(seed)


def run_case(name: str, seed: int | None, shards: Path) -> dict[str, Any]:
    """With no seed, the plain loop."""
    loader, step = _parts(name, seed, shards)
    if seed is None:
        seconds, stepping = plain_training(loader, step, SCENARIOS[name].truth_steps or SCENARIOS[name].batches or 0)
        return {"truth": 1 - stepping / seconds}
    result = audiobench.measure(loader, step)
    share, low, high = result.summary.headline
    return {
        "share": share,
        "interval": (low, high),
        "verdict": result.summary.verdict,
        "says_unseen": "would be missed" in str(result),
        "seconds": result.timings.elapsed_seconds,
        "findings": [finding.code for finding in result.findings],
    }


def _judged(name: str, truth: float, runs: list[dict[str, Any]]) -> dict[str, Any]:
    wrong = {"compute_bound"} if truth > MARK + TRUTH_ERROR else {"data_bound"} if truth < MARK - TRUTH_ERROR else set()
    held = [run["interval"][0] - TRUTH_ERROR <= truth <= run["interval"][1] + TRUTH_ERROR for run in runs]
    return {
        "scenario": name,
        "truth": truth,
        "runs": runs,
        "worst_error": max(abs(run["share"] - truth) for run in runs),
        "decisive": sum(run["verdict"] != "inconclusive" for run in runs),
        "wrong": sum(run["verdict"] in wrong for run in runs),
        "held": sum(held),
        "silent_misses": sum(not (holds or run["says_unseen"]) for holds, run in zip(held, runs, strict=True)),
    }


def main(only: str = "") -> dict[str, Any]:
    rows = []
    with TemporaryDirectory(prefix="audiobench-") as scratch:
        shards = short_clips_in_shards(Path(scratch))
        header = ["Scenario", "Truth", "Median", "Worst error", "Decisive", "Wrong", "Interval holds it", "Seconds"]
        print(f"\n| {' | '.join(header)} |\n" + "| --- " * len(header) + "|")
        for at_once in (AT_ONCE, 1):
            names = [name for name in SCENARIOS if only in name and (name in ALONE) == (at_once == 1)]
            cases = [(name, seed, shards) for name in names for seed in (None, *range(SEEDS))]
            results = in_fresh_processes(run_case, cases, at_once)
            for name in names:
                truth, runs = next(results)["truth"], [next(results) for _ in range(SEEDS)]
                rows.append(row := _judged(name, truth, runs))
                shares = f"{truth:.3f} | {median(run['share'] for run in runs):.3f} | {row['worst_error']:.3f}"
                counts = " | ".join(str(row[key]) for key in ("decisive", "wrong", "held"))
                print(f"| {name} | {shares} | {counts} | {fmean(run['seconds'] for run in runs):.0f} |", flush=True)
    wrong, held, silent = (sum(row[key] for row in rows) for key in ("wrong", "held", "silent_misses"))
    inconclusive = sum(SEEDS - row["decisive"] for row in rows)
    sharp = [
        row["decisive"] == SEEDS and row["worst_error"] <= DECISIVE_ERROR for row in rows if row["scenario"] in DECISIVE
    ]
    print(
        f"\nOf {SEEDS * len(rows)} runs, {wrong} gave a wrong verdict, and {held} an interval that holds the truth. "
        f"{inconclusive} were inconclusive. "
        f"{sum(sharp)} of the {len(sharp)} scenarios that must be decisive are, within {DECISIVE_ERROR}."
    )
    is_honest = not wrong and silent <= 0.1 * SEEDS * len(rows)
    return {"rows": rows, "met": is_honest and all(sharp) and inconclusive <= MOST_INCONCLUSIVE}
