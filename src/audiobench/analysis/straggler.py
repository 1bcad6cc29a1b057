"""Which rank the others wait for, and why."""

from dataclasses import dataclass
from statistics import fmean, median
from typing import Literal

from audiobench.analysis.steady import counted_steps, loader_alone_ms
from audiobench.result.timings import Timings

NOTABLE_SHARE = 0.05  # of a step


@dataclass(frozen=True)
class RankFigures:
    """One rank's means per batch."""

    rank: int
    loader_ms: float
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


def rank_figures(timings: Timings) -> list[RankFigures]:
    figures = []
    for rank, (blocks, loader_ms) in enumerate(zip(counted_steps(timings), loader_alone_ms(timings), strict=True)):
        steps = sum(len(block.indices) for block in blocks)
        figures.append(
            RankFigures(
                rank=rank,
                loader_ms=loader_ms,
                loading_ms=sum(sum(block.wait_ms) + sum(block.copy_ms) for block in blocks) / steps,
                step_ms=sum(sum(block.alone_ms) for block in blocks) / steps,
                end_to_end_ms=sum(sum(block.together_ms) for block in blocks) / steps,
                padded_seconds=sum(sum(block.padded_seconds) for block in blocks) / steps,
                block_sizes=[
                    fmean(batch.padded_seconds or batch.size_bytes for batch in block.block.batches) for block in blocks
                ],
            )
        )
    return figures


def find_straggler(timings: Timings) -> Straggler:
    figures = rank_figures(timings)
    starved = max(figures, key=lambda rank: rank.loading_ms)
    if len(figures) == 1:
        return Straggler(0, None)
    excess_ms = starved.loading_ms - median(rank.loading_ms for rank in figures if rank is not starved)
    # Of ranks with equal loaders, whichever is a hair slower does all the waiting. So its loader must be slower too.
    peer_loader_ms = median(rank.loader_ms for rank in figures if rank is not starved)
    held_up = excess_ms > NOTABLE_SHARE * starved.end_to_end_ms and starved.loader_ms > 1.15 * peer_loader_ms

    longest = max(figures, key=lambda rank: fmean(rank.block_sizes))
    peers = [median(sizes) for sizes in zip(*(r.block_sizes for r in figures if r is not longest), strict=True)]
    ratio = sum(longest.block_sizes) / sum(peers) if sum(peers) else 1.0
    # Shuffled clips differ by chance, so the same rank must have the larger batches in nearly every block.
    larger = [own > others for own, others in zip(longest.block_sizes, peers, strict=True)]
    has_longer_clips = ratio > 1.15 and len(larger) >= 4 and fmean(larger) >= 0.9

    if held_up and not (has_longer_clips and longest is starved and starved.loader_ms < 1.25 * ratio * peer_loader_ms):
        return Straggler(starved.rank, "loader", excess_ms)
    if has_longer_clips:
        return Straggler(longest.rank, "clips", ratio)
    return Straggler(starved.rank, None)
