"""A checked sequence of stages."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import pairwise
from typing import Any, TypeVar

from audiobench.errors import InputError, suggestion
from audiobench.pipeline import random_stages, stages
from audiobench.pipeline.stages import Dct, FixLength, Mel, Resample, Spectrogram, Stage
from audiobench.schema import parse

S = TypeVar("S", bound=Stage)

STAGES: dict[str, type[Stage]] = {
    kind.name: kind
    for module in (stages, random_stages)
    for kind in vars(module).values()
    if isinstance(kind, type) and issubclass(kind, Stage) and hasattr(kind, "name")
}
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
        return self.bins_before(None)

    def bins_before(self, stage: Stage | None) -> int:
        earlier = self.stages[: self.stages.index(stage) if stage else None]
        return reduce(lambda bins, one: one.bins(bins), earlier, 1)

    def first(self, count: int) -> "Pipeline":
        return replace(self, stages=self.stages[:count])

    def without_random_stages(self) -> "Pipeline":
        return replace(self, stages=tuple(one for one in self.stages if not isinstance(one, random_stages.RandomStage)))

    @property
    def fixed_seconds(self) -> float | None:
        """The length that it gives every clip, if it does."""
        stage = self.find(FixLength)
        return stage.samples / self.rate_hz if stage else None

    def kept_seconds(self, seconds: float) -> float:
        return min(seconds, self.fixed_seconds or seconds)

    def padded_seconds(self, seconds: Sequence[float]) -> float:
        return (self.fixed_seconds or max(seconds)) * len(seconds)

    @property
    def frame_rate_hz(self) -> float:
        spectrogram = self.find(Spectrogram)
        return self.rate_hz / (spectrogram.hop_length if spectrogram else 1)


def pipeline_from(config: Mapping[str, Any]) -> Pipeline:
    """The pipeline that a `pipeline` config group describes."""
    listed = []
    for name, options in config.items():
        if name == "name":
            continue
        if name not in STAGES:
            raise InputError(f"pipeline.{name} is not a stage. {suggestion(str(name), STAGES)}")
        listed.append(parse(STAGES[name], options or {}, f"pipeline.{name}"))
    if [stage.name for stage in listed[: len(AUDIO_STAGES)]] != AUDIO_STAGES:
        raise InputError(f"A pipeline must start with these stages: {', '.join(AUDIO_STAGES)}.")
    for before, stage in pairwise(listed):
        if before.name not in stage.follows:
            raise InputError(
                f"pipeline.{stage.name} cannot come after {before.name}. It follows {' or '.join(stage.follows)}."
            )
    pipeline = Pipeline(str(config.get("name", "custom")), tuple(listed))
    mel, nyquist_hz = pipeline.find(Mel), pipeline.rate_hz / 2
    if mel and not mel.min_hz < (mel.max_hz or nyquist_hz) <= nyquist_hz:
        raise InputError(f"pipeline.mel needs min_hz < max_hz <= {nyquist_hz:g}, which is half the sample rate.")
    if (dct := pipeline.find(Dct)) and dct.n_mfcc > pipeline.bins_before(dct):
        raise InputError(f"pipeline.dct.n_mfcc cannot exceed the {pipeline.bins_before(dct)} bins that it is given.")
    if pipeline.find(random_stages.SpecAugment) and not pipeline.find(Spectrogram):
        raise InputError("pipeline.spec_augment needs a spectrogram before it.")
    return pipeline
