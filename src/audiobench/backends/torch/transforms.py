"""Stages as torchaudio transforms, applied to one clip at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import singledispatch

import torch
import torchaudio

from audiobench.backends.batch import Batch
from audiobench.corpus import audio
from audiobench.corpus.catalog import Clip
from audiobench.pipeline import stages
from audiobench.pipeline.pipeline import AUDIO_STAGES, Pipeline

Transform = Callable[[torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Example:
    id: str
    features: torch.Tensor  # [F, T]
    seconds: float


class Preprocessor:
    def __init__(self, pipeline: Pipeline) -> None:
        self._rate_hz = pipeline.rate_hz
        self._resamplers: dict[int, Transform] = {}
        self._transforms = {stage.name: _translate(stage, pipeline) for stage in pipeline.stages[len(AUDIO_STAGES) :]}

    def __call__(self, clip: Clip, encoded: bytes | None) -> Example:
        for _, example in self.stages(clip, encoded):  # noqa: B007 - only the last stage's output is wanted
            pass
        return example

    def stages(self, clip: Clip, encoded: bytes | None) -> Iterator[tuple[str, Example]]:
        """Each stage's name and output, as it finishes."""
        samples, rate_hz = audio.decode(clip, encoded)
        seconds = len(samples) / rate_hz
        signal = torch.from_numpy(samples).T
        yield "decode", Example(clip.id, signal, seconds)
        signal = signal.mean(0, keepdim=True) if len(signal) > 1 else signal
        yield "downmix", Example(clip.id, signal, seconds)
        signal = self._resampler(rate_hz)(signal)
        yield "resample", Example(clip.id, signal, seconds)
        for name, transform in self._transforms.items():
            signal = transform(signal)
            yield name, Example(clip.id, signal, seconds)

    def _resampler(self, rate_hz: int) -> Transform:
        if rate_hz not in self._resamplers:
            self._resamplers[rate_hz] = torchaudio.transforms.Resample(rate_hz, self._rate_hz)
        return self._resamplers[rate_hz]


def collate(examples: Sequence[Example]) -> Batch:
    lengths = [example.features.shape[1] for example in examples]
    features = torch.zeros(len(examples), len(examples[0].features), max(lengths))
    for row, example, length in zip(features, examples, lengths, strict=True):
        row[:, :length] = example.features
    return Batch([one.id for one in examples], features, torch.tensor(lengths), [one.seconds for one in examples])


@singledispatch
def _translate(stage: stages.Stage, pipeline: Pipeline) -> Transform:
    raise NotImplementedError(f"The torch backend has no form of the stage {stage.name}.")


@_translate.register
def _preemphasis(stage: stages.Preemphasis, pipeline: Pipeline) -> Transform:
    transform: Transform = torchaudio.transforms.Preemphasis(stage.coefficient)
    return transform


@_translate.register
def _spectrogram(stage: stages.Spectrogram, pipeline: Pipeline) -> Transform:
    transform = torchaudio.transforms.Spectrogram(
        stage.n_fft,
        stage.win_length,
        stage.hop_length,
        window_fn=lambda _: torch.from_numpy(stage.window_values()),
        pad_mode="constant",
    )
    return lambda signal: transform(signal[0])[:, : max(1, signal.shape[1] // stage.hop_length)]


@_translate.register
def _mel(stage: stages.Mel, pipeline: Pipeline) -> Transform:
    spectrogram = pipeline.find(stages.Spectrogram)
    assert spectrogram
    transform: Transform = torchaudio.transforms.MelScale(
        stage.n_mels, pipeline.rate_hz, stage.min_hz, stage.max_hz, spectrogram.n_fft // 2 + 1, "slaney", stage.scale
    )
    return transform


@_translate.register
def _log(stage: stages.Log, pipeline: Pipeline) -> Transform:
    return lambda signal: torch.log(signal + stage.offset)


@_translate.register
def _normalise(stage: stages.Normalise, pipeline: Pipeline) -> Transform:
    def normalise(signal: torch.Tensor) -> torch.Tensor:
        centred = signal - signal.mean(1, keepdim=True)
        variance = centred.square().sum(1, keepdim=True) / max(1, signal.shape[1] - 1)
        return centred / (variance.sqrt() + stage.epsilon)

    return normalise
