"""Which iterations count, and how much."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from statistics import fmean

from audiobench.analysis.contention import own_steps_ms
from audiobench.analysis.rare import Rare
from audiobench.errors import InputError
from audiobench.result.timings import Block, RankTimings, Series, Timings


def steady_indices(
    ranks: Sequence[Series], burst: int, *pause_pulls: Collection[int], slow: Collection[int] = ()
) -> list[int]:
    """List the timed iterations that nothing disturbed on any rank, in runs of whole bursts.

    A restart disturbs a burst, and so does a pause, which is given by rank. A `slow` step, given by its number,
    disturbs all that follow it, since the loader's queue fills meanwhile.
    """
    starts = [restart for series in ranks for restart in series.restarts]
    starts += [pull - series.first_pull for series, pulls in zip(ranks, pause_pulls, strict=False) for pull in pulls]
    disturbed = {start + offset for start in starts for offset in range(burst + 1)}
    first = ranks[0]
    end = min([len(first.period_ms), *(step - first.first_step for step in slow if step >= first.first_step)])
    timed = range(first.timed_from, end)
    unit = 1 if first.is_paced_by_step else max(1, burst)
    steady: list[int] = []
    for is_disturbed, group in groupby(timed, disturbed.__contains__):
        run = list(group)
        if not is_disturbed:
            steady += run[: len(run) - len(run) % unit]
    return steady


@dataclass(frozen=True)
class CountedSteps:
    """One rank's counted end-to-end steps of one block. The lists run in parallel."""

    block: Block
    indices: list[int]
    model_ms: list[float]  # the timed steps of the model alone, with any slow one at its usual length
    weight: float  # the share of the run, or of the epoch, that the block stands for

    @property
    def together_ms(self) -> list[float]:
        return [self.block.together.period_ms[index] for index in self.indices]

    @property
    def wait_ms(self) -> list[float]:
        return [self.block.together.wait_ms[index] for index in self.indices]

    @property
    def copy_ms(self) -> list[float]:
        return [self.block.together.copy_ms[index] for index in self.indices]

    @property
    def alone_ms(self) -> list[float]:
        """What the same step took with the loader idle."""
        return [self.model_ms[position % len(self.model_ms)] for position in self._positions]

    @property
    def padded_seconds(self) -> list[float]:
        return [self.block.batches[at % len(self.block.batches)].padded_seconds or 0.0 for at in self._positions]

    @property
    def _positions(self) -> list[int]:
        return [index - self.block.together.timed_from for index in self.indices]


def mean_over(blocks: Sequence[CountedSteps], values: Callable[[CountedSteps], Sequence[float]]) -> float:
    """Give the mean of a step's `values` over the epoch."""
    return sum(block.weight * fmean(values(block)) for block in blocks)


def has_steady_steps(timings: Timings, rare: Rare) -> bool:
    """Tell whether two blocks keep some of their steps, once the `rare` events are taken out."""
    kept = [bool(_indices(blocks, timings, rare)) for blocks in timings.blocks_across_ranks()]
    return sum(kept) >= min(2, len(kept))


def counted_steps(
    timings: Timings, rare: Rare, span: int | None, contention: float, device_ms: float | None
) -> list[list[CountedSteps]]:
    """List, for each rank, its steps in each block that has any.

    With a `span`, blocks lie about in so many batches, and each stands for those that are nearest to it. A step of
    real training would have been shorter alone by the share `contention`. On a device that the clock cannot see, it
    takes `device_ms`; or less for the host, while that device's queue fills.
    """
    by_block = []
    for blocks in timings.blocks_across_ranks():
        if indices := _indices(blocks, timings, rare):
            if blocks[0].is_replayed:
                alone_ms = [_usual_ms(block.model, rare) for block in blocks]
            elif device_ms:
                alone_ms = [[min(device_ms, fmean(block.together.period_ms))] for block in blocks]
            else:
                own_ms = own_steps_ms([block.together for block in blocks])
                alone_ms = [[ms * (1 - contention) for ms in own_ms]] * len(blocks)
            by_block.append(
                [CountedSteps(block, indices, ms, len(indices)) for block, ms in zip(blocks, alone_ms, strict=True)]
            )
    if not by_block:
        raise InputError("The loader's epochs are too short to reach a steady state. Give it more data, or repeat it.")
    weights = [ranks[0].weight for ranks in by_block]
    if span:
        positions = [ranks[0].block.position or 0 for ranks in by_block]
        weights = nearest_batches(positions, 0, max(span, max(positions) + 1))
    weighted = (
        [replace(rank, weight=weight / sum(weights)) for rank in ranks]
        for ranks, weight in zip(by_block, weights, strict=True)
    )
    return [list(steps) for steps in zip(*weighted, strict=True)]


def steady_pulls(rank: RankTimings, pause_pulls: Collection[int] = ()) -> list[tuple[Series, int]]:
    """Give the counted iterations of the loader alone."""
    series = [block.loader for block in rank.blocks]
    return [(alone, index) for alone in series for index in steady_indices([alone], rank.read_ahead.burst, pause_pulls)]


def _indices(blocks: Sequence[Block], timings: Timings, rare: Rare) -> list[int]:
    burst = max(rank.read_ahead.burst for rank in timings.ranks)
    return steady_indices([block.together for block in blocks], burst, *rare.pause_pulls, slow=rare.slow)


def _usual_ms(model: Series, rare: Rare) -> list[float]:
    numbered = enumerate(model.timed_ms, model.first_step + model.timed_from)
    return [min(ms, rare.slow[step].usual_ms) if step in rare.slow else ms for step, ms in numbered]


def nearest_batches(positions: list[int], start: int, end: int) -> list[float]:
    """Count the batches from `start` to `end` that are nearest to each position. Equal positions share theirs."""
    distinct = sorted(set(positions))
    middles = [min(max(start, (earlier + later) / 2), end) for earlier, later in pairwise(distinct)]
    widths = [right - left for left, right in pairwise([start, *middles, end])]
    return [widths[distinct.index(position)] / positions.count(position) for position in positions]
