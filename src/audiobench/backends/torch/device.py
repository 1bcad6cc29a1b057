"""`backend=torch_device`: workers make a batch of waveforms, and the training device does the rest."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import count

import torch

from audiobench.backends.base import Charge, uncharged
from audiobench.backends.batch import Batch
from audiobench.backends.job import Job
from audiobench.backends.torch.backend import TorchBackend
from audiobench.backends.torch.transforms import Preprocessor
from audiobench.backends.worker_plan import WorkerPlan
from audiobench.backends.workers import batch_seed
from audiobench.pipeline.padded import Padded


class DeviceStages:
    """The stages after the last that has no batched form, or that the job keeps in the workers."""

    def __init__(self, job: Job) -> None:
        stages = job.pipeline.stages
        cut = max(
            at for at, stage in enumerate(stages, 1) if not stage.has("batched_form") or stage.name in job.worker_stages
        )
        self._pipeline = job.pipeline
        self.in_workers = job.pipeline.first(cut)
        self._stages = [(stage, stage.batched_form(job.pipeline, job.device)) for stage in stages[cut:]]
        self._rng = torch.Generator(job.device)
        self._seeds: Iterator[int] = count()
        where = "GPU" if job.device.type == "cuda" else "CPU"
        note = f"Features were computed by the training process, on the {where}, and count as loading."
        self.has_work = bool(self._stages)
        self.notes = [note] if self.has_work else []

    def seeded(
        self, batches: Generator[Batch, None, None], plans: Sequence[WorkerPlan], seed: int
    ) -> Generator[Batch, None, None]:
        """It draws for each of `batches` as one more worker would, whatever other epochs run meanwhile."""
        with closing(batches):
            for at, batch in enumerate(batches, sum(plan.resumed[1] for plan in plans if plan.resumed)):
                self._seeds = count(batch_seed(seed, len(plans), at))
                yield batch

    def __call__(self, batch: Batch, done: Charge) -> Batch:
        """Transform a padded batch on the device. The host works out the lengths, and so never waits for it."""
        values = batch.features
        lengths = batch.lengths
        lengths_there = lengths.to(values.device, non_blocking=True)
        if any(stage.is_random for stage, _ in self._stages):
            self._rng.manual_seed(next(self._seeds))
        with torch.autocast(values.device.type, enabled=False):
            for stage, transform in self._stages:
                values = transform(Padded(values, lengths_there, self._rng))
                after = list(map(stage.length, lengths.tolist()))
                if after != lengths.tolist():
                    lengths = torch.tensor(after)
                    lengths_there = lengths.to(values.device, non_blocking=True)
                done(stage.name)
        features = Padded(values, lengths_there, self._rng).zeroed(values)
        if spare := -features.shape[2] % self._pipeline.pad_multiple:
            features = torch.nn.functional.pad(features, (0, spare))
        done("collate")
        seconds = list(map(self._pipeline.kept_seconds, batch.seconds))
        return replace(batch, features=features, lengths=lengths, seconds=seconds)


class DeviceBackend(TorchBackend):
    """A backend whose workers run only the stages `_in_workers`, and leave the rest to `_on_device`."""

    takes_collate = False
    features_on_device = True
    has_cpu_form = False

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._on_device = DeviceStages(job)
        self._in_workers = self._on_device.in_workers
        self.features_on = job.device.type
        self.notes = [*self.notes, *self._on_device.notes]

    def batches(self, plans: Sequence[WorkerPlan], seed: int, *, endless: bool) -> Generator[Batch, None, None]:
        return self._on_device.seeded(super().batches(plans, seed, endless=endless), plans, seed)


class TorchDeviceBackend(DeviceBackend):
    traits = replace(TorchBackend.traits, features_in_workers="backend=torch")

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        if not self._on_device.has_work:
            self.traits = replace(self.traits, features_in_workers=None)

    def __getstate__(self) -> dict[str, object]:
        """A spawned worker gets nothing that is on the device."""
        return vars(self) | {"_on_device": None}

    def preprocessor(self, rng: torch.Generator) -> Preprocessor:
        return Preprocessor(self.job, self._in_workers, rng)

    def to_device(self, batch: Batch, done: Charge = uncharged) -> Batch:
        batch = super().to_device(batch, done)
        return self._on_device(batch, done) if self._on_device.has_work else batch
