"""The loader that `build_loader` returns."""

import math
import random
import weakref
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

from audiobench.backends.backend import Backend, Job
from audiobench.backends.batch import Batch
from audiobench.backends.split import epoch_order, rank_shares, scatter
from audiobench.config.settings import Uneven
from audiobench.corpus.catalog import Clip
from audiobench.errors import InputError
from audiobench.result import SplitBy
from audiobench.timing.feed import Feed

STAGE_SAMPLE_CLIPS = 64


class Loader:
    """One rank's batches, an epoch per iteration. Close it, or use it in a `with`, to stop its workers.

    Names with an underscore are for audiobench's own commands.
    """

    def __init__(self, job: Job, backend: Backend, rank: int, world_size: int, uneven: Uneven, seed: int) -> None:
        self._job, self._backend = job, backend
        self._rank, self._world_size, self._uneven, self._seed = rank, world_size, uneven, seed
        self._epoch = 0
        self._running: weakref.WeakSet[Generator[Batch, None, None]] = weakref.WeakSet()
        self._clips_fed = self._distinct_clips_fed = 0

    def __len__(self) -> int:
        """Batches in the next epoch."""
        return math.ceil(len(self._shares()[self._rank]) / self._job.batch_size)

    def __iter__(self) -> Iterator[Batch]:
        return self._start_epoch()

    def close(self) -> None:
        for batches in list(self._running):
            batches.close()

    def __enter__(self) -> "Loader":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _start_epoch(self) -> Generator[Batch, None, None]:
        share, seed = self._shares()[self._rank], self._epoch_seed()
        self._epoch += 1
        return self._track(self._one_epoch(share, seed))

    @property
    def _pipes(self) -> list[Any]:
        """For `check_placement`: the DALI pipelines that are running."""
        return list(getattr(self._backend, "pipelines", ()))

    def _split_by(self) -> SplitBy:
        """How the next epoch is shared among ranks."""
        if self._job.catalog.layout == "local":
            return "files"
        touched = sum(len({clip.path for clip in share}) for share in self._shares())
        return "whole shards" if touched == self._job.catalog.shards else "byte ranges"

    def _feed(self) -> Feed:
        """For `measure`: no epoch ends, so a corpus of any size reaches a steady state."""
        return Feed(self._track(self._endless()), self._backend.read_ahead, self._to_device, _describe)

    def _stage_ms(self) -> dict[str, float]:
        clips, size = self._job.catalog.clips, self._job.batch_size
        count = math.ceil(STAGE_SAMPLE_CLIPS / size) * size
        drawn = random.Random(self._seed).sample(clips, min(count, len(clips)))
        return self._backend.stage_ms([drawn[index % len(drawn)] for index in range(count)])

    def _shares(self) -> list[list[Clip]]:
        order = epoch_order(self._job.catalog, self._epoch_seed() if self._job.shuffle else None)
        return rank_shares(order, self._world_size, self._job.batch_size, self._uneven)

    def _epoch_seed(self) -> int:
        return random.Random(f"{self._seed}/{self._epoch}").getrandbits(31)

    def _one_epoch(self, share: list[Clip], seed: int) -> Generator[Batch, None, None]:
        if share:
            with closing(self._backend.batches(share, seed, endless=False)) as batches:
                yield from map(self._to_device, batches)

    def _endless(self) -> Generator[Batch, None, None]:
        share = self._shares()[self._rank]
        if not share:
            raise InputError(f"Rank {self._rank} has no clips to measure. Use loader.uneven=pad, or more data.")
        # Unshuffled files keep their order: sorting them by length is how some people avoid padding.
        if self._job.shuffle or share[0].member:
            share = scatter(share, self._seed)
        self._clips_fed = 0
        with closing(self._backend.batches(share, self._seed, endless=True)) as batches:
            for batch in batches:
                self._clips_fed += len(batch.ids)
                self._distinct_clips_fed = min(self._clips_fed, len(share))
                yield batch

    def _to_device(self, batch: Batch) -> Batch:
        return replace(batch, features=batch.features.to(self._job.device, non_blocking=True))

    def _track(self, batches: Generator[Batch, None, None]) -> Generator[Batch, None, None]:
        self._running.add(batches)
        return batches


def _describe(batch: Batch) -> tuple[list[str], list[float]]:
    return batch.ids, batch.seconds
