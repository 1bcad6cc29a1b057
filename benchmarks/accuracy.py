"""The error of `audiobench.measure`, with its defaults, on planted scenarios in real time."""

import time
from collections.abc import Iterator
from dataclasses import replace
from statistics import median
from typing import Any

import audiobench
from benchmarks import uneven
from benchmarks.fresh import in_fresh_processes
from benchmarks.planted import Scenario, Step, make_loader, true_stalls

# name, workers, prefetch, one worker's ms per batch, the step's ms
SCENARIOS = [
    Scenario("no workers, light", 0, 2, 0.3, 30),
    Scenario("no workers", 0, 2, 10, 20),
    Scenario("no workers, burning", 0, 2, 15, 20, work="burn", step="burn"),
    Scenario("keeps up", 1, 2, 40, 120),
    Scenario("starved", 1, 2, 40, 20),
    Scenario("near the mark", 2, 2, 66, 30),
    Scenario("starved, deep queue", 2, 16, 60, 20),
    Scenario("keeps up", 4, 2, 240, 120),
    Scenario("starved", 4, 4, 160, 20),
    Scenario("uneven batches", 4, 2, 150, 30, jitter=0.8),
    Scenario("uneven batches, balanced", 4, 2, 120, 30, jitter=0.8),
    Scenario("barely keeps up", 8, 2, 360, 50),
    Scenario("barely starved", 8, 2, 320, 30),
    Scenario("starved, deep queue", 8, 8, 240, 20),
    Scenario("keeps up", 16, 2, 800, 100),
    Scenario("starved", 16, 2, 480, 20),
    Scenario("keeps up, deep queue", 16, 16, 160, 50),
    Scenario("starved, deep queue", 16, 16, 256, 10),
    Scenario("hand-over of 4 MB", 2, 2, 5, 10, megabytes=4),
    Scenario("burning, keeps up", 1, 2, 40, 120, work="burn", step="burn"),
    Scenario("burning, starved", 2, 4, 60, 15, work="burn"),
    Scenario("burning, too few cores", 8, 2, 50, 15, work="burn"),
    Scenario("burning, contends with the step", 4, 2, 50, 20, work="burn", step="burn"),
    Scenario("endless stream, keeps up", 4, 4, 200, 120, source="stream"),
    Scenario("endless stream, starved", 3, 8, 120, 25, source="stream"),
    Scenario("generator, keeps up", 4, 4, 240, 120, source="generator"),
    Scenario("generator, starved", 8, 4, 240, 20, source="generator"),
    Scenario("epochs of 40, keeps up", 2, 2, 40, 50, epoch=40),
    Scenario("epochs of 40, starved", 4, 2, 120, 20, epoch=40),
    Scenario("0.5 s pause in 60 batches", 0, 2, 1, 20, pause_every=60, pause_ms=500),
    Scenario("1 s pause in 100 batches", 2, 2, 10, 20, pause_every=100, pause_ms=1000),
    Scenario("pause that the queue covers", 2, 16, 10, 50, pause_every=80, pause_ms=600),
    Scenario("asynchronous device, keeps up", 2, 2, 30, 25, step="async"),
    Scenario("asynchronous device, no workers", 0, 2, 15, 25, step="async"),
    Scenario("asynchronous device, starved", 4, 2, 140, 25, step="async"),
    Scenario("slow on a new shape, keeps up", 2, 2, 60, 120, new_shape_ms=120),
    Scenario("slow on a new shape, starved", 2, 4, 80, 25, new_shape_ms=60),
]


# Also given to DALI's LoaderEvaluator, which needs a DataLoader that has a length.
EVALUATED = ("no workers", "near the mark", "barely keeps up", "barely starved", "burning, contends with the step",
             "1 s pause in 100 batches", "asynchronous device, starved", "slow on a new shape, keeps up")  # fmt: skip
EPOCH_SECONDS = 6


def evaluator_stall(scenario: Scenario) -> float:
    """As its documentation does: an epoch of the real loader, and then one of replayed batches."""
    from nvidia.dali.plugin.pytorch.loader_evaluator import LoaderEvaluator

    pace_ms = max(scenario.step_ms, scenario.work_ms / max(1, scenario.workers))
    loader, step = make_loader(replace(scenario, epoch=round(1e3 * EPOCH_SECONDS / pace_ms))), Step(scenario)
    seconds = []
    for mode in ("log", "replay"):
        batches, start = LoaderEvaluator(loader, mode=mode), time.perf_counter()
        for batch in batches:
            step(batch)
        step.finish()
        seconds.append(time.perf_counter() - start)
    return 1 - seconds[1] / seconds[0]


def run_scenario(scenario: Scenario) -> dict[str, Any]:
    # The truth is the steady state, with no epoch restart and with every shape known to the step.
    plain = replace(scenario, epoch=10**6, new_shape_ms=0)
    before = true_stalls(plain)
    result = audiobench.measure(make_loader(scenario), Step(scenario))
    truth = median(before + true_stalls(plain))  # from both sides, since a shared machine drifts and hiccups
    summary = result.summary
    expected = "compute_bound" if truth < 0.03 else "data_bound" if truth > 0.2 else None
    return {
        "truth": truth,
        "stall_share": summary.stall_share,
        "interval": summary.stall_interval,
        "error": abs(summary.stall_share - truth),
        "verdict": summary.verdict,
        "expected": expected,
        "evaluator": evaluator_stall(scenario) if scenario.name in EVALUATED else None,
        "seconds": result.timings.elapsed_seconds,
    }


def _results(scenarios: list[Scenario]) -> Iterator[tuple[Scenario, dict[str, Any]]]:
    """Each in a fresh process. Those that only sleep run three at a time, and those that need the cores alone."""
    busy = [one for one in scenarios if "burn" in (one.work, one.step) or one.megabytes > 1]
    for group, at_once in (([one for one in scenarios if one not in busy], 3), (busy, 1)):
        yield from zip(group, in_fresh_processes(run_scenario, [(one,) for one in group], at_once), strict=True)


def main() -> dict[str, Any]:
    parts = {"steady": steady(), "uneven": uneven.main()}
    return parts | {"met": all(part["met"] for part in parts.values())}


def steady(only: str = "") -> dict[str, Any]:
    print(
        "| Scenario | Workers x prefetch | True stall | Measured | Error | Verdict | LoaderEvaluator |\n"
        + "| --- " * 7
        + "|"
    )
    rows = []
    for scenario, row in _results([scenario for scenario in SCENARIOS if only in scenario.name]):
        rows.append({"scenario": scenario.name, **row})
        queue = f"{scenario.workers} x {scenario.prefetch}" if scenario.workers else "0"
        verdict = row["verdict"] + ("" if row["expected"] in (None, row["verdict"]) else " (WRONG)")
        figures = " | ".join(f"{row[key]:.3f}" for key in ("truth", "stall_share", "error"))
        peer = "" if row["evaluator"] is None else f"{row['evaluator']:.3f}"
        print(f"| {scenario.name} | {queue} | {figures} | {verdict} | {peer} |", flush=True)
    errors = [row["error"] for row in rows]
    clear = [row["verdict"] == row["expected"] for row in rows if row["expected"]]
    print(
        f"\nError: median {median(errors):.4f}, worst {max(errors):.4f}. Right verdicts: {sum(clear)} of {len(clear)}."
    )
    print(f"They took {sum(row['seconds'] for row in rows):.0f} s in all.")
    return {"rows": rows, "met": median(errors) < 0.01 and max(errors) < 0.04 and all(clear)}
