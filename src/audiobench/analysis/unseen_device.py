"""A step that only queues its work, on a device that the clock cannot see. That device works through the waits."""

from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean, stdev

from audiobench.analysis.contention import own_steps_ms
from audiobench.analysis.intervals import typical_ms
from audiobench.result.timings import Timings

QUEUED_SHARE = 0.25  # a step that returns in under this share of the usual time has only queued its work
INSTANT_SHARE = 0.1  # of the mean: on an idle device, one of the first two steps takes less
LEAST_CYCLES = 2  # from one step that waited for the device to the next
LEAST_STEADY_MS = 50.0  # of such cycles. Less may be the scheduler's hiccups
STANDARD_ERRORS = 2


@dataclass(frozen=True)
class DeviceStep:
    """The time of a step on such a device."""

    mean_ms: float
    margin_ms: float


def find_device_step(timings: Timings) -> DeviceStep | None:
    """Look at the last steps that were taken alone. Give None if they did their work before they returned."""
    alone = [[block.model for block in blocks] for blocks in timings.blocks_across_ranks() if blocks[0].model.wait_ms]
    if not alone or timings.ranks[0].device != "cpu":
        return None
    steps_ms = own_steps_ms(alone[-1])
    queued_ms = QUEUED_SHARE * typical_ms(steps_ms)
    waited = [number for number, ms in enumerate(steps_ms) if ms >= queued_ms]
    if len(waited) <= LEAST_CYCLES:
        return None
    steady_ms = steps_ms[waited[0] + 1 : waited[-1] + 1]
    if sum(steady_ms) < LEAST_STEADY_MS or min(steps_ms[:2]) > INSTANT_SHARE * fmean(steady_ms):
        return None
    cycles_ms = [fmean(steps_ms[start + 1 : end + 1]) for start, end in pairwise(waited)]
    return DeviceStep(fmean(steady_ms), STANDARD_ERRORS * stdev(cycles_ms) / len(cycles_ms) ** 0.5)
