"""What `compare` and `tune` ask of a fresh job. Only what rank 0 returns is used."""

import hashlib
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any
from urllib.parse import urlsplit

import numpy as np
import psutil
import torch

from audiobench.analysis.analysis import Analysis
from audiobench.backends.batch import Batch
from audiobench.backends.job import Batching
from audiobench.checks.placement import raise_on_fault
from audiobench.config.settings import Settings
from audiobench.corpus.probe import with_true_sizes
from audiobench.corpus.storage import paths
from audiobench.experiments.rig import Rig, open_rig
from audiobench.experiments.timed_corpus import Sampling
from audiobench.host.environment import environment
from audiobench.loader.building import loader_for_group
from audiobench.loader.loader import Loader
from audiobench.pipeline.pipeline import pipeline_from
from audiobench.result.answer import CacheState, Setup
from audiobench.result.checks import Parity
from audiobench.result.timings import Timings
from audiobench.result.tuning import BatchTrial, Budget
from audiobench.timing import copies
from audiobench.timing.calibrate import call_ms
from audiobench.timing.turns import BRIEF_SHARE, TRIAL_PARTS, Guess, TurnTaker, rate_of_a_turn
from audiobench.tuning.batch_size import probe_size
from audiobench.tuning.search import Judge

LARGEST_FILES = 8  # among which the longest clip is looked for, when durations are not known
TIMED_CLIPS = 48  # in at least two batches
TIMED_BATCHES = 3  # where they are sized by their seconds
PROBE_SHARE = 1 / 20  # of measure.seconds, for the model alone at one batch size
TURN_SHARE = 1 / 40  # of measure.seconds, for the timed part of a turn
ENTRANT_SHARE = 0.4  # and for all turns of one setting


@dataclass(frozen=True)
class Inspection:
    """All that is known of a setup before it is timed."""

    setup: Setup
    parity: Parity | None
    work: str  # see `Row.work`
    budget: Budget  # of the rank with the fewest cores
    same_reading: dict[str, object]
    environment: dict[str, Any]
    memory_share: float  # that it takes of the host's, of /dev/shm or of the device's, whichever is most
    guess: Guess  # with no time for a step that it did not take


@dataclass(frozen=True)
class TimedTurns:
    """What one fresh job timed, and what it read meanwhile."""

    timings: Timings
    clips_read: int
    distinct_clips_read: int
    cache: CacheState


def inspect_setup(
    settings: Settings, sampling: Sampling = "if needed", *, with_parity: bool = False
) -> Inspection | None:
    """Check placement, and time the stages. Without parity it takes no step either, since the batch may not fit."""
    memory_share = step_ms = 0.0
    with open_rig(settings, sampling=sampling) as rig:
        group = rig.group
        with closing(iter(rig.loader)) as epoch:
            batch = next(epoch, None) if with_parity else None
            raise_on_fault(group.gather_all(rig.checked_step(batch)))
            if with_parity:
                memory_share = max(group.gather(_memory_share(rig, batch)))
                step_ms = call_ms(rig.trainer.step, batch, rig.clock(), calls=1)
        parity = rig.parity() if with_parity else None
        budget = group.least_budget()
    if group.rank != 0:
        return None
    setup = rig.describe()
    loader_ms = sum(setup.stage_ms.values()) / max(1, min(setup.workers, budget.cores))
    guess = Guess(loader_ms, step_ms)
    return Inspection(setup, parity, _work(rig, setup), budget, rig.same_reading(), environment(), memory_share, guess)


def time_block(settings: Settings, share: float, earlier: Timings | None = None) -> TimedTurns:
    """Spend `share` of measure.seconds on a single turn."""
    return time_turns(settings, [None], earlier, share / TRIAL_PARTS)


def time_turns(
    settings: Settings, turns: Iterable[None], earlier: Timings | Guess | None, share: float = BRIEF_SHARE
) -> TimedTurns:
    """Time the setup in each of `turns`, for `share` of measure.seconds at a time."""
    with open_rig(settings) as rig:
        feed = rig.loader.timing_feed()
        seconds = share * settings.measure.seconds
        with closing(TurnTaker(feed, rig.trainer.step, seconds, rig.clock, rig.group)) as taker:
            taker.prepare(earlier)
            for _ in turns:
                taker.take_turn()
            timings = taker.finish()
        return TimedTurns(timings, *rig.clips_read(), rig.loader.measuring.cache)


def judge_in_turns(
    settings: Settings, entrants: Sequence[tuple[dict[str, object], Timings]], usual_seconds: float, judge: Judge[Any]
) -> Any:
    """Each entrant is its changes to `settings`, and a trial of it. They share a model, and all their workers live."""
    with open_rig(settings) as rig, ExitStack() as stack:
        variants = [settings.changed(changes) for changes, _ in entrants]
        seconds = settings.measure.seconds * TURN_SHARE
        takers = {}
        # Processes are forked before any thread starts.
        for at in sorted(range(len(variants)), key=lambda at: variants[at].backend.pool == "thread"):
            loader = stack.enter_context(loader_for_group(variants[at], rig.group, rig.loader.job.catalog))
            takers[at] = TurnTaker(loader.timing_feed(), rig.trainer.step, seconds, rig.clock, rig.group)
            stack.callback(takers[at].close)
            takers[at].prepare(entrants[at][1])
        setup = rig.describe(with_costs=False)
        rates = [
            partial(rate_of_a_turn, takers[at], Analysis(timings, setup), usual_seconds)
            for at, (_, timings) in enumerate(entrants)
        ]
        turn_seconds = fmean(taker.training_turn_ms() for taker in takers.values()) / 1e3
        return judge(rates, max(1, int(ENTRANT_SHARE * settings.measure.seconds / turn_seconds)))


def probe_batch(settings: Settings, size: float, *, with_memory: bool) -> BatchTrial:
    """Time the model alone on ordinary batches, and find its memory on the worst that the corpus could make."""
    with open_rig(settings) as rig:
        loader = rig.loader
        batching = loader.job.batching
        number = TIMED_BATCHES if batching.seconds else max(2, TIMED_CLIPS // batching.size)
        batches = [
            copies.keep(loader.backend.to_device(batch)) for batch in islice(loader.timing_feed().batches, number)
        ]
        loader.close()
        ordinary = [(batch, sum(batch.seconds)) for batch in batches]
        worst = worst_batches(loader) if with_memory else []
        budget_ms = 1e3 * PROBE_SHARE * settings.measure.seconds
        return probe_size(size, rig.trainer.step, lambda: ordinary, worst, rig.clock(), rig.group, budget_ms)


def worst_batches(loader: Loader) -> list[Batch]:
    """Make copies of the longest clip; and under batch_seconds, of the long clip that fills a batch best."""
    clips = loader.job.catalog.clips
    batching = loader.job.batching

    def batch_of(positions: Any) -> Batch:
        with loader.of_clips(clips.take(positions), batching=Batching(len(positions), False)) as own:
            return next(iter(own))

    if batching.seconds:
        long = np.flatnonzero(clips.seconds >= clips.seconds.max() / 3)
        counts = np.array(list(map(batching.fitting, clips.seconds[long].tolist())))
        chosen = (clips.seconds[long].argmax(), (counts * clips.seconds[long]).argmax())
        return [batch_of([long[at]] * counts[at]) for at in chosen]
    largest = with_true_sizes(loader.job.catalog).longest(LARGEST_FILES)
    candidates = batch_of(largest)
    _, name = max(zip(candidates.seconds, candidates.ids, strict=True))
    return [batch_of([next(at for at in largest if clips[at].id == name)] * batching.size)]


def _memory_share(rig: Rig, batch: Batch | None) -> float:
    """Give the share of memory that the setup takes while its workers live."""
    job = rig.loader.job
    budget = rig.group.budget()
    clock = rig.clock()
    clock.find_children()
    queue_bytes = job.workers * (job.prefetch + 1) * copies.size_bytes(batch)
    host_bytes = psutil.Process().memory_full_info().uss + job.workers * clock.worker_bytes() + queue_bytes
    shares = [host_bytes / max(1, budget.memory_bytes), queue_bytes / max(1, budget.shared_bytes)]
    if rig.device.type == "cuda":  # with its context, and with whatever else is on the device
        free_bytes, total_bytes = torch.cuda.mem_get_info(rig.device)
        shares.append(1 - free_bytes / total_bytes)
    return float(max(shares))


def _work(rig: Rig, setup: Setup) -> str:
    """Digest the work that a setup does. Clips are told by their sizes, since their ids differ between layouts."""
    job = rig.loader.job
    if rig.sample:
        clips = rig.sample.identity.encode(errors="replace")
    else:
        sized = with_true_sizes(job.catalog)
        clips = np.sort(sized.sizes).tobytes() + np.sort(sized.seconds if sized[0].is_segment else []).tobytes()
    path = job.catalog.clips[0].source.path
    file_system = urlsplit(path).hostname if paths.is_remote(path) else Path(path).stat().st_dev
    batch = setup.step_is_fixed and (job.batching.seconds or job.batching.size)  # larger ones would win for free
    # Stored features count as the stages that made them, but not as those that they rule out.
    left_out = setup.ruled_out + setup.left_to_gpu
    stages = [stage for stage in pipeline_from(rig.settings.pipeline).stages if stage.name not in left_out]
    return hashlib.sha256(clips + repr((stages, file_system, setup.is_cold, batch)).encode()).hexdigest()[:16]
