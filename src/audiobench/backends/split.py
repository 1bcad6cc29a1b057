"""Who reads which clips. One plan serves every backend, so all deliver the same clips to a rank.

An epoch is one list: shuffled files, or shuffled shards with each shard's clips in stored order. Ranks, and then
workers, take consecutive slices of it. A slice of shards is a few byte ranges, so nobody reads what it will not use.
"""

import math
import random
from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate, pairwise

from audiobench.config.settings import Uneven
from audiobench.corpus.catalog import Catalog, Clip
from audiobench.corpus.shards import runs
from audiobench.errors import InputError

SCATTER_CLIPS = 256
MAX_SCATTERED_RUNS = 512  # DALI keeps a file open for each


def epoch_order(catalog: Catalog, seed: int | None) -> list[Clip]:
    """All clips; in the catalog's order if `seed` is None."""
    groups = list(runs(catalog.clips)) if catalog.layout == "tarred" else [[clip] for clip in catalog.clips]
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
        edges = [0, *accumulate(map(len, runs(order)))]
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


def worker_parts(share: Sequence[Clip], workers: int, unit: int) -> list[Sequence[Clip]]:
    """Consecutive slices, each a multiple of `unit` clips but for the last. Spare workers get none."""
    units = math.ceil(len(share) / unit)
    cuts = [math.ceil(worker * units / workers) * unit for worker in range(workers + 1)]
    return [share[start:end] for start, end in pairwise(cuts)]


def scatter(share: Sequence[Clip], seed: int) -> list[Clip]:
    """An order in which a short measurement sees all parts of the corpus, even if it is sorted by length."""
    if share[0].member is None:
        return random.Random(seed).sample(share, len(share))
    pieces = [run[at : at + SCATTER_CLIPS] for run in runs(share) for at in range(0, len(run), SCATTER_CLIPS)]
    chosen = random.Random(seed).sample(pieces, min(len(pieces), MAX_SCATTERED_RUNS))
    return [clip for piece in chosen for clip in piece]


def _steps(cuts: list[int], batch_size: int) -> list[int]:
    return [math.ceil((end - start) / batch_size) for start, end in pairwise(cuts)]


def _nearest(ordered: list[int], value: int) -> int:
    at = bisect_left(ordered, value)
    return min(ordered[max(0, at - 1) : at + 1], key=lambda candidate: abs(candidate - value))
