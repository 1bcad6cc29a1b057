"""What `compare` does to one setup, each time in a fresh process. Only rank 0 returns anything."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from audiobench.backends.backend import Job
from audiobench.cli.arguments import Arguments
from audiobench.cli.progress import Status
from audiobench.cli.trial import Sampling, open_trial
from audiobench.config.settings import Settings
from audiobench.machine import environment
from audiobench.ranks.placement import raise_on_fault
from audiobench.result.answer import Setup
from audiobench.result.checks import Parity
from audiobench.result.timings import Timings
from audiobench.timing.experiment import run_experiment
from audiobench.timing.measure import clock_for

MAX_WARMED_BYTES = 2 * 2**30


@dataclass(frozen=True)
class Vetted:
    parity: Parity
    setup: Setup
    work: str
    sample: Path | None
    is_warm: bool  # the whole corpus is in the page cache
    environment: dict[str, Any]


def vet(arguments: Arguments, settings: Settings, sampling: Sampling) -> Vetted | None:
    """Everything but the measurement: placement, parity and the stages' costs."""
    with open_trial(arguments, settings, Status(quiet=True), sampling) as trial:
        raise_on_fault(trial.first_step())
        parity, job = trial.parity(), trial.loader._job
        is_warm = job.catalog.size_bytes <= MAX_WARMED_BYTES
        for path in {clip.path for clip in job.catalog.clips} if is_warm else ():
            with Path(path).open("rb") as file:  # or the first setup would read from storage for the others
                while file.read(2**22):
                    pass
    if trial.team.rank != 0:
        return None
    setup = trial.describe((0, 0))
    return Vetted(parity, setup, _work(job, setup.step_is_fixed), trial.sample, is_warm, environment())


def repeat(arguments: Arguments, settings: Settings) -> tuple[Timings, tuple[int, int]]:
    """One block, and the clips that it read."""
    seconds = settings.measure.seconds / 6
    with open_trial(arguments, settings, Status(quiet=True), "never") as trial:
        feed, step = trial.loader._feed(), trial.trainer.step
        timings = run_experiment(feed, step, seconds, lambda: clock_for(trial.device), trial.team, one_block=True)
        return timings, trial.clips_read()


def _work(job: Job, step_is_fixed: bool) -> str:
    """Clips are told by their sizes, since their ids differ between layouts."""
    clips = sorted((clip.size_bytes, clip.offset_seconds, clip.duration_seconds or 0) for clip in job.catalog.clips)
    file_system = Path(job.catalog.clips[0].path).stat().st_dev
    batches = (job.batching.seconds or job.batching.size,) if step_is_fixed else ()  # larger ones would win for free
    return hashlib.sha256(repr((clips, job.pipeline.stages, file_system, batches)).encode()).hexdigest()[:16]
