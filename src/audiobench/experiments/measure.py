"""`audiobench.measure`: the experiment on a loader and a step of the user's own."""

import logging
import math
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import Any

from audiobench.analysis.analysis import Analysis
from audiobench.distributed.group import current_group
from audiobench.errors import InputError
from audiobench.host.environment import environment
from audiobench.loader.feed import Feed
from audiobench.report.results import Result, conclude
from audiobench.result.hotspots import Hotspot
from audiobench.result.timings import Timings
from audiobench.timing.clock import clock_for
from audiobench.timing.measurement import Listener, Measurement
from audiobench.timing.reference import Reference
from audiobench.timing.sampling import LoaderSampling, phase_seconds
from audiobench.timing.stream import ExhaustedError

OVERRUN = 1.5  # of the budget, beyond which the user is told
LONG_SECONDS = 10  # a measurement that ends sooner needs no warning, whatever its budget

_log = logging.getLogger("audiobench")


def measure_feed(
    feed: Feed, step: Callable[[Any], object], seconds: float, device: object, progress: Callable[[float], object]
) -> Result:
    def announce(expected_s: float) -> None:
        if expected_s > max(OVERRUN * seconds, LONG_SECONDS) and group.rank == 0:
            _log.warning(
                "audiobench: this takes about %.0f s, not %g: the steps or batches are slow.", expected_s, seconds
            )

    check_arguments(step, seconds)
    with current_group() as group, LoaderSampling() as sampling, ExitStack() as stack:
        measurement = None
        try:
            measurement = Measurement(feed, step, seconds, partial(clock_for, device), group)
            stack.enter_context(closing(measurement))
            if (dataset := getattr(feed.batches, "dataset", None)) is not None:
                sampling.board.follow(dataset, measurement.read_ahead.burst)
                measurement.board = sampling.board
            timings = measurement.run(Listener(progress, announce), Reference())
            hotspots = _find_hotspots(measurement, sampling, timings)
            return conclude(timings, group.gather(environment())[0], hotspots=hotspots)
        except KeyboardInterrupt as interrupt:
            so_far = measurement and measurement.so_far
            vars(interrupt)["result"] = result = conclude(so_far, environment()) if so_far else None
            if result and group.rank == 0:
                _log.warning("%s", result)
            raise


def _find_hotspots(measurement: Measurement, sampling: LoaderSampling, timings: Timings) -> list[Hotspot]:
    """Give those of the slowest rank's loader."""
    group = measurement.group
    analysis = Analysis(timings)
    if group.size > 1 and not analysis.has_loader_alone:  # the ranks may meet inside it
        return []
    with suppress(ExhaustedError):
        sampling.run_phase(measurement.stream.pull, phase_seconds(timings.budget_seconds))
    everyone = group.gather(sampling.hotspots(works_ahead=timings.ranks[group.rank].read_ahead.capacity > 0))
    return everyone[analysis.straggler.rank]


def check_arguments(step: object, seconds: object) -> None:
    if not callable(step):
        raise InputError(f"The step must be callable with a batch, and {type(step).__name__} is not.")
    if not (isinstance(seconds, int | float) and 0 < seconds < math.inf):
        raise InputError(f"seconds must be a positive number, not {seconds!r}.")
