"""The memory that a loader will take, estimated before it starts. It errs low, and so refuses only what cannot fit."""

import math
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from audiobench.backends.base import Backend
from audiobench.corpus import audio
from audiobench.corpus.catalog import Catalog
from audiobench.distributed.launcher import find_place
from audiobench.errors import InputError
from audiobench.findings.units import count, duration, size
from audiobench.host.resources import total_memory_bytes
from audiobench.pipeline.stage import Signal

SAMPLE_CLIPS = 9  # whose headers are read, if no durations are stated
UNKNOWN_SECONDS = 1.0  # of a clip whose header would be costly to reach
FLOAT_BYTES = 4
WORK_COPIES = 3  # of a clip's largest stage: a complex spectrum, and its power
PROCESS_BYTES = 20 * 2**20  # that a forked worker comes to have to itself
LONG_SECONDS = 120.0  # of a clip, from which cutting it is the likely cure
MAX_REPEATED_SECONDS = 36_000.0  # of audio in a batch that a few clips are repeated to fill


class _Lengths(NamedTuple):
    usual: float
    longest: float


def require_fitting(backend: Backend, *, repeats: bool) -> None:
    """A loader that is timed `repeats` its clips, and so fills every batch and queue however few they are."""
    job = backend.job
    clips = job.catalog.clips
    usual, longest = _lengths(job.catalog)
    batch_clips = job.batching.fitting(usual) if repeats else min(len(clips), job.batching.fitting(usual))
    batch_key = "loader.batch_seconds" if job.batching.seconds else "loader.batch_size"
    if job.batching.sizes:
        batch_key = "loader.bucket_sizes"
    lower = "Lower"
    if longest > LONG_SECONDS:
        lower = f"Clips last up to {duration(longest)}: cut them with data.window_seconds=30. Or lower"
    if batch_clips > len(clips) and batch_clips * usual > MAX_REPEATED_SECONDS:
        raise InputError(
            f"To fill a batch of {batch_clips:,}, the corpus's {count(len(clips), 'clip')} would be repeated to "
            f"{duration(batch_clips * usual)} of audio, and the limit is {duration(MAX_REPEATED_SECONDS)}.\n"
            f"{lower} {batch_key}."
        )
    pipeline = job.pipeline
    place = find_place()
    memory = total_memory_bytes()
    ranks = place.ranks_here
    lanes = backend.plans
    share = len(clips) / place.world_size
    has_segments = any(clip.is_segment for clip in job.catalog.examples)  # which are not read with their recordings
    encoded_bytes = 0.0 if has_segments else float(clips.sizes.clip(min=0).mean())
    batch_bytes = batch_clips * _size_bytes(pipeline.output, usual)
    work_bytes, most_work_bytes = (
        WORK_COPIES * max(_size_bytes(pipeline.before(stage), seconds) for stage in (*pipeline.stages, None))
        for seconds in (usual, longest)
    )
    making_bytes = batch_bytes + batch_clips * encoded_bytes + work_bytes
    batches = math.inf if repeats else math.ceil(share / batch_clips)
    is_mixed = job.catalog.shards and job.batching.shuffle
    mixing_bytes = encoded_bytes * min(lanes * job.batching.mixed_clips, share) if is_mixed else 0
    has_processes = job.backend.pool == "process" and not backend.traits.native_threads
    process_bytes = job.workers * PROCESS_BYTES if has_processes else 0
    own_bytes = min(lanes, batches) * making_bytes + min(backend.read_ahead.capacity + 1, batches) * batch_bytes
    needed = ranks * (own_bytes + mixing_bytes + process_bytes) + most_work_bytes - work_bytes
    if needed > memory:
        is_batch_too_large = max(ranks * (making_bytes + 3 * batch_bytes), most_work_bytes) > memory
        keys = f"{batch_key}, or the sizes in pipeline" if is_batch_too_large else "loader.workers or loader.prefetch"
        if ranks * mixing_bytes > needed / 2:
            keys = "loader.shuffle_clips"
        raise InputError(
            f"The loader would take about {size(needed)} of memory, and there is {size(memory)}: batches of "
            f"{size(batch_bytes)}, {job.prefetch:,} queued, {count(job.workers, 'worker')}, {count(ranks, 'rank')}.\n"
            f"{lower} {keys}."
        )


def _size_bytes(signal: Signal, seconds: float) -> float:
    return FLOAT_BYTES * signal.bins * signal.rate_hz * (signal.fixed_seconds or seconds)


def _lengths(catalog: Catalog) -> _Lengths:
    clips = catalog.clips
    seconds = clips.seconds[clips.seconds > 0].tolist()
    if not (seconds or catalog.is_remote or catalog.is_sequential):
        for clip in clips.take([*range(0, len(clips), math.ceil(len(clips) / SAMPLE_CLIPS)), *clips.longest(1)]):
            with suppress(InputError):  # reading it will say what is wrong
                if not clip.frame_rate_hz and (header := audio.ordinary_header(clip, None)):
                    seconds.append(header.frames / header.rate_hz)
    if seconds:
        return _Lengths(max(0.01, float(np.median(seconds))), max(seconds))
    return _Lengths(UNKNOWN_SECONDS, UNKNOWN_SECONDS)
