"""Copies of a user's DataLoader with other settings, and proof that those took hold."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from audiobench.errors import InputError
from audiobench.loader.feed import ToDevice, chained


def unwrapped(loader: Any, to_device: ToDevice) -> tuple["DataLoader[Any]", ToDevice]:
    """Find the DataLoader that does the loading.

    Accelerate's only forwards to one, and moves its batches to the device.
    """
    if not isinstance(loader, DataLoader):
        raise InputError(f"The loader must be a torch DataLoader, and {type(loader).__name__} is not.")
    if (inner := vars(loader).get("base_dataloader")) is None:
        return loader, to_device
    state = vars(loader).get("state")  # only a dispatcher has one
    if state and state.num_processes > 1:
        raise InputError(
            "Accelerate has rank 0 load this stream for all ranks, which a copy cannot do. Set dispatch_batches=False."
        )
    if (device := state.device if state else vars(loader).get("device")) is None:
        return inner, to_device
    send = partial(import_module("accelerate.utils").send_to_device, device=device)
    return inner, chained(send, to_device)


def copy_with(loader: "DataLoader[Any]", workers: int, **changes: Any) -> "DataLoader[Any]":
    """Make a copy with samplers and generators of its own. They are set directly, as a DataLoader refuses changes."""
    twin = copy.copy(loader)
    dataset = copy.copy(loader.dataset)
    own = {name: getattr(loader, name) for name in ("sampler", "batch_sampler", "generator")}
    try:
        own = copy.deepcopy(own, {id(loader.dataset): dataset})
    except (TypeError, RuntimeError):  # it holds a handle of some kind
        own = {name: copy.copy(value) for name, value in own.items() if name != "generator"} | {"generator": None}
    if not isinstance(dataset, IterableDataset):  # so that no epoch is too short for many workers
        name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        own[name] = _Endless(own[name])
    vars(twin).update(
        own,
        dataset=dataset,
        num_workers=workers,
        prefetch_factor=(loader.prefetch_factor or 2) if workers else None,
        timeout=loader.timeout if workers else 0,
        persistent_workers=False,
        _iterator=None,
        **changes,
    )
    return twin


@contextmanager
def copy_with_roll_call(
    loader: "DataLoader[Any]", workers: int
) -> Iterator[tuple["DataLoader[Any]", Callable[[], int]]]:
    """Make a copy, and a function that tells how many different workers have started for it."""
    with TemporaryDirectory(prefix="audiobench-") as folder:
        twin = copy_with(loader, workers, worker_init_fn=partial(_sign_in, Path(folder), loader.worker_init_fn))
        yield twin, lambda: len(list(Path(folder).iterdir()))


def ignored_setting(loader: object, setting: str) -> InputError:
    return InputError(
        f"A copy of this {type(loader).__name__} ignores {setting}, so no trial would mean anything. It most likely "
        "wraps another loader: pass that one."
    )


def _sign_in(folder: Path, own: Callable[[int], None] | None, worker: int) -> None:
    (folder / str(worker)).touch()
    if own:
        own(worker)


class _Endless:
    def __init__(self, sampler: Iterable[Any]) -> None:
        self._sampler = sampler

    def __iter__(self) -> Iterator[Any]:
        while True:
            indices = iter(self._sampler)
            if (first := next(indices, None)) is None:
                return
            yield first
            yield from indices
