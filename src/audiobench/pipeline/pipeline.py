"""A checked sequence of stages."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeVar

from audiobench.errors import InputError, suggestion
from audiobench.pipeline.stages import STAGES, Mel, Resample, Spectrogram, Stage
from audiobench.schema import parse

S = TypeVar("S", bound=Stage)

AUDIO_STAGES = ["decode", "downmix", "resample"]  # every pipeline starts so: they make clips alike enough to batch


@dataclass(frozen=True)
class Pipeline:
    name: str
    stages: tuple[Stage, ...]

    def find(self, kind: type[S]) -> S | None:
        return next((stage for stage in self.stages if isinstance(stage, kind)), None)

    @property
    def rate_hz(self) -> int:
        return next(stage.rate_hz for stage in self.stages if isinstance(stage, Resample))

    @property
    def bins(self) -> int:
        """F in a batch of shape [B, F, T]."""
        mel, spectrogram = self.find(Mel), self.find(Spectrogram)
        return mel.n_mels if mel else spectrogram.n_fft // 2 + 1 if spectrogram else 1

    @property
    def frame_rate_hz(self) -> float:
        spectrogram = self.find(Spectrogram)
        return self.rate_hz / (spectrogram.hop_length if spectrogram else 1)


def pipeline_from(config: Mapping[str, Any]) -> Pipeline:
    """The pipeline that a `pipeline` config group describes."""
    stages = []
    for name, options in config.items():
        if name == "name":
            continue
        if name not in STAGES:
            raise InputError(f"pipeline.{name} is not a stage. {suggestion(str(name), STAGES)}")
        stages.append(parse(STAGES[name], options or {}, f"pipeline.{name}"))
    if [stage.name for stage in stages[: len(AUDIO_STAGES)]] != AUDIO_STAGES:
        raise InputError(f"A pipeline must start with these stages: {', '.join(AUDIO_STAGES)}.")
    for before, stage in pairwise(stages):
        if before.name not in stage.follows:
            raise InputError(
                f"pipeline.{stage.name} cannot come after {before.name}. It follows {' or '.join(stage.follows)}."
            )
    pipeline = Pipeline(str(config.get("name", "custom")), tuple(stages))
    mel, nyquist_hz = pipeline.find(Mel), pipeline.rate_hz / 2
    if mel and not mel.min_hz < (mel.max_hz or nyquist_hz) <= nyquist_hz:
        raise InputError(f"pipeline.mel needs min_hz < max_hz <= {nyquist_hz:g}, which is half the sample rate.")
    return pipeline
