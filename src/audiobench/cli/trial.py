"""One setup, built from the config on one rank."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from audiobench.backends.batch import Batch
from audiobench.backends.loader import Loader
from audiobench.cli.arguments import Arguments
from audiobench.cli.output import check_output_dir
from audiobench.cli.progress import Status
from audiobench.config.settings import Settings
from audiobench.corpus.catalog import Catalog
from audiobench.corpus.sample import convert_sample
from audiobench.errors import InputError
from audiobench.loading import OtherLayoutError, build_loader
from audiobench.machine import cores_per_rank
from audiobench.models.registry import Trainer, build_trainer
from audiobench.ranks.job import joined_job
from audiobench.ranks.placement import inspect_placement
from audiobench.ranks.team import Team
from audiobench.result import CorpusFacts, Placement, SplitBy


@dataclass(frozen=True)
class Trial:
    team: Team
    device: torch.device
    loader: Loader
    trainer: Trainer
    corpus: CorpusFacts
    split_by: SplitBy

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
def open_trial(arguments: Arguments, settings: Settings, status: Status, *, may_sample: bool) -> Iterator[Trial]:
    with joined_job(settings.device, settings.timeout_seconds) as (team, device):
        if team.rank == 0:
            check_output_dir(settings.output_dir)
        # Half of the cores stand in for the device, whatever loader.workers is: the step must not depend on the loader.
        torch.set_num_threads(max(1, math.floor(cores_per_rank() / 2)))
        loader, source = _open_loader(arguments, settings, status, may_sample)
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
            )
            yield Trial(team, device, loader, build_trainer(settings, device), corpus, loader._split_by())


def _open_loader(
    arguments: Arguments, settings: Settings, status: Status, may_sample: bool
) -> tuple[Loader, Catalog | None]:
    """The loader; and the user's corpus, if the loader reads a converted sample in its place."""
    data = settings.data
    status.say("Reading the corpus" if data.path else "Preparing the built-in corpus")
    try:
        return build_loader(*arguments.words, config_dir=arguments.config_dir), None
    except OtherLayoutError as other:
        if not may_sample:
            raise
        source, layout = other.catalog, other.wanted
    status.say(f"Converting a sample to data={layout}")
    sample = convert_sample(source, layout, data.sample_clips, settings.seed, data.cache_dir)
    return build_loader(*arguments.words, f"data.path={sample}", config_dir=arguments.config_dir), source


def _require_same_corpus(catalog: Catalog, team: Team) -> None:
    """Each rank works out its share alone, so ranks that see different data would overlap or hang."""
    views = team.gather((len(catalog.clips), catalog.fingerprint() if team.size > 1 else ""))
    for rank, (clips, fingerprint) in enumerate(views):
        if fingerprint != views[0][1]:
            raise InputError(
                f"data.path holds other clips on rank {rank} ({clips:,}) than on rank 0 ({views[0][0]:,}).\n"
                "Every rank needs the same, whole corpus."
            )
