"""`audiobench pack`: any corpus to shards."""

import math
import shlex
from collections.abc import Callable
from functools import partial
from pathlib import Path

from audiobench.config.settings import Settings
from audiobench.corpus.packing.pack import PackOptions, pack, remove_unfinished, require_empty_folder
from audiobench.distributed.launcher import find_place
from audiobench.errors import InputError
from audiobench.experiments.output import refuse_inside_corpus
from audiobench.experiments.stores import store_named
from audiobench.findings.labels import reading_labels, ruled_out_label
from audiobench.findings.units import count, duration, size
from audiobench.host.resources import usable_cores
from audiobench.loader.opening import open_corpus
from audiobench.pipeline.pipeline import pipeline_from
from audiobench.pipeline.stored import on_stored

SHOWN_BAD_CLIPS = 10


def pack_corpus(settings: Settings, progress: Callable[[str, float], object]) -> list[str]:
    """Write the shards, and return the lines that say what was written."""
    wanted = settings.pack
    if not wanted.to or "://" in wanted.to:
        raise InputError("pack needs a local folder to write: pack.to=shards/")
    if find_place().world_size > 1:
        raise InputError("pack uses every core from one process. Run it without torchrun, or as one task.")
    folder = Path(wanted.to).expanduser().resolve()
    require_empty_folder(folder)
    refuse_inside_corpus(settings.data.path, folder, "pack.to")
    removed = remove_unfinished(folder)
    progress("Reading the corpus", 0.0)
    # As for a sample in that store: where cuts have features too, it is their audio that is converted.
    settings = settings.changed({"data.store": "auto" if wanted.format == "keep" else wanted.format})
    catalog = open_corpus(settings, progress=partial(progress, "Reading headers"))
    skip_bad = settings.data.on_error == "skip"
    threads = math.ceil(usable_cores()) + 1
    pipeline = pipeline_from(settings.pipeline)
    store = store_named(wanted.format, catalog, pipeline, wanted.rate_hz)
    recipe = PackOptions(wanted.shards, store, settings.seed, skip_bad, threads)
    packed = pack(catalog, folder, recipe, partial(progress, "Packing"))
    lines = [
        f"Packed {count(packed.clips, 'clip')} ({duration(packed.seconds)}) into {count(packed.shards, 'shard')}, "
        f"{size(packed.size_bytes)}."
    ]
    lines += [f"Removed {leftover}, the unfinished shards of a pack that was killed." for leftover in removed]
    lines += reading_labels(catalog.reading)
    if store.features and (ruled_out := on_stored(pipeline, store.features).ruled_out):
        lines.append(ruled_out_label(ruled_out))
    if catalog.out_of_range:
        lines.append(f"loader.min_seconds and max_seconds left out {count(catalog.out_of_range, 'clip')}.")
    if packed.bad:
        lines.append(f"Skipped {count(len(packed.bad), 'bad clip')}, which pack.json lists:")
        lines += [f"  {clip.location}: {clip.cause}" for clip in packed.bad[:SHOWN_BAD_CLIPS]]
    pipelines = f" pipeline={pipeline.name}" if store.features and not settings.recipe else ""
    return [*lines, f"To time them: audiobench {shlex.quote(f'data.path={wanted.to}')}{pipelines}"]
