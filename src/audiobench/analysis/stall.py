"""The stall, its interval, its causes, and the verdict."""

from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Literal

import numpy as np

from audiobench.analysis.intervals import margin_of, spread_of
from audiobench.analysis.steady import CountedSteps, mean_over
from audiobench.result.answer import Verdict
from audiobench.result.timings import Block, Timings

STALL_LIMIT = 0.10  # MLPerf Storage asks for an accelerator that is busy 90% of the time
LOOK_ALPHAS = (0.005, 0.01, 0.035)  # three looks share a 5% chance of a wrong interval. Saved timings index it
MIN_BLOCKS = 4  # of a whole measurement

# What can widen the interval, beside the blocks' own noise.
Doubt = Literal[
    "pauses",
    "slow_steps",
    "unbroken",
    "scan",
    "drift",
    "first_wait",
    "restart",
    "first_sight",
    "restore",
    "other_programs",
    "contention",
    "queue",
    "rest",
    "copy",
    "preparing",
]


@dataclass(frozen=True)
class Stall:
    """A share is 1 - step_ms / end_to_end_ms."""

    step_ms: float
    end_to_end_ms: float
    interval: tuple[float, float]
    parts_ms: dict[str, float]  # waiting, device, contention and unexplained, per step
    spread: float  # of the blocks' shares
    has_trend: bool  # across the epoch
    doubts: dict[Doubt, float] = field(default_factory=dict)  # by how much each has widened the interval

    @property
    def share(self) -> float:
        return 1 - self.step_ms / self.end_to_end_ms

    def widened(self, doubt: Doubt, low: float, high: float) -> "Stall":
        """Give the stall with an interval that also holds `low` and `high`."""
        interval = min(low, self.interval[0]), min(1.0, max(high, self.interval[1]))
        added = interval[1] - interval[0] - (self.interval[1] - self.interval[0])
        return replace(self, interval=interval, doubts=self.doubts | {doubt: added}) if added > 1e-9 else self

    def with_cost(self, doubt: Doubt, low_ms: float, mean_ms: float, high_ms: float) -> "Stall":
        """Give the stall with a further wait in each step."""

        def after(share: float, ms: float) -> float:
            steps = 1 / max(1e-9, 1 - share)  # that would fit into one, end to end
            return 1 - 1 / max(min(1.0, steps), steps + ms / max(1e-9, self.step_ms))

        low, high = self.interval
        parts_ms = self.parts_ms | {"waiting": self.parts_ms["waiting"] + mean_ms}
        interval = after(low, mean_ms), after(high, mean_ms)
        moved = replace(self, end_to_end_ms=self.end_to_end_ms + mean_ms, interval=interval, parts_ms=parts_ms)
        return moved.widened(doubt, after(low, low_ms), after(high, high_ms))


def estimate_stall(timings: Timings, ranks: list[list[CountedSteps]], is_placed: bool = False) -> Stall:
    """Estimate the stall from the blocks alone. If they are `is_placed`, their weights follow from their positions."""
    weights = np.array([counted.weight for counted in ranks[0]])
    # The job moves at the pace of its slowest rank. Ranks that synchronise differ only by noise.
    together = max((np.array([fmean(counted.together_ms) for counted in rank]) for rank in ranks), key=weights.dot)
    alone = max((np.array([fmean(counted.alone_ms) for counted in rank]) for rank in ranks), key=weights.dot)
    step_ms = float(weights @ alone)
    end_to_end_ms = float(weights @ together)
    positions = np.array([counted.block.position for counted in ranks[0]], float) if is_placed else None
    margin, has_trend = margin_of(alone, together, weights, LOOK_ALPHAS[timings.look], positions)
    share = 1 - step_ms / end_to_end_ms
    parts_ms = _split(timings, ranks, max(0.0, end_to_end_ms - step_ms))
    interval = share - margin, min(1.0, share + margin)
    stall = Stall(step_ms, end_to_end_ms, interval, parts_ms, spread_of(alone, together, weights), has_trend)
    restore_ms = min(step_ms, max(rank.restore_ms or 0.0 for rank in timings.ranks))  # it may hide as much waiting
    return stall.widened("restore", share, share + margin + restore_ms / end_to_end_ms)


def verdict_of(epoch: Stall, timings: Timings) -> Verdict:
    if timings.interrupted and len(timings.ranks[0].blocks) < MIN_BLOCKS:
        return "inconclusive"
    if epoch.interval[0] - epoch.parts_ms["unexplained"] / epoch.end_to_end_ms > STALL_LIMIT:
        return "data_bound"
    is_bounded = all(rank.read_ahead.source != "unbounded" for rank in timings.ranks)
    return "compute_bound" if epoch.interval[1] < STALL_LIMIT and is_bounded else "inconclusive"


def _split(timings: Timings, ranks: list[list[CountedSteps]], stall_ms: float) -> dict[str, float]:
    """Charge the stall to each cause in turn, up to the evidence for it."""

    def latest_ms(name: str) -> float:
        """Ranks wait for whichever of them is late, and that may be another one at each step."""
        by_block = {id(blocks[0]): blocks for blocks in zip(*ranks, strict=True)}
        return mean_over(
            ranks[0], lambda counted: np.max([getattr(own, name) for own in by_block[id(counted)]], 0).tolist()
        )

    # A loader that computes on the GPU slows the step's own kernels, and leaves no other trace.
    shares_gpu = any(rank.loads_on_device for rank in timings.ranks)
    is_replayed = ranks[0][0].block.is_replayed  # otherwise contention is all that the steps were shortened by
    host_ms = sum(_host_pressure_ms(rank.blocks) for rank in timings.ranks) if is_replayed else stall_ms
    device_ms = stall_ms if shares_gpu else latest_ms("copy_ms")
    parts = {}
    for cause, most_ms in {"waiting": latest_ms("wait_ms"), "device": device_ms, "contention": host_ms}.items():
        parts[cause] = min(stall_ms, most_ms)
        stall_ms -= parts[cause]
    return parts | {"unexplained": stall_ms}


def _host_pressure_ms(blocks: list[Block]) -> float:
    """Bound what loading took from each step: its CPU time, and the step's wait for a core."""

    def per_step(experiment: str) -> float:
        series = [getattr(block, experiment) for block in blocks]
        used = sum(part.usage.helpers_cpu_ms + part.usage.queued_ms for part in series)
        return float(used / sum(len(part.period_ms) for part in series))

    return max(0.0, per_step("together") - per_step("model"))
