"""Which rank the others wait for, and why."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from statistics import fmean, median
from typing import Literal

from audiobench.analysis.delivery import steady_stretches_ms
from audiobench.analysis.stall import MIN_BLOCKS
from audiobench.analysis.steady import CountedSteps, mean_over, steady_pulls
from audiobench.result.timings import RankTimings

NOTABLE_SHARE = 0.05  # of a step
SLOWER_RATIO = 1.15  # ranks' loaders, and their batches' sizes, differ by less than this by chance
LENGTH_SLACK = 1.25  # longer clips explain a slower loader up to this much beyond their own ratio
STEADY_SHARE = 0.9  # of the blocks, in which the same rank must have the larger batches


@dataclass(frozen=True)
class RankFigures:
    """One rank's means per batch."""

    loader_ms: float
    unpaused_ms: float  # the same, without the pauses that are counted by their rate
    loading_ms: float  # of an end-to-end step, spent in next() and to_device
    step_ms: float  # in a synchronised step this includes waiting for other ranks
    end_to_end_ms: float
    padded_seconds: float  # 0 when the batches were not described
    block_sizes: list[float]  # padded seconds if known, else bytes


@dataclass(frozen=True)
class Straggler:
    rank: int
    cause: Literal["loader", "clips"] | None  # None: no rank stands out
    excess: float = 0.0  # loader: ms more loading per step than the others; clips: ratio of batch sizes


def rank_figures(
    rank: RankTimings, blocks: list[CountedSteps], pause_pulls: Collection[int], is_placed: bool
) -> RankFigures:
    """If the blocks are `is_placed`, each stands for its own part of the epoch."""
    pulls = steady_pulls(rank, pause_pulls)
    weights = {id(block.block.loader): block.weight for block in blocks}
    counts = Counter(id(series) for series, _ in pulls)
    shares = [weights.get(id(series), 0.0) / counts[id(series)] if is_placed else 1.0 for series, _ in pulls]
    total_ms = sum(share * series.period_ms[at] for share, (series, at) in zip(shares, pulls, strict=True))
    unpaused_ms = total_ms / (sum(shares) or 1.0)
    if pulls and (scanned := [ms for waits_ms in steady_stretches_ms(rank) for ms in waits_ms]):
        copy_ms = fmean(series.copy_ms[at] for series, at in pulls)
        if copy_ms < NOTABLE_SHARE * unpaused_ms:  # a scan leaves the copy out
            unpaused_ms = (total_ms + sum(scanned)) / (len(pulls) + len(scanned))
    if not pulls:  # it was not timed alone, so this is its pace in training
        unpaused_ms = mean_over(blocks, lambda steps: [steps.block.making_ms or fmean(steps.wait_ms)])
    return RankFigures(
        loader_ms=unpaused_ms + (sum(rank.pauses_ms) / rank.pulls if pause_pulls else 0.0),
        unpaused_ms=unpaused_ms,
        loading_ms=mean_over(blocks, lambda counted: counted.wait_ms)
        + mean_over(blocks, lambda counted: counted.copy_ms),
        step_ms=mean_over(blocks, lambda counted: counted.alone_ms),
        end_to_end_ms=mean_over(blocks, lambda counted: counted.together_ms),
        padded_seconds=mean_over(blocks, lambda counted: counted.padded_seconds),
        block_sizes=[
            fmean(batch.padded_seconds or batch.size_bytes for batch in block.block.batches) for block in blocks
        ],
    )


def find_straggler(figures: list[RankFigures]) -> Straggler:
    starved = max(figures, key=lambda rank: rank.loading_ms)
    if len(figures) == 1:
        return Straggler(0, None)
    excess_ms = starved.loading_ms - median(rank.loading_ms for rank in figures if rank is not starved)
    # Of ranks with equal loaders, whichever is a hair slower does all the waiting. So its loader must be slower too.
    peer_loader_ms = median(rank.loader_ms for rank in figures if rank is not starved)
    held_up = excess_ms > NOTABLE_SHARE * starved.end_to_end_ms and starved.loader_ms > SLOWER_RATIO * peer_loader_ms

    longest = max(figures, key=lambda rank: fmean(rank.block_sizes))
    peers = [median(sizes) for sizes in zip(*(r.block_sizes for r in figures if r is not longest), strict=True)]
    ratio = sum(longest.block_sizes) / sum(peers) if sum(peers) else 1.0
    # Shuffled clips differ by chance, so the same rank must have the larger batches in nearly every block.
    larger = [own > others for own, others in zip(longest.block_sizes, peers, strict=True)]
    has_longer_clips = ratio > SLOWER_RATIO and len(larger) >= MIN_BLOCKS and fmean(larger) >= STEADY_SHARE

    is_explained = longest is starved and starved.loader_ms < LENGTH_SLACK * ratio * peer_loader_ms
    if held_up and not (has_longer_clips and is_explained):
        return Straggler(figures.index(starved), "loader", excess_ms)
    if has_longer_clips:
        return Straggler(figures.index(longest), "clips", ratio)
    return Straggler(figures.index(starved), None)
