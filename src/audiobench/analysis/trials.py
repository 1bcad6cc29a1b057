"""Timings of loader settings, made comparable."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Literal

from audiobench.analysis.analysis import Analysis, pooled
from audiobench.analysis.model import TOLERANCE, Model
from audiobench.result.answer import Setup
from audiobench.result.timings import Timings
from audiobench.result.tuning import Budget, Setting

MEMORY_SHARE = 0.8  # of what is free, for workers and their queues
DEVICE_MEMORY_SHARE = 0.9  # that the worst batch may take; the rest is for fragmentation
CROWDED_SHARE = 0.15  # of a step: more contention than this is not a real step's own noise


@dataclass(frozen=True)
class Trialled:
    """What the trials of one setting show."""

    analysis: Analysis
    pace_ms: float  # end to end, for a batch of average length
    is_fed: bool  # a perfect loader would gain under 3%
    worker_bytes: float  # that each worker has to itself

    @property
    def model(self) -> Model:
        return self.analysis.model

    @property
    def keeps_up(self) -> bool:
        return self.is_fed or self.model.load.loader_ms <= TOLERANCE * self.model.step_ms

    def memory_bytes(self, setting: Setting) -> int:
        return round(setting.workers * (self.worker_bytes + setting.prefetch * self.model.load.batch_bytes))


def exceeded(budget: Budget, settings: Mapping[Setting, Trialled]) -> Literal["memory", "/dev/shm"] | None:
    """Tell what the `settings`, all at once, would overrun, going by the workers and batches of each one's reading."""
    if sum(like.memory_bytes(setting) for setting, like in settings.items()) > MEMORY_SHARE * budget.memory_bytes:
        return "memory"
    processes = ((setting, like) for setting, like in settings.items() if setting.pool == "process")
    handed_bytes = sum(
        setting.workers * (setting.prefetch + 1) * like.model.load.batch_bytes for setting, like in processes
    )
    return "/dev/shm" if handed_bytes > MEMORY_SHARE * budget.shared_bytes else None


def setup_with(setup: Setup | None, setting: Setting) -> Setup | None:
    pool = setup.pool if setup and setup.traits.native_threads else setting.pool
    return setup and replace(setup, workers=setting.workers, pool=pool, prefetch=setting.prefetch)


def readings(repeats: Mapping[Setting, Sequence[Timings]], setup: Setup | None) -> dict[Setting, Trialled]:
    measured = {setting: pooled(timings) for setting, timings in repeats.items() if timings}
    usual = usual_seconds(list(measured.values()))
    found = {}
    for setting, timings in measured.items():
        analysis = Analysis(timings, setup_with(setup, setting))
        stall = analysis.stall
        # Contention is known only by its upper bound, which a real step's own noise would fill.
        is_noisy = setup is None or setup.emulated == "no"
        lost_ms = stall.parts_ms["waiting"] + (0.0 if is_noisy else stall.parts_ms["contention"])
        is_crowded = is_noisy and stall.parts_ms["contention"] > CROWDED_SHARE * stall.end_to_end_ms
        found[setting] = Trialled(
            analysis=analysis,
            pace_ms=pace_ms(analysis, usual),
            is_fed=lost_ms <= (TOLERANCE - 1) * stall.end_to_end_ms and not is_crowded,
            worker_bytes=max(rank.worker_bytes for rank in timings.ranks),
        )
    return found


def usual_seconds(runs: Sequence[Timings]) -> float:
    """Give the audio in a batch, over all that were loaded; 0 if it is not known."""
    series = [
        part for timings in runs for rank in timings.ranks for b in rank.blocks for part in (b.loader, b.together)
    ]
    return fmean([seconds for part in series for seconds in part.audio_seconds] or [0.0])


def pace_ms(analysis: Analysis, usual: float) -> float:
    """Give the end-to-end time of a batch of `usual` seconds. A short trial may have drawn long clips or short ones."""
    rate = analysis.training_rate(analysis.paced_by) if usual and analysis.paced_by != "neither" else None
    return 1e3 * usual * len(analysis.ranks) / rate if rate else analysis.stall.end_to_end_ms
