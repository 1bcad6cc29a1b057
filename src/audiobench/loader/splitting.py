"""Who reads which clips. One plan serves every backend, so all deliver the same clips to a rank.

An epoch is one list: shuffled files, or shuffled shards with each shard's clips in stored order. Ranks, and then
workers, take consecutive slices of it. A slice of shards is a few byte ranges, so nobody reads what it will not use.
"""

import math
import random
from bisect import bisect_left
from itertools import accumulate, pairwise
from typing import TypeVar

import numpy as np

from audiobench.backends.job import Batching
from audiobench.config.settings import Uneven
from audiobench.corpus.catalog import Catalog, Clips
from audiobench.corpus.storage.cells import Cell
from audiobench.errors import InputError

T = TypeVar("T", Clips, list[int])

SCATTER_CLIPS = 256
MAX_SCATTERED_CLIPS = 2**17


def epoch_order(catalog: Catalog, seed: int | None) -> Clips:
    """Give all clips; in the catalog's order if `seed` is None."""
    clips = catalog.clips
    if seed is None:
        return clips
    if catalog.layout == "local":
        return clips.take(np.random.default_rng(seed).permutation(len(clips)))
    return clips.joined(random.Random(seed).sample(list(clips.by_shard()), catalog.shards))


def rank_shares(order: Clips, world_size: int, batch_size: int, uneven: Uneven) -> list[Clips]:
    """Give each rank's clips. Under `pad` and `drop` they make the same number of batches."""
    even = [rank * len(order) // world_size for rank in range(world_size + 1)]
    pick = min if uneven == "drop" else max
    steps = pick(_steps(even, batch_size))
    if steps == 0:
        raise InputError(f"loader.uneven=drop leaves nothing: there are {len(order)} clips for {world_size} ranks.")
    if order[0].source.in_shard:
        # Whole shards are preferred where they cost nothing: no repeat, no drop and no extra step.
        edges = [0, *accumulate(map(len, order.by_shard()))]
        by_shard = [_nearest(edges, cut) for cut in even]
        if set(_steps(by_shard, batch_size)) == {steps}:
            return [order[start:end] for start, end in pairwise(by_shard)]
    shares = [order[start:end] for start, end in pairwise(even)]
    if uneven == "drop":
        return [share[: steps * batch_size] for share in shares]
    if uneven == "pad":  # even slices differ by one clip at most, so one repeat makes up the missing batch
        for rank, share in enumerate(shares):
            if math.ceil(len(share) / batch_size) < steps:
                shares[rank] = order.joined([share, order.take([even[rank + 1] % len(order)])])
    return shares


def shares_by_seconds(order: Clips, world_size: int, batching: Batching, uneven: Uneven) -> list[Clips]:
    """Give each rank's clips, for about equally many batches. Under `pad` and `drop` no rank is left with none."""
    lengths, of_clip = np.unique(order.seconds.round(2), return_inverse=True)
    ends = np.cumsum(1 / np.array([batching.fitting(max(seconds, 1e-3)) for seconds in lengths.tolist()])[of_clip])
    cuts = np.searchsorted(ends, ends[-1] * np.arange(1, world_size) / world_size, "right").tolist()
    shares = [order[start:end] for start, end in pairwise([0, *cuts, len(order)])]
    if all(shares) or uneven == "exact":
        return shares
    return rank_shares(order, world_size, len(order), uneven)  # too few clips to go by their length


def whole_shards(clips: Clips, parts: int) -> list[Clips] | None:
    """Make consecutive slices that cut no shard; None if one would be empty, or over twice its due."""
    edges = [0, *accumulate(map(len, clips.by_shard()))]
    cuts = [_nearest(edges, part * len(clips) / parts) for part in range(parts + 1)]
    sizes = [end - start for start, end in pairwise(cuts)]
    is_even = min(sizes) > 0 and max(sizes) * parts <= 2 * len(clips)
    return [clips[start:end] for start, end in pairwise(cuts)] if is_even else None


def even_parts(items: T, parts: int, unit: int) -> list[T]:
    """Give consecutive slices, each a multiple of `unit` items but for the last. Spare parts are empty."""
    units = math.ceil(len(items) / unit)
    cuts = [math.ceil(part * units / parts) * unit for part in range(parts + 1)]
    return [items[start:end] for start, end in pairwise(cuts)]


def scatter(share: Clips, seed: int, unit: int) -> Clips:
    """Give an order in which a short measurement sees all parts of the corpus, even if it is sorted by length."""
    # Neighbours stay together, as in an unshuffled batch.
    size = SCATTER_CLIPS if share[0].source.in_shard else max(unit, 16)
    if isinstance(share[0].source, Cell):  # a part of a row group costs all that lies before it
        size = max(map(len, share.by_shard()))
    starts = [(tar, at) for tar in share.by_shard() for at in range(0, len(tar), size)]
    chosen = random.Random(seed).sample(starts, min(len(starts), MAX_SCATTERED_CLIPS // size + 1))
    return share.joined(tar[at : at + size] for tar, at in chosen)


def _steps(cuts: list[int], batch_size: int) -> list[int]:
    return [math.ceil((end - start) / batch_size) for start, end in pairwise(cuts)]


def _nearest(ordered: list[int], value: float) -> int:
    at = bisect_left(ordered, value)
    return min(ordered[max(0, at - 1) : at + 1], key=lambda candidate: abs(candidate - value))
