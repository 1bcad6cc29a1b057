"""The corpus that a trial reads: the user's own, or a converted sample of it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from audiobench.config.settings import Settings
from audiobench.corpus.catalog import Catalog
from audiobench.corpus.discover import columnar_layout
from audiobench.corpus.packing.cache import cache_root
from audiobench.corpus.packing.sample import convert_sample
from audiobench.distributed.group import RankGroup
from audiobench.errors import InputError
from audiobench.experiments.output import refuse_inside_corpus
from audiobench.experiments.stores import feature_error, store_named
from audiobench.loader.opening import open_corpus, wanted_of
from audiobench.pipeline.pipeline import pipeline_from

LOCAL_SHARDS = 32  # that a timed run looks into
REMOTE_SHARDS = 8  # which have to be fetched whole for that
ENTRY_SLACK_SECONDS = 0.02  # a sample's clips have their true lengths, which a manifest rounds
# Whether a sample may stand in for data.path. The built-in corpus comes in both layouts, but in only one store.
Sampling = Literal["never", "if needed", "every layout", "every store"]


@dataclass(frozen=True)
class Sample:
    """A converted sample, which is read in place of data.path."""

    changes: dict[str, object]  # to the settings, with which it is read
    identity: str  # equal for samples of the same clips, however they are kept
    feature_error: Callable[[], float | None] | None


def open_timed_corpus(
    settings: Settings, group: RankGroup, progress: Callable[[str, float], object], sampling: Sampling
) -> tuple[Catalog, Catalog, Sample | None]:
    """Give the user's corpus; the one to read; and what makes that a sample, if it is one."""
    data = settings.data
    progress("Reading the corpus" if data.path else "Preparing the built-in corpus", 0.0)
    is_staged = sampling == "every store" or (sampling == "every layout" and data.path is not None)
    usual_shards = max(REMOTE_SHARDS if "://" in str(data.path) else LOCAL_SHARDS, 2 * group.size)
    timed_shards = usual_shards if data.sample_shards == "auto" else data.sample_shards
    most_shards = None if sampling == "never" else timed_shards
    # Where a path holds both layouts, both samples come from the same one.
    own = settings
    if is_staged and data.path is not None:
        own = settings.changed({"data.layout": columnar_layout(data.path, wanted_of(settings)) or "local"})
    # `check` decodes each clip itself, since DALI's decoder says nothing of damage inside a FLAC.
    source = open_corpus(own, most_shards, partial(progress, "Reading headers"), decodes=sampling == "never")
    layout = source.layout if data.layout == "auto" else data.layout
    if sampling == "never" or (layout == source.layout and data.store == "auto" and not is_staged):
        return source, source, None
    pipeline = pipeline_from(settings.pipeline)
    store = None if data.store == "auto" else store_named(data.store, source, pipeline)
    if (source.features or data.store == "features") and layout in ("parquet", "arrow"):
        if data.layout != "auto":
            raise InputError(f"Stored features are timed as files or shards, and not as data={layout}.")
        layout = "tarred"
    form = f"data={layout} data.store={data.store}" if store else f"data={layout}"
    progress(f"Converting a sample to {form}", 0.0)
    refuse_inside_corpus(data.path, cache_root(data.cache_dir), "data.cache_dir")
    skip_bad = data.on_error == "skip"
    folder = convert_sample(source, layout, data.sample_clips, settings.seed, data.cache_dir, skip_bad, store)
    changes = sample_changes(settings, source, folder, layout)
    identity = repr((data.path, len(source.clips), data.sample_clips, settings.seed))
    error = partial(feature_error, store, source, pipeline) if store else None
    return source, open_corpus(settings.changed(changes)), Sample(changes, identity, error)


def sample_changes(settings: Settings, source: Catalog, folder: Path, layout: str) -> dict[str, object]:
    """Give the changes to the settings with which the sample in `folder` is read in place of `source`."""
    # What the user said of their own manifests, columns and entries does not hold for a sample.
    own_keys = ("manifest", "audio_column", "text_column", "weights", "repeats", "window_seconds")
    changes: dict[str, object] = {f"data.{key}": None for key in own_keys}
    changes |= {"data.path": str(folder), "data.store": "auto", "data.layout": layout}
    changes |= {"loader.min_seconds": None, "loader.max_seconds": None}
    if settings.loader.bucket_bins == "entries":
        sizes = settings.loader.bucket_sizes
        order = sorted(range(len(source.entry_seconds)), key=source.entry_seconds.__getitem__)
        bins = [source.entry_seconds[at] + ENTRY_SLACK_SECONDS for at in order]
        changes |= {"loader.bucket_bins": bins, "loader.bucket_sizes": sizes and [sizes[at] for at in order]}
    return changes
