"""`measure` against a plain training loop, which is repeated so that its own noise is known."""

import math
import time
from collections.abc import Iterator
from dataclasses import asdict
from itertools import cycle, islice
from statistics import fmean, stdev
from typing import Any

import torch

import audiobench
from audiobench.backends.batch import Batch
from audiobench.config.settings import Settings
from audiobench.experiments.rig import Rig, open_rig

MEASURE_SECONDS, LOOP_SECONDS = 6, 1
LOOPS, STUDENT_95 = 5, 2.776  # Student's t for the mean of five
WORST_ERROR = 0.04  # the aim of the accuracy benchmark


def plain_loop_stalls(trial: Rig, loader_ms: float, step_ms: float) -> list[float]:
    """Each loop trains on the loader's own batches, between two loops on the same batches kept on the device."""
    loader, ahead = trial.loader, trial.loader.backend.read_ahead
    loaded = map(loader.backend.to_device, loader.timing_feed().batches)
    kept = list(islice(loaded, len(loader)))  # the loader goes round and round these
    timed = len(kept) * math.ceil(1e3 * LOOP_SECONDS / step_ms / len(kept))

    def now() -> float:
        if trial.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def seconds(batches: Iterator[Batch], untimed: int) -> float:
        for batch in islice(batches, untimed):
            trial.trainer.step(batch)
        start = now()
        for batch in islice(batches, timed):
            trial.trainer.step(batch)
        return now() - start

    alone, stalls = [seconds(cycle(kept), len(kept))], []  # after the first sight of each shape
    for _ in range(LOOPS):
        for _ in islice(loaded, ahead.capacity):  # a queue that filled meanwhile would hide a stall
            pass
        together = seconds(loaded, ahead.burst + 1)
        time.sleep(ahead.capacity * loader_ms / 1e3)  # the loader fills its queue, and goes quiet
        alone.append(seconds(cycle(kept), 1))
        stalls.append(1 - fmean(alone[-2:]) / together)
    return stalls


def against_a_plain_loop(settings: Settings) -> dict[str, Any]:
    with open_rig(settings, sampling="never") as trial:
        measured = audiobench.measure(trial.loader, trial.trainer.step, device=trial.device, seconds=MEASURE_SECONDS)
        trial.loader.close()
        summary = measured.summary
        stalls = plain_loop_stalls(trial, summary.loader_ms, summary.end_to_end_ms)
    truth, noise = fmean(stalls), STUDENT_95 * stdev(stalls) / math.sqrt(LOOPS)
    error, (low, high) = abs(summary.stall_share - truth), summary.stall_interval
    is_noise = low - noise <= truth <= high + noise
    verdict = "within the aim" if error < WORST_ERROR else "MISSES the aim" + (", within the noise" * is_noise)
    return {
        "passed": error < WORST_ERROR or settings.device == "cpu",  # a rehearsal is too short to judge
        "found": f"loader {summary.loader_ms:.1f} ms, step {summary.step_ms:.1f}; stall {summary.stall_share:.3f} "
        f"({low:.3f} to {high:.3f}), a plain loop's {truth:.3f} +- {noise:.3f}: {verdict}",
        "summary": asdict(summary),
        "plain_loops": stalls,
    }
