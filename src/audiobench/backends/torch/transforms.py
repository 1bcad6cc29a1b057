"""Stages as torchaudio transforms, applied to one clip at a time."""

import math
from collections.abc import Sequence

import torch
import torchaudio

from audiobench.backends.base import Charge, uncharged
from audiobench.backends.batch import Batch, Example, collate
from audiobench.backends.job import Job
from audiobench.backends.torch.decoders import find_decoder
from audiobench.backends.worker_plan import Encoded
from audiobench.corpus.catalog import Clip
from audiobench.corpus.decoding.spans import resample
from audiobench.errors import InputError
from audiobench.pipeline.padded import ClipTransform
from audiobench.pipeline.pipeline import AUDIO_STAGES, Pipeline
from audiobench.pipeline.stage import Stage
from audiobench.pipeline.stages.audio import Speed
from audiobench.pipeline.stored import Stored

MAX_KERNEL_TAPS = 10**7  # from 16,001 Hz, torchaudio's kernel would take gigabytes; soxr serves such rates


class Preprocessor:
    """Encoded clips to a batch, for one worker."""

    def __init__(self, job: Job, pipeline: Pipeline, rng: torch.Generator) -> None:
        self._pipeline = pipeline
        self._decoder = find_decoder(job.backend.decoder)
        self._collate = job.collate.build() if job.collate else None
        self._resamplers: dict[int, ClipTransform] = {}
        self._retiming = pipeline.retiming
        self._transforms = {stage.name: self._translate(stage, rng) for stage in self._own_stages()}

    def __call__(self, clips: Sequence[Encoded], done: Charge = uncharged) -> Batch:
        with torch.autocast("cpu", enabled=False):  # even a forked worker inherits the caller's
            batch = self._batch(clips, done)
        done("collate")
        return batch

    def _batch(self, clips: Sequence[Encoded], done: Charge) -> Batch:
        return collate(
            [self._example(clip, encoded, done) for clip, encoded in clips],
            self._collate,
            multiple=self._pipeline.pad_multiple,
        )

    def _own_stages(self) -> Sequence[Stage]:
        """List those that are a transform each."""
        return [stage for stage in self._pipeline.stages[len(AUDIO_STAGES) :] if not isinstance(stage, Stored)]

    def _translate(self, stage: Stage, rng: torch.Generator) -> ClipTransform:
        if isinstance(stage, Speed):
            speeds = [self._new_resampler(int(factor * self._pipeline.rate_hz)) for factor in stage.factors]

            def change_speed(signal: torch.Tensor) -> torch.Tensor:
                chance, pick = torch.rand(2, generator=rng).tolist()
                return speeds[int(pick * len(speeds))](signal) if chance < stage.probability else signal

            return change_speed
        if stage.has("batched_form"):
            return stage.torch_form(self._pipeline, rng)
        return checked_form(stage, self._pipeline, rng)

    def _example(self, clip: Clip, encoded: bytes | None, done: Charge) -> Example:
        signal, rate_hz = self._decode(clip, encoded)
        seconds = signal.shape[1] / rate_hz
        done("decode")
        if not clip.frame_rate_hz:
            if len(signal) > 1:
                signal = signal.mean(0, keepdim=True)
            done("downmix")
            signal = self._resampler(rate_hz)(signal)
            done("resample")
        for name, transform in self._transforms.items():
            length = signal.shape[1]
            signal = transform(signal)
            if name in self._retiming:
                seconds *= signal.shape[1] / length
            done(name)
        return Example(clip.id, signal, self._pipeline.kept_seconds(seconds), clip.text)

    def _decode(self, clip: Clip, encoded: bytes | None) -> tuple[torch.Tensor, int]:
        return self._decoder(clip, encoded)

    def _resampler(self, rate_hz: int) -> ClipTransform:
        if rate_hz not in self._resamplers:
            self._resamplers[rate_hz] = self._new_resampler(rate_hz)
        return self._resamplers[rate_hz]

    def _new_resampler(self, rate_hz: int) -> ClipTransform:
        to_hz = self._pipeline.rate_hz
        if rate_hz == to_hz:
            return lambda signal: signal
        if not has_filter(rate_hz, to_hz):
            return lambda signal: torch.from_numpy(resample(signal.T.numpy(), rate_hz, to_hz)).T
        return self._filter(rate_hz)

    def _filter(self, rate_hz: int) -> ClipTransform:
        to_hz = self._pipeline.rate_hz
        stock: ClipTransform = torchaudio.transforms.Resample(rate_hz, to_hz)

        def to_exact_length(signal: torch.Tensor) -> torch.Tensor:
            length = -(-signal.shape[1] * to_hz // rate_hz)
            output = stock(signal)
            if output.shape[1] < length:  # torchaudio works it out in float32, which cuts about one clip in 100 short
                output = stock(torch.nn.functional.pad(signal, (0, rate_hz)))
            return output[:, :length]

        return to_exact_length


def has_filter(from_hz: int, to_hz: int) -> bool:
    return from_hz * to_hz / math.gcd(from_hz, to_hz) ** 2 <= MAX_KERNEL_TAPS


def checked_form(stage: Stage, pipeline: Pipeline, rng: torch.Generator) -> ClipTransform:
    """Give the stage's `torch_form`, held to the shape that the stage says it gives."""
    transform = stage.torch_form(pipeline, rng)
    bins = stage.gives(pipeline.before(stage)).bins

    def checked(signal: torch.Tensor) -> torch.Tensor:
        with torch.no_grad():
            output = transform(signal)
        if not (isinstance(output, torch.Tensor) and output.ndim == 2 and len(output) == bins and output.shape[1]):
            found = list(output.shape) if isinstance(output, torch.Tensor) else f"a {type(output).__name__}"
            raise InputError(
                f"pipeline.{stage.name} must return a tensor of shape [{bins}, T], and returned {found}.\n"
                f"If it changes the number of bins, say so with +pipeline.{stage.name}._bins_=N."
            )
        return output.float()

    return checked
