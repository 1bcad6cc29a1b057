"""Settings to a catalog: found, checked, filtered and mixed."""

import math
import random
from collections.abc import Callable
from dataclasses import replace
from itertools import chain, zip_longest
from operator import mul

import numpy as np

from audiobench.config.settings import LoaderSettings, Settings
from audiobench.corpus.catalog import Catalog, Clips
from audiobench.corpus.discover import discover
from audiobench.corpus.formats.base import Wanted
from audiobench.corpus.packing.builtin import builtin_folder
from audiobench.corpus.probe import with_durations, without_bad_clips
from audiobench.corpus.windows import in_windows, truncated
from audiobench.errors import InputError
from audiobench.pipeline.pipeline import pipeline_from
from audiobench.pipeline.stored import kaldi_features
from audiobench.result.answer import Reading

MAX_MIX_FACTOR = 10  # an epoch of weighted entries has at most this many times their clips
MAX_MIXED_CLIPS = 2 * 10**8


def open_corpus(
    settings: Settings,
    most_shards: int | None = None,
    progress: Callable[[float], object] = lambda share: None,
    *,
    decodes: bool = False,
) -> Catalog:
    """List the clips that a command works on. If it `decodes`, all damage is found."""
    data = settings.data
    loader = settings.loader
    if data.path is None and data.manifest:
        raise InputError("data.manifest is for a tarred set. Give its tars as data.path.")
    if (path := data.path) is None:
        path = str(builtin_folder("tarred" if data.layout == "tarred" else "local", data.cache_dir))
    wanted = wanted_of(settings, most_shards)
    listed_clips: list[int] = []  # of each entry

    def opened(path: str | list[str], wanted: Wanted) -> Catalog:
        """Open the corpus with every clip, whatever its length."""
        catalog = discover(path, wanted)
        listed_clips.append(len(catalog.clips))
        if data.window_seconds and not data.truncate_seconds:
            catalog = in_windows(catalog, data.window_seconds)
        if data.on_error == "skip":
            catalog = without_bad_clips(catalog, progress, decodes=decodes)
        if data.truncate_seconds:
            catalog = truncated(catalog, data.truncate_seconds, settings.seed)
        if data.truncate_seconds and data.window_seconds:
            catalog = in_windows(catalog, data.window_seconds)
        return with_durations(catalog) if wanted.durations else catalog

    if not (data.weights or data.repeats or loader.bucket_bins == "entries"):
        return _in_range([opened(path, wanted)], loader)[0]
    entries = _listed(path)
    manifests = _listed(data.manifest or [])
    for key, values in (("weights", data.weights), ("repeats", data.repeats), ("manifest", manifests)):
        if values and len(values) != len(entries):
            raise InputError(f"data.{key} has {len(values)} entries, and data.path {len(entries)}. Give one for each.")
    parts = [opened(entry, replace(wanted, manifest=manifest)) for entry, manifest in zip_longest(entries, manifests)]
    parts = _in_range(parts, loader)
    if data.weights and settings.recipe_reading:  # NeMo draws from its inputs first, and then cuts and filters
        kept_shares = [len(part.clips) / listed or 1.0 for part, listed in zip(parts, listed_clips, strict=True)]
        settings = settings.changed({"data.weights": list(map(mul, data.weights, kept_shares))})
    return _mixed(parts, settings)


def _listed(given: str | list[str]) -> list[str]:
    return [given] if isinstance(given, str) else given


def wanted_of(settings: Settings, most_shards: int | None = None) -> Wanted:
    data = settings.data
    loader = settings.loader
    needs_durations = loader.batch_seconds or loader.bucket_bins or loader.min_seconds or loader.max_seconds
    features = kaldi_features(pipeline_from(settings.pipeline)) if data.store == "auto" else None
    return Wanted(
        data.layout,
        data.on_error == "skip",
        most_shards,
        settings.seed,
        data.manifest,
        data.audio_column,
        data.text_column,
        data.ignore_columns,
        durations=bool(needs_durations or (loader.buckets or 1) > 1),
        features=features,
    )


def _in_range(parts: list[Catalog], loader: LoaderSettings) -> list[Catalog]:
    """Keep the clips whose durations are wanted. Some parts may be left empty, as a bucket of long clips is."""
    if not (loader.min_seconds or loader.max_seconds):
        return parts
    seconds = [part.clips.seconds for part in parts]
    kept = [
        np.flatnonzero((lengths >= (loader.min_seconds or 0)) & (lengths <= (loader.max_seconds or np.inf)))
        for lengths in seconds
    ]
    if not any(map(len, kept)):
        raise InputError(
            f"loader.min_seconds and loader.max_seconds leave no clip: they last {min(map(min, seconds)):.2f} to "
            f"{max(map(max, seconds)):.2f} s."
        )
    return [
        replace(part, clips=part.clips.take(at), out_of_range=len(part.clips) - len(at))
        for part, at in zip(parts, kept, strict=True)
    ]


def _mixed(parts: list[Catalog], settings: Settings) -> Catalog:
    """Take each as often as it takes to give it its share, so that every clip comes at least once."""
    data = settings.data
    sizes = np.array([len(part.clips) for part in parts])
    if len({(part.layout, repr(part.features)) for part in parts}) > 1:
        raise InputError(f"{data.shown_path} mixes layouts, such as loose files with shards. Time them apart.")
    counts = sizes * np.array(data.repeats or 1)
    notes = []
    if data.weights:
        shares = np.array(data.weights) / np.dot(data.weights, sizes > 0)
        total = min((sizes / shares).max(), MAX_MIX_FACTOR * sizes.sum())
        counts = np.maximum(1, np.round(shares * total)) * (sizes > 0)
    if counts.sum() > max(MAX_MIXED_CLIPS, sizes.sum()):
        raise InputError(
            f"data.repeats or data.weights make {counts.sum():,.0f} clips, and the limit is {MAX_MIXED_CLIPS:,}."
        )
    if (counts != sizes).any():
        times = ", ".join(f"{value:.3g}" for value in counts / np.maximum(1, sizes))
        notes.append(f"In an epoch, the entries of data.path come {times} times.")

    def repeated(clips: Clips, count: int) -> Clips:
        start = random.Random(settings.seed).randrange(len(clips)) if count % len(clips) else 0
        return clips.take((start + np.arange(count)) % len(clips))

    readings = [part.reading for part in parts]
    return replace(
        parts[0],
        clips=Clips.of(chain(*(repeated(part.clips, int(n)) for part, n in zip(parts, counts, strict=True) if n))),
        source=" and ".join(dict.fromkeys(part.source for part in parts)),
        out_of_range=sum(part.out_of_range for part in parts),
        bad=[clip for part in parts for clip in part.bad],
        contents=None,
        unread_shards=sum(part.unread_shards for part in parts),
        reading=Reading(
            [name for reading in readings for name in reading.lists],
            [left for reading in readings for left in reading.left_out],
            list(dict.fromkeys(chain(*(reading.notes for reading in readings), notes))),
        ),
        fewest_shards=min(part.shards + part.unread_shards for part in parts if part.clips),
        entry_seconds=tuple(math.nextafter(float(part.clips.seconds.max(initial=0)), math.inf) for part in parts),
    )
