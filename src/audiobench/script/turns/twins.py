"""Copies of a script's loader, with other settings. The loader itself is left as it is."""

import copy
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from threadpoolctl import threadpool_limits
from torch.utils.data import DataLoader, IterableDataset

from audiobench.result.races import LoaderSetting
from audiobench.script.sources import data_loader_in
from audiobench.script.turns.messages import LoaderTraits

STUCK_SECONDS = 300  # after which workers that the script did not ask for are taken to hang, as a fork can make them
# Of webdataset, and then of datasets.
_SPLITTERS = {"split_by_worker", "ResampledShards", "ResampledShardList"}
_PLAIN_STAGES = {
    "SimpleShardList", "single_node_only", "split_by_node", "shuffle", "detshuffle", "StreamingOpen", "FileCache",
    "url_opener", "tar_file_expander", "group_by_keys", "tarfile_samples", "check_empty", "decode", "map", "map_dict",
    "map_tuple", "rename", "select", "to_tuple", "batched",
}  # fmt: skip
_COUNTING_STAGES = re.compile("Take|Skip|Step|MultiSources")


def setting_of(loader: Any) -> LoaderSetting | None:
    """Read a loader's setting, if it is a DataLoader or starts with one."""
    inner = data_loader_in(loader)
    if not isinstance(inner, DataLoader):
        return None
    return LoaderSetting(inner.num_workers, inner.prefetch_factor or 2, inner.persistent_workers, inner.pin_memory)


def with_setting(loader: Any, setting: LoaderSetting, **replaced: Any) -> Any:
    """Copy a loader. Any other attributes of its DataLoader may be `replaced` too."""
    inner = data_loader_in(loader)
    has_workers = setting.num_workers > 0
    attributes: dict[str, Any] = {
        "num_workers": setting.num_workers,
        "prefetch_factor": setting.prefetch_factor if has_workers else None,
        "persistent_workers": setting.persistent_workers and has_workers,
        "pin_memory": setting.pin_memory,
        "_iterator": None,
    }
    if setting.worker_init_fn:
        attributes["worker_init_fn"] = partial(_use_one_thread, inner.worker_init_fn)
    if has_workers and setting != setting_of(loader):
        attributes["timeout"] = inner.timeout or STUCK_SECONDS
    twin = copy.copy(inner)
    vars(twin).update(attributes | replaced)  # directly, since a DataLoader refuses changes
    if inner is loader:
        return twin
    pipeline = copy.copy(loader)
    pipeline.pipeline = [twin, *loader.pipeline[1:]]
    return pipeline


def _use_one_thread(own_init: Callable[[int], None] | None, worker: int) -> None:
    if own_init:
        own_init(worker)
    threadpool_limits(1)


def sampler_name(loader: Any) -> str | None:
    """Name the attribute that gives a DataLoader's indices, a batch at a time. A stream has none."""
    inner = data_loader_in(loader)
    if isinstance(inner.dataset, IterableDataset):
        return None
    return "sampler" if inner.batch_sampler is None else "batch_sampler"


class Onward:
    """A sampler's indices, which each loader takes up where the last one stopped, so that none finds them cached."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler
        self._indices: Iterator[Any] = iter(())

    def __iter__(self) -> "Onward":
        return self

    def __next__(self) -> Any:
        try:
            return next(self._indices)
        except StopIteration:
            self._indices = iter(self._sampler)
            return next(self._indices)


def traits_of(loader: Any) -> LoaderTraits:
    """Look at a DataLoader."""
    has_worker_options = loader.persistent_workers or loader.multiprocessing_context or loader.timeout
    return LoaderTraits(
        is_stream=sampler_name(loader) is None,
        is_split_by_library=_is_split_by_library(loader.dataset) and not loader.drop_last,  # which each worker does
        sets_epoch=hasattr(loader.dataset, "set_epoch"),
        needs_workers=bool(has_worker_options or loader.prefetch_factor not in (None, 2)),
    )


def _is_split_by_library(dataset: Any) -> bool:
    """A stage that counts clips, or drops a short batch, would do so in each worker by itself."""
    if type(dataset).__module__ == "datasets.iterable_dataset":
        return _keeps_each_row(dataset._ex_iterable)
    stages = getattr(dataset, "pipeline", ())
    names = {getattr(getattr(stage, "f", stage), "__name__", type(stage).__name__).lstrip("_") for stage in stages}
    drops_batches = any(getattr(stage, "kw", {}).get("partial") is False for stage in stages)
    is_cut_short = drops_batches or getattr(dataset, "nsamples", -1) > 0
    return not is_cut_short and names <= _SPLITTERS | _PLAIN_STAGES and not names.isdisjoint(_SPLITTERS)


def _keeps_each_row(stage: Any) -> bool:
    if _COUNTING_STAGES.search(type(stage).__name__) or getattr(stage, "drop_last_batch", False):
        return False
    return not hasattr(stage, "ex_iterable") or _keeps_each_row(stage.ex_iterable)


def gpu_bytes(gpu: Any) -> tuple[int, int] | None:
    """Read the memory that this process holds on its GPU, and what is free there."""
    return (torch.cuda.max_memory_reserved(gpu), torch.cuda.mem_get_info(gpu)[0]) if gpu else None
