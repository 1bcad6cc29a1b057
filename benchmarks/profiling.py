"""`profile` on unedited scripts with a planted cost, against plain runs of them; and what profiling itself costs."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import fmean, median
from tempfile import TemporaryDirectory
from typing import Any

import psutil

import audiobench
from audiobench.report.results import ProfileResult

SCRIPTS = Path(__file__).parents[1] / "tests/scripts"
TIMED = Path(__file__).with_name("timed_script.py")
SECONDS, STEP_MS, PLANT_MS = 10, 40, 100
SETTLING_STEPS, PLAIN_STEPS = 8, 48
STALL_ERROR, COST_ERROR, SAMPLING_COST, PASSIVE_COST = 0.05, 0.15, 0.10, 0.01
PASSIVE_STEPS, SAMPLING_TURNS = 1500, 40

# The script, its plant, its workers, and its ranks under torchrun.
CASES = {
    "a plain loop": ("plain.py", "python_loop", 1, 1),
    "no workers": ("plain.py", "operator", 0, 1),
    "spawned workers": ("plain.py --start spawn", "short_calls", 1, 1),
    "torchrun": ("plain.py", "sleep", 1, 2),
    "`StatefulDataLoader`": ("plain.py --stateful", "c_call_with_gil", 1, 1),
    "Lightning": ("with_lightning.py", "operator", 1, 1),
    "Lightning's launcher": ("with_lightning.py --devices 2", "sleep", 1, 1),
    "Trainer": ("with_trainer.py", "python_loop", 1, 1),
    "Trainer, streaming": ("with_trainer.py --streaming", "c_call_without_gil", 1, 1),
    "Accelerate": ("with_accelerate.py", "short_calls", 1, 1),
    "Accelerate, streaming": ("with_accelerate.py --streaming", "sleep", 1, 1),
    "Lhotse": ("with_lhotse.py", "c_call_with_gil", 1, 1),
    "Lhotse, iterable": ("with_lhotse.py --iterable", "python_loop", 1, 1),
    "webdataset": ("with_webdataset.py", "c_call_without_gil", 1, 1),
    "Hydra": ("with_hydra.py +batch_size=4", "sleep", 1, 1),
    "DALI": ("with_dali.py", "python_loop", 1, 1),
}


@contextmanager
def started(words: list[str], ranks: int = 1, **variables: object) -> Iterator[tuple["psutil.Popen", Path]]:
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1"] * (ranks > 1)
    with TemporaryDirectory(prefix="audiobench-") as folder, Path(folder, "output.log").open("w") as output:
        given = {"LOGS": folder, "STEP_MS": STEP_MS, "PLANT_MS": PLANT_MS, "STEADY": 1, "OMP_NUM_THREADS": 1}
        environment = os.environ | {name: str(value) for name, value in (given | variables).items()}
        process = psutil.Popen(
            [sys.executable, *launcher, *words], cwd=folder, env=environment, stdout=output, stderr=subprocess.STDOUT
        )
        try:
            yield process, Path(folder)
        finally:
            with suppress(psutil.Error):
                for one in (process, *process.children(recursive=True)):
                    with suppress(psutil.Error):
                        one.kill()


def _logged(folder: Path, name: str) -> list[float]:
    file = folder / f"{name}.log"
    return list(map(float, file.read_text().split())) if file.exists() else []


def _plain_run(words: list[str], ranks: int, **variables: object) -> tuple[float, float]:
    """The script's stall, and the share of its time that it saves without its plant.

    The stall is the larger, by the hand-over. The step alone is a step without the plant, less its time in the loader.
    """
    paces_s, waits_s = [], []
    with started([str(TIMED), *words], ranks, **variables) as (process, folder):
        for _ in range(2):
            first = len(_logged(folder, "steps-0")) + SETTLING_STEPS
            while len(steps := _logged(folder, "steps-0")) <= first + PLAIN_STEPS:
                assert process.poll() is None, (folder / "output.log").read_text()
                time.sleep(0.25)
            start, end, pulls = steps[first], steps[first + PLAIN_STEPS], _logged(folder, "pulls-0")
            paces_s.append(end - start)
            waits_s.append(sum(to - at for at, to in zip(pulls[::2], pulls[1::2], strict=True) if start < at < end))
            (folder / "off").touch()
    assert waits_s[0] > 0
    return 1 - (paces_s[1] - waits_s[1]) / paces_s[0], 1 - paces_s[1] / paces_s[0]


def _case(name: str) -> dict[str, Any]:
    script, plant, workers, ranks = CASES[name]
    words, keys = (
        [str(SCRIPTS / script.split()[0]), *script.split()[1:]],
        [f"measure.seconds={SECONDS}", "output_dir=o"],
    )
    truth, saved = _plain_run(words, ranks, PLANT=plant, WORKERS=workers)
    with started(["-m", "audiobench", "profile", *keys, *words], ranks, PLANT=plant, WORKERS=workers) as (run, folder):
        assert run.wait() == 0, (folder / "output.log").read_text()
        result, costs_s = audiobench.load_result(folder / "o"), _logged(folder, "plant")
        costs_s = costs_s or _logged(folder / "o/files", "plant")  # where it goes if start-up did not make it
    assert isinstance(result, ProfileResult) and result.summary
    cost_ms = 4e3 * fmean(costs_s[-40 * ranks :])  # of a batch of four clips, while the sampler ran
    first, stall = result.hotspots[0], result.summary.headline[0]
    shares = [f"{share:.3f}" for share in (saved, truth, stall)]
    is_first = first.function == ("short_python" if plant == "short_calls" else plant)
    is_near = abs(stall - truth) <= STALL_ERROR and abs(first.ms_per_batch / cost_ms - 1) <= COST_ERROR
    return {
        "row": [name, f"`{plant}`", *shares, f"{cost_ms:.0f}", f"{first.ms_per_batch:.0f}"],
        "first": first.function,
        "verdict": result.summary.verdict,
        "met": is_first and is_near and result.summary.verdict == "data_bound",
    }


def sampling_cost(plant: str) -> float:
    """A worker's pace while it is sampled, over its pace while it is not, in alternating turns on one busy core."""
    os.environ.update(PLANT=plant, PLANT_MS="20")
    sys.path.insert(0, str(SCRIPTS))
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    from torch.utils.data import DataLoader

    from audiobench.timing.sampling import LoaderSampling

    with LoaderSampling() as sampling:
        batches = iter(DataLoader(__import__("planted").Clips(), 4, num_workers=1, prefetch_factor=1))

        def turn_s(share: float) -> float:
            sampling.select(None, share)
            sampling.pull(batches.__next__)
            start = time.perf_counter()
            for _ in range(5):
                sampling.pull(batches.__next__)
            return time.perf_counter() - start

        return median(turn_s(1.0) / turn_s(0.0) for _ in range(SAMPLING_TURNS)) - 1


def _sampling_cost_alone(plant: str) -> float:
    """In a new Python, so that numpy starts with one thread: several would spin on the one core."""
    program = f"from benchmarks.profiling import sampling_cost; print(sampling_cost({plant!r}))"
    variables = os.environ | {"OMP_NUM_THREADS": "1"}
    return float(subprocess.check_output([sys.executable, "-c", program], cwd=SCRIPTS.parents[1], env=variables))


def passive() -> dict[str, Any]:
    """Whole commands, side by side with a core each at the most, so that both meet the same machine."""
    words = [str(SCRIPTS / "plain.py"), f"--steps={PASSIVE_STEPS}"]
    watching, start, seconds = (
        ["-m", "audiobench", "profile", "profile.replay=false"],
        time.perf_counter(),
        dict[int, float](),
    )
    with started(words, LOGS="") as plain, started([*watching, *words], LOGS="") as watched:
        while len(seconds) < 2:
            time.sleep(0.02)
            for number, (process, _) in enumerate((plain, watched)):
                if process.poll() is not None:
                    seconds.setdefault(number, time.perf_counter() - start)
        outputs = [(folder / "output.log").read_text().partition("weights ")[2][:64] for _, folder in (plain, watched)]
    cost, is_same = seconds[1] / seconds[0] - 1, outputs[0] == outputs[1] != ""
    print(
        f"A passive profile took {seconds[1]:.1f} s against {seconds[0]:.1f} s: {cost:+.1%}. Same weights: {is_same}."
    )
    return {"seconds": seconds, "met": is_same and cost < PASSIVE_COST}


def overhead() -> dict[str, Any]:
    plants = ["c_call_with_gil", "c_call_without_gil", "operator", "sleep"]  # those that do a fixed amount of work
    costs = {plant: _sampling_cost_alone(plant) for plant in plants}
    print("LoaderSampling slows a loader by", ", ".join(f"{cost:.1%} ({plant})" for plant, cost in costs.items()))
    return {"costs": costs, "met": max(costs.values()) < SAMPLING_COST}


def scripts(only: str = "") -> dict[str, Any]:
    header = ["Script", "Plant", "Saved", "True stall", "Measured", "Its cost, ms", "Measured", "First", "Met"]
    print(f"| {' | '.join(header)} |\n" + "| --- " * len(header) + "|")
    cases = []
    for name in (name for name in CASES if only in name):
        cases.append(case := _case(name))
        print(f"| {' | '.join(case['row'])} | `{case['first']}` | {'yes' if case['met'] else '**no**'} |", flush=True)
    return {"cases": cases, "met": all(case["met"] for case in cases)}


def main() -> dict[str, Any]:
    parts = {"scripts": scripts(), "overhead": overhead(), "passive": passive()}
    return parts | {"met": all(part["met"] for part in parts.values())}
