"""Stages as torchaudio transforms, applied to one clip at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import singledispatch

import torch
import torchaudio

from audiobench.backends.batch import Batch
from audiobench.backends.torch import batched
from audiobench.backends.torch.decoders import find_decoder
from audiobench.corpus.catalog import Clip
from audiobench.corpus.encode import resample
from audiobench.pipeline import random_stages, stages
from audiobench.pipeline.pipeline import AUDIO_STAGES, Pipeline

MAX_KERNEL_TAPS = 10**7  # from 16,001 Hz, torchaudio's kernel would take gigabytes; soxr serves such rates
Transform = Callable[[torch.Tensor], torch.Tensor]  # of one clip, as [F, T]


@dataclass(frozen=True)
class Example:
    id: str
    features: torch.Tensor  # [F, T]
    seconds: float
    text: str | None = None


class Preprocessor:
    def __init__(self, pipeline: Pipeline, decoder: str, rng: torch.Generator) -> None:
        self._pipeline, self._decode = pipeline, find_decoder(decoder)
        self._resamplers: dict[int, Transform] = {}
        later = pipeline.stages[len(AUDIO_STAGES) :]
        self._transforms = {stage.name: _translate(stage, pipeline, rng) for stage in later}

    def __call__(self, clip: Clip, encoded: bytes | None) -> Example:
        for _, example in self.stages(clip, encoded):  # noqa: B007 - only the last stage's output is wanted
            pass
        return example

    def stages(self, clip: Clip, encoded: bytes | None) -> Iterator[tuple[str, Example]]:
        """Each stage's name and output, as it finishes."""
        signal, rate_hz = self._decode(clip, encoded)
        seconds = self._pipeline.kept_seconds(signal.shape[1] / rate_hz)
        yield "decode", Example(clip.id, signal, seconds, clip.text)
        signal = signal.mean(0, keepdim=True) if len(signal) > 1 else signal
        yield "downmix", Example(clip.id, signal, seconds, clip.text)
        signal = self._resampler(rate_hz)(signal)
        yield "resample", Example(clip.id, signal, seconds, clip.text)
        for name, transform in self._transforms.items():
            signal = transform(signal)
            yield name, Example(clip.id, signal, seconds, clip.text)

    def _resampler(self, rate_hz: int) -> Transform:
        to_hz = self._pipeline.rate_hz
        if rate_hz * to_hz / math.gcd(rate_hz, to_hz) ** 2 > MAX_KERNEL_TAPS:
            return lambda signal: torch.from_numpy(resample(signal.T.numpy(), rate_hz, to_hz)).T
        if rate_hz not in self._resamplers:
            self._resamplers[rate_hz] = torchaudio.transforms.Resample(rate_hz, to_hz)
        return self._resamplers[rate_hz]


def collate(examples: Sequence[Example]) -> Batch:
    lengths = [example.features.shape[1] for example in examples]
    features = torch.zeros(len(examples), len(examples[0].features), max(lengths))
    for row, example, length in zip(features, examples, lengths, strict=True):
        row[:, :length] = example.features
    ids, seconds = [one.id for one in examples], [one.seconds for one in examples]
    return Batch(ids, features, torch.tensor(lengths), seconds, [one.text for one in examples])


@singledispatch
def _translate(stage: stages.Stage, pipeline: Pipeline, rng: torch.Generator) -> Transform:
    """Most stages are their batched form, on a batch of one."""
    transform = batched.translate(stage, pipeline, torch.device("cpu"))
    return lambda signal: transform(signal[None], torch.tensor(signal.shape[1:]), rng)[0]


@_translate.register
def _speed(stage: random_stages.Speed, pipeline: Pipeline, rng: torch.Generator) -> Transform:
    speeds = [torchaudio.transforms.Speed(pipeline.rate_hz, factor) for factor in stage.factors]
    return lambda signal: speeds[int(torch.randint(len(speeds), (), generator=rng))](signal)[0]


@_translate.register
def _spectrogram(stage: stages.Spectrogram, pipeline: Pipeline, rng: torch.Generator) -> Transform:
    transform = torchaudio.transforms.Spectrogram(
        stage.n_fft,
        stage.win_length,
        stage.hop_length,
        window_fn=lambda _: torch.from_numpy(stage.window_values()),
        pad_mode="reflect" if stage.padding == "reflect" else "constant",
    )
    of_tiny_clip = _translate.dispatch(stages.Stage)(stage, pipeline, rng)  # torchaudio reflects only once
    return lambda signal: (
        transform(signal[0])[:, : stage.length(signal.shape[1])]
        if signal.shape[1] > stage.n_fft
        else of_tiny_clip(signal)
    )


@_translate.register
def _normalise(stage: stages.Normalise, pipeline: Pipeline, rng: torch.Generator) -> Transform:
    def normalise(signal: torch.Tensor) -> torch.Tensor:
        centred = signal - signal.mean(1, keepdim=True)
        variance = centred.square().sum(1, keepdim=True) / max(1, signal.shape[1] - 1)
        return centred / (variance.sqrt() + stage.epsilon)

    return normalise
