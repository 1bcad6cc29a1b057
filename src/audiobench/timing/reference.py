"""A fixed workload, timed on the cores that a loader is using. It shows how fast they are at that moment.

A shared core's speed changes by a third from one second to the next, and not with its neighbour's. So the workload has
to run on the same core, and in between the loader's own work. Saved results hold its times: never change what it does.
"""

import mmap
import os
import random
import threading
import time
import zlib
from contextlib import suppress
from itertools import cycle
from pathlib import Path
from statistics import fmean, median

import numpy as np

from audiobench.timing.workers import Schedule

EVERY_SECONDS = 0.02  # it then takes about a twelfth of one core
FRESH_BYTES = 2**17
READ_BYTES = 7 * 2**18
READ_POOL_BYTES = 2**26
DISTURBED_RATIO = 2  # of a timing over the median: an interrupt took the rest
PROCESSOR_FIELD = 36  # of /proc/<id>/stat, after the name


class Reference:
    """Within its `with`, a thread of its own times the workload every 20 ms."""

    def __init__(self) -> None:
        self._times_ms: list[float] = []
        self._busy_ns: dict[tuple[int, int], int] = {}
        self._stop = threading.Event()
        self.spent_ms = 0.0  # of CPU time, by its thread

    def __enter__(self) -> "Reference":
        rng = np.random.default_rng(0)
        self._frames = rng.random((24, 512), np.float32)
        self._text = rng.integers(0, 16, 3000, np.uint8).tobytes()
        pool = np.ones(READ_POOL_BYTES, np.uint8)
        self._parts = cycle([pool[at : at + READ_BYTES] for at in range(0, len(pool) - READ_BYTES, READ_BYTES)])
        self._times_ms = []
        self._latest_ms = self._time_ms()
        self.spent_ms = 0.0
        self._stop.clear()
        self._thread = threading.Thread(target=self._repeat, name="audiobench-reference", daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop.set()
        self._thread.join()
        del self._parts

    def others_in(self, schedule: Schedule) -> Schedule:
        """Give the schedule without its own thread."""
        return {thread: times for thread, times in schedule.items() if thread[1] != self._thread.native_id}

    def follow(self, before: Schedule, after: Schedule, own_cpu_ms: float) -> None:
        """From now on, go where the threads run that worked between two schedules; the calling one among them."""
        busy_ns = {thread: running - before.get(thread, (0, 0))[0] for thread, (running, _) in after.items()}
        self._busy_ns = busy_ns | {(os.getpid(), threading.get_native_id()): 1 + round(1e6 * own_cpu_ms)}

    def take_ms(self) -> float:
        """Give the workload's mean time since this was last asked."""
        times_ms = self._times_ms or [self._latest_ms]
        self._times_ms = []
        most_ms = DISTURBED_RATIO * median(times_ms)
        self._latest_ms = fmean(min(ms, most_ms) for ms in times_ms)
        return self._latest_ms

    def _repeat(self) -> None:
        draw = random.Random(0)
        while not self._stop.wait(EVERY_SECONDS):
            with suppress(OSError, IndexError):  # it has ended, or none is known yet
                busy_ns = self._busy_ns
                ((process, thread),) = draw.choices(list(busy_ns), list(busy_ns.values()))
                fields = Path(f"/proc/{process}/task/{thread}/stat").read_bytes().rpartition(b")")[2].split()
                os.sched_setaffinity(0, {int(fields[PROCESSOR_FIELD])})  # of this thread alone
            self._times_ms.append(self._time_ms())
            self.spent_ms = 1e3 * time.thread_time()

    def _time_ms(self) -> float:
        """Do like parts of what a loader does: arithmetic, Python, decoding, fresh pages and uncached memory."""
        self._compute()  # into the cache, whatever the loader has left there
        start = time.thread_time()
        self._compute()
        next(self._parts).max()
        return 1e3 * (time.thread_time() - start)

    def _compute(self) -> None:
        np.fft.rfft(self._frames)
        for offset in (1, 2, 3):
            np.log(self._frames + offset)
        total = 0
        for number in range(2500):
            total += number * number
        zlib.compress(self._text, 1)
        with mmap.mmap(-1, FRESH_BYTES, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS) as fresh:
            fresh[:: mmap.PAGESIZE] = bytes(FRESH_BYTES // mmap.PAGESIZE)
