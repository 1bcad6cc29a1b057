"""The rig: one setup's loader and model, built from the config on one rank."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import Protocol

import torch

from audiobench.backends.batch import Batch
from audiobench.backends.registry import backend_class
from audiobench.checks.parity import check_parity
from audiobench.checks.placement import inspect_placement, raise_on_fault
from audiobench.config.settings import Settings
from audiobench.corpus.catalog import Catalog
from audiobench.distributed.group import RankGroup
from audiobench.distributed.job import joined_job
from audiobench.errors import InputError
from audiobench.experiments.output import check_output_dir
from audiobench.experiments.timed_corpus import Sample, Sampling, open_timed_corpus
from audiobench.loader.building import loader_for_group, whole_tars_each
from audiobench.loader.feed import Feed
from audiobench.loader.loader import Loader
from audiobench.loader.measuring import exceeds_memory
from audiobench.models.registry import Trainer, build_trainer
from audiobench.pipeline.pipeline import pipeline_from
from audiobench.report.results import AnyResult
from audiobench.result.answer import CorpusFacts, Setup, SplitBy
from audiobench.result.checks import Parity, Placement
from audiobench.timing.clock import Clock, clock_for
from audiobench.timing.stage_costs import Costs, find_costs


class Progress(Protocol):
    def __call__(self, doing: str, share: float, so_far: Callable[[], AnyResult] | None = None, /) -> object:
        """Be told what is being done, and the share of that which is.

        `so_far` gives the result, if that is cut short.
        """


def silent(*news: object) -> None:
    """Say nothing. It is the `Progress` of every rank but the first."""


@dataclass(frozen=True)
class Rig:
    """A loader and a model on one rank's device."""

    group: RankGroup
    device: torch.device
    loader: Loader
    trainer: Trainer
    corpus: CorpusFacts
    split_by: SplitBy
    settings: Settings
    sample: Sample | None
    whole_over_listed: float  # the user's corpus over the part of it that was listed
    progress: Progress
    left_to_gpu: list[str]
    whole_tars: int | None

    def clock(self) -> Clock:
        return clock_for(self.device)

    def same_reading(self) -> dict[str, object]:
        """Give the settings with which a later job reads the same clips, from the same state of the cache."""
        changes = dict(self.sample.changes) if self.sample else {}
        if self.loader.measuring.cache != "remote":
            changes["data.cache"] = "cold" if self.loader.measuring.is_cold else "warm"
        return changes

    def parity(self) -> Parity:
        """Every rank checks its own device. The first that diverges, if any does, speaks for all."""
        return min(self.group.gather(check_parity(self.loader)), key=lambda parity: parity.passed)

    def with_skipped(self) -> CorpusFacts:
        """Give the corpus, with the bad clips that any rank has met since it was opened."""
        met = self.group.gather_all(self.loader.skipped[len(self.loader.job.catalog.bad) :])
        return replace(self.corpus, bad=list(dict.fromkeys(self.corpus.bad + met)))

    def epoch_feed(self) -> Feed:
        """The built-in corpus stands for a large one, so the restarts of its own brief epochs do not count."""
        corpus = self.corpus
        scale = (corpus.converted_from_clips or corpus.clips) / corpus.clips if self.sample else 1.0
        scale *= self.whole_over_listed
        return replace(self.loader.timing_feed(whole_epoch=True, scale=scale), counts_restarts=corpus.path is not None)

    def own_reads(self) -> tuple[int, int]:
        """Give the clips that this rank read in the last measurement: counting repeats, and not."""
        measuring = self.loader.measuring
        return measuring.clips_fed, min(measuring.clips_fed, measuring.distinct_clips)

    def clips_read(self) -> tuple[int, int]:
        """Give the same, for all ranks."""
        fed, distinct = map(sum, zip(*self.group.gather(self.own_reads()), strict=True))
        return fed, min(self.corpus.clips, distinct)

    def describe(self, clips_read: tuple[int, int] = (0, 0), *, with_costs: bool = True) -> Setup:
        """Describe the setup, for its result. Costs are timed, so ask for them when the other ranks have gone quiet."""
        job = self.loader.job
        backend = self.loader.backend
        model = self.settings.model
        costs = find_costs(self.loader) if with_costs else Costs({}, 0.0, 0.0, 0.0, [])
        find_feature_error = self.sample.feature_error if self.sample and with_costs else None
        has_threads = backend.traits.native_threads or job.backend.pool == "thread" or not job.workers
        return Setup(
            backend=job.backend.label,
            reader=backend.reader,
            notes=list(backend.notes),
            traits=backend.traits,
            idle_stages=list(costs.idle_stages),
            prefetch=job.prefetch,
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
            stage_ms=costs.stage_ms,
            cache=self.loader.measuring.cache,
            batch_bytes=costs.batch_bytes,
            batch_opens=costs.batch_opens,
            slowest_clips=costs.slowest,
            pool=job.backend.pool,
            batch_seconds=job.batching.seconds,
            buckets=job.batching.buckets,
            fixed_seconds=job.pipeline.output.fixed_seconds,
            step_is_fixed=model.name == "emulated" and not model.ms_per_audio_second,
            audio_second_bytes=costs.audio_second_bytes,
            store=self.settings.data.store,
            feature_error=find_feature_error() if find_feature_error else None,
            ruled_out=list(job.pipeline.ruled_out),
            left_to_gpu=self.left_to_gpu,
            whole_tars=self.whole_tars,
            idle_workers=max(0, asked - job.workers) if isinstance(asked := self.settings.loader.workers, int) else 0,
            first_sight_ms=costs.first_sight_ms,
            repeats_clips=clips_read[0] > clips_read[1] and (has_threads or self.loader.measuring.keeps_workers),
        )

    def first_step(self) -> list[Placement]:
        """Take a `checked_step` on an epoch's first batch, and return every rank's rows."""
        with closing(iter(self.loader)) as epoch:
            rows = self.group.gather_all(self.checked_step(next(epoch, None)))
        self.loader.backend.stop_idle_workers()
        return rows

    def checked_step(self, batch: Batch | None) -> list[Placement]:
        """Check placement; then, if every rank can, step and check again, since only a step makes optimizer state."""
        rows = self.placement(batch)
        if all(self.group.gather(batch is not None and all(row.status != "fault" for row in rows))):
            assert batch is not None
            self.trainer.step(batch)
            rows = self.placement(batch)
        return rows

    def placement(self, batch: Batch | None) -> list[Placement]:
        trainer = self.trainer
        return inspect_placement(trainer.model, batch, self.device, optimizer=trainer.optimizer, loader=self.loader)


@contextmanager
def open_rig(
    settings: Settings, progress: Progress = silent, sampling: Sampling = "if needed", *, saves: bool = False
) -> Iterator[Rig]:
    """Join the job, and build this rank's part of the setup. If it `saves` a result, the folder is checked first."""
    warnings.filterwarnings("ignore", "This DataLoader will create")  # the findings judge the number of workers
    is_timed = sampling != "never"
    with joined_job(settings.device, settings.timeout_seconds) as (group, device):
        if group.rank != 0:
            progress = silent
        if group.size > 1:  # now, since NCCL's own error for a shared GPU names no fix
            raise_on_fault(inspect_placement(None, None, device))
        if saves and group.rank == 0:
            check_output_dir(settings.output_dir, settings.data.path)
        group.gather(None)
        # Half of the cores stand in for the device, whatever loader.workers is: the step must not depend on the loader.
        torch.set_num_threads(max(1, math.floor(group.budget().cores / 2)))

        source, timed, sample = open_timed_corpus(settings, group, progress, sampling)
        left_to_gpu = work_of_a_missing_gpu(settings, device) if is_timed else []
        stages = {name: keys for name, keys in settings.pipeline.items() if name not in left_to_gpu}
        changes: dict[str, object] = {"pipeline": stages}
        whole_tars = whole_tars_each(settings, source, group.size) if is_timed else None
        if whole_tars and settings.loader.workers != "auto":
            changes["loader.workers"] = min(settings.loader.workers, whole_tars)
        if sample:
            changes |= sample.changes
            # A sample is small, and must be timed in the state of the cache that the whole corpus would be read in.
            if settings.data.cache == "auto" and exceeds_memory(source.whole_bytes):
                changes["data.cache"] = "cold"

        with loader_for_group(settings.changed(changes), group, timed, is_timed=is_timed) as loader:
            _require_same_corpus(source, group)
            progress("Building the model", 0.0)
            yield Rig(
                group=group,
                device=device,
                loader=loader,
                trainer=build_trainer(settings, loader.job.pipeline, device),
                corpus=_corpus_facts(settings, source, timed, is_sample=sample is not None),
                split_by=loader.split_by(),
                settings=settings,
                sample=sample,
                whole_over_listed=1 + source.unread_shards / max(1, source.shards),
                progress=progress,
                left_to_gpu=left_to_gpu,
                whole_tars=whole_tars,
            )


def _corpus_facts(settings: Settings, source: Catalog, timed: Catalog, *, is_sample: bool) -> CorpusFacts:
    return CorpusFacts(
        path=settings.data.shown_path,
        layout=timed.layout,
        clips=len(timed.clips),
        shards=timed.shards,
        size_bytes=timed.size_bytes,
        source_bytes=source.whole_bytes,
        formats=sorted({clip.format for clip in timed.examples}),
        converted_from_clips=len(source.clips) if is_sample else None,
        out_of_range=source.out_of_range,
        source=source.source,
        unread_shards=source.unread_shards,
        bad=source.bad,
        gzipped=timed.is_sequential and timed.layout == "tarred",
        reading=source.reading,
        cut_from_segments=is_sample and any(clip.is_segment for clip in source.examples),
    )


def work_of_a_missing_gpu(settings: Settings, device: torch.device) -> list[str]:
    """List a recipe's stages that belong on a GPU. In the training thread they would decide all."""
    reading = settings.recipe_reading
    on_device = backend_class(settings.backend).features_on_device
    if not (reading and on_device and device.type == "cpu"):
        return []
    names = [stage.name for stage in pipeline_from(settings.pipeline).stages]
    return names[min((names.index(name) for name in reading.on_gpu if name in names), default=len(names)) :]


def _require_same_corpus(catalog: Catalog, group: RankGroup) -> None:
    """Each rank works out its share alone, so ranks that see different data would overlap or hang."""
    views = group.gather((len(catalog.clips), catalog.fingerprint() if group.size > 1 else ""))
    for rank, (clips, fingerprint) in enumerate(views):
        if fingerprint != views[0][1]:
            raise InputError(
                f"data.path holds other clips on rank {rank} ({clips:,}) than on rank 0 ({views[0][0]:,}).\n"
                "Every rank needs the same, whole corpus."
            )
