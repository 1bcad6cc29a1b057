"""Stages as torchaudio transforms, applied to one clip at a time."""

import math
from collections.abc import Callable, Sequence
from functools import singledispatch

import torch
import torchaudio

from audiobench.backends.base import Charge, uncharged
from audiobench.backends.batch import Batch, Example, collate
from audiobench.backends.job import Job
from audiobench.backends.torch import batched
from audiobench.backends.torch.decoders import find_decoder
from audiobench.backends.worker_plan import Encoded
from audiobench.corpus.catalog import Clip
from audiobench.corpus.decoding.spans import resample
from audiobench.errors import InputError
from audiobench.pipeline import random_stages, stages
from audiobench.pipeline.pipeline import AUDIO_STAGES, Pipeline
from audiobench.pipeline.stage import Stage

MAX_KERNEL_TAPS = 10**7  # from 16,001 Hz, torchaudio's kernel would take gigabytes; soxr serves such rates
Transform = Callable[[torch.Tensor], torch.Tensor]  # of one clip, as [F, T]


class Preprocessor:
    """Encoded clips to a batch, for one worker."""

    def __init__(self, job: Job, pipeline: Pipeline, rng: torch.Generator) -> None:
        self._pipeline = pipeline
        self._decoder = find_decoder(job.backend.decoder)
        self._collate = job.collate.build() if job.collate else None
        self._resamplers: dict[int, Transform] = {}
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
        return [stage for stage in self._pipeline.stages[len(AUDIO_STAGES) :] if not isinstance(stage, stages.Stored)]

    def _translate(self, stage: Stage, rng: torch.Generator) -> Transform:
        if isinstance(stage, random_stages.Speed):
            speeds = [self._new_resampler(int(factor * self._pipeline.rate_hz)) for factor in stage.factors]

            def change_speed(signal: torch.Tensor) -> torch.Tensor:
                chance, pick = torch.rand(2, generator=rng).tolist()
                return speeds[int(pick * len(speeds))](signal) if chance < stage.probability else signal

            return change_speed
        return translate(stage, self._pipeline, rng)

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

    def _resampler(self, rate_hz: int) -> Transform:
        if rate_hz not in self._resamplers:
            self._resamplers[rate_hz] = self._new_resampler(rate_hz)
        return self._resamplers[rate_hz]

    def _new_resampler(self, rate_hz: int) -> Transform:
        to_hz = self._pipeline.rate_hz
        if rate_hz == to_hz:
            return lambda signal: signal
        if not has_filter(rate_hz, to_hz):
            return lambda signal: torch.from_numpy(resample(signal.T.numpy(), rate_hz, to_hz)).T
        return self._filter(rate_hz)

    def _filter(self, rate_hz: int) -> Transform:
        to_hz = self._pipeline.rate_hz
        stock: Transform = torchaudio.transforms.Resample(rate_hz, to_hz)

        def to_exact_length(signal: torch.Tensor) -> torch.Tensor:
            length = -(-signal.shape[1] * to_hz // rate_hz)
            output = stock(signal)
            if output.shape[1] < length:  # torchaudio works it out in float32, which cuts about one clip in 100 short
                output = stock(torch.nn.functional.pad(signal, (0, rate_hz)))
            return output[:, :length]

        return to_exact_length


def has_filter(from_hz: int, to_hz: int) -> bool:
    return from_hz * to_hz / math.gcd(from_hz, to_hz) ** 2 <= MAX_KERNEL_TAPS


@singledispatch
def translate(stage: Stage, pipeline: Pipeline, rng: torch.Generator) -> Transform:
    """Most stages are their batched form, on a batch of one. The rest bring a form of their own."""
    if not batched.has_form(stage):
        return own_form(stage, pipeline, rng)
    transform = batched.translate(stage, pipeline, torch.device("cpu"))
    return lambda signal: transform(signal[None], torch.tensor(signal.shape[1:]), rng)[0]


@translate.register
def _spectrogram(stage: stages.Spectrogram, pipeline: Pipeline, rng: torch.Generator) -> Transform:
    if isinstance(stage, stages.KaldiSpectrogram):
        return translate.dispatch(Stage)(stage, pipeline, rng)
    transform = torchaudio.transforms.Spectrogram(
        stage.n_fft,
        stage.win_length,
        stage.hop_length,
        window_fn=lambda _: torch.from_numpy(stage.window_values()),
        pad_mode="reflect" if stage.padding == "reflect" else "constant",
    )
    of_tiny_clip = translate.dispatch(Stage)(stage, pipeline, rng)  # torchaudio reflects only once

    def spectrogram(signal: torch.Tensor) -> torch.Tensor:
        if signal.shape[1] <= stage.n_fft:
            return of_tiny_clip(signal)
        frames: torch.Tensor = transform(signal[0])
        return frames[:, : stage.length(signal.shape[1])]

    return spectrogram


@translate.register
def _normalise(stage: stages.Normalise, pipeline: Pipeline, rng: torch.Generator) -> Transform:
    def normalise(signal: torch.Tensor) -> torch.Tensor:
        centred = signal - signal.mean(1, keepdim=True)
        variance = centred.square().sum(1, keepdim=True) / max(1, signal.shape[1] - 1)
        return centred / (variance.sqrt() + stage.epsilon)

    return normalise


def own_form(stage: Stage, pipeline: Pipeline, rng: torch.Generator) -> Transform:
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
