"""`suggest_num_workers` and `suggest_batch_size`: trials on copies of a user's DataLoader, in their process."""

import gc
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from audiobench.distributed.group import RankGroup, current_group
from audiobench.errors import InputError
from audiobench.experiments.measure import check_arguments
from audiobench.loader.copies import copy_with_roll_call, ignored_setting, unwrapped
from audiobench.loader.feed import feed_of
from audiobench.result.timings import Timings
from audiobench.result.tuning import BatchTrial, Setting
from audiobench.timing import copies
from audiobench.timing.clock import clock_for
from audiobench.timing.turns import time_trial
from audiobench.tuning.batch_size import is_out_of_memory, knee, probe_size, search_sizes
from audiobench.tuning.search import Search, Space
from audiobench.tuning.sized_batches import SizedBatches, sized_batches


class OwnLoader:
    def __init__(self, loader: Any, step: Callable[[Any], object], device: Any, to_device: Any, seconds: float) -> None:
        self._loader, self._to_device = unwrapped(loader, to_device)
        check_arguments(step, seconds)
        self._step = step
        self._seconds = seconds
        self._clock = partial(clock_for, device)

    def workers(self) -> int:
        start = Setting(max(1, self._loader.num_workers), "process", self._loader.prefetch_factor or 2)
        errors: list[Exception] = []

        def attempt(setting: Setting) -> Timings | None:
            _say(f"num_workers={setting.workers}", group)
            with copy_with_roll_call(self._loader, setting.workers) as (twin, count_started):
                feed = replace(feed_of(twin), to_device=self._to_device)
                try:
                    timings = time_trial(feed, self._step, self._seconds, self._clock, group)
                except Exception as error:  # too few batches, say, or too little memory for so many
                    if group.size > 1:  # the other ranks are in the middle of it
                        raise
                    errors.append(error)
                    return None
                if any(group.gather(count_started() != setting.workers)):
                    raise ignored_setting(self._loader, f"num_workers={setting.workers}")
            return timings

        with _undisturbed() as group:
            space = Space(group.least_budget(), least_workers=1, pools=False, prefetch=False)
            best = Search(start, space, attempt).run()
        if best is None:
            raise errors[0]
        return best.workers

    def batch_size(self) -> int:
        with _undisturbed() as group:
            batches = sized_batches(self._loader)
            on_host = self._clock().device == "cpu"
            trials = search_sizes(batches.start, lambda size: self._probe(int(size), batches, group), on_host=on_host)
        if (size := knee(trials)) is None:
            raise InputError(
                f"Even a batch of one does not fit in 90% of the memory. {trials[-1].reason or ''}".strip()
            )
        return int(size)

    def _probe(self, size: int, batches: SizedBatches, group: RankGroup) -> BatchTrial:
        to_device = self._to_device or (lambda batch: batch)

        def step(batch: Any) -> None:
            self._step(copies.keep(batch))  # it may change its batch

        def ordinary() -> list[tuple[Any, float]]:
            return [(to_device(batch), amount) for batch, amount in batches.ordinary(size)]

        _say(f"{batches.setting}={size}", group)
        try:  # each rank alone, since one that runs out of memory would leave the others waiting
            worst = map(to_device, map(batches.worst, [size]))
            own = probe_size(size, step, ordinary, worst, self._clock(), RankGroup(), 1e3 * self._seconds)
        except (RuntimeError, MemoryError) as error:
            reason = f"{type(error).__name__}: {error}"
            if not is_out_of_memory(reason):
                raise
            own = BatchTrial(size, "out_of_memory", reason)
        gc.collect()
        torch.cuda.empty_cache()
        everyone = group.gather(own)
        return replace(
            min(everyone, key=lambda trial: trial.rate), memory_share=max(trial.memory_share for trial in everyone)
        )


def _say(setting: str, group: RankGroup) -> None:
    if group.rank == 0:
        print(f"audiobench: trying {setting}", file=sys.stderr, flush=True)


@contextmanager
def _undisturbed() -> Iterator[RankGroup]:
    with current_group() as group, torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This DataLoader will create")
        yield group
