"""Who reads which clips. One plan serves every backend, so all deliver the same clips to a rank.

An epoch is one list: shuffled files, or shuffled shards with each shard's clips in stored order. Ranks, and then
workers, take consecutive slices of it. A slice of shards is a few byte ranges, so nobody reads what it will not use.
"""

import math
import random
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import TypeVar

from audiobench.config.settings import Uneven
from audiobench.corpus.catalog import Catalog, Clip
from audiobench.corpus.shards import by_tar
from audiobench.errors import InputError

T = TypeVar("T")

SCATTER_CLIPS = 256
MAX_SCATTERED_RUNS = 512  # DALI takes an index file for each


def epoch_order(catalog: Catalog, seed: int | None) -> list[Clip]:
    """All clips; in the catalog's order if `seed` is None."""
    groups = list(by_tar(catalog.clips)) if catalog.layout == "tarred" else [[clip] for clip in catalog.clips]
    if seed is not None:
        random.Random(seed).shuffle(groups)
    return [clip for group in groups for clip in group]


def rank_shares(order: list[Clip], world_size: int, batch_size: int, uneven: Uneven) -> list[list[Clip]]:
    """Each rank's clips. Under `pad` and `drop` they make the same number of batches."""
    even = [rank * len(order) // world_size for rank in range(world_size + 1)]
    steps = (min if uneven == "drop" else max)(_steps(even, batch_size))
    if steps == 0:
        raise InputError(f"loader.uneven=drop leaves nothing: there are {len(order)} clips for {world_size} ranks.")
    if order[0].member:
        # Whole shards are preferred where they cost nothing: no repeat, no drop and no extra step.
        edges = [0, *accumulate(map(len, by_tar(order)))]
        by_shard = [_nearest(edges, cut) for cut in even]
        if set(_steps(by_shard, batch_size)) == {steps}:
            return [order[start:end] for start, end in pairwise(by_shard)]
    shares = [order[start:end] for start, end in pairwise(even)]
    if uneven == "drop":
        return [share[: steps * batch_size] for share in shares]
    if uneven == "pad":  # even slices differ by one clip at most, so one repeat makes up the missing batch
        for rank, share in enumerate(shares):
            if math.ceil(len(share) / batch_size) < steps:
                share.append(order[even[rank + 1] % len(order)])
    return shares


def shares_by_seconds(order: list[Clip], world_size: int, batch_seconds: float, uneven: Uneven) -> list[list[Clip]]:
    """Each rank's clips, for about equally many batches. Under `pad` and `drop` no rank is left with none."""
    ends = list(accumulate(1 / max(1, batch_seconds // max(clip.seconds, 1e-3)) for clip in order))
    cuts = [bisect_right(ends, ends[-1] * rank / world_size) for rank in range(1, world_size)]
    shares = [order[start:end] for start, end in pairwise([0, *cuts, len(order)])]
    if all(shares) or uneven == "exact":
        return shares
    return rank_shares(order, world_size, len(order), uneven)  # too few clips to go by their length


def even_parts(items: Sequence[T], parts: int, unit: int) -> list[Sequence[T]]:
    """Consecutive slices, each a multiple of `unit` items but for the last. Spare parts are empty."""
    units = math.ceil(len(items) / unit)
    cuts = [math.ceil(part * units / parts) * unit for part in range(parts + 1)]
    return [items[start:end] for start, end in pairwise(cuts)]


def scatter(share: Sequence[Clip], seed: int) -> list[Clip]:
    """An order in which a short measurement sees all parts of the shards, even if they are sorted by length."""
    pieces = [tar[at : at + SCATTER_CLIPS] for tar in by_tar(share) for at in range(0, len(tar), SCATTER_CLIPS)]
    chosen = random.Random(seed).sample(pieces, min(len(pieces), MAX_SCATTERED_RUNS))
    return [clip for piece in chosen for clip in piece]


def _steps(cuts: list[int], batch_size: int) -> list[int]:
    return [math.ceil((end - start) / batch_size) for start, end in pairwise(cuts)]


def _nearest(ordered: list[int], value: int) -> int:
    at = bisect_left(ordered, value)
    return min(ordered[max(0, at - 1) : at + 1], key=lambda candidate: abs(candidate - value))
