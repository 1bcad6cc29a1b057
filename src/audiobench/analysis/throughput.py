"""Audio per second, padding, and where the device's time goes.

Clips vary in length, so a rate divides a time by the audio that set that time, and not by another sample's.
"""

from statistics import fmean
from typing import Literal

import numpy as np

from audiobench.analysis.stall import Stall
from audiobench.analysis.steady import CountedSteps, mean_over, steady_pulls
from audiobench.result.answer import Setup
from audiobench.result.timings import RankTimings, Series, Timings

PacedBy = Literal["loaded batches", "stepped batches", "neither"]


def padding_share(timings: Timings) -> float | None:
    """Give the share of padding, over every batch whose length is known."""
    loaded = [series for rank in timings.ranks for series in _loading(rank)]
    replayed = [batch for rank in timings.ranks for block in rank.blocks for batch in block.batches]
    audio = sum(sum(series.audio_seconds) for series in loaded) + sum(batch.audio_seconds or 0 for batch in replayed)
    padded = sum(sum(series.padded_seconds) for series in loaded) + sum(batch.padded_seconds or 0 for batch in replayed)
    return max(0.0, 1 - audio / padded) if audio else None


def audio_per_step(rank: RankTimings, blocks: list[CountedSteps], pace: PacedBy, padding: float) -> float:
    """Give one rank's unpadded seconds in a step, from the batches whose lengths set the step's time."""
    if pace == "stepped batches" or not blocks[0].block.together.audio_seconds:
        return mean_over(blocks, lambda counted: counted.padded_seconds) * (1 - padding)
    if pace == "loaded batches":
        return mean_over(
            blocks, lambda counted: [counted.block.together.audio_seconds[index] for index in counted.indices]
        )
    return fmean(seconds for series in _loading(rank) for seconds in series.audio_seconds)


def counts_audio(timings: Timings) -> bool:
    """Tell whether the length of every loaded batch is known."""
    return bool(timings.ranks[0].blocks[0].together.audio_seconds)


def loading_rate(timings: Timings) -> float:
    """Give the unpadded audio seconds a second, or else the batches, of loaders alone at the slowest one's pace."""
    audio_seconds = 0.0
    batch_ms = 0.0
    for rank in timings.ranks:
        pulls = steady_pulls(rank)
        audio_seconds += fmean(series.audio_seconds[index] if series.audio_seconds else 1 for series, index in pulls)
        batch_ms = max(batch_ms, fmean(series.period_ms[index] for series, index in pulls))
    return 1e3 * audio_seconds / batch_ms


def time_shares(ranks: list[list[CountedSteps]], stall: Stall, padding: float, pause_ms: float) -> dict[str, float]:
    """Give the mean device's time, taking a step's cost to be in proportion to its padded audio."""
    padded = np.array([[seconds for block in blocks for seconds in block.padded_seconds] for blocks in ranks])
    own_wait_ms = fmean(mean_over(blocks, lambda counted: counted.wait_ms) for blocks in ranks) + pause_ms / len(ranks)
    stalled = max(0.0, stall.share)
    unexplained = stall.parts_ms["unexplained"] / stall.end_to_end_ms
    # A rank waits for another's late batch, and inside the step for another's longer one.
    for_late_rank = max(0.0, stall.parts_ms["waiting"] - own_wait_ms) / stall.end_to_end_ms
    computing = (1 - stalled) * float(padded.mean() / padded.max(axis=0).mean())
    return {
        "useful_audio": computing * (1 - padding),
        "padding": computing * padding,
        "waiting_for_data": max(0.0, stalled - for_late_rank - unexplained),
        "waiting_for_ranks": 1 - stalled - computing + for_late_rank,
        "unexplained": unexplained,
    }


def storage_figures(setup: Setup, stall: Stall, ranks: int) -> dict[str, float]:
    """Give what all ranks read, end to end.

    The wait is split in proportion to a batch's reading and its other stages.
    """
    batches_per_second = 1e3 * ranks / stall.end_to_end_ms
    reading = setup.stage_ms.get("read", 0.0) / max(1e-9, sum(setup.stage_ms.values()))
    return {
        "megabytes_per_second": setup.batch_bytes * batches_per_second / 1e6,
        "opens_per_second": setup.batch_opens * batches_per_second,
        "storage_stall_ms": stall.parts_ms["waiting"] * reading,
        "preprocessing_stall_ms": stall.parts_ms["waiting"] * (1 - reading),
    }


def _loading(rank: RankTimings) -> list[Series]:
    return [series for block in rank.blocks for series in (block.loader, block.together)]
