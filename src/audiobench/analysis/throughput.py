"""Audio per second, padding, and where the device's time goes.

Clips vary in length, so a rate divides a time by the audio that set that time, and not by another sample's.
"""

from statistics import fmean
from typing import Literal

import numpy as np

from audiobench.analysis.stall import STALL_LIMIT, Stall, estimate_stall
from audiobench.analysis.steady import Steps, counted_steps, loader_alone_ms, steady_pulls
from audiobench.result.answer import Setup
from audiobench.result.timings import RankTimings, Series, Timings

PacedBy = Literal["fresh batches", "replayed batches", "neither"]


def paced_by(timings: Timings, setup: Setup | None) -> PacedBy:
    """Whose lengths set the end-to-end time: the batches being loaded, or the copies being stepped on."""
    stall = estimate_stall(timings)
    waits = stall.parts_ms["waiting"] > STALL_LIMIT * stall.end_to_end_ms
    if waits and max(loader_alone_ms(timings)) > stall.end_to_end_ms / 2:  # a quick loader adds only its hand-over
        return "fresh batches"
    return "neither" if setup and setup.step_is_fixed else "replayed batches"


def padding_share(timings: Timings) -> float | None:
    """Over every batch whose length is known."""
    loaded = [series for rank in timings.ranks for series in _loading(rank)]
    replayed = [batch for rank in timings.ranks for block in rank.blocks for batch in block.batches]
    audio = sum(sum(one.audio_seconds) for one in loaded) + sum(one.audio_seconds or 0 for one in replayed)
    padded = sum(sum(one.padded_seconds) for one in loaded) + sum(one.padded_seconds or 0 for one in replayed)
    return max(0.0, 1 - audio / padded) if audio else None


def training_rate(timings: Timings, pace: PacedBy) -> float | None:
    """Unpadded audio seconds a second, end to end, over all ranks."""
    padding, ranks = padding_share(timings), counted_steps(timings)
    if padding is None:
        return None

    def audio_per_step(record: RankTimings, blocks: list[Steps]) -> float:
        if pace == "replayed batches" or not blocks[0].block.together.audio_seconds:
            return fmean(seconds for one in blocks for seconds in one.padded_seconds) * (1 - padding)
        if pace == "fresh batches":
            return fmean(one.block.together.audio_seconds[index] for one in blocks for index in one.indices)
        return fmean(seconds for series in _loading(record) for seconds in series.audio_seconds)

    step_ms = max(fmean(ms for one in blocks for ms in one.together_ms) for blocks in ranks)
    return 1e3 * sum(map(audio_per_step, timings.ranks, ranks)) / step_ms


def loading_rate(timings: Timings) -> float:
    """The same for built-in loaders alone, if all kept to the slowest one's pace."""
    audio_seconds, batch_ms = 0.0, 0.0
    for rank in timings.ranks:
        pulls = steady_pulls(rank)
        audio_seconds += fmean(one.audio_seconds[index] for one, index in pulls)
        batch_ms = max(batch_ms, fmean(one.period_ms[index] for one, index in pulls))
    return 1e3 * audio_seconds / batch_ms


def time_shares(timings: Timings, stall: Stall, padding: float | None) -> dict[str, float]:
    """The mean device's time, taking a step's cost to be in proportion to its padded audio."""
    if padding is None:
        return {}
    ranks = counted_steps(timings)
    padded = np.array([[seconds for one in blocks for seconds in one.padded_seconds] for blocks in ranks])
    own_wait_ms = fmean(ms for blocks in ranks for one in blocks for ms in one.wait_ms)
    stalled, unexplained = max(0.0, stall.share), stall.parts_ms["unexplained"] / stall.end_to_end_ms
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
    """End to end, over all ranks. The wait is split in proportion to a batch's reading and its other stages."""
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
