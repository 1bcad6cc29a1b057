"""`audiobench run`: one setup, one verdict."""

import math
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

from audiobench.checks.placement import raise_on_fault
from audiobench.config.settings import Settings
from audiobench.experiments.rig import Progress, Rig, open_rig
from audiobench.findings.requirements import stall_findings
from audiobench.host.environment import environment
from audiobench.report.results import Result, conclude
from audiobench.result.checks import Placement
from audiobench.result.timings import Timings
from audiobench.timing.measurement import Listener, Measurement
from audiobench.timing.own_stages import own_hotspots
from audiobench.timing.reference import Reference


def run(settings: Settings, progress: Progress) -> Result | None:
    """Give the result on rank 0, and None on the other ranks."""
    with open_rig(settings, progress, saves=True) as rig:
        timings, placement = _measure(rig)
        placement = rig.group.gather_all(placement)
        clips_read = rig.clips_read()
        corpus = rig.with_skipped()
    if rig.group.rank != 0:
        return None
    concluding = partial(conclude, timings, environment(), placement=placement)
    rig.progress("Timing the stages", 1.0, partial(concluding, rig.describe(clips_read, with_costs=False)))
    setup = replace(rig.describe(clips_read), corpus=corpus)
    result = concluding(setup, hotspots=own_hotspots(rig.loader, settings.measure.seconds))
    return replace(result, findings=[*stall_findings(result.summary, settings.require.max_stall), *result.findings])


def _measure(rig: Rig) -> tuple[Timings, list[Placement]]:
    """Run the experiment, whose first step also checks placement. Its progress carries the result so far."""
    placement = list[Placement]()
    doing = "Warming up"
    facts = environment()
    passed_on: Timings | None = None

    def step(batch: Any) -> None:
        if placement:
            rig.trainer.step(batch)
            return
        placement.extend(rig.checked_step(batch))
        raise_on_fault(placement)

    def announce(seconds: float) -> None:
        nonlocal doing
        doing = f"Measuring, for up to about {math.ceil(seconds)} s"

    def progress(share: float) -> None:
        nonlocal passed_on
        if measurement.so_far is passed_on or not measurement.so_far:
            rig.progress(doing, share)
            return
        passed_on = measurement.so_far
        setup = rig.describe(rig.own_reads(), with_costs=False)
        rig.progress(doing, share, partial(conclude, passed_on, facts, setup, placement))

    rig.progress(doing, 0.0)
    feed = rig.epoch_feed()
    seconds = rig.settings.measure.seconds
    with closing(Measurement(feed, step, seconds, rig.clock, rig.group)) as measurement:
        timings = measurement.run(Listener(progress, announce), Reference())
    return timings, placement
