"""One contestant's turn in the race to the device: `-m benchmarks.gpu.race OVERRIDE ...`. It prints its figures."""

import json
import sys
import time
from collections.abc import Iterator
from itertools import islice

import torch

import audiobench
from audiobench.backends.batch import Batch
from audiobench.timing.clock import Clock

WARM_SECONDS, TIMED_SECONDS = 2.0, 4.0  # the first empties the queue that filled while kernels were compiled
TRACED_BATCHES = 100
FIGURES = "figures="  # begins the line that holds them


def take_turn(overrides: list[str]) -> dict[str, float]:
    """Time a loader with no step, until its features are on the device."""
    with audiobench.build_loader(*overrides) as loader:
        batches = map(loader.backend.to_device, loader.timing_feed().batches)
        is_gpu = next(batches).features.is_cuda
        _audio_seconds_in(batches, WARM_SECONDS, is_gpu)
        clock = Clock()
        clock.find_children()
        before = clock.usage()
        audio_seconds = _audio_seconds_in(batches, TIMED_SECONDS, is_gpu)
        used = clock.usage_since(before)
        return {
            "audio_seconds_per_second": 1e3 * audio_seconds / used.wall_ms,
            "host_cores": (used.thread_cpu_ms + used.helpers_cpu_ms) / used.wall_ms,
            "gpu_ms_per_audio_hour": _gpu_ms_per_audio_hour(batches) if is_gpu else 0.0,
        }


def _audio_seconds_in(batches: Iterator[Batch], seconds: float, is_gpu: bool) -> float:
    end_s = time.perf_counter() + seconds
    audio_seconds = 0.0
    while time.perf_counter() < end_s:
        audio_seconds += sum(next(batches).seconds)
    if is_gpu:
        torch.cuda.synchronize()
    return audio_seconds


def _gpu_ms_per_audio_hour(batches: Iterator[Batch]) -> float:
    """Sum the kernels and copies of the whole process, DALI's too. Tracing slows the host, so it has its own pass."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
        audio_seconds = sum(sum(batch.seconds) for batch in islice(batches, TRACED_BATCHES))
        torch.cuda.synchronize()
    gpu_us = sum(event.time_range.elapsed_us() for event in trace.events() if event.device_type.name == "CUDA")
    return float(gpu_us / 1e3 / (audio_seconds / 3600))


if __name__ == "__main__":
    print(f"\n{FIGURES}{json.dumps(take_turn(sys.argv[1:]))}")
