"""The public functions. Each imports what it needs when it is called, so that `import audiobench` is quick."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from audiobench.errors import InputError

if TYPE_CHECKING:
    import torch
    from torch.utils.data import DataLoader

    from audiobench.loader.feed import Describe
    from audiobench.loader.loader import Loader
    from audiobench.report.results import AnyResult, CompareResult, Result
    from audiobench.result.checks import Placement
    from audiobench.timing.watching import Watcher

T = TypeVar("T")

USUAL_BATCH_SIZE = 16


def measure(
    loader: Iterable[Any],
    step: Callable[[Any], object],
    *,
    device: str | torch.device | None = None,
    to_device: Callable[[Any], Any] | None = None,
    describe: Describe | None = None,
    seconds: float = 30.0,
    workers: int | None = None,
    prefetch: int | None = None,
    progress: Callable[[float], object] | None = None,
) -> Result:
    """Time `loader` alone, `step` alone and both together, and say whether training waits for data.

    It really trains: `step` gets each batch once, in order, and the loader then runs on alone. Use a model and a
    loader that you will not go on to train with. Under a launcher every rank calls it, and gets the same result.
    On Ctrl-C it logs what it has measured, which the KeyboardInterrupt also carries as `result`.

    Args:
        loader: Any iterable of batches. It is iterated again whenever it ends.
        step: One training step on a batch.
        device: Where `step` runs. By default the current CUDA device if this process uses CUDA, else the CPU.
        to_device: Copies a batch to the device, which counts as loading. A copy inside `step` is model time.
        describe: Gives a batch's clip ids and each clip's seconds, for throughput, padding, and clips that ranks share.
        seconds: The time budget. A clear answer ends it sooner; slow steps and deep queues can overrun it.
        workers: How many batches the loader makes side by side. Read from a DataLoader, else found by experiment.
        prefetch: How many batches each of those workers queues (2 if only `workers` is given).
        progress: Called between blocks with the share of the budget that is used.
    """
    from audiobench.experiments.measure import measure_feed
    from audiobench.loader.feed import feed_of

    feed = feed_of(loader, whole_epoch=True).told(workers, prefetch, to_device, describe)
    return measure_feed(feed, step, seconds, device, progress or (lambda share: None))


def compare(
    loaders: Mapping[str, Iterable[Any]],
    step: Callable[[Any], object],
    *,
    device: str | torch.device | None = None,
    to_device: Callable[[Any], Any] | None = None,
    describe: Describe | None = None,
    seconds: float = 60.0,
) -> CompareResult:
    """Time `loaders` in brief turns under one `step`, and rank them against the first, with intervals.

    Nothing checks that they give the same clips or features. It really runs `step`, as `measure` does, and the workers
    of all the loaders live at once. Under a launcher every rank calls it, and gets the same result.

    Args:
        loaders: Two or more, by name. Each is iterated afresh for every round.
        step: One training step on a batch of any of them.
        device: As for `measure`.
        to_device: As for `measure`.
        describe: As for `measure`, but called on every batch, so it must be quick. With it the ratios are of audio a
            second; without it, of batches.
        seconds: The time budget for them all.
    """
    from audiobench.experiments.compare_own import compare_own

    return compare_own(loaders, step, seconds, device, to_device, describe)


def watch(loader: Iterable[T]) -> Watcher[T]:
    """`loader`, with a stopwatch on `next()`: the same batches, in the same order, and its `len()` and attributes.

    It reads only the host's clock, so it never synchronises a GPU, and cannot tell how much of a wait the GPU spent
    on queued work. `summary()` gives the figures so far, and `save(folder)` a report.
    """
    from audiobench.loader.feed import require_iterable
    from audiobench.timing.watching import Tally, Watcher

    require_iterable(loader)
    return Watcher(loader, Tally())


def build_loader(
    *overrides: str,
    rank: int | None = None,
    world_size: int | None = None,
    config_dir: str | os.PathLike[str] | None = None,
) -> Loader:
    """The loader that the command line would time, given the same overrides.

    Each iteration is one epoch of this rank's share. A batch has `ids`, `features` ([B, F, T], on the rank's device),
    `lengths` (valid frames, on the host), `seconds` and `texts`.

    `rank` and `world_size` default to the process group's when an iteration starts, so the loader may be built before
    the group is. With no group they are the launcher's, and a SetupWarning says so.
    """
    from audiobench.host.compatibility import require_loader_packages

    require_loader_packages()
    from audiobench.config.compose import compose
    from audiobench.config.settings import settings_from
    from audiobench.loader.building import following_loader

    return following_loader(
        settings_from(compose(overrides, Path(config_dir) if config_dir else None)), rank, world_size
    )


def check_placement(
    model: torch.nn.Module | None,
    batch: Any,
    device: str | torch.device | None = None,
    *,
    optimizer: torch.optim.Optimizer | None = None,
    loader: Any = None,
    on_host: Collection[str] = (),
) -> list[Placement]:
    """Raise PlacementError if anything is off this rank's device. Otherwise return what was checked.

    It waits for no other rank, so any of them may call it.

    Args:
        model: Its parameters, buffers and plain tensor attributes are checked.
        batch: Every tensor in it is checked, at any depth. Lengths and scalars may stay on the host.
        device: By default, the one that the local rank and the visible GPUs imply.
        optimizer: Its state is checked, which exists only after its first step.
        loader: A DALI pipeline, a DALI iterator, or a loader from `build_loader`.
        on_host: More tensors that belong on the host, named as the error names them.
    """
    from audiobench.checks.placement import inspect_placement, raise_on_fault

    rows = inspect_placement(model, batch, device, optimizer=optimizer, loader=loader, on_host=on_host)
    raise_on_fault(rows)
    return rows


def load_result(path: str | os.PathLike[str]) -> AnyResult:
    """Read a saved `result.json`, given the file or its folder."""
    from audiobench.report.results import open_result

    return open_result(path)


def suggest_num_workers(
    loader: DataLoader[Any] | None = None,
    step: Callable[[Any], object] | None = None,
    *,
    device: str | torch.device | None = None,
    to_device: Callable[[Any], Any] | None = None,
    seconds: float = 3.0,
) -> int:
    """The fewest workers, from 1 up, that keep `step` fed, or else that come within 3% of the fastest.

    With no `step`, the loader alone is to be fast. With no arguments it returns at once: this rank's cores less one,
    from 1 to 8. It really runs `step`. Under torchrun every rank calls it, and gets the same answer.

    Args:
        loader: A DataLoader, which is left as it is. The copies have its sampler, collate function and prefetch.
        step: One training step on a batch.
        device: As for `measure`.
        to_device: As for `measure`.
        seconds: For each of the trials, of which there are usually three to eight.
    """
    if loader is None and step is None:
        from audiobench.defaults import usual_workers
        from audiobench.distributed.budget import rank_budget

        return usual_workers(rank_budget().cores)
    from audiobench.experiments.suggest import OwnLoader

    return OwnLoader(loader, (lambda batch: None) if step is None else step, device, to_device, seconds).workers()


def suggest_batch_size(
    loader: DataLoader[Any] | None = None,
    step: Callable[[Any], object] | None = None,
    *,
    device: str | torch.device | None = None,
    to_device: Callable[[Any], Any] | None = None,
    seconds: float = 2.0,
) -> int:
    """The smallest batch on which `step` gets within 5% of its most clips a second, within 90% of the device's memory.

    Memory is probed on copies of the largest of the loader's first 512 clips. With no arguments it returns 16 at once.
    It really runs `step`, and survives its out-of-memory errors. **Batch size changes optimisation.**

    Args:
        loader: A DataLoader that has a `batch_size`, which is left as it is.
        step: One training step on a batch. Under torchrun, give the model before DDP wraps it: a rank that runs out
            of memory inside DDP leaves the others waiting.
        device: As for `measure`.
        to_device: As for `measure`.
        seconds: For each size.
    """
    if loader is None and step is None:
        return USUAL_BATCH_SIZE
    if step is None:
        raise InputError("suggest_batch_size needs the step as well as the loader: the model decides the size.")
    from audiobench.experiments.suggest import OwnLoader

    return OwnLoader(loader, step, device, to_device, seconds).batch_size()
