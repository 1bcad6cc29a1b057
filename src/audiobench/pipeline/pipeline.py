"""A checked sequence of stages."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from importlib import import_module
from itertools import pairwise
from pkgutil import iter_modules
from typing import Any, TypeVar

from audiobench.config.target import Target
from audiobench.corpus.catalog import Catalog
from audiobench.errors import InputError, suggestion
from audiobench.pipeline import stages
from audiobench.pipeline.custom import Custom
from audiobench.pipeline.stage import Signal, Stage
from audiobench.pipeline.stages.audio import Resample
from audiobench.pipeline.stages.lengths import PadTo
from audiobench.pipeline.stages.mel import Mel
from audiobench.pipeline.stages.spectrogram import Spectrogram
from audiobench.schema import parse

S = TypeVar("S", bound=Stage)

STAGES: dict[str, type[Stage]] = {
    kind.name: kind
    for module in iter_modules(stages.__path__)
    for kind in vars(import_module(f"{stages.__name__}.{module.name}")).values()
    if isinstance(kind, type(Stage)) and issubclass(kind, Stage) and hasattr(kind, "name")
}
AUDIO_STAGES = ["decode", "downmix", "resample"]  # every pipeline starts so: they make clips alike enough to batch


@dataclass(frozen=True)
class Pipeline:
    name: str
    stages: tuple[Stage, ...]
    data: Mapping[str, Catalog] = field(default_factory=dict)  # by the name of the stage that owns it
    ruled_out: tuple[str, ...] = ()  # stages that were dropped, since the clips are stored features

    def find(self, kind: type[S]) -> S | None:
        return next((stage for stage in self.stages if isinstance(stage, kind)), None)

    @property
    def fused_mel(self) -> Mel | None:
        """The mel stage, if nothing comes between it and the spectrogram."""
        pairs = pairwise(self.stages)
        return next((mel for stage, mel in pairs if isinstance(stage, Spectrogram) and isinstance(mel, Mel)), None)

    @property
    def rate_hz(self) -> int:
        return next(stage.rate_hz for stage in self.stages if isinstance(stage, Resample))

    def before(self, stage: Stage | None) -> Signal:
        """Give what `stage` takes; or, for None, what the pipeline gives."""
        earlier = self.stages[: self.stages.index(stage) if stage else None]
        return reduce(lambda signal, stage: stage.gives(signal), earlier, Signal())

    @cached_property
    def output(self) -> Signal:
        return self.before(None)

    def first(self, count: int) -> "Pipeline":
        return replace(self, stages=self.stages[:count])

    def without_random_stages(self) -> "Pipeline":
        """Leave out the random stages, but for those that can be pinned to one draw."""
        kept = (stage.pinned() for stage in self.stages)
        return replace(self, stages=tuple(filter(None, kept)))

    @property
    def pad_multiple(self) -> int:
        """Of a batch's T."""
        stage = self.find(PadTo)
        return stage.multiple if stage else 1

    def with_data(self, cache_dir: str | None = None) -> "Pipeline":
        """Give the pipeline with the corpora that its stages own, which are listed here and not in each worker."""
        return replace(self, data={stage.name: data for stage in self.stages if (data := stage.open_data(cache_dir))})

    @property
    def retiming(self) -> set[str]:
        """The stages whose change of a clip's length changes the seconds of audio that it holds."""
        return {stage.name for stage in self.stages if stage.retimes and not self.before(stage).fixed_seconds}

    def kept_seconds(self, seconds: float) -> float:
        return min(seconds, self.output.fixed_seconds or seconds)

    def padded_seconds(self, seconds: Sequence[float]) -> float:
        return (self.output.fixed_seconds or max(seconds)) * len(seconds)


def pipeline_from(config: Mapping[str, Any]) -> Pipeline:
    """Build the pipeline that a `pipeline` config group describes."""
    listed: list[Stage] = []
    for name, options in config.items():
        if isinstance(options, Mapping) and "_target_" in options:
            _add_custom(str(name), options, listed)
        elif name in STAGES:
            stage = parse(STAGES[name], options or {}, f"pipeline.{name}")
            places = [at for at, earlier in enumerate(listed, 1) if earlier.name in stage.follows]
            listed.insert(max(places, default=len(listed)), stage)
        elif name != "name":
            raise InputError(f"pipeline.{name} is not a stage. {suggestion(str(name), STAGES)}")
    if [type(stage) for stage in listed[: len(AUDIO_STAGES)]] != [STAGES[name] for name in AUDIO_STAGES]:
        raise InputError(f"A pipeline must start with these stages: {', '.join(AUDIO_STAGES)}.")
    pipeline = Pipeline(str(config.get("name", "custom")), tuple(listed))
    signal = Signal()
    for at, stage in enumerate(listed):
        if signal.kind not in stage.takes:
            raise InputError(
                f"pipeline.{stage.name} cannot come after {listed[at - 1].name}, whose output is of the kind "
                f"{signal.kind}. It takes {' or '.join(stage.takes)}."
            )
        signal = stage.gives(signal)
    mel = pipeline.find(Mel)
    nyquist_hz = pipeline.rate_hz / 2
    if mel and not mel.min_hz < (mel.max_hz or nyquist_hz) <= nyquist_hz:
        raise InputError(f"pipeline.mel needs min_hz < max_hz <= {nyquist_hz:g}, which is half the sample rate.")
    return pipeline


def _add_custom(name: str, options: Mapping[str, Any], listed: list[Stage]) -> None:
    key = f"pipeline.{name}"
    earlier = [stage.name for stage in listed]
    if name in (*STAGES, "read", "collate", "copy"):
        raise InputError(f"{key} is the name of a built-in stage. Give yours another.")
    arguments = dict(options)
    after = arguments.pop("_after_", None)
    bins = arguments.pop("_bins_", None)
    if after is not None and after not in earlier:
        raise InputError(f"{key}._after_={after} is not an earlier stage. {suggestion(str(after), earlier)}")
    stage = parse(Custom, {"key": name, "target": Target.of(key, arguments), "_bins_": bins}, key)
    listed.insert(earlier.index(after) + 1 if after else len(listed), stage)
