"""A built-in loader as `measure` sees it: which clips it reads, and from what state of the page cache."""

import math
import random
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np

from audiobench.backends.base import Backend
from audiobench.backends.batch import Batch
from audiobench.backends.job import MIN_WINDOW_CLIPS, Job
from audiobench.backends.worker_plan import WorkerPlan
from audiobench.corpus import page_cache
from audiobench.corpus.catalog import Clips
from audiobench.host.resources import total_memory_bytes
from audiobench.loader.batching import plan_share, steps_of
from audiobench.loader.feed import Feed, Twin
from audiobench.loader.order import Order
from audiobench.loader.splitting import scatter
from audiobench.result.answer import CacheState

# Each rank warms at most so much.
MAX_WARM_CLIPS = 4096
MAX_WARM_BYTES = 2**30
MAX_PASS_CLIPS = 16_384  # evicted at a time
# A pass of fewer rounds or batches would be mostly its workers' start.
LONG_ROUNDS = 16
LONG_BATCHES = 64
PLACE_SHARE = 1 / 16  # of the clips that may be warmed at a time: those that are read at one place of an epoch

Start = Callable[[list[WorkerPlan], bool], Generator[Batch, None, None]]  # plans, and whether to go round and round


def exceeds_memory(size_bytes: float) -> bool:
    return size_bytes > total_memory_bytes()


@dataclass(frozen=True)
class Epochs:
    """An iterable, each of whose iterations is `start`ed afresh."""

    start: Callable[[], Iterator[Batch]]

    def __iter__(self) -> Iterator[Batch]:
        return self.start()


class Measuring:
    """The clips that a measurement reads.

    It makes passes over clips from all over the corpus, each with new workers, and warms or evicts the clips before
    each. A pass's start is left out, as any epoch's is. A short trial, or a small corpus, goes round and round instead.
    """

    def __init__(self, backend: Backend, share: Clips, seed: int, start: Start) -> None:
        # A large shuffle buffer would do a short pass's reading before its first batch. Once full, it costs nothing.
        batching = replace(backend.job.batching, mixed_clips=min(backend.job.batching.mixed_clips, MIN_WINDOW_CLIPS))
        job = self._job = replace(backend.job, batching=batching)
        self._backend = backend
        self._seed = seed
        self._start = start
        self._share_clips = len(share)
        self._scattered = self.clips = scatter(share, seed, job.batching.unit)
        self.clips_fed = self._passed_clips = 0
        # These two are of the last feed.
        self.distinct_clips = len(self.clips)
        self.keeps_workers = True
        self.cache: CacheState
        if job.catalog.is_remote:
            self.cache = "remote"
        elif job.cache == "cold" or (job.cache == "auto" and exceeds_memory(job.catalog.whole_bytes)):
            self.cache = "cold"
        else:
            self.cache = "warm"
            fitting = MAX_WARM_BYTES * len(job.catalog.clips) // max(1, job.catalog.size_bytes)
            self.clips = self.clips[: max(1, min(MAX_WARM_CLIPS, fitting))]

    @property
    def is_cold(self) -> bool:
        return self.cache not in ("warm", "remote")

    def feed(self, *, in_passes: bool = False) -> Feed:
        """Offer the loader for a short trial, which is made `in_passes` whenever it is cold."""
        self.clips_fed = 0
        self.keeps_workers = not (in_passes or self.is_cold)
        self.distinct_clips = len(self.clips if self.keeps_workers else self._scattered)
        if self.keeps_workers:
            self._prepare(self.clips)
        batches = self._counted(self._start(self.endless_plan(), True)) if self.keeps_workers else Epochs(self._pass)
        return Feed(batches, self._backend.read_ahead, self._backend.to_device, weigh=self._weigh)

    def epoch_feed(self, real_epochs: Epochs, plan_epoch: Callable[[], list[WorkerPlan]], scale: float) -> Feed:
        """Offer the loader for a verdict on training's epochs, whose corpus is `scale` times the one that is read."""
        self._backend.prepare(plan_epoch)
        batch_clips = fmean(len(batch) for plan in self.endless_plan() for batch in plan.batches)
        batches = math.ceil(self._share_clips / batch_clips)
        is_long = len(self.clips) / batch_clips >= max(LONG_BATCHES, LONG_ROUNDS * self._backend.read_ahead.burst)
        feed = replace(self.feed(in_passes=is_long), epoch_batches=math.ceil(scale * batches))
        feed = replace(feed, distinct_batches=math.ceil(self.distinct_clips / batch_clips))
        # Unshuffled, one part of the epoch may wait for its batches while another has time to spare.
        if is_long and scale == 1 and not (self._job.batching.shuffle or self.is_cold):
            feed = replace(feed, make_twin=lambda: self._twin(plan_epoch(), batch_clips))
        return replace(feed, real_epochs=real_epochs, stop_idle_workers=self._backend.stop_idle_workers)

    def endless_plan(self) -> list[WorkerPlan]:
        """A small corpus is repeated until each worker has a whole window, as it would of a large one."""
        batching = self._job.batching
        clips = self.clips
        count = len(clips) * math.ceil(self._backend.plans * batching.window(clips) / len(clips))
        return self._plan(clips.take(np.arange(count - count % batching.unit) % len(clips)), self._job)

    def evict(self, clips: Clips) -> None:
        attempts = (page_cache.evict(clips) for _ in range(3))  # a read may be in flight
        if self.is_cold and not any(attempts):
            self.cache = "cold, unconfirmed"

    def _prepare(self, clips: Clips) -> None:
        self._backend.prepare(lambda: [WorkerPlan(clips, [range(len(clips))])])
        if self.cache == "warm":
            page_cache.warm(clips)
        self.evict(clips)

    def _pass(self) -> Iterator[Batch]:
        """Make one pass, over the next clips."""
        job = self._job
        count = min(len(self.clips), MAX_PASS_CLIPS)
        count = count - count % job.batching.unit or count
        clips = self._scattered.take((self._passed_clips + np.arange(count)) % len(self._scattered))
        self._passed_clips += count
        self._prepare(clips)
        # A shuffle buffer would do a short pass's reading before its first batch.
        if job.catalog.shards and self.is_cold:
            job = replace(job, batching=replace(job.batching, shuffle=False))
        return self._counted(self._start(self._plan(clips, job), False))

    def _twin(self, plans: list[WorkerPlan], batch_clips: float) -> Twin:
        """Follow the epoch's own order. New workers start at each position, and go round the batches that follow it."""
        most = max(
            LONG_ROUNDS, math.ceil(PLACE_SHARE * min(len(self.clips), MAX_WARM_CLIPS) / batch_clips / len(plans))
        )

        def open_at(position: int) -> Iterator[Batch]:
            parts = []
            for plan in plans:
                whole = plan.batches[:-1]  # the last may be short
                start = max(0, min(position // len(plans), len(whole) - LONG_ROUNDS // 2))
                parts.append(plan.part(whole[start : start + most]))
                self._prepare(parts[-1].clips)
            return self._counted(self._start(parts, True))

        order = Order(steps_of(plans), open_at, starts_workers=True)
        return order, order

    def _plan(self, clips: Clips, job: Job) -> list[WorkerPlan]:
        plans = plan_share(clips, job.batching, self._backend.plans, self._seed)
        if job.catalog.layout == "local" and not job.batching.shuffle:
            for plan in plans:  # or sorted buckets would start with the shortest
                plan.batches[:-1] = random.Random(self._seed).sample(plan.batches[:-1], len(plan.batches[:-1]))
        return plans

    def _counted(self, batches: Generator[Batch, None, None]) -> Iterator[Batch]:
        with closing(batches):
            for batch in batches:
                self.clips_fed += len(batch.ids)
                yield batch

    def _weigh(self, batch: Batch) -> tuple[float, float]:
        return sum(batch.seconds), self._job.pipeline.padded_seconds(batch.seconds)
