"""Times the steps of one turn."""

import os
import time
from collections.abc import Generator
from statistics import fmean
from typing import Any

from audiobench.result.races import Turn
from audiobench.timing.board import Board
from audiobench.timing.clock import Clock
from audiobench.timing.scripted import HOLD_SECONDS
from audiobench.timing.stream import BatchStream
from audiobench.timing.workers import workers_between


class Stopwatch:
    """Validation, saving and the ends of the script's epochs are left out, with the steps that they disturb.

    If the loader `is_prefetched` by another thread, a step ends at a backward pass.
    """

    def __init__(self, clock: Clock, board: Board, *, is_prefetched: bool) -> None:
        self.clock = clock
        self.process = os.getpid()
        self.aside_s = 0.0  # in all
        self.batches_per_update = 1
        self._board = board
        self._is_prefetched = is_prefetched
        self._aside_since_s: float | None = None
        self._is_disturbed = False
        self._passes: list[Any] = []

    def turn_aside(self) -> None:
        """Note that the script validates or saves. Its workers are held, or they would get ahead meanwhile."""
        self.disturb()
        if self._aside_since_s is None:
            self._aside_since_s = time.perf_counter()
            self._board.hold(HOLD_SECONDS)

    def turn_back(self) -> None:
        """Note that the script is done with that."""
        if self._aside_since_s is not None:
            self.aside_s += time.perf_counter() - self._aside_since_s
            self._aside_since_s = None
            self._board.hold(0)

    def disturb(self) -> None:
        """Leave out the step that is under way."""
        self._is_disturbed = True

    def on_backward(self) -> None:
        """Note a backward pass."""
        self.turn_back()
        if self._is_prefetched:
            self._passes.append(self.clock.mark())

    def time(self, stream: BatchStream, batch: Any, steps: int, workers: int) -> Generator[Any, None, Turn]:
        """Yield `batch`, and then more of the stream's, until so many steps have been timed."""
        clock = self.clock
        clock.find_children()
        schedule = clock.schedule()
        before = clock.usage()
        first_pull = stream.pulls
        left_out: set[int] = set()
        pulling_s = 0.0
        self._passes = []
        marks = [clock.mark()]
        while (len(self._passes) - 1 if self._is_prefetched else stream.pulls - first_pull) < steps:
            self._is_disturbed = False
            yield batch
            if self._is_disturbed:  # in whole rounds of the workers, whose batches come in bursts
                step = stream.pulls - first_pull
                left_out.update(range(step, step + max(1, 2 * workers)))
            marks.append(clock.mark())
            start_s = time.thread_time()
            batch = stream.pull()
            pulling_s += time.thread_time() - start_s
            marks.append(clock.mark())
        gaps_ms = clock.gaps_ms(marks)
        used = clock.usage_since(before)
        seen = workers_between(schedule, clock.schedule())

        steps_ms = gaps_ms[0::2]
        waits_ms = gaps_ms[1::2]
        restarts = [start - first_pull for start in stream.epoch_starts if start >= first_pull]
        restarts_ms = [waits_ms[step] for step in restarts]
        counted = [step for step in range(len(steps_ms)) if step not in left_out] or range(len(steps_ms))
        wait_ms = fmean(0.0 if step in restarts else waits_ms[step] for step in counted)
        period_ms = fmean(steps_ms[step] for step in counted) + wait_ms
        if self._is_prefetched:  # the thread rides over an epoch's end, so that is a wait like any other
            period_ms = fmean(clock.gaps_ms(list(self._passes)))
            restarts_ms = [0.0]
        return Turn(
            steps=len(counted),
            period_ms=period_ms,
            wait_ms=min(wait_ms, period_ms),
            restart_ms=fmean(restarts_ms) if restarts_ms else None,
            loading_cpu_ms=(1e3 * pulling_s + used.children_cpu_ms) / len(steps_ms),
            busy_cores=used.cpu_ms / used.wall_ms,
            threads_per_worker=seen.threads if seen else 0,
            worker_bytes=clock.worker_bytes(),
        )
