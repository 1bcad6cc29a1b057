"""The only code in `timing` that reads the time. Tests put a simulated clock in its place."""

import sys
import threading
import time
from contextlib import suppress
from dataclasses import astuple
from itertools import pairwise
from pathlib import Path
from typing import Any

import psutil

from audiobench.host.processes import find_helpers
from audiobench.host.resources import affinity, busy_ms
from audiobench.result.timings import Usage
from audiobench.timing.workers import Schedule, read_schedule


class Clock:
    """The host's clock."""

    device = "cpu"
    gpu: str | None = None  # its UUID

    def __init__(self) -> None:
        self._children: list[psutil.Process] = []

    def now_ms(self) -> float:
        return time.perf_counter() * 1e3

    def sleep(self, duration_ms: float) -> None:
        time.sleep(duration_ms / 1e3)

    def mark(self) -> Any:
        """Give the moment at which the device reaches this point of the program. Never waits for it."""
        return self.now_ms()

    def is_busy(self) -> bool:
        """Tell whether the device is at work on what the host has given it. Any thread may ask."""
        return False

    def gaps_ms(self, marks: list[Any]) -> list[float]:
        """Give the time between consecutive marks. Waits for the device to reach the last."""
        return [later - earlier for earlier, later in pairwise(marks)]

    def gaps_once_reached_ms(self, marks: list[Any]) -> list[float]:
        """Give the same gaps, without waiting for any work that the device has been given since the last mark."""
        return [later - earlier for earlier, later in pairwise(marks)]

    def find_children(self) -> None:
        """Look up the processes that `usage` reads. It scans the process table, so call it outside timed work."""
        self._children = find_helpers()

    def usage(self) -> Usage:
        """Read running totals; subtract two with `usage_since`."""
        own = psutil.Process().cpu_times()
        children_s = own.children_user + own.children_system  # those that have ended
        for child in self._children:
            with suppress(psutil.Error):
                children_s += sum(child.cpu_times()[:4])  # with its own that have ended, such as an ffmpeg a clip
        thread_s = time.thread_time()
        background_s = time.process_time() - thread_s
        return Usage(
            wall_ms=self.now_ms(),
            thread_cpu_ms=thread_s * 1e3,
            background_cpu_ms=background_s * 1e3,
            children_cpu_ms=children_s * 1e3,
            queued_ms=_queued_ms(),
            host_cpu_ms=busy_ms(affinity()),
        )

    def schedule(self) -> Schedule:
        return read_schedule(child.pid for child in self._children)

    def worker_bytes(self) -> int:
        sizes = [0]
        for child in self._children:
            with suppress(psutil.Error):
                sizes.append(child.memory_full_info().uss)
        return max(sizes)

    def usage_since(self, before: Usage) -> Usage:
        totals = zip(astuple(self.usage()), astuple(before), strict=True)
        return Usage(*(round(max(0.0, now - then), 3) for now, then in totals))


class CudaClock(Clock):
    """Marks are CUDA events on the current stream: the host runs ahead of the GPU, and is left to."""

    def __init__(self, device: str) -> None:
        import torch

        from audiobench.host.gpus import gpu_uuid

        super().__init__()
        self.device = device
        self._maker = threading.current_thread()
        self.gpu = gpu_uuid(torch.device(device))
        self._cuda = torch.cuda
        self._stream = torch.cuda.current_stream(device)

    def is_busy(self) -> bool:
        if threading.current_thread() is not self._maker:  # a new thread would start CUDA on the first GPU
            self._cuda.set_device(self.device)
        return not self._stream.query()

    def mark(self) -> Any:
        event = self._cuda.Event(enable_timing=True)
        event.record(self._cuda.current_stream(self.device))
        return event

    def gaps_ms(self, marks: list[Any]) -> list[float]:
        self._cuda.synchronize(self.device)
        return [earlier.elapsed_time(later) for earlier, later in pairwise(marks)]

    def gaps_once_reached_ms(self, marks: list[Any]) -> list[float]:
        for mark in marks:  # they may be on several streams
            mark.synchronize()
        return [earlier.elapsed_time(later) for earlier, later in pairwise(marks)]


def clock_for(device: object) -> Clock:
    """Give the clock of `device`. With None, it is that of the current CUDA device if this process uses CUDA."""
    if device is None:
        torch = sys.modules.get("torch")
        device = f"cuda:{torch.cuda.current_device()}" if torch and torch.cuda.is_initialized() else "cpu"
    if str(device) == "cpu":
        return Clock()
    from audiobench.distributed.devices import rank_device

    resolved = rank_device(str(device))
    return CudaClock(str(resolved)) if resolved.type == "cuda" else Clock()


def _queued_ms() -> float:
    try:
        return int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e6
    except OSError:  # only Linux tells
        return 0.0
