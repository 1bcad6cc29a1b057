"""For each finding that proposes a change: plant its cause, follow the advice, and time plain training."""

import re
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import count, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import audiobench
from audiobench.cli.main import main as command
from audiobench.config.compose import compose
from audiobench.config.settings import settings_from
from audiobench.corpus.packing.builtin import builtin_folder
from audiobench.experiments.rig import silent
from audiobench.experiments.run import run
from audiobench.models.emulated import EmulatedStep
from audiobench.result.answer import Finding
from benchmarks.corpora import encoded, served
from benchmarks.fresh import in_fresh_processes
from benchmarks.planted import Scenario, Step, make_loader, spend
from benchmarks.uneven import short_clips_in_shards
from benchmarks.uneven_loaders import Prefetching, Uneven, plain_training

LEAST_GAIN = 1.05  # asked of advice that gives no figure
LOOP_SECONDS, COMMAND_SECONDS = 2.0, 8

Training = tuple[Iterable[Any], Callable[[Any], object]]  # a loader and a step
Plant = Callable[[str | None], Training]  # as planted; or, given a finding's message, as it advises


def _number(pattern: str, message: str | None, planted: int) -> int:
    found = message and re.search(pattern, message)
    return int(found[1]) if found else planted


def _by_number(scenario: Uneven, **options: Any) -> Plant:
    """It follows advice on the workers, the prefetch, the order and the workers' lives."""

    def plant(message: str | None) -> Training:
        workers = _number(r"With (\d+) worker", message, scenario.workers)
        advised = replace(scenario, workers=workers, prefetch=_number(r"prefetch of (\d+)", message, scenario.prefetch))
        changes = {"shuffle": "shuffled order", "persistent_workers": "persistent_workers=True"}
        return advised.loader(
            0, **options, **{key: True for key, words in changes.items() if words in (message or "")}
        ), advised.step(0)

    return plant


def _sleepy_collate(batch: Any) -> Any:
    time.sleep(0.2)
    return batch


def _burning(message: str | None) -> Training:
    scenario = Scenario("", _number(r"With (\d+) worker", message, 0), 2, 30, 30, work="burn")
    return make_loader(scenario), Step(scenario)


def _thread_beside_the_gil(message: str | None) -> Training:
    class Batches(IterableDataset[int]):
        def __iter__(self) -> Iterator[int]:
            for number in count():
                for _ in range(12):  # each read lets go of the GIL, and then has to win it back
                    time.sleep(0.001)
                yield number

    return DataLoader(Batches(), None, num_workers=1) if message else Prefetching(Batches(), 4), lambda _: spend(
        "burn", 40
    )


def _large_batches(message: str | None) -> Training:
    scenario = Uneven(lambda at: 5, step_ms=100, megabytes=64)
    if message:  # a thread
        return Prefetching(replace(scenario, workers=0).loader(0), 2), scenario.step(0)
    return scenario.loader(0), scenario.step(0)


def _nested_threads(message: str | None) -> Training:
    class Batches(IterableDataset[float]):
        def __iter__(self) -> Iterator[float]:
            torch.set_num_threads(1 if message else 8)
            matrix = torch.ones(200, 200)
            while True:
                yield sum(float(torch.tanh(matrix @ matrix).sum()) for _ in range(50))

    return DataLoader(Batches(), None, num_workers=2), lambda batch: time.sleep(0.002)


def _few_shards(message: str | None) -> Training:
    class Batches(IterableDataset[int]):
        def __iter__(self) -> Iterator[int]:
            worker = get_worker_info()
            for number in count() if worker and worker.id < (2 if message else 1) else ():
                spend("burn", 40)
                yield number

    return DataLoader(Batches(), None, num_workers=2), lambda batch: time.sleep(0.01)


def _new_shapes(message: str | None) -> Training:
    scenario = Scenario("", 2, 2, 20, 50, new_shape_ms=40)
    return make_loader(replace(scenario, new_shape_ms=0) if message else scenario), Step(scenario)


# The finding's code, the steps of a plain loop, and the plant. Those of the first kind only sleep.
SLEEPING: dict[str, tuple[str, int, Plant]] = {
    "reads wait, no workers": ("waiting_for_io", 100, _by_number(Uneven(lambda at: 60, workers=0))),
    "collate sleeps": ("waiting_for_io", 100, _by_number(Uneven(lambda at: 1), collate_fn=_sleepy_collate)),
    "slow, behind a hidden queue": ("waiting_for_io", 150, _by_number(Uneven(lambda at: 140, source="hidden"))),
    "0.8 s pause every 40": ("uneven_delivery", 240, _by_number(Uneven(lambda at: 10 + 800 * (at % 40 == 39)))),
    "5% take 0.5 s more": ("uneven_delivery", 600, _by_number(Uneven(lambda at: 20, tail=(0.05, 500)))),
    "2 s to start": ("epoch_restart", 240, _by_number(Uneven(lambda at: 40, 80, start_ms=2000))),
    "a sorted corpus": ("uneven_epoch", 400, _by_number(Uneven(lambda at: 10 if at < 300 else 320, 400))),
    "slow on a new shape": ("new_shapes", 80, _new_shapes),
}
BUSY: dict[str, tuple[str, int, Plant]] = {
    "CPU work, no workers": ("too_few_workers", 60, _burning),
    "a thread beside a step that holds the GIL": ("loader_slowed", 60, _thread_beside_the_gil),
    "batches of 64 MB": ("hand_over", 40, _large_batches),
    "8 threads in each worker": ("nested_threads", 60, _nested_threads),
    "one shard for two workers": ("too_few_shards", 80, _few_shards),
}
PYTHON_STAGE = "+pipeline.python._target_=benchmarks.workloads.hold_the_gil"
# The finding's code, the overrides that plant it, and how its advice would have the corpus packed.
COMMANDS: dict[str, tuple[str, str, str]] = {
    "one worker": ("too_few_workers", "loader.workers=1 model.step_ms=10", ""),
    "threads, a stage in Python": (
        "gil",
        f"data.path={{wav}} pipeline=waveform backend.pool=thread {PYTHON_STAGE}",
        "",
    ),
    "waveforms from processes": ("hand_over", "data.path={wav} pipeline=waveform model.step_ms=4", ""),
    "no buckets": ("padding", "model.step_ms=0 model.ms_per_audio_second=2", ""),
    "stock stages": ("faster_backend", "data.path={wav}", ""),
    "FLAC": ("costly_decode", "pipeline=waveform backend=torch_fast backend.pool=thread", "pack.format=wav"),
    "48 kHz": ("costly_resample", "data.path={wav48} pipeline=waveform", "pack.rate_hz=16000"),
    "files behind 20 ms": ("costly_read", "data.path={url} pipeline=waveform", "pack.format=keep"),
    "features in the training thread": ("device_work", "backend=torch_device model.step_ms=150", ""),
    "brief epochs": ("epoch_restart", "data.path={short} loader.workers=1 model.step_ms=20", ""),
}


def _row(name: str, code: str, findings: list[Finding], gain_of: Callable[[Finding], float]) -> dict[str, Any]:
    row = {"cause": name, "code": code, "found": [one.code for one in findings], "predicted": None, "gain": None}
    if (finding := next((one for one in findings if one.code == code), None)) is None:
        return row | {"passed": False}
    figure = re.search(r"([\d.]+)x faster \(predicted\)", finding.message)
    predicted, gain = float(figure[1]) if figure else None, gain_of(finding)
    return row | {
        "predicted": predicted,
        "gain": gain,
        "passed": gain >= ((1 + predicted) / 2 if predicted else LEAST_GAIN),
    }


def on_own_loader(name: str) -> dict[str, Any]:
    code, steps, plant = (SLEEPING | BUSY)[name]

    def gain_of(finding: Finding) -> float:
        after, before = (plain_training(*plant(message), steps)[0] for message in (finding.message, None))
        return before / after

    result = audiobench.measure(*plant(None), seconds=30 if name in SLEEPING else 10)
    if longer := re.search(r"A budget of seconds=(\d+)", str(result)):  # that is advice too
        result = audiobench.measure(*plant(None), seconds=int(longer[1]))
    return _row(name, code, result.findings, gain_of)


def _audio_per_second(words: list[str], in_epochs: bool) -> float:
    """Of plain training through the built-in loader: over whole epochs, or with no restart."""
    with audiobench.build_loader(*words) as loader:
        step = EmulatedStep(settings_from(compose(words)).model, loader.job.pipeline, torch.device("cpu"))
        batches = (batch for _ in count() for batch in loader) if in_epochs else loader.timing_feed().batches
        batches = map(lambda one: one if in_epochs else loader.backend.to_device(one), batches)  # noqa: C417
        for batch in islice(batches, 4):
            step(batch)
        audio, steps, start = 0.0, 0, time.perf_counter()
        while time.perf_counter() - start < LOOP_SECONDS or steps % (len(loader) if in_epochs else 2):
            step(batch := next(batches))
            audio, steps = audio + sum(batch.seconds), steps + 1
        return audio / (time.perf_counter() - start)


def on_command_line(name: str, places: dict[str, str], scratch: Path) -> dict[str, Any]:
    code, planted, packing = COMMANDS[name]
    words = ["device=cpu", "model=emulated", "model.step_ms=2", "loader.workers=2", *planted.format(**places).split()]

    def gain_of(finding: Finding) -> float:
        advised = [*words, *finding.overrides]
        if packing:
            assert command(["pack", *words, packing, f"pack.to={scratch / code}"]) == 0
            advised.append(
                f"data.path={places['packed_url'] if code == 'costly_read' else scratch}/{code}/shard-00000{{0..7}}.tar"
            )
        rates = [_audio_per_second(one, code == "epoch_restart") for one in (words, advised, advised, words)]
        return (rates[1] + rates[2]) / (rates[0] + rates[3])

    result = run(settings_from(compose([*words, f"measure.seconds={COMMAND_SECONDS}"])), silent)
    assert result
    return _row(name, code, result.findings, gain_of)


def _rows(only: str) -> Iterator[dict[str, Any]]:
    yield from in_fresh_processes(on_own_loader, [(name,) for name in SLEEPING if only in name], len(SLEEPING))
    yield from in_fresh_processes(on_own_loader, [(name,) for name in BUSY if only in name], 1)
    with (
        TemporaryDirectory(prefix="audiobench-") as folder,
        served(builtin_folder("local", None), 20) as url,
        served(scratch := Path(folder), 20) as packed_url,
    ):
        places = {"wav": encoded("16 kHz WAV"), "wav48": encoded("48 kHz WAV"), "short": short_clips_in_shards(scratch)}
        named = {key: str(one) for key, one in places.items()} | {"url": url, "packed_url": packed_url.rstrip("/")}
        yield from in_fresh_processes(on_command_line, [(name, named, scratch) for name in COMMANDS if only in name], 1)


def main(only: str = "") -> dict[str, Any]:
    print("| Planted | Finding | Predicted | Gained | Enough |\n" + "| --- " * 5 + "|")
    rows = []
    for row in _rows(only):
        rows.append(row)
        gain = f"{row['gain']:.2f}" if row["gain"] else f"not found, but: {', '.join(row['found'])}"
        enough = "yes" if row["passed"] else "**no**"
        print(f"| {row['cause']} | `{row['code']}` | {row['predicted'] or ''} | {gain} | {enough} |", flush=True)
    passed = sum(row["passed"] for row in rows)
    print(f"\n{passed} of {len(rows)} gained at least half of the prediction, or 5% where there was none.")
    return {"rows": rows, "met": passed >= 0.9 * len(rows)}
