"""What `watch` adds to a step, and how long the light commands take to start."""

import subprocess
import sys
import time
import timeit
import tracemalloc
from collections.abc import Iterable
from functools import partial
from itertools import islice
from statistics import median
from typing import Any

import audiobench

STEPS = 10**6


def _loop_seconds(batches: Iterable[Any]) -> float:
    start = time.perf_counter()
    for _ in batches:
        pass
    return time.perf_counter() - start


def _start_seconds(*words: str) -> float:
    once = partial(subprocess.run, [sys.executable, *words], check=True, capture_output=True)
    return median(timeit.repeat(once, number=1, repeat=5))


def main() -> dict[str, Any]:
    added_us = median(_loop_seconds(audiobench.watch(range(STEPS))) - _loop_seconds(range(STEPS)) for _ in range(3))
    batches, peaks = iter(audiobench.watch(range(STEPS))), []
    tracemalloc.start()
    for steps in (STEPS // 100, STEPS):
        _loop_seconds(islice(batches, steps))
        peaks.append(tracemalloc.get_traced_memory()[1])
    tracemalloc.stop()
    starts = [_start_seconds("-c", "import audiobench"), _start_seconds("-m", "audiobench", "--help")]
    print(
        f"watch adds {added_us:.1f} microseconds a step. Its memory peaks at {peaks[0] / 1e3:.0f} kB after "
        f"{STEPS // 100:,} steps, and at {peaks[1] / 1e3:.0f} kB after {STEPS:,}.\n"
        f"import audiobench takes {starts[0]:.2f} s, and --help {starts[1]:.2f} s, with Python's own start."
    )
    met = added_us < 20 and peaks[1] < 1.2 * peaks[0] and max(starts) < 1
    return {"added_us": added_us, "peak_bytes": peaks, "start_seconds": starts, "met": met}
