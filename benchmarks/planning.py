"""`plan`'s predictions, against each option as it really runs: written by `pack`, and read by a plain loop."""

import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from shutil import copytree
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import audiobench
from audiobench.defaults import PACKED_SHARD_BYTES
from audiobench.report.results import PlanResult
from audiobench.result.plans import Option
from benchmarks.corpora import Link, encoded, served
from benchmarks.fresh import in_fresh_processes

CLIPS = 128
COPIES = 48  # of the corpus as it is, so that an epoch outlasts the loop
PACKED_COPIES = 16  # of a full shard, likewise
PASSES = 2
# The seconds of a loop that are not counted, and those that are. A block of a shard is late only now and then.
LOOP_SECONDS = (2.0, 8.0)
LINK_LOOP_SECONDS = (2.0, 10.0)
BLOCK_LOOP_SECONDS = (7.0, 25.0)


@dataclass(frozen=True)
class Workload:
    encoding: str
    words: tuple[str, ...]
    step_ms: float
    storage: tuple[float, float] | None = None  # MB/s, and the ms of a request
    is_told: bool = True  # if not, the plan is given the server's URL, and no figure
    is_tarred: bool = False  # as it is, in shards of CLIPS clips


# Neither the predictions nor the interval were fitted to these. If either is changed because of them, replace them.
WORKLOADS = {
    "48 kHz WAV, Kaldi's features": Workload("48 kHz WAV", ("pipeline=fbank", "loader.batch_size=6"), 50),
    "FLAC in small shards, on a described link": Workload(
        "16 kHz FLAC", ("loader.batch_size=8",), 85, (28, 15), is_tarred=True
    ),
    "WAV, augmented, by URL": Workload(
        "16 kHz WAV", ("pipeline=augmented", "loader.batch_size=5"), 80, (30, 30), is_told=False
    ),
}


def command(*words: str) -> None:
    subprocess.run([sys.executable, "-m", "audiobench", *words], check=True, capture_output=True)


def plain_loop(words: list[str], step_ms: float, link: Link | None, seconds: tuple[float, float]) -> tuple[float, int]:
    """Give its ms and its steps."""
    with audiobench.build_loader(*words) as loader:
        batches = iter(loader)
        next(batches)

        def train(duration_s: float) -> tuple[float, int]:
            start_s = time.perf_counter()
            steps = 0
            while time.perf_counter() - start_s < duration_s:
                next(batches)
                time.sleep(step_ms / 1e3)
                steps += 1
            return 1e3 * (time.perf_counter() - start_s), steps

        with link.limited() if link else ExitStack():  # listing the corpus is not what is timed
            train(seconds[0])
            return train(seconds[1])


@contextmanager
def stored(workload: Workload, folder: Path) -> Iterator[tuple[str, Link | None]]:
    """Give where the folders below `folder` are read from."""
    if not workload.storage:
        yield f"{folder}/", None
        return
    link = Link(*workload.storage)
    with served(folder, link=link) as url:
        yield url, link


def copies_of(folder: Path, count: int) -> list[Path]:
    copies = [folder.with_name(f"{folder.name}-{number}") for number in range(count)]
    for copy in copies:
        if not copy.exists():
            copy.mkdir()
            for file in folder.iterdir():
                (copy / file.name).hardlink_to(file)
    return copies


def pack_full_shard(source: Path, store: str, words: list[str], folder: Path) -> None:
    """Write a shard as long as `pack` would for a large corpus. Each clip is converted once, and then repeated."""
    short = folder.with_name(f"short-{folder.name}")
    pack_format = store.replace("auto", "keep")
    command("pack", *words, f"data.path={source}", f"pack.to={short}", "pack.shards=1", f"pack.format={pack_format}")
    copies = copies_of(short, PACKED_SHARD_BYTES // next(short.glob("*.tar")).stat().st_size)
    command("pack", *words, f"data.path=[{','.join(map(str, copies))}]", f"pack.to={folder}", "pack.shards=1")


def planned(workload: Workload, words: list[str], source: Path, root: str, link: Link | None) -> PlanResult:
    told = [f"data.path={source}"]
    if workload.storage and workload.is_told:
        told += [f"what_if.storage_mb_per_second={workload.storage[0]}", f"what_if.latency_ms={workload.storage[1]}"]
    elif workload.storage:
        told = [f"data.path={root}{source.name}/"]
    step = ["model=emulated", f"model.step_ms={workload.step_ms}"]
    scratch = source.parent
    with link.limited() if link else ExitStack():
        command("plan", *words, *told, *step, f"data.cache_dir={scratch}/cache", f"output_dir={scratch}/plan")
    result = audiobench.load_result(scratch / "plan")
    assert isinstance(result, PlanResult)
    return result


def on_workload(name: str, workload: Workload, scratch: Path) -> dict[str, Any]:
    words = ["device=cpu", "loader.shuffle_clips=16", *workload.words]
    source = scratch / "as-it-is"
    if workload.is_tarred:
        command("pack", f"data.path={encoded(workload.encoding, CLIPS)}", f"pack.to={source}", "pack.shards=1")
    else:
        copytree(encoded(workload.encoding, CLIPS), source)
    with stored(workload, scratch) as (root, link):
        start_s = time.monotonic()
        result = planned(workload, words, source, root, link)
        plan_s = time.monotonic() - start_s

        def really(option: Option) -> tuple[list[str], float, Link | None, tuple[float, float]]:
            own = dict(word.split("=") for word in option.overrides)
            store = own.pop("data.store")
            is_packed = bool(own.pop("data", None))
            if is_packed and not (scratch / store).exists():
                pack_full_shard(source, store, words, scratch / store)
            copies = copies_of(scratch / store, PACKED_COPIES) if is_packed else copies_of(source, COPIES)
            path = ",".join(f"{root}{copy.name}/" for copy in copies)
            seconds = LOOP_SECONDS
            if link:
                seconds = BLOCK_LOOP_SECONDS if is_packed or workload.is_tarred else LINK_LOOP_SECONDS
            changes = [f"{key}={value}" for key, value in own.items()]
            return [*words, f"data.path=[{path}]", *changes], workload.step_ms, link, seconds

        options: list[Option] = []
        for option in result.options[:-1]:  # the last has more cores
            if option.overrides not in [other.overrides for other in options]:
                options.append(option)
        cases = list(map(really, options))
        passes = [list(in_fresh_processes(plain_loop, cases[::way], 1))[::way] for way in (1, -1)[:PASSES]]
    rows = []
    paces_ms = {}
    for option, loops in zip(options, zip(*passes, strict=True), strict=True):
        total_ms, steps = map(sum, zip(*loops, strict=True))
        real_ms = total_ms / steps
        paces_ms[tuple(option.overrides)] = real_ms
        assert option.stall_interval
        low, high = (workload.step_ms / (1 - end) for end in option.stall_interval)
        rows.append({"error": option.end_to_end_ms / real_ms - 1, "holds": low <= real_ms <= high})
        each = ", ".join(f"{loop_ms / loop_steps:.1f}" for loop_ms, loop_steps in loops)
        predicted = f"{option.end_to_end_ms:.1f} ({low:.1f}-{high:.1f})"
        figures = f"{option.timed_ms or 0:.1f} | {predicted} | {real_ms:.1f} ({each}) | {rows[-1]['error']:+.1%}"
        print(f"| {name} | {option.name} | {option.workers} | {option.limit} | {figures} |", flush=True)
    regret = paces_ms[tuple(result.recommended)] / min(paces_ms.values()) - 1
    return {"rows": rows, "seconds": plan_s, "regret": regret}


def main() -> dict[str, Any]:
    print("| Workload | Option | Workers | Limit | Timed ms | Predicted ms | Real ms | Error |\n" + "| --- " * 8 + "|")
    found = {}
    for name, workload in WORKLOADS.items():
        with TemporaryDirectory() as scratch:
            found[name] = on_workload(name, workload, Path(scratch))
    everything = {
        "rows": [row for figures in found.values() for row in figures["rows"]],
        **{key: max(figures[key] for figures in found.values()) for key in ("seconds", "regret")},
    }
    header = "Workload | Options | Median error | Worst | Interval held | Recommended, behind the best | Plan took"
    print(f"\n| {header} |\n" + "| --- " * 7 + "|")
    for name, figures in (found | {"All": everything}).items():
        errors = [abs(row["error"]) for row in figures["rows"]]
        held = sum(row["holds"] for row in figures["rows"])
        cells = f"{median(errors):.1%} | {max(errors):.1%} | {held} | {figures['regret']:.1%}"
        print(f"| {name} | {len(errors)} | {cells} | {figures['seconds']:.0f} s |")
    is_close = median(errors) <= 0.05 and max(errors) <= 0.15 and held >= 0.9 * len(errors)
    return found | {"met": is_close and everything["regret"] <= 0.05 and everything["seconds"] < 180}
