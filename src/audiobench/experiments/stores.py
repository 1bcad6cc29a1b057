"""The ways of keeping a corpus, for `pack.format` and `data.store`, and how far each moves the features."""

import random
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from audiobench.backends.job import Batching, Job
from audiobench.backends.torch.transforms import Preprocessor
from audiobench.config.settings import BackendSettings
from audiobench.corpus import audio
from audiobench.corpus.catalog import BadClipError, Catalog, Clip
from audiobench.corpus.decoding import features
from audiobench.corpus.packing.encode import Store
from audiobench.errors import InputError
from audiobench.pipeline.pipeline import Pipeline
from audiobench.pipeline.stored import features_of, stored_part

JUDGED_CLIPS = 12


def store_named(name: Any, catalog: Catalog, pipeline: Pipeline, rate_hz: int | None = None) -> Store:
    if name != "features" or catalog.features:
        return replace(Store.of("keep" if name == "features" else name, rate_hz), features=catalog.features)
    if rate_hz:
        raise InputError(
            "Features are made at the pipeline's rate. Set pipeline.resample.rate_hz, and not pack.rate_hz."
        )
    made = features_of(pipeline)
    compute = _computing(catalog, pipeline)

    def encode(clip: Clip, encoded: bytes | None) -> tuple[str, bytes, float]:
        values = compute(clip, encoded)
        return "npy", features.encode(values), len(values) / made.frame_rate_hz

    return Store(repr(made), encode, made)


def feature_error(store: Store, catalog: Catalog, pipeline: Pipeline) -> float | None:
    """Give the mean absolute change that the store makes in the pipeline's features, over their deviation."""
    if catalog.features:
        return None
    compute = _computing(catalog, pipeline)
    errors = []
    reach = JUDGED_CLIPS if catalog.is_sequential else len(catalog.clips)
    drawn = random.Random(0).sample(range(min(reach, len(catalog.clips))), min(JUDGED_CLIPS, len(catalog.clips)))
    for clip, encoded in audio.read_many(catalog.clips.take(sorted(drawn))):
        with suppress(BadClipError):
            before = compute(clip, encoded)
            data = store.encode(clip, encoded)[1]
            copy = Clip(clip.id, clip.source, frame_rate_hz=store.features.frame_rate_hz if store.features else None)
            after = audio.decode(copy, data)[0] if store.features else compute(copy, data)
            frames = min(len(before), len(after))
            errors.append(float(np.abs(after[:frames] - before[:frames]).mean() / max(float(before.std()), 1e-12)))
    return float(np.mean(errors)) if errors else None


def _computing(catalog: Catalog, pipeline: Pipeline) -> Callable[[Clip, bytes | None], NDArray[np.float32]]:
    """Give a clip's features as [frames, bins], as `backend=torch` gives them."""
    job = Job(
        BackendSettings(name="torch"), catalog, stored_part(pipeline), torch.device("cpu"), Batching(1, False), 0, 1
    )
    preprocess = Preprocessor(job, job.pipeline, torch.Generator())
    return lambda clip, encoded: preprocess([(clip, encoded)]).features[0].T.numpy()
