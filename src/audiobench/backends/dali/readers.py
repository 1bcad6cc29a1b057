"""The start of a DALI graph: one of its own readers, or an external source.

A native reader is handed a list, manifest or index written from the catalog. Left to themselves they skip bad
manifest lines, and silently merge tar members whose names hold an extra dot.
"""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from nvidia.dali import fn, types

from audiobench.backends.dali.external import Inputs
from audiobench.backends.dali.s3 import s3_obstacle
from audiobench.backends.job import Job
from audiobench.backends.worker_plan import WorkerPlan
from audiobench.corpus.catalog import Clips
from audiobench.corpus.storage import paths
from audiobench.corpus.storage.sources import Source
from audiobench.corpus.storage.tars import TarMember
from audiobench.errors import InputError
from audiobench.pipeline.nodes import Node

EXTERNAL = "external_source"
NEMO = "readers.nemo_asr"
MAX_INDEXES = 4096


@dataclass(frozen=True)
class Reader:
    clips: Clips
    tag: Node  # says which clip a sample is
    position_of: Callable[[Any], int]  # a tag's value to an index into `clips`
    encoded: Node | None  # None where the reader decodes as well
    audio: Node  # at the clip's own rate. It is left unused, and so pruned, when only reading is timed
    rate_hz: Node


def reader_name(job: Job) -> str:
    if job.backend.reader == "external":
        return EXTERNAL
    if obstacle := _native_obstacle(job):
        if job.backend.reader == "native":
            raise InputError(f"DALI's own readers cannot {obstacle}. Use backend.reader=external, or auto.")
        return EXTERNAL
    if job.catalog.layout == "tarred":
        return "readers.webdataset"
    # decoders.audio cannot seek, so a segment would cost its whole recording.
    return NEMO if any(clip.is_segment for clip in job.catalog.examples) else "readers.file"


def reader_notes(job: Job, name: str) -> Iterator[str]:
    """List what the report must say of the reader `name`."""
    if name == EXTERNAL:
        if job.backend.reader == "auto" and (obstacle := _native_obstacle(job)):
            yield f"DALI's own readers cannot {obstacle}, so this times audiobench's feeder with it."
        yield "Besides DALI's threads, up to as many in Python read the clips, and decode segments to cut them."
    if name == NEMO:
        yield "Besides DALI's threads, its NeMo reader decodes in as many of its own."


def _native_obstacle(job: Job) -> str | None:
    for clip in job.catalog.examples:
        if paths.is_remote(clip.source.path) and not clip.source.path.startswith("s3://"):
            return f"read {clip.source.path.partition(':')[0].upper().replace('HTTPS', 'HTTP')} URLs"
        if type(clip.source) not in (Source, TarMember):
            return "read this format"
        if clip.perturbation:
            return "change a cut's speed or volume"
        if clip.source.in_shard and (clip.source.is_sequential or clip.is_segment):
            return "read gzipped tars" if clip.source.is_sequential else "cut segments out of a tar's members"
        if not clip.source.path.isprintable():
            return "open a path that is not printable UTF-8"
        if clip.channel is not None:
            return "pick a channel"
    if job.batching.seconds:
        return "vary the batch size, as loader.batch_seconds and bucket_bins need"
    if job.batching.buckets > 1 and job.catalog.shards > 1 and len(job.catalog.clips) > MAX_INDEXES:
        return "bucket this many clips across shards, since each change of shard takes an index file"
    urls = [clip.source.path for clip in job.catalog.examples if paths.is_remote(clip.source.path)]
    if urls and any(clip.is_segment for clip in job.catalog.examples):
        return "apply a manifest's offsets or durations to audio on S3"
    return next(filter(None, map(s3_obstacle, urls)), None)


def read(job: Job, plan: WorkerPlan, inputs: Iterator[Inputs], scratch: Path, *, downmix: bool) -> Reader:
    """Define the job's reader and decoder. The decoder is given no sample rate, since its resampler aliases."""
    name = reader_name(job)
    decoding = {"downmix": downmix, "dtype": types.FLOAT}
    if name == EXTERNAL:
        encoded, tag, keep = fn.external_source(inputs, num_outputs=3)
        audio, rate_hz = fn.decoders.audio(encoded, **decoding)
        return Reader(plan.clips, tag, _number, encoded, audio[:keep], rate_hz)
    # Where no buckets dictate the batches, shards are read in order and mixed by DALI's own buffer.
    buffer = min(plan.window, len(plan.clips)) if job.batching.buckets == 1 else 0
    clips = plan.clips if buffer else plan.clips.take(list(chain.from_iterable(plan.batches)))
    # The last batch is filled with copies, and not with clips of the next lap.
    common = {"pad_last_batch": True, "dont_use_mmap": job.backend.dont_use_mmap}
    if name == NEMO:
        audio, rate_hz, tag = fn.readers.nemo_asr(
            manifest_filepaths=[_write_manifest(clips, scratch)],
            read_sample_rate=True,
            read_text=False,
            read_idxs=True,
            **decoding,
            **common,
        )
        return Reader(clips, tag, _number, None, audio, fn.reshape(rate_hz, shape=[]))
    if name == "readers.file":
        encoded, tag = fn.readers.file(
            files=[clip.source.path for clip in clips], labels=list(range(len(clips))), **common
        )
        return Reader(clips, tag, _number, encoded, *fn.decoders.audio(encoded, **decoding))
    paths, indexes = _write_indexes(clips, scratch)
    encoded = fn.readers.webdataset(
        paths=paths,
        index_paths=indexes,
        ext=["audio"],
        missing_component_behavior="error",
        random_shuffle=buffer > 1,
        initial_fill=max(1, buffer),
        **common,
    )
    tag = fn.get_property(encoded, key="source_info")  # "<tar>:<offset>:<name in the index>"
    return Reader(clips, tag, _last_field, encoded, *fn.decoders.audio(encoded, **decoding))


def _number(tag: Any) -> int:
    return int(tag.item())


def _last_field(tag: Any) -> int:
    return int(tag.tobytes().rpartition(b":")[2])


def _write_manifest(clips: Clips, scratch: Path) -> str:
    manifest = scratch / "manifest.json"
    with manifest.open("w", encoding="utf-8", errors="surrogateescape") as file:
        for clip in clips:
            row = {"audio_filepath": clip.source.path, "offset": clip.offset_seconds}
            if clip.duration_seconds:
                row["duration"] = clip.duration_seconds
            file.write(json.dumps(row, ensure_ascii=False) + "\n")
    return str(manifest)


def _write_indexes(clips: Clips, scratch: Path) -> tuple[list[str], list[str]]:
    """Write one index for each stretch of a tar. A member's name in it is its position in `clips`."""
    paths: list[str] = []
    indexes: list[str] = []
    position = 0
    for run in clips.by_shard():
        lines = [f"v1.2 {len(run)}"]
        for clip in run:
            assert isinstance(clip.source, TarMember)
            lines.append(f"audio {clip.source.offset} {clip.source.size_bytes} {position}")
            position += 1
        index = scratch / f"{len(indexes)}.idx"
        index.write_text("\n".join(lines) + "\n")
        paths.append(run[0].source.path)
        indexes.append(str(index))
    return paths, indexes
