"""`profile`'s account, against scripts that time their own parts; its false alarms; and what its looks cost."""

import json
import subprocess
import sys
import time
from statistics import median
from typing import Any

import audiobench
from audiobench.report.results import ProfileResult
from benchmarks.profiling import SCRIPTS, started

ROW_ERROR = 0.03
MOST_UNEXPLAINED = 0.05
MOST_COST = 0.03
PLAIN_STEPS = 200
COST_TURNS = 60
ALARMS = {"preparing", "host_work", "validation", "saving", "waiting_for_ranks", "costly_setting", "memory_growth"}

# The arguments of accounted.py, and its ranks.
PLANTED = {
    "a generator that waits": ("--wrapper=30", 1),
    "Python before the model": ("--before=12 --work=python", 1),
    "3 ms of Python on each side of the model": ("--before=3 --after=3 --model=10 --work=python", 1),
    "a metric in every tenth step": ("--after=150 --every=10 --work=native", 1),
    "validation and saving": ("--held-out=400 --writing=200", 1),
    "a shard between loaders": ("--between=600 --epoch=50", 1),
    "all of them, and a loader": ("--clip=10 --before=8 --after=6 --held-out=200 --writing=100 --work=native", 1),
    "a slow rank that alternates": ("--skew=30", 2),
}
HEALTHY = {
    "a transformer": "healthy.py plain",
    "a large transformer": "healthy.py large",
    "varying lengths": "healthy.py varying",
    "a frozen teacher, averaged": "healthy.py teacher",
    "no modules": "healthy.py functional",
    "two backward passes": "healthy.py adversarial",
    "Lightning": "with_lightning.py",
    "Trainer": "with_trainer.py",
    "Accelerate": "with_accelerate.py",
    "Lhotse": "with_lhotse.py",
}


def _words(command: str) -> list[str]:
    name, *arguments = command.split()
    return [str(SCRIPTS / name), *arguments]


def _profiled(command: str, ranks: int = 1) -> ProfileResult:
    words = ["-m", "audiobench", "profile", "output_dir=o", *_words(command)]
    with started(words, ranks, LOGS="", PLANT_MS=4, STEP_MS=60) as (process, folder):
        assert process.wait() == 0, (folder / "output.log").read_text()
        result = audiobench.load_result(folder / "o")
    assert isinstance(result, ProfileResult)
    return result


def _true_shares(command: str, ranks: int) -> dict[str, float]:
    with started([*_words(command), f"--steps={PLAIN_STEPS}"], ranks) as (process, folder):
        process.wait()
        printed = (folder / "output.log").read_text().partition("shares ")[2]
    return dict(json.JSONDecoder().raw_decode(printed)[0])


def planted() -> dict[str, Any]:
    print("| Planted | Largest rows: true, measured | Worst error | Unexplained |\n| --- | --- | --- | --- |")
    cases = {}
    for name, (arguments, ranks) in PLANTED.items():
        truth = _true_shares(f"accounted.py {arguments}", ranks)
        found: dict[str, float] = {
            row.category: row.share for row in _profiled(f"accounted.py {arguments}", ranks).account
        }
        error = max(abs(truth.get(row, 0.0) - found.get(row, 0.0)) for row in truth | found)
        rows = [f"{row} {share:.3f}, {found.get(row, 0.0):.3f}" for row, share in truth.items() if share > ROW_ERROR]
        unexplained = found.get("unexplained", 0.0)
        print(f"| {name} | {'; '.join(rows)} | {error:.3f} | {unexplained:.3f} |", flush=True)
        cases[name] = {"truth": truth, "found": found, "met": error <= ROW_ERROR and unexplained < MOST_UNEXPLAINED}
    return {"cases": cases, "met": all(case["met"] for case in cases.values())}


def healthy() -> dict[str, Any]:
    print("\n| Healthy | Verdict | The model's share | Alarms |\n| --- | --- | --- | --- |")
    alarms = {}
    for name, command in HEALTHY.items():
        result = _profiled(command)
        assert result.summary
        verdict = result.summary.verdict
        alarms[name] = [finding.code for finding in result.findings if finding.code in ALARMS]
        alarms[name] += [verdict] if verdict == "data_bound" else []
        share = sum(row.share for row in result.account if row.category == "model")
        print(f"| {name} | {verdict} | {share:.3f} | {', '.join(alarms[name]) or 'none'} |", flush=True)
    return {"alarms": alarms, "met": not any(alarms.values())}


def cost_of_looks() -> float:
    """Give a step's time while it is looked at, over its time while it is not, in alternating turns."""
    import torch

    from audiobench.script.account.accountant import LOOK_MS
    from audiobench.script.account.looks import StackWatch

    torch.set_num_threads(1)
    layer = torch.nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)  # so small that the host sets its pace
    model = torch.nn.TransformerEncoder(layer, 6)
    frames = torch.randn(2, 20, 32)

    def turn_s(*, is_watched: bool) -> float:
        watch = StackWatch(LOOK_MS, lambda: True, is_exact=True) if is_watched else None
        start_s = time.perf_counter()
        for _ in range(20):
            model(frames).sum().backward()
        if watch:
            watch.close()
        return time.perf_counter() - start_s

    return median(turn_s(is_watched=True) / turn_s(is_watched=False) for _ in range(COST_TURNS)) - 1


def overhead() -> dict[str, Any]:
    program = "from benchmarks.account import cost_of_looks; print(cost_of_looks())"
    cost = float(subprocess.check_output([sys.executable, "-c", program], cwd=SCRIPTS.parents[1]))
    print(f"\nLooks slow a step that the host paces by {cost:.1%}.")
    return {"cost": cost, "met": cost < MOST_COST}


def main() -> dict[str, Any]:
    parts = {"planted": planted(), "healthy": healthy(), "overhead": overhead()}
    return parts | {"met": all(part["met"] for part in parts.values())}
