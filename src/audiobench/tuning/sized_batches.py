"""Batches of any size, from a sample of a user's DataLoader. A size is in clips, or for Lhotse in seconds."""

import copy
import math
from collections.abc import Iterator
from importlib import import_module
from itertools import chain, cycle, islice
from typing import Any, Protocol

from torch.utils.data import DataLoader

from audiobench.errors import InputError
from audiobench.loader.copies import copy_with, ignored_setting
from audiobench.timing import copies

SAMPLE_CLIPS = 512
TIMED_CLIPS = 64  # in at least two batches


class SizedBatches(Protocol):
    setting: str
    start: int

    def worst(self, size: int) -> Any:
        """Give the batch that takes the most memory."""

    def ordinary(self, size: int) -> Iterator[tuple[Any, float]]:
        """Give a few batches, each with its amount of work."""


def sized_batches(loader: "DataLoader[Any]") -> SizedBatches:
    holder: Any
    for holder in (loader, loader.dataset):  # Lhotse's IterableDatasetWrapper holds a sampler and a dataset too
        if getattr(getattr(holder, "sampler", None), "max_duration", None):
            return _Cuts(holder.sampler, holder.dataset)
    return _Clips(loader)


class _Uncollated(list[Any]):
    """As a collate function, it shows that it was used."""


class _Clips:
    setting = "batch_size"

    def __init__(self, loader: "DataLoader[Any]") -> None:
        # Accelerate moves the size into a batch sampler.
        if not (size := loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)):
            raise InputError(
                "This DataLoader has no batch_size to choose, nor a Lhotse sampler with a max_duration: its sampler or "
                "its dataset makes the batches."
            )
        self.start = size
        self._collate = loader.collate_fn

        def checked(batch: Any) -> Any:
            if not isinstance(batch, _Uncollated):
                raise ignored_setting(loader, "its collate_fn")
            return batch

        sampling = copy_with(loader, loader.num_workers, collate_fn=_Uncollated, pin_memory=False)
        self._clips = list(map(copies.keep, islice(chain.from_iterable(map(checked, sampling)), SAMPLE_CLIPS)))
        if not self._clips:
            raise InputError("The loader yields no batches.")
        # Collated, since a clip may be a list or a path until then.
        self._longest = max(self._clips, key=lambda clip: copies.size_bytes(self._batch_of([clip])))

    def worst(self, size: int) -> Any:
        return self._batch_of([self._longest] * size)

    def ordinary(self, size: int) -> Iterator[tuple[Any, float]]:
        endless = cycle(self._clips)
        return ((self._batch_of(list(islice(endless, size))), size) for _ in range(max(2, TIMED_CLIPS // size)))

    def _batch_of(self, clips: list[Any]) -> Any:
        return self._collate(list(map(copies.keep, clips)))


class _Cuts:
    """As in Lhotse, a batch's duration is its longest cut's, times its cuts."""

    setting = "max_duration"

    def __init__(self, sampler: Any, dataset: Any) -> None:
        self.start = math.ceil(sampler.max_duration)
        self._dataset = dataset
        try:
            own = copy.deepcopy(sampler)
        except TypeError:
            raise InputError("This Lhotse sampler is being iterated, and cannot be copied. Pass a new one.") from None
        batches = (batch for batch in own if not isinstance(batch, tuple))  # those of pairs of cuts
        self._cuts = list(islice(chain.from_iterable(batches), SAMPLE_CLIPS))
        if not self._cuts:
            raise InputError("The sampler yields no batches of single cuts.")
        self._longest = max(self._cuts, key=lambda cut: cut.duration)

    def worst(self, size: int) -> Any:
        return self._batch_of([self._longest] * max(1, math.floor(size / self._longest.duration)))

    def ordinary(self, size: int) -> Iterator[tuple[Any, float]]:
        batches = clips = 0
        cuts: list[Any] = []
        for cut in cycle(self._cuts):
            if cuts and (len(cuts) + 1) * max(member.duration for member in (cut, *cuts)) > size:
                yield self._batch_of(cuts), sum(cut.duration for cut in cuts)
                batches += 1
                clips += len(cuts)
                cuts = []
                if batches >= 2 and clips >= TIMED_CLIPS:
                    return
            cuts.append(cut)

    def _batch_of(self, cuts: list[Any]) -> Any:
        named = [cut.with_id(f"{cut.id}-{number}") for number, cut in enumerate(cuts)]
        return self._dataset[import_module("lhotse").CutSet.from_cuts(named)]
