"""Build one setup from the config, and measure it."""

import math

import torch

from audiobench.analysis.conclude import conclude
from audiobench.backends.loader import Loader
from audiobench.cli.arguments import Arguments
from audiobench.cli.progress import Status
from audiobench.config.settings import Settings
from audiobench.corpus.catalog import Catalog
from audiobench.corpus.sample import convert_sample
from audiobench.loading import OtherLayoutError, build_loader
from audiobench.machine import cores_per_rank
from audiobench.models.registry import build_trainer
from audiobench.ranks.devices import rank_device
from audiobench.result import CorpusFacts, Result, Setup
from audiobench.timing.measure import measure


def run_trial(arguments: Arguments, settings: Settings, status: Status) -> Result:
    device = rank_device(settings.device)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    # Half of the cores stand in for the device, whatever loader.workers is: the step must not depend on the loader.
    torch.set_num_threads(max(1, math.floor(cores_per_rank() / 2)))

    loader, source = _open_loader(arguments, settings, status)
    with loader:
        status.say("Building the model")
        trainer = build_trainer(settings, device)
        status.say("Warming up")
        result = measure(
            loader,
            trainer.step,
            device=device,
            seconds=settings.measure.seconds,
            progress=lambda share: status.say("Measuring", share),
        )
    status.say("Timing the stages", 1.0)
    job, backend = loader._job, loader._backend
    setup = Setup(
        backend=settings.backend.name,
        reader=backend.reader,
        features_on=backend.features_on,
        pipeline=settings.pipeline.name,
        workers=job.workers,
        batch_size=job.batch_size,
        corpus=_corpus_facts(settings.data.path, job.catalog, source),
        clips_read=loader._clips_fed,
        distinct_clips_read=loader._distinct_clips_fed,
        model=trainer.name,
        emulated=trainer.emulated,
        stage_ms=loader._stage_ms(),
    )
    return conclude(result.timings, result.environment, setup)


def _open_loader(arguments: Arguments, settings: Settings, status: Status) -> tuple[Loader, Catalog | None]:
    """The loader; and the user's corpus, if the loader reads a converted sample in its place."""
    data = settings.data
    status.say("Reading the corpus" if data.path else "Preparing the built-in corpus")
    try:
        return build_loader(*arguments.words, config_dir=arguments.config_dir), None
    except OtherLayoutError as other:
        source, layout = other.catalog, other.wanted
    status.say(f"Converting a sample to data={layout}")
    sample = convert_sample(source, layout, data.sample_clips, settings.seed, data.cache_dir)
    return build_loader(*arguments.words, f"data.path={sample}", config_dir=arguments.config_dir), source


def _corpus_facts(path: str | None, timed: Catalog, source: Catalog | None) -> CorpusFacts:
    return CorpusFacts(
        path=path,
        layout=timed.layout,
        clips=len(timed.clips),
        shards=timed.shards,
        size_bytes=timed.size_bytes,
        source_bytes=(source or timed).size_bytes,
        formats=sorted({clip.format for clip in timed.clips}),
        converted_from_clips=len(source.clips) if source else None,
    )
