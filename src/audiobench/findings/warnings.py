"""Findings that are not causes of the stall: what limits the answer, and losses that the stall leaves out."""

from collections.abc import Iterator
from statistics import fmean

from audiobench.analysis.analysis import Analysis
from audiobench.analysis.load import SATURATED
from audiobench.findings.units import count, ms, percent
from audiobench.result.answer import Finding

NOTABLE_PADDING = 0.1  # of the device's time
NOTABLE_RESTORE = 0.01  # of the step
NOTABLE_SHAPE_MS, NOTABLE_SHAPE_SHARE = 2.0, 0.25  # a step's extra time on a new shape is said if it passes both
SUGGESTED_BUCKETS = 10


def find_warnings(analysis: Analysis) -> list[Finding]:
    finders = (_crowded, _shared_clips, _in_place, _unbounded_queue, _new_shapes, _padding)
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


def _in_place(analysis: Analysis) -> Iterator[Finding]:
    restore_ms, step_ms = max(rank.restore_ms or 0.0 for rank in analysis.timings.ranks), analysis.stall.step_ms
    if restore_ms and restore_ms >= NOTABLE_RESTORE * step_ms:
        yield Finding(
            "step_changes_batch",
            f"The step changes its batch, so it got a copy each time. That adds {ms(restore_ms)} ms to the model's "
            f"{ms(step_ms)} ms, which training does not pay. The stall's interval allows for that.",
        )


def _unbounded_queue(analysis: Analysis) -> Iterator[Finding]:
    if any(rank.read_ahead.source == "unbounded" for rank in analysis.timings.ranks):
        yield Finding(
            "queue_depth_unknown",
            "The loader kept reading ahead for as long as it was left idle, so its queue may have hidden a stall. "
            "Pass workers= and prefetch= to measure(), or more seconds.",
        )


def _new_shapes(analysis: Analysis) -> Iterator[Finding]:
    if not analysis.is_replayed:  # real training's steps include that
        return
    extras_ms = [
        fmean(block.model.period_ms[: len(block.batches)]) - fmean(block.model.period_ms[block.model.timed_from :])
        for block in [one.block for one in analysis.steps[0]][-3:]  # by now a fixed set of shapes has been seen
    ]
    if min(extras_ms) >= max(NOTABLE_SHAPE_MS, NOTABLE_SHAPE_SHARE * analysis.stall.step_ms):
        yield Finding(
            "new_shapes",
            f"A step takes {ms(fmean(extras_ms))} ms longer on a batch that it has not seen, most likely for its new "
            "shape. No figure here includes that. Training pays it until the shapes repeat, and its stall is smaller "
            "meanwhile. Pad to fewer distinct lengths, and leave cudnn.benchmark off.",
        )


def _padding(analysis: Analysis) -> Iterator[Finding]:
    shares, setup = analysis.summary.time_shares, analysis.setup
    if analysis.padding is None or shares["padding"] < max(NOTABLE_PADDING, shares["waiting_for_data"]):
        return
    if setup and setup.buckets > 1 and not setup.fixed_seconds:  # they are batched by length already
        return
    overrides = [f"loader.buckets={SUGGESTED_BUCKETS}"] if setup else []
    advice = "Batching clips of like length recovers most of it."
    if setup and setup.step_is_fixed:
        advice = f"(The emulated step ignores it, unless you set model.ms_per_audio_second.) {advice}"
    # Waiting for a GPU keeps a host busy too, so this is only a doubt.
    if (
        analysis.timings.ranks[0].device != "cpu"
        and analysis.has_loader_alone
        and analysis.load.step_cpu_share >= SATURATED
    ):
        advice += (
            " But the host is busy throughout the step: if launching kernels sets its pace, padding costs little. "
            "Compare before you change it."
        )
    if setup and setup.fixed_seconds:
        advice, overrides = f"The pipeline pads each clip to {setup.fixed_seconds:g} s: join short clips.", []
    lead = f"{percent(analysis.padding)} of each batch is padding, which a model computes on like audio"
    yield Finding("padding", f"{lead}: a larger loss than waiting for data. {advice}", overrides)
