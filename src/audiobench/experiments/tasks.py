"""What `compare` and `tune` ask of a fresh job. Only what rank 0 returns is used."""

import hashlib
from collections.abc import Iterator, Sequence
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
from audiobench.experiments.timed_corpus import Sampling
from audiobench.experiments.trial import Trial, open_trial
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
from audiobench.timing.turns import BRIEF_SHARE, Guess, TurnTaker, rate_of_a_turn, time_trial
from audiobench.tuning.batch_size import probe_size
from audiobench.tuning.search import Judge

LARGEST_FILES = 8  # among which the longest clip is looked for, when durations are not known
TIMED_CLIPS = 48  # in at least two batches
PROBE_SHARE = 1 / 20  # of measure.seconds, for the model alone at one batch size
TURN_SHARE, ENTRANT_SHARE = 1 / 40, 0.4  # of measure.seconds: the timed part of a turn, and all turns of one setting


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
class TimedBlock:
    timings: Timings
    clips_read: int
    distinct_clips_read: int
    cache: CacheState


def inspect_setup(
    settings: Settings, sampling: Sampling = "if needed", *, with_parity: bool = False
) -> Inspection | None:
    """Placement and the stages' costs. Without parity it takes no step either, since the batch may not fit."""
    with open_trial(settings, sampling=sampling) as trial:
        with closing(iter(trial.loader)) as epoch:
            batch = next(epoch, None) if with_parity else None
            raise_on_fault(trial.group.gather_all(trial.checked_step(batch)))
            memory_share = max(trial.group.gather(_memory_share(trial, batch))) if with_parity else 0.0
            step_ms = call_ms(trial.trainer.step, batch, trial.clock(), 1) if with_parity else 0.0
        parity = trial.parity() if with_parity else None
        budget = min(trial.group.gather(trial.group.budget()), key=lambda one: one.cores)
    if trial.group.rank != 0:
        return None
    setup = trial.describe((0, 0))
    loader_ms = sum(setup.stage_ms.values()) / max(1, min(setup.workers, budget.cores))
    guess = Guess(loader_ms, step_ms)
    work, reading = _work(trial, setup), trial.same_reading()
    return Inspection(setup, parity, work, budget, reading, environment(), memory_share, guess)


def time_block(settings: Settings, share: float, earlier: Timings | None = None) -> TimedBlock:
    """One block of `share` of measure.seconds."""
    with open_trial(settings) as trial:
        feed, seconds = trial.loader.timing_feed(), settings.measure.seconds * share
        timings = time_trial(feed, trial.trainer.step, seconds, trial.clock, trial.group, earlier)
        return TimedBlock(timings, *trial.clips_read(), trial.loader.measuring.cache)


def time_turns(settings: Settings, turns: Iterator[None], earlier: Timings | Guess) -> TimedBlock:
    """A brief block in each of `turns`."""
    with open_trial(settings) as trial:
        feed, seconds = trial.loader.timing_feed(), settings.measure.seconds * BRIEF_SHARE
        with closing(TurnTaker(feed, trial.trainer.step, seconds, trial.clock, trial.group)) as taker:
            taker.prepare(earlier)
            for _ in turns:
                taker.take_turn()
            timings = taker.finish()
        return TimedBlock(timings, *trial.clips_read(), trial.loader.measuring.cache)


def judge_in_turns(
    settings: Settings, entrants: Sequence[tuple[dict[str, object], Timings]], usual_seconds: float, judge: Judge[Any]
) -> Any:
    """Each entrant is its changes to `settings`, and a trial of it. They share a model, and all their workers live."""
    with open_trial(settings) as trial, ExitStack() as stack:
        variants = [settings.changed(changes) for changes, _ in entrants]
        seconds = settings.measure.seconds * TURN_SHARE
        takers = {}
        # Processes are forked before any thread starts.
        for at in sorted(range(len(variants)), key=lambda at: variants[at].backend.pool == "thread"):
            loader = stack.enter_context(loader_for_group(variants[at], trial.group, trial.loader.job.catalog))
            takers[at] = TurnTaker(loader.timing_feed(), trial.trainer.step, seconds, trial.clock, trial.group)
            stack.callback(takers[at].close)
            takers[at].prepare(entrants[at][1])
        setup = trial.describe((0, 0), with_costs=False)
        rates = [
            partial(rate_of_a_turn, takers[at], Analysis(timings, setup), usual_seconds)
            for at, (_, timings) in enumerate(entrants)
        ]
        turn_seconds = fmean(taker.training_turn_ms() for taker in takers.values()) / 1e3
        return judge(rates, max(1, int(ENTRANT_SHARE * settings.measure.seconds / turn_seconds)))


def probe_batch(settings: Settings, size: float, *, with_memory: bool) -> BatchTrial:
    """The model alone on ordinary batches, and on the worst that the corpus could make."""
    with open_trial(settings) as trial:
        loader, feed = trial.loader, trial.loader.timing_feed()
        number = 3 if loader.job.batching.seconds else max(2, TIMED_CLIPS // loader.job.batching.size)
        batches = [copies.keep(loader.backend.to_device(batch)) for batch in islice(feed.batches, number)]
        loader.close()
        ordinary, worst = [(one, sum(one.seconds)) for one in batches], worst_batches(loader) if with_memory else []
        budget_ms = 1e3 * PROBE_SHARE * settings.measure.seconds
        return probe_size(size, trial.trainer.step, lambda: ordinary, worst, trial.clock(), trial.group, budget_ms)


def worst_batches(loader: Loader) -> list[Batch]:
    """Copies of the longest clip; and under batch_seconds, of the long clip that fills a batch best."""
    clips, batching = loader.job.catalog.clips, loader.job.batching

    def batch_of(positions: Any) -> Batch:
        with loader.of_clips(clips.take(positions), batching=Batching(len(positions), False)) as own:
            return next(iter(own))

    if batching.seconds:
        long = np.flatnonzero(clips.seconds >= clips.seconds.max() / 3)
        counts = np.array(list(map(batching.fitting, clips.seconds[long].tolist())))
        chosen = (clips.seconds[long].argmax(), (counts * clips.seconds[long]).argmax())
        return [batch_of([long[at]] * counts[at]) for at in chosen]
    candidates = batch_of(largest := with_true_sizes(loader.job.catalog).longest(LARGEST_FILES))
    _, name = max(zip(candidates.seconds, candidates.ids, strict=True))
    return [batch_of([next(at for at in largest if clips[at].id == name)] * batching.size)]


def _memory_share(trial: Trial, batch: Batch | None) -> float:
    """While its workers live."""
    job, budget, clock = trial.loader.job, trial.group.budget(), trial.clock()
    clock.find_children()
    queue_bytes = job.workers * (job.prefetch + 1) * copies.size_bytes(batch)
    host_bytes = psutil.Process().memory_full_info().uss + job.workers * clock.worker_bytes() + queue_bytes
    shares = [host_bytes / max(1, budget.memory_bytes), queue_bytes / max(1, budget.shared_bytes)]
    if trial.device.type == "cuda":  # with its context, and with whatever else is on the device
        free_bytes, total_bytes = torch.cuda.mem_get_info(trial.device)
        shares.append(1 - free_bytes / total_bytes)
    return float(max(shares))


def _work(trial: Trial, setup: Setup) -> str:
    """A digest of the work that a setup does. Clips are told by their sizes, since their ids differ between layouts."""
    job, path = trial.loader.job, trial.loader.job.catalog.clips[0].source.path
    if trial.sample:
        clips = trial.sample.identity.encode(errors="replace")
    else:
        sized = with_true_sizes(job.catalog)
        clips = np.sort(sized.sizes).tobytes() + np.sort(sized.seconds if sized[0].is_segment else []).tobytes()
    file_system = urlsplit(path).hostname if paths.is_remote(path) else Path(path).stat().st_dev
    batch = setup.step_is_fixed and (job.batching.seconds or job.batching.size)  # larger ones would win for free
    # Stored features count as the stages that made them, but not as those that they rule out.
    stages = [
        one
        for one in pipeline_from(trial.settings.pipeline).stages
        if one.name not in setup.ruled_out + setup.left_to_gpu
    ]
    return hashlib.sha256(clips + repr((stages, file_system, setup.is_cold, batch)).encode()).hexdigest()[:16]
