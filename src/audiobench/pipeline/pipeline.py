"""A checked sequence of stages."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import pairwise, takewhile
from typing import Any, TypeVar

from audiobench.errors import InputError, suggestion
from audiobench.pipeline import random_stages, stages
from audiobench.pipeline.custom import Custom
from audiobench.pipeline.stages import Dct, FixLength, Mel, Resample, Spectrogram, Stage
from audiobench.schema import parse
from audiobench.target import Target

S = TypeVar("S", bound=Stage)

STAGES: dict[str, type[Stage]] = {
    kind.name: kind
    for module in (stages, random_stages)
    for kind in vars(module).values()
    if isinstance(kind, type(Stage)) and issubclass(kind, Stage) and hasattr(kind, "name")
}
AUDIO_STAGES = ["decode", "downmix", "resample"]  # every pipeline starts so: they make clips alike enough to batch


@dataclass(frozen=True)
class Pipeline:
    name: str
    stages: tuple[Stage, ...]

    def find(self, kind: type[S]) -> S | None:
        return next((stage for stage in self.stages if isinstance(stage, kind)), None)

    @property
    def fused_mel(self) -> Mel | None:
        """The mel stage, if nothing comes between it and the spectrogram."""
        pairs = pairwise(self.stages)
        return next((mel for one, mel in pairs if isinstance(one, Spectrogram) and isinstance(mel, Mel)), None)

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

    @property
    def retiming(self) -> set[str]:
        """The stages that cut or stretch the audio when they change a clip's length.

        One that changes the bins too is taken to change the frame rate, as stacking frames does.
        """
        earlier = takewhile(lambda stage: not isinstance(stage, FixLength), self.stages)
        return {
            stage.name
            for stage in earlier
            if isinstance(stage, random_stages.Speed) or (isinstance(stage, Custom) and not stage.bins_after)
        }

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
    listed: list[Stage] = []
    for name, options in config.items():
        if isinstance(options, Mapping) and "_target_" in options:
            _add_custom(str(name), options, listed)
        elif name in STAGES:
            listed.append(parse(STAGES[name], options or {}, f"pipeline.{name}"))
        elif name != "name":
            raise InputError(f"pipeline.{name} is not a stage. {suggestion(str(name), STAGES)}")
    if [type(stage) for stage in listed[: len(AUDIO_STAGES)]] != [STAGES[name] for name in AUDIO_STAGES]:
        raise InputError(f"A pipeline must start with these stages: {', '.join(AUDIO_STAGES)}.")
    for before, stage in pairwise(stage for stage in listed if not isinstance(stage, Custom)):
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


def _add_custom(name: str, options: Mapping[str, Any], listed: list[Stage]) -> None:
    key, earlier = f"pipeline.{name}", [stage.name for stage in listed]
    if name in (*STAGES, "read", "collate", "copy"):
        raise InputError(f"{key} is the name of a built-in stage. Give yours another.")
    arguments = dict(options)
    after, bins = arguments.pop("_after_", None), arguments.pop("_bins_", None)
    if after is not None and after not in earlier:
        raise InputError(f"{key}._after_={after} is not an earlier stage. {suggestion(str(after), earlier)}")
    stage = parse(Custom, {"key": name, "target": Target.of(key, arguments), "_bins_": bins}, key)
    listed.insert(earlier.index(after) + 1 if after else len(listed), stage)
