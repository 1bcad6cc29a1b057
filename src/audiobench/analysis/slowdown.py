"""A loader's change between two runs, with the machine's drift taken out."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from audiobench.analysis.analysis import Analysis
from audiobench.analysis.crowding import idle_loader_share
from audiobench.analysis.delivery import steady_stretches_ms
from audiobench.analysis.intervals import Values
from audiobench.analysis.laps import LEAST_LAPS, Level, conditions_of, lap_level, mean_of
from audiobench.analysis.quantiles import student_quantile
from audiobench.analysis.steady import steady_indices
from audiobench.result.changes import Basis, Outcome
from audiobench.result.rows import Ratio
from audiobench.result.timings import Lap

TAIL = 0.05  # the chance that one end of the interval is wrong: a limit is tested against one end at a time
# Standard deviations of a run's log time that nothing within the run shows. Those of CPU work:
PROCESS_SPREAD = 0.035  # beside the reference workload, as the regressions benchmark found it
DRIFT_SPREAD = 0.11  # without it, or on another kind of host
PARTS = 4  # into which a single series of the loader alone is cut
LIKE_CORES = 0.5  # within which two loaders keep as many busy
WAITING_SPREAD = 0.005  # and that of waiting for a timer
STORAGE_SPREAD = 0.11  # and for storage, whose speed no reference shows


@dataclass(frozen=True)
class Slowdown:
    ratio: Ratio  # after over before, of the time for a batch
    basis: Basis
    machine_ratio: float | None


def find_slowdown(before: Analysis, after: Analysis, *, is_like_host: bool, is_same_data: bool) -> Slowdown:
    """Compare two runs. The interval also holds the ratio on idle cores, if other programs held either one up."""
    slowdown = _as_measured(before, after, is_like_host=is_like_host, is_same_data=is_same_data)
    low, high = slowdown.ratio.interval
    interval = (low * idle_loader_share(after.timings), high / idle_loader_share(before.timings))
    return replace(slowdown, ratio=Ratio(slowdown.ratio.value, interval))


def _as_measured(before: Analysis, after: Analysis, *, is_like_host: bool, is_same_data: bool) -> Slowdown:
    """On the `is_same_data`, runs that drew longer or shorter clips are also brought to one length."""
    blocks = _ratio(_block_level(before), _block_level(after))
    laps = [[rank.laps for rank in analysis.timings.ranks] for analysis in (before, after)]
    if min(len(own) for ranks in laps for own in ranks) < LEAST_LAPS:
        return Slowdown(blocks, "blocks", None)
    counts_audio = is_same_data and all(lap.audio_seconds for ranks in laps for own in ranks for lap in own)
    means = [np.vstack([conditions_of(own, counts_audio) for own in ranks]).mean(axis=0) for ranks in laps]
    spread = PROCESS_SPREAD if is_like_host else DRIFT_SPREAD
    between = (means[0] + means[1]) / 2
    first, second = (
        max((_lap_level(own, analysis, between, spread) for own in ranks), key=lambda level: level.ms)
        for analysis, ranks in zip((before, after), laps, strict=True)
    )
    ratio = _ratio(first, second)
    # The blocks saw more of the epoch: if they rule this out even with their drift, either may be right. And a loader
    # that keeps more cores busy may itself slow the reference, since hardware threads share a core.
    is_ruled_out = ratio.interval[1] < blocks.interval[0] or blocks.interval[1] < ratio.interval[0]
    if is_ruled_out or abs(after.load.busy_cores - before.load.busy_cores) > LIKE_CORES:
        ratio = Ratio(ratio.value, (min(ratio.interval[0], blocks.value), max(ratio.interval[1], blocks.value)))
    return Slowdown(ratio, "reference" if is_like_host else "other_host", math.exp(means[1][0] - means[0][0]))


def outcome_of(interval: tuple[float, float], most: float) -> Outcome:
    """Test an interval against a limit."""
    if interval[0] > most:
        return "exceeded"
    return "met" if interval[1] <= most else "too_noisy"


def _lap_level(laps: Sequence[Lap], analysis: Analysis, conditions: Values, spread: float) -> Level:
    level = lap_level(laps, conditions, _cpu_share(analysis))
    return replace(level, unseen_variance=level.unseen_variance + _unseen(analysis, spread))


def _block_level(analysis: Analysis) -> Level:
    rank = max(zip(analysis.ranks, analysis.timings.ranks, strict=True), key=lambda pair: pair[0].loader_ms)[1]
    series = (block.loader for block in rank.blocks)
    timed_ms = ([alone.period_ms[at] for at in steady_indices([alone], rank.read_ahead.burst)] for alone in series)
    pulls = list(filter(None, timed_ms))
    if len(pulls) == 1:  # its parts then show its noise
        size = max(1, rank.read_ahead.burst) * math.ceil(len(pulls[0]) / max(1, rank.read_ahead.burst) / PARTS)
        pulls = [pulls[0][start : start + size] for start in range(0, len(pulls[0]), size)]
    pulls += steady_stretches_ms(rank)
    if len(pulls) < 2:
        return Level(analysis.loader_ms, 1.0, 1, 0.0)
    _, variance = mean_of(np.array([sum(part) for part in pulls]), np.array([float(len(part)) for part in pulls]))
    return Level(analysis.loader_ms, variance, len(pulls) - 1, _unseen(analysis, DRIFT_SPREAD))


def _cpu_share(analysis: Analysis) -> float:
    """Give the CPU's share of what sets the loader's pace."""
    load = analysis.load
    lanes = 1.0 if analysis.model.limit in ("gil", "hand_over") else max(1.0, min(load.workers, load.cores))
    return min(1.0, load.busy_cores / lanes)


def _unseen(analysis: Analysis, cpu_spread: float) -> float:
    share = _cpu_share(analysis)
    setup = analysis.setup
    waiting_spread = STORAGE_SPREAD if setup and setup.cache != "warm" else WAITING_SPREAD
    return (share * cpu_spread) ** 2 + ((1 - share) * waiting_spread) ** 2


def _ratio(*levels: Level) -> Ratio:
    """Set the second level against the first, with Welch's degrees of freedom."""
    variance = sum(level.variance + level.unseen_variance for level in levels)
    freedom = variance**2 / max(1e-30, sum(level.variance**2 / level.freedom for level in levels))
    margin = min(20.0, student_quantile(min(max(freedom, 1), 1e6), 1 - TAIL) * math.sqrt(variance))
    value = max(1e-9, levels[1].ms) / max(1e-9, levels[0].ms)
    return Ratio(value, (value * math.exp(-margin), value * math.exp(margin)))
