"""The proof of a GPU host, in steps of under 8 minutes. With no GPU, they are rehearsed on the CPU."""

import json
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from audiobench.host.drivers import find_cards
from benchmarks.gpu.processes import run_until

STEP_SECONDS = 450  # the most that one may take, which leaves time to import torch before it and to stop it
REHEARSAL_SLOWNESS = 4  # two cores stand in for a GPU and its host

STEPS = (
    "host",
    "parity",
    "readers",
    "device_features",
    "first_command",
    "race",
    "profile",
    "stall",
    "ranks",
    "compare_conformer",
    "compare_20_ms",
)
_PASSED = {True: "yes", False: "**NO**", None: "not run"}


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


def main(step: str) -> dict[str, Any]:
    # A card that torch cannot use is a failure to report, and no reason to rehearse.
    device = "cuda" if torch.cuda.is_available() or find_cards() else "cpu"
    limit_s = STEP_SECONDS
    if device == "cpu":
        print("There is no GPU here, so this is a rehearsal on the CPU. Its figures say nothing of a GPU.\n")
        limit_s *= REHEARSAL_SLOWNESS
    start_s = time.monotonic()
    cases = run_step("benchmarks.gpu.steps", step, device, limit_s)
    seconds = round(time.monotonic() - start_s, 1)
    print("| Case | Passed | Found |\n| --- | --- | --- |")
    for case in cases:
        print(f"| {case['case']} | {_PASSED[case['passed']]} | {case['found']} |")
    failed = [case for case in cases if case["passed"] is False]
    print(f"\n{len(failed)} of {len(cases)} cases failed, in {seconds:.0f} s.")
    return {"rehearsal": device == "cpu", "cases": cases, "seconds": seconds, "met": not failed}
