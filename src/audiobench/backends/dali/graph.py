"""The DALI graph of a job, whole or up to one stage."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nvidia import dali
from nvidia.dali import fn

from audiobench.backends.backend import SHUFFLE_BUFFER_CLIPS, Job
from audiobench.backends.dali import readers
from audiobench.backends.dali.operators import frame_count, translate
from audiobench.corpus.catalog import Clip
from audiobench.pipeline.pipeline import AUDIO_STAGES


@dataclass(frozen=True)
class Graph:
    pipeline: Any  # defined, not yet built. Whole, it outputs features, frames, samples and tags
    source: readers.Source
    nodes: dict[str, readers.Node]  # each stage's output, in order


def define(
    job: Job, reader: str, clips: Sequence[Clip], scratch: Path, seed: int, *, endless: bool, until: str = "collate"
) -> Graph:
    """`scratch` takes the readers' index files, and must last until the pipeline is built."""
    on_gpu = job.device.type == "cuda"
    pipeline = dali.Pipeline(
        batch_size=job.batch_size,
        num_threads=job.workers,
        device_id=job.device.index if on_gpu else None,
        seed=seed,
        prefetch_queue_depth=job.prefetch,
        exec_dynamic=True,  # outputs are ours to keep, so they need no copy
    )
    # The decoder downmixes and resamples. fn.audio_resample would filter even a clip that has the right rate.
    decoding: dict[str, Any] = {"downmix": until != "decode"}
    if until not in ("decode", "downmix"):
        decoding["sample_rate"] = job.pipeline.rate_hz
    shuffle_buffer = min(SHUFFLE_BUFFER_CLIPS, len(clips)) if job.shuffle else 0

    with pipeline:
        source = readers.read(reader, clips, scratch, decoding, shuffle_buffer, pad=not endless)
        nodes = {} if source.encoded is None else {"read": source.encoded}
        nodes |= dict.fromkeys(AUDIO_STAGES, source.audio)
        signal, samples = source.audio, source.audio.shape()[0]
        if on_gpu:
            signal = nodes["copy"] = signal.gpu()
        for stage in job.pipeline.stages[len(AUDIO_STAGES) :]:
            signal = nodes[stage.name] = translate(stage, job.pipeline, signal, samples)
        nodes["collate"] = fn.pad(signal, fill_value=0)
        if until == "collate":
            pipeline.set_outputs(nodes[until], frame_count(job.pipeline, samples), samples, source.tag)
        else:
            pipeline.set_outputs(nodes[until])
    return Graph(pipeline, source, nodes)
