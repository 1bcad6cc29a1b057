"""`backend=torch_device`: workers make a batch of waveforms, and the training device does the rest."""

from collections.abc import Generator, Sequence
from dataclasses import replace

import torch

from audiobench.backends.backend import Job
from audiobench.backends.batch import Batch
from audiobench.backends.plan import Strand
from audiobench.backends.torch.backend import TorchBackend
from audiobench.backends.torch.batched import translate, zero_padding
from audiobench.backends.torch.transforms import Charge
from audiobench.pipeline.custom import Custom
from audiobench.pipeline.pipeline import AUDIO_STAGES
from audiobench.pipeline.random_stages import Speed


class TorchDeviceBackend(TorchBackend):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        by_clip = (at for at, stage in enumerate(job.pipeline.stages, 1) if isinstance(stage, Speed | Custom))
        cut = max(by_clip, default=len(AUDIO_STAGES))  # these have no batched form
        self._in_workers = job.pipeline.first(cut)
        self._stages = [(stage, translate(stage, job.pipeline, job.device)) for stage in job.pipeline.stages[cut:]]
        self._rng = torch.Generator(job.device)
        self.features_on = job.device.type

    def batches(self, strands: Sequence[Strand], seed: int, *, endless: bool) -> Generator[Batch, None, None]:
        self._rng.manual_seed(seed + len(strands))  # the seed after the last worker's
        return super().batches(strands, seed, endless=endless)

    def to_device(self, batch: Batch, done: Charge = lambda name: None) -> Batch:
        values, lengths = super().to_device(batch, done).features, batch.lengths
        lengths_there = lengths.to(values.device, non_blocking=True)
        with torch.autocast(values.device.type, enabled=False):
            for stage, transform in self._stages:
                values = transform(values, lengths_there, self._rng)
                if (after := list(map(stage.length, lengths.tolist()))) != lengths.tolist():
                    lengths = torch.tensor(after)
                    lengths_there = lengths.to(values.device, non_blocking=True)
                done(stage.name)
        features = zero_padding(values, lengths_there)
        done("collate")
        seconds = list(map(self._job.pipeline.kept_seconds, batch.seconds))
        return replace(batch, features=features, lengths=lengths, seconds=seconds)
