"""Findings that are not causes of the stall: what limits the answer, and losses that the stall leaves out."""

from collections.abc import Iterator

from audiobench.analysis.analysis import Analysis
from audiobench.analysis.corrections import usual_copy_ms
from audiobench.findings.units import count, ms, size
from audiobench.result.answer import Finding

NOTABLE_UNPINNED_BYTES = 2**16  # CUDA copies less than this without making the host wait


def find_warnings(analysis: Analysis) -> list[Finding]:
    finders = (_crowded, _shared_clips, _unbounded_queue, _new_shapes, _unpinned)
    return [finding for finder in finders for finding in finder(analysis)]


def _crowded(analysis: Analysis) -> Iterator[Finding]:
    cores = min(rank.cores for rank in analysis.timings.ranks)
    if cores < 1 < len(analysis.ranks):
        yield Finding(
            "too_many_ranks",
            f"Ranks outnumber cores: each has {cores:.2g} of one, so they slow each other down even with no loader. "
            "This says little about a host with cores to spare.",
        )


def _shared_clips(analysis: Analysis) -> Iterator[Finding]:
    timings = analysis.timings
    if timings.shared_clips >= len(timings.ranks):  # a DistributedSampler evens ranks out with fewer repeats than that
        yield Finding(
            "ranks_share_clips",
            f"Of {count(timings.sampled_clips, 'clip')} sampled from the first epoch, {timings.shared_clips:,} came on "
            "more than one rank. Unless you resample on purpose, the data is not split: use a DistributedSampler, or "
            "split the shards by rank.",
        )


def _unbounded_queue(analysis: Analysis) -> Iterator[Finding]:
    if any(rank.read_ahead.source == "unbounded" for rank in analysis.timings.ranks):
        yield Finding(
            "queue_depth_unknown",
            "The loader kept reading ahead for as long as it was left idle, so its queue may have hidden a stall. "
            "Pass workers= and prefetch= to measure(), or more seconds.",
        )


def _new_shapes(analysis: Analysis) -> Iterator[Finding]:
    if shapes := analysis.new_shapes:
        yield Finding(
            "new_shapes",
            f"A step takes {ms(shapes.extra_ms)} ms longer on a size of batch that it has not met. No figure here "
            "includes that. Training pays it until the shapes repeat, and its stall is smaller meanwhile. Pad to fewer "
            "distinct lengths, and leave cudnn.benchmark off.",
        )


def _unpinned(analysis: Analysis) -> Iterator[Finding]:
    rank = max(analysis.timings.ranks, key=lambda rank: rank.unpinned_bytes)
    if rank.unpinned_bytes < NOTABLE_UNPINNED_BYTES:
        return
    copy_ms = usual_copy_ms(rank)
    cost = f" That copy takes {ms(copy_ms)} ms a step." if rank.copies_in_step and copy_ms else ""
    yield Finding(
        "unpinned",
        f"{size(rank.unpinned_bytes)} of each batch is not in pinned memory, so the host waits for its copy to the "
        f"GPU.{cost} Pin the batches, and copy them with non_blocking=True.",
        ["loader.pin_memory=True"],
    )
