"""One setup, built from the config on one rank."""

import math
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch

from audiobench.backends.batch import Batch
from audiobench.backends.loader import Loader
from audiobench.backends.parity import check_parity
from audiobench.cli.arguments import Arguments
from audiobench.cli.output import check_output_dir
from audiobench.cli.progress import Status
from audiobench.config.settings import Settings
from audiobench.corpus.catalog import Catalog
from audiobench.corpus.discover import discover
from audiobench.corpus.sample import convert_sample
from audiobench.errors import InputError
from audiobench.loading import OtherLayoutError, build_loader
from audiobench.machine import cores_per_rank
from audiobench.models.registry import Trainer, build_trainer
from audiobench.ranks.job import joined_job
from audiobench.ranks.placement import inspect_placement
from audiobench.ranks.team import Team
from audiobench.result.answer import CorpusFacts, Setup, SplitBy
from audiobench.result.checks import Parity, Placement

Sampling = Literal["never", "if needed", "always"]  # whether a converted sample stands in for data.path


@dataclass(frozen=True)
class Trial:
    team: Team
    device: torch.device
    loader: Loader
    trainer: Trainer
    corpus: CorpusFacts
    split_by: SplitBy
    settings: Settings
    sample: Path | None  # the converted sample that is read in place of data.path

    def parity(self) -> Parity:
        """Every rank checks its own device. The first that diverges, if any does, speaks for all."""
        return min(self.team.gather(check_parity(self.loader._job, self.loader._backend)), key=lambda one: one.passed)

    def clips_read(self) -> tuple[int, int]:
        """By all ranks in the last measurement: counting repeats, and not."""
        reads = self.team.gather((self.loader._clips_fed, self.loader._share_clips))
        return sum(fed for fed, _ in reads), min(self.corpus.clips, sum(map(min, reads)))

    def describe(self, clips_read: tuple[int, int]) -> Setup:
        """It times the stages, so call it when the other ranks have gone quiet."""
        job, backend, model = self.loader._job, self.loader._backend, self.settings.model
        return Setup(
            backend=job.backend.name,
            reader=backend.reader,
            features_on=backend.features_on,
            pipeline=job.pipeline.name,
            workers=job.workers,
            batch_size=job.batching.size,
            corpus=self.corpus,
            split_by=self.split_by,
            clips_read=clips_read[0],
            distinct_clips_read=clips_read[1],
            model=self.trainer.name,
            emulated=self.trainer.emulated,
            stage_ms=self.loader._stage_ms(),
            pool=job.backend.pool,
            batch_seconds=job.batching.seconds,
            buckets=job.batching.buckets,
            fixed_seconds=job.pipeline.fixed_seconds,
            step_is_fixed=model.name == "emulated" and not model.ms_per_audio_second,
        )

    def first_step(self) -> list[Placement]:
        """`checked_step` on an epoch's first batch. Returns every rank's rows."""
        with closing(self.loader._start_epoch()) as epoch:
            return [row for rows in self.team.gather(self.checked_step(next(epoch, None))) for row in rows]

    def checked_step(self, batch: Batch | None) -> list[Placement]:
        """Check placement; then, if every rank can, step and check again, since only a step makes optimizer state."""
        rows = self._placement(batch)
        if all(self.team.gather(batch is not None and all(row.status != "fault" for row in rows))):
            assert batch is not None
            self.trainer.step(batch)
            rows = self._placement(batch)
        return rows

    def _placement(self, batch: Batch | None) -> list[Placement]:
        trainer = self.trainer
        return inspect_placement(trainer.model, batch, self.device, optimizer=trainer.optimizer, loader=self.loader)


@contextmanager
def open_trial(arguments: Arguments, settings: Settings, status: Status, sampling: Sampling) -> Iterator[Trial]:
    with joined_job(settings.device, settings.timeout_seconds) as (team, device):
        if team.rank == 0:
            check_output_dir(settings.output_dir)
        # Half of the cores stand in for the device, whatever loader.workers is: the step must not depend on the loader.
        torch.set_num_threads(max(1, math.floor(cores_per_rank() / 2)))
        loader, source, sample = _open_loader(arguments, settings, status, sampling)
        with loader:
            timed = loader._job.catalog
            _require_same_corpus(source or timed, team)
            status.say("Building the model")
            corpus = CorpusFacts(
                path=settings.data.path,
                layout=timed.layout,
                clips=len(timed.clips),
                shards=timed.shards,
                size_bytes=timed.size_bytes,
                source_bytes=(source or timed).size_bytes,
                formats=sorted({clip.format for clip in timed.clips}),
                converted_from_clips=len(source.clips) if source else None,
                out_of_range=timed.out_of_range,
            )
            trainer = build_trainer(settings, device)
            yield Trial(team, device, loader, trainer, corpus, loader._split_by(), settings, sample)


def _open_loader(
    arguments: Arguments, settings: Settings, status: Status, sampling: Sampling
) -> tuple[Loader, Catalog | None, Path | None]:
    """The loader; and if it reads a converted sample, the user's corpus and the sample's folder."""
    data = settings.data
    status.say("Reading the corpus" if data.path else "Preparing the built-in corpus")
    if sampling == "always" and data.path is not None:
        source = discover(data.path, "local")  # the same clips for both layouts, where the path holds both
        layout = source.layout if data.layout == "auto" else data.layout
    else:
        try:
            return build_loader(*arguments.words, config_dir=arguments.config_dir), None, None
        except OtherLayoutError as other:
            if sampling == "never":
                raise
            source, layout = other.catalog, other.wanted
    status.say(f"Converting a sample to data={layout}")
    sample = convert_sample(source, layout, data.sample_clips, settings.seed, data.cache_dir)
    return build_loader(*arguments.words, f"data.path={sample}", config_dir=arguments.config_dir), source, sample


def _require_same_corpus(catalog: Catalog, team: Team) -> None:
    """Each rank works out its share alone, so ranks that see different data would overlap or hang."""
    views = team.gather((len(catalog.clips), catalog.fingerprint() if team.size > 1 else ""))
    for rank, (clips, fingerprint) in enumerate(views):
        if fingerprint != views[0][1]:
            raise InputError(
                f"data.path holds other clips on rank {rank} ({clips:,}) than on rank 0 ({views[0][0]:,}).\n"
                "Every rank needs the same, whole corpus."
            )
