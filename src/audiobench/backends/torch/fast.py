"""`backend=torch_fast`: the clips and features of `backend=torch`, for less work. Nothing is cached."""

from collections.abc import Generator, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from audiobench.backends.base import Charge, uncharged
from audiobench.backends.batch import Batch, Example, collate
from audiobench.backends.buffers import MOST_HELD, Buffers, Empty
from audiobench.backends.job import Job
from audiobench.backends.kept_workers import KeptWorkers
from audiobench.backends.pinning import Uploader
from audiobench.backends.torch.backend import TorchBackend
from audiobench.backends.torch.kernels import Resampler, Scratch, Spectra, fused_stages, to_floats, tuned
from audiobench.backends.torch.masks import Masks
from audiobench.backends.torch.transforms import Preprocessor, has_filter
from audiobench.backends.worker_plan import Encoded, WorkerPlan
from audiobench.corpus import audio
from audiobench.corpus.catalog import Clip
from audiobench.corpus.decoding import mp3, opus
from audiobench.corpus.decoding.plain import decode_plain_clip
from audiobench.pipeline.padded import ClipTransform
from audiobench.pipeline.pipeline import Pipeline
from audiobench.pipeline.stage import Stage
from audiobench.pipeline.stages.spec_augment import SpecAugment
from audiobench.pipeline.stages.spectrogram import Spectrogram

# By format: the system's library that decodes it faster than soundfile's copy does, and its Debian package.
QUICKER_DECODERS = {"opus": (opus.library, "libopus0"), "mp3": (mp3.library, "libmpg123-0")}


class FastPreprocessor(Preprocessor):
    """Samples stay int16, as they were decoded, for as long as the next kernel can take them so."""

    def __init__(self, job: Job, pipeline: Pipeline, rng: torch.Generator) -> None:
        super().__init__(job, pipeline, rng)
        self.empty: Empty = Buffers(job.prefetch + MOST_HELD).empty
        self._samples = Scratch()
        self._finished = Scratch()
        self._held = 0
        self._starts_with_spectra = isinstance(next(iter(self._transforms.values()), None), Spectra)

    def _batch(self, clips: Sequence[Encoded], done: Charge) -> Batch:
        self._held = 0
        examples = [self._keep(self._example(clip, encoded, done), done) for clip, encoded in clips]
        return collate(examples, self._collate, self.empty, self._pipeline.pad_multiple)

    def _own_stages(self) -> Sequence[Stage]:
        fused = fused_stages(self._pipeline)
        return [stage for stage in super()._own_stages() if stage not in fused]

    def _translate(self, stage: Stage, rng: torch.Generator) -> ClipTransform:
        if isinstance(stage, Spectrogram):
            return Spectra(stage, self._pipeline)
        if isinstance(stage, SpecAugment):
            return Masks(stage, rng)
        transform = tuned(stage) or super()._translate(stage, rng)
        # A stage's own form may keep its input, as mixup does, so it gets no reused memory.
        if stage.has("torch_form") and not stage.has("batched_form"):
            return lambda signal: transform(signal.clone(memory_format=torch.contiguous_format))
        return transform

    def _decode(self, clip: Clip, encoded: bytes | None) -> tuple[torch.Tensor, int]:
        samples, rate_hz = decode_quickly(clip, encoded)
        if samples.dtype != np.int16 or (samples.shape[1] == 1 and self._takes_int16(rate_hz)):
            return _unchanged_tensor(samples).T, rate_hz
        signal = self._samples.take(*samples.T.shape)
        to_floats(samples.T, signal.numpy())
        return signal, rate_hz

    def _takes_int16(self, rate_hz: int) -> bool:
        to_hz = self._pipeline.rate_hz
        return self._starts_with_spectra if rate_hz == to_hz else has_filter(rate_hz, to_hz)

    def _filter(self, rate_hz: int) -> ClipTransform:
        return Resampler(rate_hz, self._pipeline.rate_hz)

    def _keep(self, example: Example, done: Charge) -> Example:
        """Copy an example out of the memory that the next clip will overwrite.

        A user's collate function may hold on to it.
        """
        features = example.features
        kept = torch.empty(features.shape) if self._collate else self._finished.take(*features.shape, after=self._held)
        self._held += features.numel()
        kept.copy_(features)
        done("collate")
        return replace(example, features=kept)


class TorchFastBackend(TorchBackend):
    traits = replace(
        TorchBackend.traits,
        tuned_stages=None,
        stage_note="torch_fast's spectrogram includes the stage before it, the mel bands and the logarithm.",
    )

    reuses_memory = True

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._workers = KeptWorkers(job)
        self._upload = Uploader(job.device)
        self._in_workers = job.pipeline
        self.traits = replace(self.traits, kept_workers=not job.has_own_code)
        formats = {clip.format for clip in job.catalog.examples}
        self.notes = [
            (
                f"torch_fast would decode .{name} files faster with a library that this "
                f"system lacks: apt install {package}."
            )
            for name, (library, package) in QUICKER_DECODERS.items()
            if name in formats and not library()
        ]

    def __getstate__(self) -> dict[str, object]:
        """A spawned worker gets neither the other workers, nor anything that is on the device."""
        return {"job": self.job, "_in_workers": self._in_workers}

    def preprocessor(self, rng: torch.Generator, empty: Empty | None = None) -> Preprocessor:
        preprocessor = self._new_preprocessor(rng)
        preprocessor.empty = empty or preprocessor.empty
        return preprocessor

    def _new_preprocessor(self, rng: torch.Generator) -> FastPreprocessor:
        return FastPreprocessor(self.job, self._in_workers, rng)

    def batches(self, plans: Sequence[WorkerPlan], seed: int, *, endless: bool) -> Generator[Batch, None, None]:
        if self.job.backend.pool == "thread" or not self.job.workers:
            return super().batches(plans, seed, endless=endless)
        return self._workers.batches(self.preprocessor, plans, seed, endless=endless)

    def stop_idle_workers(self) -> None:
        self._upload.finish()
        self._workers.stop()

    def to_device(self, batch: Batch, done: Charge = uncharged) -> Batch:
        if self.job.device.type == "cuda":
            batch = batch.with_tensors(self._upload)
            done("copy")
        return batch


def decode_quickly(clip: Clip, encoded: bytes | None) -> tuple[NDArray[Any], int]:
    """Give the samples as [frames, channels], in int16 where that loses nothing, and their rate."""
    if not (decoded := decode_plain_clip(clip, encoded)):
        return audio.decode(clip, encoded, "quick")
    audio.require_stated_length(clip, len(decoded[0]) / decoded[1])
    return decoded


def _unchanged_tensor(samples: NDArray[Any]) -> torch.Tensor:
    """Torch has no read-only tensors. These samples may lie in the file's own bytes, and no kernel writes to them."""
    interface = samples.__array_interface__ | {"data": (samples.ctypes.data, False)}
    return torch.from_numpy(np.asarray(SimpleNamespace(__array_interface__=interface, owner=samples)))
