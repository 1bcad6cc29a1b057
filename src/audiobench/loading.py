"""`audiobench.build_loader`."""

import os
from dataclasses import replace
from pathlib import Path

from audiobench.backends.backend import Job
from audiobench.backends.loader import Loader
from audiobench.backends.plan import Batching
from audiobench.backends.registry import open_backend
from audiobench.budget import usual_workers
from audiobench.config.compose import compose
from audiobench.config.settings import Settings, settings_from
from audiobench.corpus.catalog import Catalog
from audiobench.errors import InputError
from audiobench.opening import open_corpus
from audiobench.ranks.devices import rank_device
from audiobench.ranks.team import place_in_job


def build_loader(
    *overrides: str,
    rank: int | None = None,
    world_size: int | None = None,
    config_dir: str | os.PathLike[str] | None = None,
) -> Loader:
    """The loader that the command line would time, given the same overrides.

    Each iteration is one epoch of this rank's share. A batch has `ids`, `features` ([B, F, T], on the rank's device),
    `lengths` (valid frames, on the host), `seconds` and `texts`. `rank` and `world_size` default to torchrun's.
    """
    settings = settings_from(compose(overrides, Path(config_dir) if config_dir else None))
    return loader_from(settings, *_place(rank, world_size))


def loader_from(settings: Settings, rank: int, world_size: int, catalog: Catalog | None = None) -> Loader:
    device = rank_device(settings.device)
    workers = usual_workers() if settings.loader.workers == "auto" else settings.loader.workers
    wanted, data, catalog = settings.loader, settings.data, catalog or open_corpus(settings)
    if data.layout not in ("auto", catalog.layout):
        has, remedy = ("shards", "unpack them") if catalog.shards else ("loose files", "run audiobench pack")
        raise InputError(
            f"data={data.layout}, but {data.path} holds {has}, and a loader never stands a sample in for the corpus.\n"
            f"Use data=auto, or {remedy} first."
        )
    batching = Batching(wanted.batch_size, wanted.shuffle, wanted.batch_seconds, wanted.buckets or 1)
    if batching.seconds and (fixed_seconds := settings.pipeline.fixed_seconds):
        batching = replace(batching, size=max(1, int(batching.seconds / fixed_seconds)), seconds=None)
    job = Job(
        settings.backend,
        catalog,
        settings.pipeline,
        device,
        batching,
        workers,
        wanted.prefetch,
        data.on_error == "skip",
        data.cache,
        wanted.collate,
    )
    return Loader(job, open_backend(job), rank, world_size, wanted.uneven, settings.seed)


def _place(rank: int | None, world_size: int | None) -> tuple[int, int]:
    own_rank, own_size = place_in_job()
    rank, world_size = own_rank if rank is None else rank, own_size if world_size is None else world_size
    if not 0 <= rank < world_size:
        raise InputError(f"rank must be from 0 to world_size - 1, and got rank={rank}, world_size={world_size}.")
    return rank, world_size
