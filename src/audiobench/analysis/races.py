"""Scripts' turns, to paces and ratios."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from audiobench.analysis.intervals import margin_of
from audiobench.result.races import Turn
from audiobench.result.rows import Ratio

ALPHA = 0.05
# Two starts of one script differ, in every turn alike. These are the margins that this adds to a ratio.
LOADING_START_MARGIN = 0.025  # for a loader whose time is all on the CPU
WAITING_START_MARGIN = 0.01  # and for one that only waits
TRAINING_START_MARGIN = 0.04


@dataclass
class Epochs:
    """What is known of a script's epochs so far."""

    batches: int | None = None
    between_ms: float | None = None  # of its own work

    def pace_ms(self, turns: Sequence[Turn]) -> float:
        """Give a step's time, with its share of all that lies between two epochs."""
        return fmean(self.paces_ms(turns))

    def paces_ms(self, turns: Sequence[Turn]) -> list[float]:
        """Give that for each turn. One that saw no restart takes the others'."""
        usual_ms = self.restart_ms(turns)
        between_ms = (self.between_ms or 0.0) / (self.batches or math.inf)
        return [
            turn.period_ms + between_ms + (usual_ms if turn.restart_ms is None else self.restart_ms([turn]))
            for turn in turns
        ]

    def restart_ms(self, turns: Sequence[Turn]) -> float:
        """Give a step's share of the wait for an epoch's first batch."""
        restarts_ms = [turn.restart_ms for turn in turns if turn.restart_ms is not None]
        return fmean(restarts_ms) / self.batches if restarts_ms and self.batches else 0.0

    def wait_share(self, turns: Sequence[Turn]) -> float:
        """Give the share of the time that training waits for its loader."""
        return (fmean(turn.wait_ms for turn in turns) + self.restart_ms(turns)) / self.pace_ms(turns)


def speed_ratio(
    ours_ms: Sequence[float], baseline_ms: Sequence[float], start_margin: float, size_ratio: float = 1.0
) -> Ratio:
    """Give our speed over the baseline's, from rounds in which both had a turn. Our batches are `size_ratio` of its."""
    rounds = min(len(ours_ms), len(baseline_ms))
    ours = np.array(ours_ms[:rounds]) / size_ratio
    baseline = np.array(baseline_ms[:rounds])
    value = float(baseline.sum() / ours.sum())
    spread, _ = margin_of(baseline, ours, np.full(rounds, 1 / rounds), ALPHA, None)
    margin = math.hypot(spread / value, start_margin)
    return Ratio(value, (value * math.exp(-margin), value * math.exp(margin)))


def loading_start_margin(cpu_share: float) -> float:
    """Give the margin for a loader that spends this share of its time on the CPU."""
    return max(WAITING_START_MARGIN, LOADING_START_MARGIN * min(1.0, cpu_share))


def inverse(ratio: Ratio) -> Ratio:
    """Turn a ratio of speeds into one of times."""
    return Ratio(1 / ratio.value, (1 / ratio.interval[1], 1 / ratio.interval[0]))


def slowest(turns: Sequence[Turn]) -> Turn:
    """Join the ranks' records of one turn."""
    known = (
        [value for value in values if value is not None]
        for values in zip(*(vars(turn).values() for turn in turns), strict=True)
    )
    return Turn(*(max(values, default=None) for values in known))  # type: ignore[arg-type]
