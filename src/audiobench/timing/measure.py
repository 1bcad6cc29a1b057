"""`audiobench.measure`."""

import math
import sys
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from audiobench.analysis.conclude import conclude
from audiobench.errors import InputError
from audiobench.machine import environment
from audiobench.ranks.team import current_team
from audiobench.result.saved import Result
from audiobench.result.timings import ReadAhead
from audiobench.timing.clock import Clock, CudaClock
from audiobench.timing.experiment import Progress, run_experiment
from audiobench.timing.feed import Describe, feed_of

if TYPE_CHECKING:
    import torch


def measure(
    loader: Iterable[Any],
    step: Callable[[Any], object],
    *,
    device: "str | torch.device | None" = None,
    to_device: Callable[[Any], Any] | None = None,
    describe: Describe | None = None,
    seconds: float = 30.0,
    workers: int | None = None,
    prefetch: int | None = None,
    progress: Progress | None = None,
) -> Result:
    """Time `loader` alone, `step` alone and both together, and say whether training waits for data.

    It really runs `step`, many times on each of a few batches, and it discards most batches: use a model and a
    loader that you will not go on to train with. Under torchrun every rank calls it, and gets the same result.

    Args:
        loader: Any iterable of batches. It is iterated again whenever it ends.
        step: One training step on a batch. If it changes its batch, it gets a copy each time.
        device: Where `step` runs. By default the current CUDA device if this process uses CUDA, else the CPU.
        to_device: Copies a batch to the device, which counts as loading. A copy inside `step` is model time.
        describe: Gives a batch's clip ids and each clip's seconds, for throughput, padding, and clips that ranks share.
        seconds: The time budget. A clear answer ends it sooner; slow steps and deep queues can overrun it.
        workers: How many batches the loader makes side by side. Read from a DataLoader, else found by experiment.
        prefetch: How many batches each of those workers queues (2 if only `workers` is given).
        progress: Called between blocks with the share of the budget that is used.
    """
    check_arguments(step, seconds)
    feed = feed_of(loader)
    feed = replace(
        feed,
        read_ahead=_declared(workers, prefetch) or feed.read_ahead,
        to_device=_chain(feed.to_device, to_device),
        describe=describe or feed.describe,
    )
    with current_team() as team:
        timings = run_experiment(feed, step, seconds, lambda: clock_for(device), team, progress or (lambda _: None))
        return conclude(timings, team.gather(environment())[0])


def check_arguments(step: object, seconds: object) -> None:
    if not callable(step):
        raise InputError(f"The step must be callable with a batch, and {type(step).__name__} is not.")
    if not (isinstance(seconds, int | float) and 0 < seconds < math.inf):
        raise InputError(f"seconds must be a positive number, not {seconds!r}.")


def _declared(workers: int | None, prefetch: int | None) -> ReadAhead | None:
    if workers is None and prefetch is None:
        return None
    if workers is None or workers < 0 or (prefetch is not None and prefetch < 1):
        raise InputError(f"Give workers >= 0, and with it prefetch >= 1; not workers={workers}, prefetch={prefetch}.")
    return ReadAhead(workers, workers * (prefetch or 2))


def _chain(first: Callable[[Any], Any] | None, second: Callable[[Any], Any] | None) -> Callable[[Any], Any] | None:
    return (lambda batch: second(first(batch))) if first and second else first or second


def clock_for(device: "str | torch.device | None") -> Clock:
    if device is None:
        torch = sys.modules.get("torch")
        device = f"cuda:{torch.cuda.current_device()}" if torch and torch.cuda.is_initialized() else "cpu"
    if str(device) == "cpu":
        return Clock()
    from audiobench.ranks.devices import rank_device

    resolved = rank_device(str(device))
    return CudaClock(str(resolved)) if resolved.type == "cuda" else Clock()
