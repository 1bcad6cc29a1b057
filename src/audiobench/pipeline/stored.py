"""A pipeline in two parts: what is done once, when features are stored, and what is left for each epoch."""

import math
from dataclasses import replace
from itertools import takewhile
from typing import Any

from pydantic import PositiveFloat, PositiveInt

from audiobench.corpus.catalog import StoredFeatures
from audiobench.errors import InputError
from audiobench.pipeline.pipeline import AUDIO_STAGES, Pipeline
from audiobench.pipeline.stage import Signal, Stage
from audiobench.pipeline.stages.lengths import PadTo
from audiobench.pipeline.stages.levels import Log
from audiobench.pipeline.stages.mel import Mel
from audiobench.pipeline.stages.spectrogram import KaldiSpectrogram


class Stored(Stage):
    """Stands for all the stages that made stored features. A clip is read as those, so it has nothing to do."""

    name = "stored"
    takes = ("waveform",)
    bins: PositiveInt
    rate_hz: PositiveFloat
    fixed_seconds: PositiveFloat | None = None

    def gives(self, signal: Signal) -> Signal:
        return Signal("log", self.bins, self.rate_hz, self.fixed_seconds)


def stored_part(pipeline: Pipeline) -> Pipeline:
    """Give the stages that make features, less the random ones among them."""
    fixed = (stage for stage in pipeline.stages if not _changes_waveform(stage))
    return replace(
        pipeline, stages=tuple(takewhile(lambda stage: not (stage.is_random or isinstance(stage, PadTo)), fixed))
    )


def features_of(pipeline: Pipeline) -> StoredFeatures:
    part = stored_part(pipeline)
    output = part.output
    if output.kind not in ("log", "frames"):
        raise InputError(f"pipeline={pipeline.name} gives no log features to store, which are what fits in 16 bits.")
    return StoredFeatures(output.bins, output.rate_hz, list(map(_described, part.stages)))


def kaldi_features(pipeline: Pipeline) -> StoredFeatures | None:
    """Give what Lhotse's stored filter banks must be like to stand for it; None if none can."""
    stages = stored_part(pipeline).stages[len(AUDIO_STAGES) :]
    rate_hz = pipeline.rate_hz
    is_kaldi = [type(stage) for stage in stages] == [KaldiSpectrogram, Mel, Log]
    if not is_kaldi or any(map(_changes_waveform, pipeline.stages)):
        return None
    # A cut states only its bins and its frame shift, so the rest is taken to be Lhotse's default.
    keys = {key: value for stage in stages for key, value in stage}
    width = rate_hz // 40
    usual = {"win_length": width, "n_fft": 2 ** (width - 1).bit_length(), "preemphasis": 0.97, "scale": "kaldi"}
    usual |= {"min_hz": 20, "max_hz": rate_hz / 2 - 400, "offset": 0, "base": "e"}
    if any(keys[key] != value for key, value in usual.items()) or not math.isclose(keys["floor"], 2**-23, rel_tol=0.01):
        return None
    return replace(features_of(pipeline), stages=None)


def on_stored(pipeline: Pipeline, features: StoredFeatures) -> Pipeline:
    """Give what is left to do on clips that are such features. Another pipeline than made them is refused."""
    part = stored_part(pipeline)
    ours = list(map(_described, part.stages))
    if features.stages is not None and ours != features.stages:
        raise InputError(
            f"These features were made by another pipeline: it had {_unlike(features.stages, ours)}, and "
            f"pipeline={pipeline.name} has {_unlike(ours, features.stages)}. "
            "Give the one that made them, or pack again."
        )
    fixed_seconds = None if features.stages is None else part.output.fixed_seconds
    stored = Stored(bins=features.bins, rate_hz=features.frame_rate_hz, fixed_seconds=fixed_seconds)
    rest = (stage for stage in pipeline.stages if stage not in part.stages and not _changes_waveform(stage))
    ruled_out = tuple(stage.name for stage in pipeline.stages if _changes_waveform(stage))
    return replace(pipeline, stages=(*pipeline.stages[: len(AUDIO_STAGES)], stored, *rest), ruled_out=ruled_out)


def _unlike(stages: list[dict[str, Any]], others: list[dict[str, Any]]) -> str:
    """List the stages and keys that `others` lack."""
    by_name = {other["stage"]: other for other in others}
    said = list[str]()
    for stage in stages:
        name = stage["stage"]
        if name in by_name:
            said += [f"{name}.{key}={value}" for key, value in stage.items() if by_name[name].get(key) != value]
        else:
            said.append(name)
    return ", ".join(said) or "other stages"


def _changes_waveform(stage: Stage) -> bool:
    return stage.is_random and stage.takes == ("waveform",)


def _described(stage: Stage) -> dict[str, Any]:
    return {"stage": stage.name} | {key: _plain(value) for key, value in stage}


def _plain(value: object) -> object:
    return value if isinstance(value, int | float | str | None) else repr(value)
