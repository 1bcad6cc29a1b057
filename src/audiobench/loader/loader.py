"""The loader that `build_loader` returns."""

import math
import random
import weakref
import zlib
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from itertools import islice
from typing import Any

from audiobench.backends.base import Backend
from audiobench.backends.batch import Batch
from audiobench.backends.job import Job
from audiobench.backends.registry import open_backend
from audiobench.backends.worker_plan import WorkerPlan
from audiobench.config.settings import Uneven
from audiobench.corpus.catalog import BadClipError, Clip, Clips
from audiobench.corpus.probe import bad_clip
from audiobench.distributed.launcher import Place, find_place
from audiobench.errors import InputError
from audiobench.loader.batching import plan_share, steps_of, with_steps
from audiobench.loader.feed import Feed
from audiobench.loader.measuring import Epochs, Measuring
from audiobench.loader.memory import require_fitting
from audiobench.loader.progress import Bookmark, Iteration, Neighbour, State
from audiobench.loader.skipping import plan_rest
from audiobench.loader.splitting import epoch_order, rank_shares, shares_by_seconds, whole_shards
from audiobench.result.answer import BadClip, SplitBy
from audiobench.schema import parse

STATE_VERSION = 1
# To keep row groups whole, so many of a rank's batches may be halved; or this share of them, if that is more.
HALVED_BATCHES = 4
HALVED_SHARE = 0.1
IDENTIFYING_CLIPS = 64  # whose ids tell one corpus from another


class Loader:
    """One rank's batches, an epoch per iteration. Close it, or use it in a `with`, to stop its workers.

    The docs name what is public: iteration, `len`, `set_epoch`, `state_dict`, `load_state_dict`, `skipped` and
    `close`. The rest serves the commands.
    """

    def __init__(
        self,
        backend: Backend,
        rank: int = 0,
        world_size: int = 1,
        uneven: Uneven = "exact",
        seed: int = 0,
        follow: Callable[[Place], tuple[Job, int, int]] | None = None,
    ) -> None:
        """`follow` gives the job, rank and world size for a place, since a process group may start later."""
        self.backend = backend
        self._follow = follow
        self._rank = rank
        self._world_size = world_size
        self._uneven = uneven
        self._seed = seed
        self._place: Place | None = None  # for which `follow` was last asked
        self._bookmark = Bookmark()
        self._steps: dict[int, int] = {}  # of the epoch that was last asked about
        self._running: weakref.WeakSet[Generator[Batch, None, None]] = weakref.WeakSet()
        self._met_bad: dict[Clip, BadClip] = {}
        self._measurement: Measuring | None = None

    @property
    def job(self) -> Job:
        return self.backend.job

    def of_clips(self, clips: Clips, **changes: Any) -> "Loader":
        """Make a like loader of a few clips, with `changes` to its job. It forks no worker, which takes time."""
        in_threads = self.backend.traits.native_threads or self.job.backend.pool == "thread"
        workers = min(self.job.workers, int(in_threads))
        catalog = replace(self.job.catalog, clips=clips)
        if not clips[0].source.in_shard:
            catalog = replace(catalog, layout="local")
        return Loader(open_backend(replace(self.job, catalog=catalog, workers=workers, **changes)))

    @property
    def skipped(self) -> list[BadClip]:
        """The clips that data.on_error=skip has left out so far, each with its `id`, `location` and `cause`."""
        return [*self.job.catalog.bad, *self._met_bad.values()]

    def __len__(self) -> int:
        """Count the batches in the epoch that is running, or else in the next."""
        if self._bookmark.running:
            return self._bookmark.running.steps
        self._take_place()
        epoch = self._bookmark.epoch
        if epoch not in self._steps:  # trainers ask at every step, and planning a large epoch takes seconds
            self._steps = {epoch: steps_of(self.plan_epoch())}
        return self._steps[epoch]

    def __iter__(self) -> Generator[Batch, None, None]:
        self._take_place()
        plans = self.plan_epoch()
        bookmark = self._bookmark
        now = Iteration(bookmark.epoch, steps_of(plans), 0, len(self._met_bad))
        if state := bookmark.resuming:
            self._require_same_setup(state)
            if state.batches >= now.steps and not bookmark.is_epoch_set:  # it was saved after the last batch
                bookmark.epoch += 1
                bookmark.resuming = None
                return iter(self)
            now = replace(now, delivered=state.batches, known_bad=state.known_bad)
        batches = self._counted(now, self._rest_of(plans, now), bookmark)
        self._running.add(batches)
        return batches

    def set_epoch(self, epoch: int) -> None:
        """Make the next iteration this epoch. Without it, each iteration that is more than a look is the next one."""
        resuming = self._bookmark.resuming if epoch == self._bookmark.epoch else None
        self._bookmark = Bookmark(epoch, is_epoch_set=True, resuming=resuming)

    def state_dict(self) -> dict[str, Any]:
        """Give where this rank is: after the last batch that it delivered."""
        self._take_place()
        last = self._bookmark.running or self._bookmark.last
        if self._bookmark.resuming and not last:
            return self._bookmark.resuming.model_dump()
        last = last or Iteration(self._bookmark.epoch, 0, 0, len(self._met_bad))
        bad = [[clip.id, clip.cause] for clip in self._met_bad.values()]
        place = {"epoch": last.epoch, "batches": last.delivered, "rank": self._rank, "known_bad": last.known_bad}
        return {"version": STATE_VERSION, **place, "setup": self._setup(), "bad": bad}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iteration go on from there, with the batches that would have come."""
        saved = parse(State, dict(state), "The loader's state")
        if saved.version > STATE_VERSION:
            raise InputError(f"The loader's state is of version {saved.version}, which is newer. Upgrade audiobench.")
        self._take_place()
        self._require_same_setup(saved)
        names = {name for name, _ in saved.bad}
        found = {clip.id: clip for clip in self.job.catalog.clips if clip.id in names} if names else {}
        # Those that were met in this epoch will be met again, at the same steps.
        known = (BadClipError(found[name], cause) for name, cause in saved.bad[: saved.known_bad] if name in found)
        self._met_bad = {error.clip.without_text(): bad_clip(error) for error in known}
        self._bookmark = Bookmark(saved.epoch, resuming=saved if saved.batches else None)

    def _setup(self) -> dict[str, Any]:
        job = self.job
        clips = self.job.catalog.clips
        ids = (clip.id for clip in clips[:: math.ceil(len(clips) / IDENTIFYING_CLIPS)])
        return {
            "clips": f"{len(clips)}/{zlib.crc32(ascii(list(ids)).encode()):08x}",
            "seed": self._seed,
            "world_size": self._world_size,
            "backend": job.backend.label,
            "loader.workers": self.backend.plans,
            "loader.batch_size": job.batching.size,
            "loader.batch_seconds": job.batching.seconds,
            "loader.buckets": job.batching.buckets,
            "loader.bucket_bins": list(job.batching.bins),
            "loader.bucket_sizes": list(job.batching.sizes),
            "loader.quadratic_seconds": job.batching.quadratic_seconds,
            "loader.max_clips": job.batching.most_clips,
            "loader.shuffle_clips": job.batching.mixed_clips,
            "loader.shuffle": job.batching.shuffle,
            "loader.uneven": self._uneven,
        }

    def _require_same_setup(self, state: State) -> None:
        """Between epochs anything may change."""
        ours = self._setup() | {"rank": self._rank}
        theirs = state.setup | {"rank": state.rank if state.known_bad else self._rank}
        if state.batches and (changed := [key for key in ours if theirs.get(key) != ours[key]]):
            said = "; ".join(f"{key} was {theirs.get(key)} and is {ours[key]}" for key in changed)
            raise InputError(
                f"The loader cannot resume in the middle of epoch {state.epoch}, since its batches would be others: "
                f"{said}.\nChange that back, or start an epoch with loader.set_epoch()."
            )

    def _rest_of(self, plans: list[WorkerPlan], now: Iteration) -> Generator[Batch, None, None]:
        """Give the epoch's batches on the device, after those that `now` has delivered."""
        seed = self._epoch_seed(self._rank)
        skipped = now.delivered

        def on_device(batches: Generator[Batch, None, None], skipped: int) -> Generator[Batch, None, None]:
            with closing(batches):
                yield from islice(map(self.backend.to_device, batches), skipped, None)

        if skipped and not self.job.skip_bad:
            return on_device(self.backend.resume(plans, seed, skipped), 0)
        return on_device(self._deliver(plans, seed, False), skipped)  # a bad clip moves the rest, so all is made again

    def _counted(
        self, now: Iteration, batches: Generator[Batch, None, None], bookmark: Bookmark
    ) -> Generator[Batch, None, None]:
        is_in_group = self._place and self._place.in_group and self._place.world_size == self._world_size > 1
        neighbour = Neighbour(self._setup()["clips"], self._rank, self._world_size) if is_in_group else None
        try:
            with closing(bookmark.follow(now, batches)) as followed, closing(batches):
                for step, batch in enumerate(followed, 1):
                    if neighbour:
                        neighbour.at(now.epoch, step)
                    yield batch
        finally:
            if neighbour:
                neighbour.leave()

    def close(self) -> None:
        for batches in list(self._running):
            batches.close()
        self.backend.stop_idle_workers()

    def __del__(self) -> None:
        self.backend.stop_idle_workers()

    def __enter__(self) -> "Loader":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _take_place(self) -> None:
        if self._follow is None or (now := find_place()) == self._place:
            return
        job, rank, world_size = self._follow(now)
        if (job.device, job.workers) != (self.job.device, self.job.workers):
            self.backend.stop_idle_workers()
            self.backend = open_backend(job)
        self._place = now
        self._rank = rank
        self._world_size = world_size
        self._steps = {}
        self._measurement = None

    @property
    def _pipes(self) -> list[Any]:
        """The DALI pipelines that are running. `check_placement` looks for them under the name that DALI uses."""
        return list(self.backend.pipelines)

    def split_by(self) -> SplitBy:
        """Say how the next epoch is shared among ranks."""
        if self.job.catalog.layout == "local":
            return "files"
        touched = sum(len(share.shard_numbers()) for share in self._shares())
        return "whole shards" if touched == self.job.catalog.shards else "byte ranges"

    @property
    def measuring(self) -> Measuring:
        if self._measurement is None:
            if not (share := self._shares()[self._rank]):
                raise InputError(f"Rank {self._rank} has no clips to measure. Use loader.uneven=pad, or more data.")

            def start(plans: list[WorkerPlan], endless: bool) -> Generator[Batch, None, None]:
                batches = self._deliver(plans, self._epoch_seed(self._rank), endless)
                self._running.add(batches)
                return batches

            self._measurement = Measuring(self.backend, share, self._epoch_seed(), start)
        return self._measurement

    def timing_feed(self, *, whole_epoch: bool = False, scale: float = 1.0) -> Feed:
        """Offer the loader for timing.

        With `whole_epoch`, it is for a verdict on the epochs of a corpus `scale` times this.
        """

        def same_epoch() -> Iterator[Batch]:
            batches = self._rest_of(self.plan_epoch(), Iteration(self._bookmark.epoch, 0, 0, 0))
            self._running.add(batches)
            return batches

        self._take_place()
        require_fitting(self.backend, repeats=True)
        if whole_epoch:
            return self.measuring.epoch_feed(Epochs(same_epoch), self.plan_epoch, scale)
        return self.measuring.feed()

    def _shares(self) -> list[Clips]:
        batching = self.job.batching
        order = epoch_order(self.job.catalog, self._epoch_seed() if batching.shuffle else None)
        if self.job.catalog.has_row_groups and (shares := whole_shards(order, self._world_size)):
            # Ranks keep in step by halving batches, which must be possible, and needed for only a few.
            steps = [steps_of(self._plan(share)) for share in shares] if self._keeps_in_step else [0]
            if max(steps) <= min(*map(len, shares), min(steps) + max(HALVED_BATCHES, HALVED_SHARE * min(steps))):
                return shares
        if batching.seconds:
            return shares_by_seconds(order, self._world_size, batching, self._uneven)
        return rank_shares(order, self._world_size, batching.size, self._uneven)

    def _plan(self, share: Clips) -> list[WorkerPlan]:
        # A row group cannot be entered in the middle, so readers that shared one would each read it.
        job = self.job
        return plan_share(
            share, job.batching, self.backend.plans, self._epoch_seed(), keeps_shards=job.catalog.has_row_groups
        )

    def plan_epoch(self) -> list[WorkerPlan]:
        shares = self._shares()
        plan = self._plan
        by_group = self.job.catalog.has_row_groups
        if not (self._keeps_in_step and (by_group or self.job.batching.seconds)):
            return plan(shares[self._rank])
        steps = [steps_of(plan(share)) for share in shares]  # the shares make only nearly equal steps
        drops = self._uneven == "drop" and not (by_group and min(map(len, shares)) >= max(steps))
        return with_steps(plan(shares[self._rank]), min(steps) if drops else max(steps))

    @property
    def _keeps_in_step(self) -> bool:
        return self._world_size > 1 and self._uneven != "exact"

    def _epoch_seed(self, rank: int | None = None) -> int:
        """With no rank, it is the same on all of them."""
        return random.Random(f"{self._seed}/{self._bookmark.epoch}/{rank}").getrandbits(31)

    def _deliver(self, planned: list[WorkerPlan], seed: int, endless: bool) -> Generator[Batch, None, None]:
        """Damage that a header does not show is met only now. To skip it, the backend starts again on the rest."""
        plans = planned
        delivered = Counter[str]()
        steps_left = steps_of(planned)
        while True:
            if self._met_bad:
                steps = steps_left if self._keeps_in_step and not endless else None
                plans = plan_rest(planned, self.job.batching, set(self._met_bad), delivered, steps, endless)
            if not steps_of(plans):
                return
            try:
                with closing(self.backend.batches(plans, seed, endless=endless)) as batches:
                    for batch in batches:
                        if self.job.skip_bad and not endless:
                            delivered.update(batch.ids)
                            steps_left -= 1
                        yield batch
                return
            except BadClipError as error:
                if not self.job.skip_bad or error.clip.without_text() in self._met_bad:
                    raise
                self._met_bad[error.clip.without_text()] = bad_clip(error)
