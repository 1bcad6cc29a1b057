"""What `tune` recommends, against an exhaustive sweep and against a worker for each core."""

import math
import time
from dataclasses import replace
from itertools import product
from tempfile import TemporaryDirectory
from typing import Any

from audiobench.analysis.trials import readings
from audiobench.result.timings import Timings
from audiobench.result.tuning import Setting
from benchmarks.workloads import tuner_for, workloads

WORKERS, PREFETCH = range(1, 9), (1, 2, 4, 8)
FINALISTS, RUN_OFF_ROUNDS, JUDGING_ROUNDS = 3, 3, 6


def on_workload(words: list[str]) -> dict[str, Any]:
    """The sweep's trials are tune's own. Its best, tune's choice and the rule are then judged afresh, in turns."""
    with TemporaryDirectory() as scratch:
        tuner, start = tuner_for([*words, "measure.seconds=10", f"output_dir={scratch}"]), time.perf_counter()
        tuner.run()
        tune_seconds, result = time.perf_counter() - start, tuner.result()
    assert result.chosen
    given = result.trials[0].setting

    def paces_ms(settings: list[Setting], rounds: int) -> dict[Setting, float]:
        repeats: dict[Setting, list[Timings]] = {setting: [] for setting in settings}
        for number in range(rounds):
            for setting in list(repeats)[:: -1 if number % 2 else 1]:
                repeats[setting] += filter(None, [tuner.time(setting, 1000 * rounds + number)])
        return {setting: reading.pace_ms for setting, reading in readings(repeats, result.setup).items()}

    pools: Any = ["thread"] if result.setup.is_dali else ["process", "thread"]
    grid = [Setting(*one) for one in product(WORKERS, pools, PREFETCH)]
    start = time.perf_counter()
    swept = paces_ms(grid + ([] if result.setup.is_dali else [replace(given, workers=0)]), 1)
    run_off = paces_ms(sorted(swept, key=swept.__getitem__)[:FINALISTS], RUN_OFF_ROUNDS)
    sweep_seconds, best = time.perf_counter() - start, min(run_off, key=run_off.__getitem__)

    chosen, rule = result.chosen.setting, replace(given, workers=math.floor(result.budget.cores))
    judged = paces_ms([best, chosen, rule], JUDGING_ROUNDS)
    return {
        "chosen": _name(chosen),
        "best": _name(best),
        "speed": judged[best] / judged[chosen],
        "rule_speed": judged[best] / judged[rule],
        "seconds": tune_seconds,
        "sweep_seconds": sweep_seconds,
        "findings": [finding.code for finding in result.findings],
    }


def _name(setting: Setting) -> str:
    return f"{setting.workers} x {setting.prefetch}, {setting.pool}" if setting.workers else "0"


def main(only: str = "") -> dict[str, Any]:
    header = [
        "Workload",
        "The sweep's best",
        "tune's choice",
        "Its speed",
        "A worker a core",
        "Seconds, tune and sweep",
    ]
    print(f"| {' | '.join(header)} |\n" + "| --- " * len(header) + "|")
    rows = {}
    with workloads() as named:
        for name in (name for name in named if only in name):
            row = rows[name] = on_workload(named[name])
            print(
                f"| {name} | {row['best']} | {row['chosen']} | {row['speed']:.2f} | {row['rule_speed']:.2f} "
                f"| {row['seconds']:.0f} and {row['sweep_seconds']:.0f} |",
                flush=True,
            )
    met = all(row["speed"] >= 0.95 and 3 * row["seconds"] <= row["sweep_seconds"] for row in rows.values())
    return {"rows": rows, "met": met}
