"""Reads what a loader gives under a setting, so that two settings can be compared."""

import os
import random
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch.utils.data import get_worker_info

from audiobench.loader.order import length_of
from audiobench.script.sources import data_loader_in
from audiobench.script.turns.digests import digest_of, digests_of, row_digests
from audiobench.script.turns.messages import Contents, Digest, Digests, Inspect
from audiobench.script.turns.twins import sampler_name, with_setting

LATER_BATCHES = 4  # of the second epoch
MOST_LISTED_BATCHES = 4096  # of a sampler
LISTING_SECONDS = 2.0
SEARCHED_DEPTH = 4  # below a dataset, for generators of its own
SEARCHED_PARTS = 32  # of each object there
GLOBAL_GENERATORS = {"random": random, "numpy.random": np.random, "torch": torch.default_generator}
_GENERATOR_KINDS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)


@dataclass(frozen=True)
class _Sight:
    process: int
    batch: Digests
    clips: list[Digests]
    states: dict[str, Digest]  # of each generator, afterwards


@dataclass(frozen=True)
class _Witness:
    """Stands for `collate_fn`, and so sees each clip, and the generators of the process that made it."""

    collate: Callable[[Any], Any]
    dataset: Any
    gets_clips: bool  # otherwise the dataset makes whole batches

    def __call__(self, fetched: Any) -> _Sight:
        clips = list(map(digests_of, fetched)) if self.gets_clips else row_digests(fetched)
        batch = self.collate(fetched)
        worker = get_worker_info()
        owners = {"dataset": worker.dataset if worker else self.dataset, "collate_fn": self.collate}
        generators = GLOBAL_GENERATORS | {
            path: generator for name, owner in owners.items() for path, generator in _generators_in(owner, name)
        }
        states = {name: digest_of(_state_of(generator)) for name, generator in generators.items()}
        return _Sight(os.getpid(), digests_of(batch), clips, states)


class Inspector:
    """Gives every setting the same indices and the same random state, so that only the setting can differ."""

    def __init__(self, loader: Any, opener: Callable[[Any], Iterator[Any]]) -> None:
        self._loader = data_loader_in(loader)
        self._open = opener if self._loader is loader else iter
        self._sampler_name = sampler_name(loader)
        self._indices: list[Any] = []
        self._is_all_listed = False
        self._is_shuffled = False
        if self._sampler_name:
            self._list_indices(getattr(self._loader, self._sampler_name))

    def inspect(self, request: Inspect) -> Contents:
        """Read the starts of two epochs. A sampler's second has other indices, as far as it has any."""
        is_limited = request.setting.worker_init_fn and not request.setting.num_workers
        seed_all(self._loader, int(request.has_other_seed))
        indices = list(self._indices)
        most_batches = request.batches
        if len(indices) > 2 * LATER_BATCHES:
            most_batches = min(most_batches, len(indices) - LATER_BATCHES)
        loader = self._loader
        replaced: dict[str, Any] = {self._sampler_name: indices} if self._sampler_name else {}
        replaced["collate_fn"] = _Witness(loader.collate_fn, loader.dataset, loader.batch_sampler is not None)
        twin = with_setting(loader, replace(request.setting, pin_memory=False), **replaced)
        with threadpool_limits(1) if is_limited else nullcontext():
            first, has_ended = self._read(twin, most_batches, request.seconds)
            indices[:] = indices[len(first) :] or indices
            later, _ = self._read(twin, LATER_BATCHES, float("inf"))
        has_new_indices = self._sampler_name and len(first) < len(self._indices)
        return Contents(
            batches=[sight.batch for sight in first],
            clips=[clip for sight in first for clip in sight.clips],
            later_batches=[sight.batch for sight in later],
            later_clips=[clip for sight in later for clip in sight.clips] if has_new_indices else [],
            is_whole_epoch=has_ended and (self._is_all_listed or not self._sampler_name),
            is_shuffled=self._is_shuffled,
            dataset_length=length_of(loader.dataset),
            draws=_draws(first),
        )

    def _read(self, twin: Any, most_batches: int, seconds: float) -> tuple[list[_Sight], bool]:
        sights: list[_Sight] = []
        deadline_s = float("inf")
        least = 2 * max(1, twin.num_workers)  # so that each worker's generators are seen twice
        for sight in self._open(twin):
            if len(sights) == most_batches or (len(sights) >= least and time.perf_counter() > deadline_s):
                return sights, False
            deadline_s = min(deadline_s, time.perf_counter() + seconds)
            sights.append(sight)
        return sights, True

    def _list_indices(self, sampler: Any) -> None:
        deadline_s = time.perf_counter() + LISTING_SECONDS
        opening = list(islice(sampler, LATER_BATCHES))
        for indices in sampler:
            self._indices.append(list(indices) if isinstance(indices, list) else indices)
            if len(self._indices) >= MOST_LISTED_BATCHES or time.perf_counter() > deadline_s:
                break
        else:
            self._is_all_listed = True
        self._is_shuffled = digest_of(opening) != digest_of(self._indices[: len(opening)])


def seed_all(loader: Any, seed: int) -> None:
    """Seed the host's global generators, and a DataLoader's own."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if generator := getattr(loader, "generator", None):
        generator.manual_seed(seed)


def _draws(sights: list[_Sight]) -> dict[str, list[Digest]]:
    """A generator is in use if its state changes from one batch of a process to the next."""
    states = defaultdict[tuple[int, str], set[Digest]](set)
    for sight in sights:
        for name, state in sight.states.items():
            states[sight.process, name].add(state)
    in_use = {name for (_, name), seen in states.items() if len(seen) > 1}
    return {name: [sight.states.get(name) for sight in sights] for name in in_use}


def _generators_in(owner: Any, path: str, depth: int = SEARCHED_DEPTH) -> Iterator[tuple[str, Any]]:
    if isinstance(owner, _GENERATOR_KINDS) and not isinstance(owner, random.SystemRandom):
        yield path, owner
    elif depth and not isinstance(owner, type | type(os)):
        attributes = owner if isinstance(owner, dict) else getattr(owner, "__dict__", {})
        parts = enumerate(owner) if isinstance(owner, list | tuple) else attributes.items()
        for name, part in islice(parts, SEARCHED_PARTS):
            yield from _generators_in(part, f"{path}.{name}", depth - 1)


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()
