"""A separate pass over a sample of clips, for the cost of each stage and of the storage."""

import math
import random
import tarfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

from audiobench.corpus import audio
from audiobench.corpus.catalog import BadClipError, Clip, Clips
from audiobench.corpus.packing.encode import as_file
from audiobench.corpus.packing.write import add_member
from audiobench.corpus.storage import paths
from audiobench.corpus.storage.sources import UNKNOWN, Source
from audiobench.corpus.storage.tars import TarMember
from audiobench.errors import InputError
from audiobench.loader.loader import Loader
from audiobench.result.answer import SlowClip

SAMPLE_CLIPS = 64
MAX_GROUP_CLIPS = 2048
LARGEST_CLIPS = 8
NAMED_CLIPS = 5


@dataclass(frozen=True)
class Costs:
    stage_ms: dict[str, float]
    first_sight_ms: float
    batch_bytes: float
    batch_opens: float
    slowest: list[SlowClip]
    audio_second_bytes: float = 0.0
    idle_stages: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Timed:
    clip: Clip
    storage_ms: float
    total_ms: float
    size_bytes: float
    seconds: float
    rate_hz: float
    channels: int


def find_costs(loader: Loader) -> Costs:
    job = loader.job
    backend = loader.backend
    measuring = loader.measuring
    planned = [(plan, batch) for plan in measuring.endless_plan() for batch in plan.batches]
    batch_clips = fmean(len(batch) for _, batch in planned)
    drawn = random.Random(0).sample(planned, min(len(planned), 1 + max(2, math.ceil(SAMPLE_CLIPS / batch_clips))))
    is_sequential = job.catalog.is_sequential
    is_costly = measuring.cache == "remote" or is_sequential
    # The backend reads its sample many times over. So it gets clips that lie together, if reading them is costly.
    if is_costly:
        drawn = planned[: len(drawn)]
    batches = [plan.clips_of(batch) for plan, batch in drawn]

    first = measuring.clips[:SAMPLE_CLIPS]
    if job.catalog.has_row_groups:  # a group's first row may pay for them all, so whole groups are timed
        ends = accumulate(map(len, measuring.clips.by_shard()))
        first = measuring.clips[: min(MAX_GROUP_CLIPS, next((end for end in ends if end >= len(first)), len(first)))]
    measuring.evict(first)
    timed = list(_time_clips(first, job.skip_bad))
    if not timed:
        raise InputError("None of the sampled clips can be read. Run audiobench check to list the bad ones.")
    with TemporaryDirectory(prefix="audiobench-") as scratch:
        usable = _usable(batches, job.skip_bad, Path(scratch) if is_costly else None, timed[0].clip)
        stage_ms, first_sight_ms = backend.stage_ms(usable)
    if measuring.cache != "warm" or is_sequential:
        in_tars = job.catalog.layout == "tarred"
        streamed = timed[1:] if in_tars and len(timed) > 1 else timed  # the first pays for the seek
        stage_ms = {"read": 0.0} | stage_ms | {"read": batch_clips * fmean(timing.storage_ms for timing in streamed)}

    clips = job.catalog.clips
    largest = [] if is_sequential else list(_time_clips(clips.take(clips.longest(LARGEST_CLIPS)), job.skip_bad))
    slowest = sorted(
        {timing.clip.id: timing for timing in largest + timed}.values(), key=lambda timing: -timing.total_ms
    )
    return Costs(
        stage_ms=stage_ms,
        first_sight_ms=first_sight_ms,
        batch_bytes=batch_clips * fmean(timed_clip.size_bytes for timed_clip in timed),
        batch_opens=batch_clips * (job.catalog.shards / len(clips) or 1),
        slowest=[SlowClip(timing.clip.id, timing.total_ms, timing.seconds) for timing in slowest[:NAMED_CLIPS]],
        audio_second_bytes=sum(timed_clip.size_bytes for timed_clip in timed)
        / sum(timed_clip.seconds for timed_clip in timed),
        idle_stages=tuple(_idle_stages(largest + timed, job.pipeline.rate_hz)),
    )


def _idle_stages(timed: list[_Timed], rate_hz: int) -> Iterator[str]:
    if all(clip.channels == 1 for clip in timed):
        yield "downmix"
    if all(clip.rate_hz == rate_hz for clip in timed):
        yield "resample"


def _time_clips(clips: Clips, skip_bad: bool) -> Iterator[_Timed]:
    singly = (clips[at : at + 1] for at in range(len(clips)))
    for group in clips.by_shard() if clips[0].source.in_shard else singly:
        start = time.perf_counter()
        previous = None
        for clip, encoded in audio.read_many(group):
            read = time.perf_counter()
            cpu = time.thread_time()
            try:
                samples, rate_hz = audio.decode(clip, encoded)
            except BadClipError:
                if skip_bad:
                    continue
                raise
            done = time.perf_counter()
            cpu = time.thread_time() - cpu
            if encoded is None:  # a segment is read as it is decoded, so its wait is the time off the CPU
                read = done - cpu
                whole_bytes = clip.source.size_bytes
                if whole_bytes == UNKNOWN:
                    whole_bytes = paths.size_of(clip.source.path) or 0
                size_bytes = whole_bytes * len(samples) / (audio.header(clip, None).recording_frames or len(samples))
            else:
                size_bytes = 0 if encoded is previous else len(encoded)
            own_ms = 1e3 * (done - (read if clip.source.is_sequential else start))  # without the way to it
            storage_ms = 1e3 * max(0.0, read - start)
            channels = math.prod(samples.shape[1:])
            yield _Timed(clip, storage_ms, own_ms, size_bytes, len(samples) / rate_hz, rate_hz, channels)
            start = time.perf_counter()
            previous = encoded


def _usable(batches: list[list[Clip]], skip_bad: bool, scratch: Path | None, sound: Clip) -> list[Sequence[Clip]]:
    """Put `sound` in place of any bad clip, and copy the clips into `scratch`, if there is one."""
    if not (skip_bad or scratch):
        return list(batches)
    distinct = {sound, *(clip for batch in batches for clip in batch)}
    clips = sorted(distinct, key=lambda clip: (clip.source.path, getattr(clip.source, "offset", 0)))
    usable: dict[Clip, Clip] = {}
    for number, (clip, encoded) in enumerate(audio.read_many(clips)):
        try:
            audio.decode(clip, encoded)
            usable[clip.without_text()] = _local_copy(clip, encoded, scratch / str(number)) if scratch else clip
        except BadClipError:
            if not skip_bad:
                raise
    return [[usable.get(clip.without_text(), usable[sound.without_text()]) for clip in batch] for batch in batches]


def _local_copy(clip: Clip, encoded: bytes | None, stem: Path) -> Clip:
    path = stem.with_suffix(f".{clip.format}")
    if encoded is None:
        encoded = as_file(clip, None, "same")[1]
        clip = Clip(clip.id, clip.source, frame_rate_hz=clip.frame_rate_hz)
    if not clip.source.in_shard:
        path.write_bytes(encoded)
        return clip._replace(source=Source(str(path), len(encoded)))
    with tarfile.open(stem, "w") as archive:
        offset = add_member(archive, path.name, encoded)
    return clip._replace(source=TarMember(str(stem), len(encoded), path.name, offset))
