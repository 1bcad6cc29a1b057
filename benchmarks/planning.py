"""`plan`'s predictions, against each option as it really runs: written by `pack`, and read by a plain loop."""

import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import audiobench
from audiobench.report.results import PlanResult
from audiobench.result.plans import Option
from benchmarks.corpora import Link, encoded, served
from benchmarks.fresh import in_fresh_processes

CLIPS, COPIES = 128, 24  # the copies make an epoch outlast the loop, and give each worker shards of its own
PASSES, WARM_SECONDS, LOOP_SECONDS = 2, 2.0, 6.0


@dataclass(frozen=True)
class Workload:
    encoding: str
    words: tuple[str, ...]
    step_ms: float
    storage: tuple[float, float] | None = None  # MB/s, and the ms of a request
    is_told: bool = True  # if not, the plan is given the server's URL, and no figure


# Neither the predictions nor the interval were fitted to these. If either is changed because of them, replace them.
WORKLOADS = {
    "48 kHz FLAC, log-mel": Workload("48 kHz FLAC", ("loader.batch_size=4",), 45),
    "WAV, MFCC, on a described link": Workload("16 kHz WAV", ("pipeline=mfcc", "loader.batch_size=6"), 70, (35, 10)),
    "FLAC, Kaldi's features, by URL": Workload(
        "16 kHz FLAC", ("pipeline=fbank", "loader.batch_size=9"), 100, (25, 20), False
    ),
}


def command(*words: str) -> None:
    subprocess.run([sys.executable, "-m", "audiobench", *words], check=True, capture_output=True)


def plain_loop(words: list[str], step_ms: float, link: Link | None) -> tuple[float, int, float]:
    """Its ms, its steps, and their seconds of audio."""
    with audiobench.build_loader(*words) as loader:
        batches = iter(loader)
        next(batches)

        def train(seconds: float) -> tuple[float, int, float]:
            start, steps, audio = time.perf_counter(), 0, 0.0
            while time.perf_counter() - start < seconds:
                audio += sum(next(batches).seconds)
                time.sleep(step_ms / 1e3)
                steps += 1
            return 1e3 * (time.perf_counter() - start), steps, audio

        with link.limited() if link else ExitStack():  # listing the corpus is not what is timed
            train(WARM_SECONDS * (2 if link else 1))
            return train(LOOP_SECONDS * (2 if link else 1))


@contextmanager
def stored(workload: Workload, folder: Path) -> Iterator[tuple[str, Link | None]]:
    """Where the folders below `folder` are read from."""
    if not workload.storage:
        yield f"{folder}/", None
        return
    link = Link(*workload.storage)
    with served(folder, link=link) as url:
        yield url, link


def on_workload(name: str, workload: Workload, scratch: Path) -> dict[str, Any]:
    source, words = encoded(workload.encoding, CLIPS), ["device=cpu", "loader.shuffle_clips=16", *workload.words]

    def copies(store: str, folder: Path) -> None:
        for number in range(COPIES):
            (scratch / f"{store}-{number}").mkdir()
            for file in folder.iterdir():
                (scratch / f"{store}-{number}" / file.name).hardlink_to(file)

    copies("loose", Path(shutil.copytree(source, scratch / "loose")))
    with stored(workload, scratch) as (root, link):
        told = [f"data.path={source}"]
        if workload.storage and workload.is_told:
            told += [
                f"what_if.storage_mb_per_second={workload.storage[0]}",
                f"what_if.latency_ms={workload.storage[1]}",
            ]
        elif workload.storage:
            told = [f"data.path={root}loose/"]
        start_s = time.monotonic()
        with link.limited() if link else ExitStack():
            step = ["model=emulated", f"model.step_ms={workload.step_ms}"]
            command("plan", *words, *told, *step, f"data.cache_dir={scratch}/cache", f"output_dir={scratch}/plan")
        plan_s, result = time.monotonic() - start_s, audiobench.load_result(scratch / "plan")
        assert isinstance(result, PlanResult)
        options = {tuple(one.overrides): one for one in reversed(result.options[:-1])}  # the last has more cores

        def really(option: Option) -> list[str]:
            own = dict(word.split("=") for word in option.overrides)
            store = own.pop("data.store") if own.pop("data", None) else own.pop("data.store") and "loose"
            if not (scratch / store).exists():
                packing = [
                    f"pack.to={scratch / store}",
                    "pack.shards=1",
                    f"pack.format={store.replace('auto', 'keep')}",
                ]
                command("pack", *words, f"data.path={source}", *packing)
                copies(store, scratch / store)
            path = ",".join(f"{root}{store}-{number}/" for number in range(COPIES))
            return [*words, f"data.path=[{path}]", *(f"{key}={value}" for key, value in own.items())]

        cases = [(really(one), workload.step_ms, link) for one in reversed(options.values())]
        passes = [list(in_fresh_processes(plain_loop, cases[::way], 1))[::way] for way in (1, -1)[:PASSES]]
    rows, paces = [], {}
    for option, loops in zip(reversed(options.values()), zip(*passes, strict=True), strict=True):
        total_ms, steps, _ = map(sum, zip(*loops, strict=True))
        paces[tuple(option.overrides)] = real_ms = total_ms / steps
        assert option.stall_interval
        low, high = (workload.step_ms / (1 - end) for end in option.stall_interval)
        rows.append({"error": option.end_to_end_ms / real_ms - 1, "holds": low <= real_ms <= high})
        figures = f"{option.end_to_end_ms:.1f} ({low:.1f}-{high:.1f}) | {real_ms:.1f} | {rows[-1]['error']:+.1%}"
        print(f"| {name} | {option.name} | {option.workers} | {option.limit} | {figures} |", flush=True)
    return {"rows": rows, "seconds": plan_s, "regret": paces[tuple(result.recommended)] / min(paces.values()) - 1}


def main() -> dict[str, Any]:
    print("| Workload | Option | Workers | Limit | Predicted ms | Real ms | Error |\n" + "| --- " * 7 + "|")
    found = {}
    for name, workload in WORKLOADS.items():
        with TemporaryDirectory() as scratch:
            found[name] = on_workload(name, workload, Path(scratch))
    everything = {
        "rows": [row for one in found.values() for row in one["rows"]],
        **{key: max(one[key] for one in found.values()) for key in ("seconds", "regret")},
    }
    header = "Workload | Options | Median error | Worst | Interval held | Recommended, behind the best | Plan took"
    print(f"\n| {header} |\n" + "| --- " * 7 + "|")
    for name, one in (found | {"All": everything}).items():
        errors, held = [abs(row["error"]) for row in one["rows"]], sum(row["holds"] for row in one["rows"])
        figures = f"{median(errors):.1%} | {max(errors):.1%} | {held} | {one['regret']:.1%} | {one['seconds']:.0f} s"
        print(f"| {name} | {len(errors)} | {figures} |")
    is_close = median(errors) <= 0.05 and max(errors) <= 0.15 and held >= 0.9 * len(errors)
    return found | {"met": is_close and one["regret"] <= 0.05 and one["seconds"] < 180}
