"""The proof of a GPU host, in under 8 minutes. On a host with no GPU, the same steps are rehearsed on the CPU."""

import json
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from audiobench.host.drivers import find_cards
from benchmarks.gpu.processes import run_until

TOTAL_SECONDS = 455  # which leaves time to import torch before, and to stop the last step
REHEARSAL_SLOWNESS = 4  # two cores stand in for a GPU and its host

# name: the most seconds that it may take. The comparisons share what the others leave.
STEPS = {"host": 40, "parity": 60, "readers": 50, "device_features": 50, "first_command": 90, "stall": 120, "ranks": 90}
COMPARISONS = {"compare_conformer": 0.55, "compare_20_ms": 1.0}  # name: its share of the time that is left


def run_step(module: str, name: str, device: str, limit_s: float) -> list[dict[str, Any]]:
    """A step's cases, from a process of its own: after a CUDA error, nothing else in a process works."""
    with TemporaryDirectory(prefix="audiobench-") as scratch:
        command = [sys.executable, "-m", module, name, device, scratch, str(time.time() + limit_s)]
        status, log = run_until(command, limit_s)
        saved = Path(scratch, "cases.jsonl")
        cases = [json.loads(line) for line in saved.read_text().splitlines()] if saved.exists() else []
    if status != 0 or not cases:
        how = f"was stopped after {limit_s:.0f} s" if status is None else f"ended with status {status}"
        cases.append({"case": "the step's process", "passed": False, "found": f"It {how}.", "log": log})
    return cases


def main() -> dict[str, Any]:
    # A card that torch cannot use is a failure to report, and no reason to rehearse.
    device = "cuda" if torch.cuda.is_available() or find_cards() else "cpu"
    if device == "cpu":
        print("There is no GPU here, so this is a rehearsal on the CPU. Its figures say nothing of a GPU.\n")
    scale, start = REHEARSAL_SLOWNESS if device == "cpu" else 1, time.monotonic()
    steps, seconds = {}, {}
    print("| Step | Case | Passed | Found |\n" + "| --- " * 4 + "|")
    for name in [*STEPS, *COMPARISONS]:
        began = time.monotonic()
        left_s = max(1.0, scale * TOTAL_SECONDS - (began - start))
        limit_s = min(left_s, scale * STEPS[name]) if name in STEPS else left_s * COMPARISONS[name]
        steps[name] = run_step("benchmarks.gpu.steps", name, device, limit_s)
        seconds[name] = round(time.monotonic() - began, 1)
        for case in steps[name]:
            print(
                f"| {name} | {case['case']} | {'yes' if case['passed'] else '**NO**'} | {case['found']} |", flush=True
            )
    failed = [case for cases in steps.values() for case in cases if not case["passed"]]
    print(f"\n{len(failed)} of {sum(map(len, steps.values()))} cases failed, in {time.monotonic() - start:.0f} s.")
    return {"rehearsal": device == "cpu", "steps": steps, "seconds": seconds, "met": not failed}
