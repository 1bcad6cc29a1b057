"""Settings to a loader."""

import warnings
from dataclasses import replace
from operator import mul

from audiobench.backends.job import Batching, Job
from audiobench.backends.registry import open_backend
from audiobench.config.settings import LoaderSettings, Settings
from audiobench.corpus.catalog import Catalog
from audiobench.defaults import usual_workers
from audiobench.distributed.budget import rank_budget
from audiobench.distributed.devices import rank_device
from audiobench.distributed.group import RankGroup
from audiobench.distributed.launcher import Place, find_place
from audiobench.errors import InputError, SetupWarning
from audiobench.findings.labels import LAYOUT_NAMES, left_out_label, ruled_out_label
from audiobench.loader.loader import Loader
from audiobench.loader.memory import require_fitting
from audiobench.loader.opening import open_corpus
from audiobench.pipeline.pipeline import Pipeline, pipeline_from
from audiobench.pipeline.stored import kaldi_features, on_stored


def loader_for_group(settings: Settings, group: RankGroup, catalog: Catalog, *, is_timed: bool = True) -> Loader:
    backend = open_backend(_job(settings, group.budget().cores, catalog))
    require_fitting(backend, repeats=is_timed)
    return Loader(backend, group.rank, group.size, settings.loader.uneven, settings.seed)


def whole_tars_each(settings: Settings, source: Catalog, ranks: int) -> int | None:
    """Count a rank's tars, if a recipe's loader gives its workers whole ones. No more workers than that have work."""
    reading = settings.recipe_reading
    is_nemos_way = reading and reading.deals_whole_tars and settings.backend.name == "torch_device"
    if not (is_nemos_way and source.layout == "tarred" and settings.data.layout != "local"):
        return None
    tars = source.fewest_shards or source.shards + source.unread_shards
    if tars < ranks and reading and reading.deals_whole_tars == "scatter":
        raise InputError(f"NeMo gives each rank whole tars, and there are {tars} for {ranks} ranks. Write more shards.")
    return tars // ranks if reading and reading.deals_whole_tars == "scatter" else tars


def following_loader(settings: Settings, rank: int | None, world_size: int | None) -> Loader:
    """Build a loader that takes what is not given from the process group, which may start only afterwards."""

    def seat(place: Place) -> tuple[int, int]:
        own = place.rank if rank is None else rank
        size = place.world_size if world_size is None else world_size
        if not 0 <= own < size:
            raise InputError(f"rank must be from 0 to world_size - 1, and got rank={own}, world_size={size}.")
        return own, size

    def follow(place: Place) -> tuple[Job, int, int]:
        if rank is None and place.world_size > 1 and not place.in_group:
            warnings.warn(
                "There is no process group, so this loader reads the share of rank {} of {}, ".format(*seat(place))
                + f"going by {place.launcher or 'the environment'}'s variables. Start the group before you iterate, or "
                "give build_loader a rank and a world_size: rank=0, world_size=1 reads every clip.",
                SetupWarning,
                stacklevel=4,
            )
        device = rank_device(settings.device)
        workers = _workers(settings, rank_budget().cores)
        return replace(job, device=device, workers=workers), *seat(place)

    if (store := settings.data.store) != "auto":
        raise InputError(
            f"data.store={store} only times a sample. To train on one, run audiobench pack pack.format={store}."
        )
    first = seat(find_place())
    job = _job(settings, rank_budget().cores)
    # A loader has no report to say it in.
    if lost := [kind for kind in job.catalog.reading.left_out if kind.what not in ("list", "other file")]:
        warnings.warn(left_out_label(lost), SetupWarning, stacklevel=3)
    stored = job.catalog.features
    if stored and stored.stages is None and stored != kaldi_features(pipeline_from(settings.pipeline)):
        said = f"This loader gives the cuts' stored features, which are not known to be those of {job.pipeline.name}."
        warnings.warn(said, SetupWarning, stacklevel=3)
    if job.pipeline.ruled_out:
        warnings.warn(ruled_out_label(job.pipeline.ruled_out), SetupWarning, stacklevel=3)
    recipe_keys = settings.recipe_reading.keys if settings.recipe_reading else []
    if left := [key.key for key in recipe_keys if key.outcome == "left out"]:
        warnings.warn(f"Of the recipe, this loader leaves out: {'; '.join(left)}.", SetupWarning, stacklevel=3)
    backend = open_backend(job)
    require_fitting(backend, repeats=False)
    return Loader(backend, *first, settings.loader.uneven, settings.seed, follow)


def _workers(settings: Settings, cores: float) -> int:
    return usual_workers(cores) if settings.loader.workers == "auto" else settings.loader.workers


def _job(settings: Settings, cores: float, catalog: Catalog | None = None) -> Job:
    device = rank_device(settings.device)
    wanted = settings.loader
    data = settings.data
    catalog = catalog or open_corpus(settings)
    if data.layout not in ("auto", catalog.layout):
        has = LAYOUT_NAMES[catalog.layout]
        remedy = "run audiobench pack" if data.layout == "tarred" else "convert it"
        raise InputError(
            f"data={data.layout}, but {data.path} holds {has}, and a loader never stands a sample in for the corpus.\n"
            f"Use data=auto, or {remedy} first."
        )
    pipeline = pipeline_from(settings.pipeline)
    if catalog.features:
        pipeline = on_stored(pipeline, catalog.features)
    pipeline = pipeline.with_data(data.cache_dir)
    return Job(
        settings.backend,
        catalog,
        pipeline,
        device,
        _batching(wanted, catalog, pipeline),
        workers=_workers(settings, cores),
        prefetch=wanted.prefetch,
        skip_bad=data.on_error == "skip",
        cache=data.cache,
        collate=wanted.collate,
        pin_memory=wanted.pin_memory,
        timeout_seconds=settings.timeout_seconds,
        worker_stages=tuple(settings.recipe_reading.in_workers if settings.recipe_reading else ()),
    )


def _batching(wanted: LoaderSettings, catalog: Catalog, pipeline: Pipeline) -> Batching:
    batching = Batching(wanted.batch_size, wanted.shuffle, wanted.batch_seconds, wanted.buckets or 1)
    batching = replace(batching, quadratic_seconds=wanted.quadratic_seconds, most_clips=wanted.max_clips)
    if wanted.shuffle_clips:
        batching = replace(batching, mixed_clips=wanted.shuffle_clips)
    elif catalog.has_row_groups:  # beside the group that it is reading, a worker holds half of one
        batching = replace(batching, mixed_clips=min(batching.mixed_clips, len(catalog.clips) // catalog.shards // 2))
    bins = catalog.entry_seconds if wanted.bucket_bins == "entries" else tuple(wanted.bucket_bins or ())
    if bins:
        sizes = tuple(wanted.bucket_sizes or (() if batching.seconds else [batching.size] * len(bins)))
        if sizes and len(sizes) != len(bins):
            raise InputError(f"loader.bucket_sizes has {len(sizes)} entries, for {len(bins)} buckets.")
        if wanted.bucket_bins != "entries" and list(bins) != sorted(bins):
            raise InputError("loader.bucket_bins must be in rising order.")
        order = sorted(range(len(bins)), key=bins.__getitem__)
        bins = tuple(sorted(bins))
        sizes = sizes and tuple(sizes[at] for at in order)
        seconds = max(map(mul, bins, sizes), default=batching.seconds)
        buckets = len(bins) if sizes else len(bins) + 1
        return replace(batching, bins=bins, sizes=sizes, seconds=seconds, buckets=buckets)
    if wanted.bucket_sizes:
        raise InputError("loader.bucket_sizes needs loader.bucket_bins.")
    if batching.seconds and (fixed_seconds := pipeline.output.fixed_seconds):
        return replace(batching, size=batching.fitting(fixed_seconds), seconds=None)
    return batching
