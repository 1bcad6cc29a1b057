"""On a GPU: each torch backend under a real step, and `measure` against a plain training loop."""

import math
import time
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from itertools import islice
from statistics import fmean, median
from typing import Any

import torch

import audiobench
from audiobench.backends.batch import Batch
from audiobench.cli.progress import Status
from audiobench.cli.trial import Trial, open_trial
from audiobench.config.compose import compose
from audiobench.config.settings import settings_from

MEASURE_SECONDS, LOOP_SECONDS = 10, 3
EMULATED = "model=emulated model.step_ms=20"
SETUPS = (
    "loader.workers=1",
    "loader.workers=1 backend=torch_device",
    "loader.workers=1 backend=torch_fast",
    "loader.workers=6",
    "loader.workers=6 backend.pool=thread",
    f"loader.workers=6 {EMULATED}",
    f"loader.workers=6 {EMULATED} backend=torch_device",
    f"loader.workers=6 {EMULATED} backend=torch_fast",
    f"loader.workers=6 {EMULATED} backend=torch_fast backend.pool=thread",
)


def plain_loop_stall(trial: Trial, untimed: int, timed: int) -> float:
    """It trains on the loader's own batches, and on the same ones kept on the device, by the host's clock."""

    def loaded() -> Iterator[Batch]:
        feed = trial.loader._feed()
        assert feed.to_device
        yield from map(feed.to_device, islice(feed.batches, untimed + timed))

    def seconds(batches: Iterable[Batch]) -> float:
        for number, batch in enumerate(batches, 1):
            trial.trainer.step(batch)
            if number == untimed:
                torch.cuda.synchronize()
                start = time.perf_counter()
            if number == untimed + timed:
                torch.cuda.synchronize()
                end = time.perf_counter()
        trial.loader.close()
        return end - start

    kept = list(loaded())
    trial.loader.close()
    seconds(kept)  # for the first sight of each shape
    before, together, after = seconds(kept), seconds(loaded()), seconds(kept)
    return 1 - fmean((before, after)) / together


def on_setup(words: str) -> dict[str, Any]:
    settings = settings_from(compose(["device=cuda", "loader.batch_size=32", *words.split()]))
    with open_trial(settings, Status(quiet=True), "never") as trial:
        summary = audiobench.measure(trial.loader, trial.trainer.step, seconds=MEASURE_SECONDS).summary
        trial.loader.close()
        burst = max(1, trial.loader._job.workers)
        timed = burst * math.ceil(1e3 * LOOP_SECONDS / summary.end_to_end_ms / burst)
        truth = plain_loop_stall(trial, 2 * burst, timed)
    print(
        f"| `{words}` | {summary.loader_ms:.1f} | {summary.step_ms:.1f} | {summary.end_to_end_ms:.1f} "
        f"| {summary.stall_share:.3f} | {truth:.3f} | {summary.verdict} |",
        flush=True,
    )
    return {"stall_share": summary.stall_share, "truth": truth, "summary": asdict(summary)}


def main(only: str = "") -> dict[str, Any]:
    if not torch.cuda.is_available():
        print("There is no GPU here.")
        return {"met": None}
    print(f"{torch.cuda.get_device_name()}; times in ms.\n")
    print("| Overrides | Loader | Step | Together | Stall | A plain loop's | Verdict |\n" + "| --- " * 7 + "|")
    rows = {words: on_setup(words) for words in SETUPS if only in words}
    errors = [abs(row["stall_share"] - row["truth"]) for row in rows.values()]
    print(f"\nError: median {median(errors):.3f}, worst {max(errors):.3f}.")
    return {"rows": rows, "met": median(errors) < 0.02 and max(errors) < 0.04}
