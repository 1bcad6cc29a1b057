"""What `compare` does to one setup, each time in a fresh process. Only rank 0 returns anything."""

import hashlib
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import numpy as np

from audiobench.analysis.steady import counted_steps
from audiobench.backends.backend import Job
from audiobench.cli.progress import Status
from audiobench.cli.trial import Sampling, open_trial
from audiobench.config.settings import Settings
from audiobench.corpus import storage
from audiobench.machine import environment
from audiobench.ranks.placement import raise_on_fault
from audiobench.result.answer import CacheState, Setup
from audiobench.result.checks import Parity
from audiobench.result.timings import Timings
from audiobench.timing.experiment import run_experiment
from audiobench.timing.measure import clock_for


@dataclass(frozen=True)
class Vetted:
    parity: Parity
    setup: Setup
    work: str
    same_reading: dict[str, object]
    environment: dict[str, Any]


def vet(settings: Settings, sampling: Sampling) -> Vetted | None:
    """Everything but the measurement: placement, parity and the stages' costs."""
    with open_trial(settings, Status(quiet=True), sampling) as trial:
        raise_on_fault(trial.first_step())
        parity, job = trial.parity(), trial.loader._job
    if trial.team.rank != 0:
        return None
    setup = trial.describe((0, 0))
    return Vetted(parity, setup, _work(job, setup), trial.same_reading(), environment())


def repeat(
    settings: Settings, share: float, earlier: Timings | None = None
) -> tuple[Timings, tuple[int, int], CacheState]:
    """One block of `share` of measure.seconds, the clips that it read, and from what state of the cache."""
    with open_trial(settings, Status(quiet=True), "if needed") as trial:
        feed, step, seconds = trial.loader._feed(), trial.trainer.step, settings.measure.seconds * share
        clock = partial(clock_for, trial.device)
        timings = run_experiment(feed, step, seconds, clock, trial.team, one_block=True, earlier=earlier)
        counted_steps(timings)  # here, so that too short an epoch is this setup's failure
        return timings, trial.clips_read(), trial.loader._measuring.cache


def _work(job: Job, setup: Setup) -> str:
    """Clips are told by their sizes, since their ids differ between layouts."""
    clips, path = job.catalog.clips, job.catalog.clips[0].path
    sizes = np.sort(clips.sizes).tobytes() + np.sort(clips.seconds if clips[0].is_segment else []).tobytes()
    file_system = urlsplit(path).hostname if storage.is_remote(path) else Path(path).stat().st_dev
    batches = (
        (job.batching.seconds or job.batching.size,) if setup.step_is_fixed else ()
    )  # larger ones would win for free
    return hashlib.sha256(
        sizes + repr((job.pipeline.stages, file_system, setup.cache[:4], batches)).encode()
    ).hexdigest()[:16]
