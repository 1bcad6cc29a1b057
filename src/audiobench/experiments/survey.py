"""The first task of `plan`: a small sample that is like the corpus, kept in each store."""

import random
import time
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import numpy as np

from audiobench.config.settings import Settings
from audiobench.corpus import audio
from audiobench.corpus.catalog import Catalog, Layout
from audiobench.corpus.packing.cache import cache_root
from audiobench.corpus.packing.encode import Store
from audiobench.corpus.packing.sample import convert_sample
from audiobench.corpus.probe import ProbedClip, headers, with_durations
from audiobench.corpus.storage import paths
from audiobench.errors import InputError
from audiobench.experiments.output import refuse_inside_corpus
from audiobench.experiments.rig import open_rig
from audiobench.experiments.stores import feature_error, store_named
from audiobench.experiments.timed_corpus import sample_changes
from audiobench.host.environment import environment
from audiobench.loader.opening import open_corpus
from audiobench.pipeline.pipeline import pipeline_from
from audiobench.result.plans import Kept, Survey
from audiobench.timing.storage_probe import probe_storage

STORES = ("wav", "flac", "opus", "features")
SAMPLE_SECONDS = 480  # encoding that much Opus takes a core about 20 s
LEAST_CLIPS = 16
MOST_CLIPS = 192
DRAWN_RATIO = 8  # of the clips that are sorted by size, over those that are kept
LOOKED_CLIPS = 8
TIMED_CLIPS = 3
PROBE_SHARE = 0.1  # of measure.seconds


@dataclass(frozen=True)
class Surveyed:
    survey: Survey
    as_it_is: dict[str, object]  # changes to the settings, with which the corpus is read from this machine's memory
    sample_as_it_is: dict[str, object] | None  # and the sample, if it makes the same requests as the corpus
    packed: dict[str, dict[str, object]]  # and the sample's shards, by store
    reasons: dict[str, str]  # for each store that cannot be made
    environment: dict[str, Any]


def survey_corpus(settings: Settings) -> Surveyed:
    data = settings.data
    pipeline = pipeline_from(settings.pipeline)
    refuse_inside_corpus(data.path, cache_root(data.cache_dir), "data.cache_dir")
    with open_rig(settings) as rig:
        source = rig.loader.job.catalog
        measuring = rig.loader.measuring
        batch_clips = fmean(len(batch) for plan in measuring.endless_plan() for batch in plan.batches)
        setup = rig.describe(with_costs=False)

    def convert(
        catalog: Catalog, layout: Layout, clips: int, store: Store | None = None
    ) -> tuple[dict[str, object], Catalog]:
        folder = convert_sample(catalog, layout, clips, settings.seed, data.cache_dir, data.on_error == "skip", store)
        changes = sample_changes(settings, source, folder, layout)
        return changes, open_corpus(settings.changed(changes))

    size = _sample_size(source, data.sample_clips)
    changes, sample = convert(_evenly_sized(source, size, settings.seed), "tarred", size)
    seconds = float(with_durations(sample).clips.seconds.sum())
    own = replace(Store.of("same"), features=sample.features)
    kept = [Kept("auto", sample.size_bytes / seconds, _convert_ms(own, sample))]
    packed = {"auto": changes}
    reasons = {}
    if not source.features:
        for name in STORES:
            if name == "features" and setup.left_to_gpu:
                reasons[name] = "The recipe computes its features on the GPU, and there is none here."
                continue
            try:
                store = store_named(name, sample, pipeline)
                is_kept_so = setup.corpus.formats == [name]
                packed[name], stored = (changes, sample) if is_kept_so else convert(sample, "tarred", size, store)
                is_lossy = name in ("opus", "features") and not is_kept_so
                moved = feature_error(store, sample, pipeline) if is_lossy else None
                kept.append(Kept(name, stored.size_bytes / seconds, _convert_ms(store, sample), moved))
            except InputError as error:
                reasons[name] = str(error)
    clip_seconds = float(source.clips.seconds.mean()) if source.clips.seconds.all() else seconds / len(sample.clips)
    if source.has_row_groups and not source.clips.seconds.all():  # the sample is a row group or two, unlike the rest
        clip_seconds = source.size_bytes / len(source.clips) / kept[0].audio_second_bytes
    clips = (setup.corpus.converted_from_clips or len(source.clips)) * rig.whole_over_listed
    has_offsets = any(clip.offset_seconds for clip in source.examples)
    survey = Survey(
        setup=setup,
        clips=len(sample.clips),
        hours=clips * clip_seconds / 3600,
        batch_clips=batch_clips,
        batch_seconds=batch_clips * clip_seconds,
        has_segments=source.layout == "local" and has_offsets,
        kept=kept,
        storage=None if setup.cache == "warm" else probe_storage(source, PROBE_SHARE * settings.measure.seconds),
    )
    as_it_is = rig.sample.changes if rig.sample else {}
    if source.is_remote:
        as_it_is, _ = convert(sample, source.layout, size)
    sample_as_it_is = None
    if not (survey.has_segments or source.has_row_groups or source.is_sequential):
        sample_as_it_is, _ = convert(sample, source.layout, size)
    return Surveyed(survey, as_it_is, sample_as_it_is, packed, reasons, environment())


def _sample_size(catalog: Catalog, most: int) -> int:
    clips = catalog.clips
    seconds = clips.seconds.tolist()
    if not clips.seconds.all():
        seconds = [header.seconds for header in headers(clips[:LOOKED_CLIPS]) if isinstance(header, ProbedClip)]
    return min(most, int(np.clip(SAMPLE_SECONDS / max(0.1, fmean(seconds or [0])), LEAST_CLIPS, MOST_CLIPS)))


def _evenly_sized(catalog: Catalog, size: int, seed: int) -> Catalog:
    """Pick clips at even ranks of length, whose mean is far closer to the corpus's than that of a random few."""
    clips = catalog.clips
    if catalog.has_row_groups or len(clips) <= size:  # a footer gives no clip's own size
        return catalog
    drawn = np.arange(len(clips))
    lengths = clips.seconds if clips.seconds.all() else clips.sizes
    if lengths.min() <= 0:
        drawn = np.array(random.Random(seed).sample(range(len(clips)), min(len(clips), DRAWN_RATIO * size)))
        lengths = np.array(
            [size_bytes or 0 for size_bytes in paths.sizes_of([clip.source.path for clip in clips.take(drawn)])]
        )
    ranks = ((np.arange(size) + 0.5) * len(drawn) / size).astype(int)
    return replace(catalog, clips=clips.take(np.sort(drawn[np.argsort(lengths, kind="stable")[ranks]])))


def _convert_ms(store: Store, sample: Catalog) -> float:
    """Give the CPU time for a second of audio. It is timed apart, since a sample may come from the cache."""
    times_s = []
    seconds = []
    for clip, encoded in audio.read_many(sample.clips[: 1 + TIMED_CLIPS]):
        start_s = time.process_time()
        seconds.append(store.encode(clip, encoded)[2])
        times_s.append(time.process_time() - start_s)
    return 1e3 * sum(times_s[-TIMED_CLIPS:]) / sum(seconds[-TIMED_CLIPS:])
