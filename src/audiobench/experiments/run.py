"""`audiobench run`: one setup, one verdict."""

import math
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

from audiobench.checks.placement import raise_on_fault
from audiobench.config.settings import Settings
from audiobench.experiments.trial import Progress, Trial, open_trial
from audiobench.findings.requirements import stall_findings
from audiobench.host.environment import environment
from audiobench.report.results import Result, conclude
from audiobench.result.checks import Placement
from audiobench.result.timings import Timings
from audiobench.timing.measurement import Listener, Measurement
from audiobench.timing.own_stages import own_hotspots
from audiobench.timing.reference import Reference


def run(settings: Settings, progress: Progress) -> Result | None:
    """The result on rank 0, and None on the other ranks."""
    with open_trial(settings, progress, saves=True) as trial:
        timings, placement = _measure(trial)
        placement, clips_read, corpus = trial.group.gather_all(placement), trial.clips_read(), trial.with_skipped()
    if trial.group.rank != 0:
        return None
    concluding = partial(conclude, timings, environment(), placement=placement)
    trial.progress("Timing the stages", 1.0, partial(concluding, trial.describe(clips_read, with_costs=False)))
    setup = replace(trial.describe(clips_read), corpus=corpus)
    result = concluding(setup, hotspots=own_hotspots(trial.loader, settings.measure.seconds))
    return replace(result, findings=[*stall_findings(result.summary, settings.require.max_stall), *result.findings])


def _measure(trial: Trial) -> tuple[Timings, list[Placement]]:
    """The experiment, whose first step also checks placement. Its progress carries the result so far."""
    placement, doing, facts = list[Placement](), "Warming up", environment()
    passed_on: Timings | None = None

    def step(batch: Any) -> None:
        if placement:
            trial.trainer.step(batch)
            return
        placement.extend(trial.checked_step(batch))
        raise_on_fault(placement)

    def announce(seconds: float) -> None:
        nonlocal doing
        doing = f"Measuring, for up to about {math.ceil(seconds)} s"

    def progress(share: float) -> None:
        nonlocal passed_on
        if measurement.so_far is passed_on or not measurement.so_far:
            trial.progress(doing, share)
            return
        passed_on, setup = measurement.so_far, trial.describe(trial.own_reads(), with_costs=False)
        trial.progress(doing, share, partial(conclude, passed_on, facts, setup, placement))

    trial.progress(doing, 0.0)
    feed, seconds = trial.epoch_feed(), trial.settings.measure.seconds
    with closing(Measurement(feed, step, seconds, trial.clock, trial.group)) as measurement:
        timings = measurement.run(Listener(progress, announce), Reference())
    return timings, placement
