"""A loader's time for a batch at one speed of the machine, from laps that were timed at many."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from audiobench.analysis.intervals import Values, spread_of
from audiobench.result.timings import Lap

USUAL_SLOPE = 0.9  # of CPU work's log time against the reference's, before the laps have spoken
SLOPE_SPREAD = 0.3
USUAL_NOISE = 0.04  # of one lap's log time, for as long as there are too few to show it
ODD_RATIO = 1.25  # of the slowest lap over the next
LEAST_LAPS = 4
MOST_GROUPS = 12


@dataclass(frozen=True)
class Level:
    """A time for a batch. The variances are of its logarithm."""

    ms: float
    variance: float  # as estimated within the run, from so many degrees of freedom
    freedom: int
    unseen_variance: float


def conditions_of(laps: Sequence[Lap], counts_audio: bool) -> Values:
    """Give the logarithms of each lap's reference time, and perhaps of its audio."""
    return np.log([[lap.reference_ms, lap.audio_seconds] if counts_audio else [lap.reference_ms] for lap in laps])


def lap_level(laps: Sequence[Lap], conditions: Values, cpu_share: float) -> Level:
    """Find the level under those `conditions`, by a regression whose slopes start from the `cpu_share`."""
    own = conditions_of(laps, len(conditions) > 1)
    batches, times_ms = np.array([(lap.batches, max(lap.wall_ms - lap.disturbed_ms, 1e-6)) for lap in laps]).T
    x = own - own.mean(axis=0)
    y = np.log(times_ms) - np.log(times_ms).mean()
    noise = USUAL_NOISE**2
    if len(laps) > LEAST_LAPS:
        left = y - x @ np.linalg.lstsq(x, y, rcond=None)[0]
        noise = max(1e-8, float(left @ left) / (len(y) - 1 - x.shape[1]))
    prior = np.eye(x.shape[1]) / (SLOPE_SPREAD * min(1.0, 0.1 + 2 * cpu_share)) ** 2
    covariance = np.linalg.inv(x.T @ x / noise + prior)
    slopes = covariance @ (x.T @ y / noise + prior @ np.full(x.shape[1], USUAL_SLOPE * cpu_share))
    totals_ms = batches * times_ms * np.exp((conditions - own) @ slopes)
    gap = conditions - own.mean(axis=0)
    groups = np.array_split(np.arange(len(laps)), min(MOST_GROUPS, len(laps)))  # neighbouring laps share their noise
    ms, variance = mean_of(*(np.array([values[group].sum() for group in groups]) for values in (totals_ms, batches)))
    return Level(ms, variance, max(1, len(groups) - 1), float(gap @ covariance @ gap))


def undisturbed(laps: Sequence[Lap]) -> list[Lap]:
    """Leave out the lap that took far longer than its work and its moment explain, if there is one among many."""
    paces = [
        (lap.wall_ms - lap.disturbed_ms) / (lap.reference_ms * (lap.audio_seconds or 1)) ** USUAL_SLOPE for lap in laps
    ]
    *others, worst = np.argsort(paces).tolist()
    is_odd = len(laps) > LEAST_LAPS and paces[worst] > ODD_RATIO * paces[others[-1]]
    return [lap for at, lap in enumerate(laps) if not (is_odd and at == worst)]


def mean_of(totals_ms: Values, batches: Values) -> tuple[float, float]:
    """Give the time for a batch, and the variance of its logarithm."""
    ms = max(1e-9, float(totals_ms.sum() / batches.sum()))
    count = len(batches)
    return ms, (spread_of(totals_ms, batches, np.full(count, 1 / count)) / ms) ** 2 / count
