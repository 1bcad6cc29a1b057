"""A measured setup under another model."""

from dataclasses import dataclass
from statistics import fmean, median

from audiobench.result.rows import Row


@dataclass(frozen=True)
class SpeedCurve:
    """Training goes at the pace of the loader, or of the step and what the loader adds to it in the same thread."""

    loader_ms: float
    added_ms: float
    batch_seconds: float  # unpadded, over all ranks
    step_ms: float  # of the measured point
    measured: float  # audio seconds a second

    def at(self, step_ms: float) -> float:
        return 1e3 * self.batch_seconds / max(self.loader_ms, step_ms + self.added_ms)


def speed_curve(row: Row) -> SpeedCurve:
    summary = row.summary
    assert summary and summary.audio_seconds_per_second
    ranks = [timings.ranks[summary.slowest_rank] for timings in row.repeats]
    blocks, capacity = [block for rank in ranks for block in rank.blocks], ranks[0].read_ahead.capacity
    added_ms = summary.loader_ms
    if capacity:
        handover_ms = median(ms for block in blocks for ms in block.loader.wait_ms[:capacity][:2])  # the queue was full
        copy_ms = fmean(ms for block in blocks for ms in block.together.copy_ms)
        added_ms = handover_ms + max(copy_ms, summary.stall_ms["device"]) + summary.stall_ms["contention"]
    batch_seconds = summary.audio_seconds_per_second * summary.end_to_end_ms / 1e3
    return SpeedCurve(
        summary.starves_under_ms, added_ms, batch_seconds, summary.step_ms, summary.audio_seconds_per_second
    )
