"""Findings that are not causes of the stall: what limits the answer, and losses that the stall leaves out."""

from statistics import fmean

from audiobench.analysis.load import SATURATED, load_of
from audiobench.analysis.stall import STALL_LIMIT, estimate_stall
from audiobench.analysis.units import count, ms, percent
from audiobench.result.answer import Finding, Setup, Summary
from audiobench.result.timings import Timings

NOTABLE_PADDING = 0.1  # of the device's time
SUGGESTED_BUCKETS = 10


def find_cautions(summary: Summary, timings: Timings, setup: Setup | None) -> list[Finding]:
    cautions = (
        _crowded(timings),
        _shared_clips(timings),
        _in_place(summary, timings),
        _unbounded_queue(timings),
        _undecided(summary, timings, setup),
        _pauses(timings),
        None if setup else _restarts(summary, timings),  # a built-in loader restarts only to empty the page cache
        _new_shapes(summary, timings),
        _padding(summary, timings, setup),
    )
    return [caution for caution in cautions if caution]


def _crowded(timings: Timings) -> Finding | None:
    cores = min(rank.cores for rank in timings.ranks)
    if cores >= 1 or len(timings.ranks) == 1:
        return None
    return Finding(
        "too_many_ranks",
        f"Ranks outnumber cores: each has {cores:.2g} of one, so they slow each other down even with no loader. "
        "This says little about a host with cores to spare.",
    )


def _shared_clips(timings: Timings) -> Finding | None:
    # A DistributedSampler evens ranks out with fewer repeats than there are ranks.
    if timings.shared_clips < len(timings.ranks):
        return None
    return Finding(
        "ranks_share_clips",
        f"Of {count(timings.sampled_clips, 'clip')} sampled from the first epoch, {timings.shared_clips:,} came on "
        "more than one rank. Unless you resample on purpose, the data is not split: use a DistributedSampler, or "
        "split the shards by rank.",
    )


def _in_place(summary: Summary, timings: Timings) -> Finding | None:
    restore_ms = max(rank.restore_ms or 0.0 for rank in timings.ranks)
    if restore_ms < 0.01 * summary.step_ms or not restore_ms:
        return None
    return Finding(
        "step_changes_batch",
        f"The step changes its batch, so it got a copy each time. That adds {ms(restore_ms)} ms to the model's "
        f"{ms(summary.step_ms)} ms, which training does not pay. The stall's interval allows for that.",
    )


def _unbounded_queue(timings: Timings) -> Finding | None:
    if all(rank.read_ahead.source != "unbounded" for rank in timings.ranks):
        return None
    return Finding(
        "queue_depth_unknown",
        "The loader kept reading ahead for as long as it was left idle, so its queue may have hidden a stall. "
        "Pass workers= and prefetch= to measure(), or more seconds.",
    )


def _undecided(summary: Summary, timings: Timings, setup: Setup | None) -> Finding | None:
    low, high = summary.stall_interval
    if not low <= STALL_LIMIT <= high:
        return None
    return Finding(
        "undecided",
        f"The stall lies between {percent(low)} and {percent(high)}, on both sides of the {percent(STALL_LIMIT)} mark. "
        "A longer measurement, or a quieter machine, narrows that.",
        [f"measure.seconds={3 * max(timings.budget_seconds, timings.elapsed_seconds):.0f}"] if setup else [],
    )


def _pauses(timings: Timings) -> Finding | None:
    rank = max(timings.ranks, key=lambda rank: sum(rank.pauses_ms))
    if not rank.pauses_ms:
        return None
    message = (
        f"The loader paused {count(len(rank.pauses_ms), 'time')} in {rank.pulls:,} batches, for up to "
        f"{ms(max(rank.pauses_ms))} ms. Opening a shard or refilling a shuffle buffer can do that; a deeper queue "
        "rides it out."
    )
    if estimate_stall(timings).unsampled_pause_ms:
        message += " The timed steps missed the longest, so the stall may be too low. Its interval allows for that."
    return Finding("pauses", message)


def _restarts(summary: Summary, timings: Timings) -> Finding | None:
    restarts_ms = [restart for rank in timings.ranks for restart in rank.restart_ms]
    if not restarts_ms or fmean(restarts_ms) < max(50.0, 3 * summary.end_to_end_ms):
        return None
    return Finding(
        "epoch_restart",
        f"Starting a new epoch takes {ms(fmean(restarts_ms))} ms, which the stall does not count. It matters if "
        "epochs are short; a DataLoader's persistent_workers=True saves part of it.",
    )


def _new_shapes(summary: Summary, timings: Timings) -> Finding | None:
    extras_ms = [
        fmean(block.model.period_ms[: len(block.batches)]) - fmean(block.model.period_ms[block.model.timed_from :])
        for block in timings.ranks[0].blocks[-3:]  # by now a fixed set of shapes has been seen
    ]
    if min(extras_ms) < max(2.0, 0.25 * summary.step_ms):
        return None
    return Finding(
        "new_shapes",
        f"A step takes {ms(fmean(extras_ms))} ms longer on a batch that it has not seen, most likely for its new "
        "shape. No figure here includes that. Training pays it until the shapes repeat, and its stall is smaller "
        "meanwhile. Pad to fewer distinct lengths, and leave cudnn.benchmark off.",
    )


def _padding(summary: Summary, timings: Timings, setup: Setup | None) -> Finding | None:
    shares = summary.time_shares
    if summary.padding_share is None or shares["padding"] < max(NOTABLE_PADDING, shares["waiting_for_data"]):
        return None
    lead = (
        f"{percent(summary.padding_share)} of each batch is padding, which a model computes on like audio: a larger "
        "loss than waiting for data."
    )
    if setup and setup.fixed_seconds:
        return Finding("padding", f"{lead} The pipeline pads each clip to {setup.fixed_seconds:g} s: join short clips.")
    if setup and setup.step_is_fixed:
        lead += " (The emulated step ignores it, unless you set model.ms_per_audio_second.)"
    overrides = [f"loader.buckets={max(SUGGESTED_BUCKETS, 2 * setup.buckets)}"] if setup else []
    advice = "Batching clips of like length recovers most of it."
    # Waiting for a GPU keeps a host busy too, so this is only a doubt.
    if timings.ranks[0].device != "cpu" and load_of(timings, setup).step_cpu_share >= SATURATED:
        advice += (
            " But the host is busy throughout the step: if launching kernels sets its pace, padding costs little. "
            "Compare before you change it."
        )
    return Finding("padding", f"{lead} {advice}", overrides)
