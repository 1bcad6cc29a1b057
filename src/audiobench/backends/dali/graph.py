"""The DALI graph of a job, whole or up to one stage."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from nvidia import dali
from nvidia.dali import fn

from audiobench.backends.dali import readers, resampling
from audiobench.backends.dali.external import Inputs
from audiobench.backends.job import Job
from audiobench.backends.worker_plan import WorkerPlan
from audiobench.pipeline.nodes import Node, Nodes
from audiobench.pipeline.pipeline import AUDIO_STAGES, Pipeline
from audiobench.pipeline.stages.audio import Speed


class Outputs(NamedTuple):
    """What a whole graph gives for each clip."""

    features: Any
    frames: Any
    samples: Any  # at the pipeline's rate, before any stage changes the length
    tags: Any
    sizes: Any  # as stored
    sums: Any  # of the samples; None unless they were asked for
    retimings: Sequence[Any]  # the factor of each stage that stretches or cuts the audio

    @classmethod
    def of(cls, given: Sequence[Any], *, has_sums: bool) -> "Outputs":
        features, frames, samples, tags, sizes, *rest = given
        sums = rest.pop() if has_sums else None
        return cls(features, frames, samples, tags, sizes, sums, rest)


@dataclass(frozen=True)
class Graph:
    pipeline: Any  # defined, not yet built
    source: readers.Reader
    nodes: dict[str, Node]  # each stage's output, in order


def features_device(job: Job) -> str:
    return "cpu" if job.backend.name == "dali_cpu" else job.device.type


def define(
    job: Job,
    plan: WorkerPlan,
    inputs: Iterator[Inputs],
    scratch: Path,
    seed: int,
    until: str | None = None,
    *,
    sums: bool = False,
) -> Graph:
    """`inputs` feed an external reader. `scratch` takes a native one's index files, and must last until the build.

    If it `sums`, its last output is the sum of each clip's samples, on the CPU.
    """
    on_gpu = job.device.type == "cuda"
    pipeline = dali.Pipeline(
        batch_size=max(map(len, plan.batches)),
        num_threads=job.workers,
        device_id=job.device.index if on_gpu else None,
        seed=seed,
        prefetch_queue_depth=job.prefetch,
        exec_dynamic=True,  # outputs are ours to keep, so they need no copy
    )
    with pipeline:
        source = readers.read(job, plan, inputs, scratch, downmix=until != "decode")
        waveform = resampling.to_rate(source.audio, source.rate_hz, job.pipeline.rate_hz)
        nodes = {} if source.encoded is None else {"read": source.encoded}
        nodes |= {"decode": source.audio, "downmix": source.audio, "resample": waveform}
        samples = waveform.shape()[0]
        signal = Nodes(dali, waveform, samples)
        if features_device(job) == "cuda":
            nodes["copy"] = waveform.gpu()
            signal = signal.with_values(nodes["copy"])
        retimings = []
        for stage in job.pipeline.stages[len(AUDIO_STAGES) :]:
            length = signal.length
            if isinstance(stage, Speed):
                signal = resampling.at_random_speed(stage, signal)
            else:
                signal = stage.dali_form(dali, job.pipeline, signal)
            nodes[stage.name] = signal.values
            if stage.name in job.pipeline.retiming:
                retimings.append(signal.length / length)
        features = nodes["collate"] = _padded(signal.values, job.pipeline)
        if on_gpu and "copy" not in nodes:
            features = nodes["copy"] = features.gpu()
        stored: Node = nodes.get("read", source.audio)
        outputs = [features, signal.length, samples, source.tag, stored.shape()[0], *retimings]
        if sums:
            outputs.append(fn.reductions.sum(source.audio))
        if until:
            outputs = [nodes[until]]
        pipeline.set_outputs(*outputs)
    return Graph(pipeline, source, nodes)


def _padded(values: Node, pipeline: Pipeline) -> Node:
    multiple = pipeline.pad_multiple
    if multiple == 1:
        return fn.pad(values, fill_value=0)
    align = [multiple] if pipeline.output.kind == "waveform" else [1, multiple]
    return fn.pad(values, fill_value=0, align=align)
