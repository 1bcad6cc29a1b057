"""The DALI graph of a job, whole or up to one stage."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nvidia import dali
from nvidia.dali import fn

from audiobench.backends.dali import readers, resampling
from audiobench.backends.dali.external import Inputs
from audiobench.backends.dali.operators import Nodes, translate
from audiobench.backends.job import Job
from audiobench.backends.worker_plan import WorkerPlan
from audiobench.pipeline.pipeline import AUDIO_STAGES


@dataclass(frozen=True)
class Graph:
    pipeline: Any  # defined, not yet built. Whole, it outputs features, frames, samples, tags, each retiming, and sizes
    source: readers.Reader
    nodes: dict[str, readers.Node]  # each stage's output, in order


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
        signal = Nodes(waveform, samples)
        if features_device(job) == "cuda":
            nodes["copy"] = waveform.gpu()
            signal = signal.with_values(nodes["copy"])
        retimings = []
        for stage in job.pipeline.stages[len(AUDIO_STAGES) :]:
            length = signal.length
            signal = translate(stage, job.pipeline, signal)
            nodes[stage.name] = signal.values
            if stage.name in job.pipeline.retiming:
                retimings.append(signal.length / length)
        is_waveform = job.pipeline.output.kind == "waveform"
        multiple = job.pipeline.pad_multiple
        align = [multiple] if is_waveform else [1, multiple]
        features = nodes["collate"] = fn.pad(signal.values, fill_value=0, **({"align": align} if multiple > 1 else {}))
        if on_gpu and "copy" not in nodes:
            features = nodes["copy"] = features.gpu()
        outputs = [features, signal.length, samples, source.tag, *retimings]
        outputs += [(source.audio if source.encoded is None else source.encoded).shape()[0]]
        outputs += [fn.reductions.sum(source.audio)] if sums else []
        pipeline.set_outputs(*([nodes[until]] if until else outputs))
    return Graph(pipeline, source, nodes)
