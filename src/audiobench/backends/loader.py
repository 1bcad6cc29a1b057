"""The loader that `build_loader` returns."""

import math
import random
import weakref
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any

from audiobench.backends.backend import Backend, Job
from audiobench.backends.batch import Batch
from audiobench.backends.plan import Strand, plan_share, steps_of, with_steps
from audiobench.backends.split import epoch_order, rank_shares, scatter, shares_by_seconds
from audiobench.config.settings import Uneven
from audiobench.corpus.catalog import Clip
from audiobench.errors import InputError
from audiobench.result.answer import SplitBy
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
        self._steps = (-1, 0)  # an epoch, and its batches
        self._running: weakref.WeakSet[Generator[Batch, None, None]] = weakref.WeakSet()
        self._clips_fed = self._share_clips = 0

    def __len__(self) -> int:
        """Batches in the next epoch."""
        if self._steps[0] != self._epoch:  # trainers ask at every step, and planning a large epoch takes seconds
            self._steps = (self._epoch, steps_of(self._epoch_plan()))
        return self._steps[1]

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
        batches = self._one_epoch(self._epoch_plan(), self._epoch_seed(self._rank))
        self._epoch += 1
        return self._track(batches)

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
        return Feed(self._track(self._endless()), self._backend.read_ahead, self._backend.to_device, weigh=self._weigh)

    def _weigh(self, batch: Batch) -> tuple[float, float]:
        return sum(batch.seconds), self._job.pipeline.padded_seconds(batch.seconds)

    def _stage_ms(self) -> dict[str, float]:
        planned = [(strand, batch) for strand in self._endless_plan() for batch in strand.batches]
        count = math.ceil(STAGE_SAMPLE_CLIPS * len(planned) / sum(len(batch) for _, batch in planned))
        drawn = random.Random(self._seed).sample(planned, min(len(planned), max(2, count)))
        return self._backend.stage_ms([strand.clips_of(batch) for strand, batch in drawn])

    def _shares(self) -> list[list[Clip]]:
        batching = self._job.batching
        order = epoch_order(self._job.catalog, self._epoch_seed() if batching.shuffle else None)
        if batching.seconds:
            return shares_by_seconds(order, self._world_size, batching.seconds, self._uneven)
        return rank_shares(order, self._world_size, batching.size, self._uneven)

    def _epoch_plan(self) -> list[Strand]:
        shares = self._shares()
        own = self._plan(shares[self._rank])
        if self._job.batching.seconds is None or self._uneven == "exact" or self._world_size == 1:
            return own
        steps = [steps_of(self._plan(share)) for share in shares]  # equal seconds make only nearly equal steps
        return with_steps(own, max(steps) if self._uneven == "pad" else min(steps))

    def _endless_plan(self) -> list[Strand]:
        share, batching = self._shares()[self._rank], self._job.batching
        if not share:
            raise InputError(f"Rank {self._rank} has no clips to measure. Use loader.uneven=pad, or more data.")
        self._share_clips = len(share)
        is_tarred = share[0].member is not None
        share = scatter(share, self._seed) if is_tarred else share
        # A small corpus is repeated until each worker has a whole window, as it would of a large one.
        share *= math.ceil(self._backend.strands * batching.window(share) / len(share))
        strands = self._plan(share[: len(share) - len(share) % batching.unit])
        for strand in () if is_tarred else strands:  # unshuffled files may be sorted, and only the first are timed
            random.Random(self._seed).shuffle(strand.batches)
        return strands

    def _plan(self, share: list[Clip]) -> list[Strand]:
        return plan_share(share, self._job.batching, self._backend.strands, self._epoch_seed())

    def _epoch_seed(self, rank: int | None = None) -> int:
        """With no rank, it is the same on all of them."""
        return random.Random(f"{self._seed}/{self._epoch}/{rank}").getrandbits(31)

    def _one_epoch(self, strands: list[Strand], seed: int) -> Generator[Batch, None, None]:
        if steps_of(strands):
            with closing(self._backend.batches(strands, seed, endless=False)) as batches:
                yield from map(self._backend.to_device, batches)

    def _endless(self) -> Generator[Batch, None, None]:
        self._clips_fed = 0
        with closing(self._backend.batches(self._endless_plan(), self._epoch_seed(self._rank), endless=True)) as made:
            for batch in made:
                self._clips_fed += len(batch.ids)
                yield batch

    def _track(self, batches: Generator[Batch, None, None]) -> Generator[Batch, None, None]:
        self._running.add(batches)
        return batches
