"""Timings of loader settings, made comparable."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from audiobench.analysis.compare import pooled
from audiobench.analysis.predict import TOLERANCE, Model, fit
from audiobench.analysis.stall import estimate_stall
from audiobench.analysis.throughput import paced_by, training_rate
from audiobench.result.answer import Setup
from audiobench.result.timings import Timings
from audiobench.result.tuning import Setting


@dataclass(frozen=True)
class Reading:
    pace_ms: float  # end to end, for a batch of average length
    is_fed: bool  # a perfect loader would gain under 3%
    model: Model
    worker_bytes: float  # that each worker has to itself

    @property
    def keeps_up(self) -> bool:
        return self.is_fed or self.model.load.loader_ms <= TOLERANCE * self.model.step_ms

    def memory_bytes(self, setting: Setting) -> int:
        return round(setting.workers * (self.worker_bytes + setting.prefetch * self.model.load.batch_bytes))


def setup_with(setup: Setup | None, setting: Setting) -> Setup | None:
    return setup and replace(setup, workers=setting.workers, pool="process" if setup.is_dali else setting.pool)


def readings(repeats: Mapping[Setting, Sequence[Timings]], setup: Setup | None) -> dict[Setting, Reading]:
    measured = {setting: pooled(timings) for setting, timings in repeats.items() if timings}
    usual, found = usual_seconds(list(measured.values())), {}
    for setting, timings in measured.items():
        stall = estimate_stall(timings)
        # Contention is known only by its upper bound, which a real step's own noise would fill.
        is_noisy = setup is None or setup.emulated == "no"
        lost_ms = sum(stall.parts_ms[cause] for cause in ("waiting", "contention")[: 1 if is_noisy else 2])
        is_crowded = is_noisy and stall.parts_ms["contention"] > 0.15 * stall.end_to_end_ms
        found[setting] = Reading(
            pace_ms=pace_ms(timings, setup, usual),
            is_fed=lost_ms <= (TOLERANCE - 1) * stall.end_to_end_ms and not is_crowded,
            model=fit(timings, setup_with(setup, setting)),
            worker_bytes=max(rank.worker_bytes for rank in timings.ranks),
        )
    return found


def usual_seconds(runs: Sequence[Timings]) -> float:
    """The audio in a batch, over all that were loaded; 0 if it is not known."""
    series = [one for timings in runs for rank in timings.ranks for b in rank.blocks for one in (b.loader, b.together)]
    return fmean([seconds for one in series for seconds in one.audio_seconds] or [0.0])


def pace_ms(timings: Timings, setup: Setup | None, usual: float) -> float:
    """A short trial may have drawn long clips or short ones, which this takes out."""
    pace = paced_by(timings, setup)
    rate = training_rate(timings, pace) if usual and pace != "neither" else None
    return 1e3 * usual * len(timings.ranks) / rate if rate else estimate_stall(timings).end_to_end_ms
