"""`suggest_num_workers` on a loader that sleeps 40 ms a batch."""

import time
from typing import Any

from torch.utils.data import DataLoader

import audiobench
from benchmarks.planted import Scenario, Step, make_loader

EXPECTED = {12: (4, 5), 100: (1,)}  # by the step's ms


def main() -> dict[str, Any]:
    print("| Step | Suggested workers | Seconds |\n| --- | --- | --- |")
    answers = {}
    for step_ms in EXPECTED:
        scenario, start = Scenario("", 0, 2, 40, step_ms), time.perf_counter()
        loader = make_loader(scenario)
        assert isinstance(loader, DataLoader)
        answers[step_ms] = audiobench.suggest_num_workers(loader, Step(scenario))
        print(f"| {step_ms} ms | {answers[step_ms]} | {time.perf_counter() - start:.0f} |", flush=True)
    return {"answers": answers, "met": all(answer in EXPECTED[step_ms] for step_ms, answer in answers.items())}
