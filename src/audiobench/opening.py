"""The clips that a command works on: found, checked and filtered."""

from audiobench.config.settings import Settings
from audiobench.corpus.builtin import builtin_folder
from audiobench.corpus.catalog import Catalog
from audiobench.corpus.discover import discover
from audiobench.corpus.layouts.wanted import Wanted
from audiobench.corpus.probe import Progress, with_durations, without_bad_clips


def open_corpus(settings: Settings, most_shards: int | None = None, progress: Progress = lambda share: None) -> Catalog:
    data, loader = settings.data, settings.loader
    path = data.path
    if path is None:
        path = str(builtin_folder("tarred" if data.layout == "tarred" else "local", data.cache_dir))
    catalog = discover(path, Wanted(data.layout, data.on_error == "skip", most_shards, settings.seed))
    if data.on_error == "skip":
        catalog = without_bad_clips(catalog, progress)
    if loader.batch_seconds or (loader.buckets or 1) > 1 or loader.min_seconds or loader.max_seconds:
        catalog = with_durations(catalog, loader.min_seconds, loader.max_seconds)
    return catalog
