"""`audiobench.build_loader`."""

import math
import os
from dataclasses import replace
from pathlib import Path

from audiobench.backends.backend import Job
from audiobench.backends.loader import Loader
from audiobench.backends.plan import Batching
from audiobench.backends.registry import open_backend
from audiobench.config.compose import compose
from audiobench.config.settings import DataSettings, settings_from
from audiobench.corpus.builtin import builtin_folder
from audiobench.corpus.catalog import Catalog, Layout
from audiobench.corpus.discover import discover
from audiobench.corpus.probe import with_durations
from audiobench.errors import InputError
from audiobench.machine import cores_per_rank
from audiobench.ranks.devices import rank_device
from audiobench.ranks.team import place_in_job

MAX_AUTO_WORKERS = 8


class OtherLayoutError(InputError):
    """The data is not in the layout that was asked for."""

    def __init__(self, path: str, catalog: Catalog, wanted: Layout) -> None:
        has, remedy = (
            ("shards", "unpack them into files") if wanted == "local" else ("loose files", "pack them into shards")
        )
        super().__init__(
            f"data={wanted}, but {path} holds {has}, and a loader never stands a sample in for the corpus.\n"
            f"Use data=auto, or {remedy} first."
        )
        self.catalog, self.wanted = catalog, wanted


def build_loader(
    *overrides: str,
    rank: int | None = None,
    world_size: int | None = None,
    config_dir: str | os.PathLike[str] | None = None,
) -> Loader:
    """The loader that the command line would time, given the same overrides.

    Each iteration is one epoch of this rank's share. A batch has `ids`, `features` ([B, F, T], on the rank's device),
    `lengths` (valid frames, on the host) and `seconds`. `rank` and `world_size` default to torchrun's.
    """
    settings = settings_from(compose(overrides, Path(config_dir) if config_dir else None))
    rank, world_size = _place(rank, world_size)
    device = rank_device(settings.device)
    workers = settings.loader.workers
    if workers == "auto":
        workers = max(1, min(MAX_AUTO_WORKERS, math.floor(cores_per_rank()) - 1))
    wanted, catalog = settings.loader, _catalog(settings.data)
    batching = Batching(wanted.batch_size, wanted.shuffle, wanted.batch_seconds, wanted.buckets or 1)
    if batching.seconds or batching.buckets > 1 or wanted.min_seconds or wanted.max_seconds:
        catalog = with_durations(catalog, wanted.min_seconds, wanted.max_seconds)
    if batching.seconds and (fixed_seconds := settings.pipeline.fixed_seconds):
        batching = replace(batching, size=max(1, int(batching.seconds / fixed_seconds)), seconds=None)
    job = Job(settings.backend, catalog, settings.pipeline, device, batching, workers, wanted.prefetch)
    return Loader(job, open_backend(job), rank, world_size, wanted.uneven, settings.seed)


def _catalog(data: DataSettings) -> Catalog:
    if data.path is None:
        return discover(str(builtin_folder("tarred" if data.layout == "tarred" else "local", data.cache_dir)))
    catalog = discover(data.path, data.layout)
    if data.layout != "auto" and data.layout != catalog.layout:
        raise OtherLayoutError(data.path, catalog, data.layout)
    return catalog


def _place(rank: int | None, world_size: int | None) -> tuple[int, int]:
    own_rank, own_size = place_in_job()
    rank, world_size = own_rank if rank is None else rank, own_size if world_size is None else world_size
    if not 0 <= rank < world_size:
        raise InputError(f"rank must be from 0 to world_size - 1, and got rank={rank}, world_size={world_size}.")
    return rank, world_size
