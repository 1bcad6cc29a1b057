"""Which clips make which batch. It is settled before anything is read, so an epoch's steps are known on every rank."""

import heapq
import random
from array import array
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, cycle, islice, pairwise

from audiobench.backends.job import Batching
from audiobench.backends.worker_plan import WorkerPlan
from audiobench.corpus.catalog import Clips
from audiobench.loader.splitting import even_parts, whole_shards


def plan_share(
    share: Clips, batching: Batching, workers: int, seed: int, *, keeps_shards: bool = False
) -> list[WorkerPlan]:
    """Plan a rank's batches, by worker. If it `keeps_shards` whole, each worker's last batch may be short.

    Ranks use one seed, so that at each step they draw from the same bucket, and none waits for longer clips.
    """
    if not share or not share[0].source.in_shard:
        return WorkerPlan(share, _batches(share, len(share) or 1, batching, seed)).dealt(workers)
    window = batching.window(share)
    ahead = window if batching.shuffle or batching.buckets > 1 else 0
    parts = (keeps_shards and whole_shards(share, workers)) or even_parts(share, workers, batching.unit)
    return [WorkerPlan(part, _batches(part, window, batching, seed + at), ahead) for at, part in enumerate(parts)]


def steps_of(plans: list[WorkerPlan]) -> int:
    return sum(len(plan.batches) for plan in plans)


def with_steps(plans: list[WorkerPlan], steps: int) -> list[WorkerPlan]:
    """Leave out the last batches; or halve the largest, and repeat clips only when none can be halved."""
    plans = [replace(plan, batches=list(plan.batches)) for plan in plans]
    while steps_of(plans) > steps:
        max(plans, key=lambda plan: len(plan.batches)).batches.pop()
    while missing := steps - steps_of(plans):
        divisible = (batch for plan in plans for batch in plan.batches if len(batch) > 1)
        if halved := set(map(id, heapq.nlargest(missing, divisible, key=len))):
            for plan in plans:
                plan.batches[:] = _with_halves(plan.batches, halved)
        else:
            busy = [at for at, plan in enumerate(plans) if plan.batches]
            for turn, at in enumerate(busy):
                clips = plans[at].clips
                batches = plans[at].batches
                again = [batch[0] for batch in islice(cycle(batches), len(range(turn, missing, len(busy))))]
                singles = [[len(clips) + number] for number in range(len(again))]
                more = clips.joined([clips, clips.take(again)])
                plans[at] = replace(plans[at], clips=more, batches=[*batches, *singles])
    return plans


def _with_halves(batches: list[Sequence[int]], halved: set[int]) -> Iterator[Sequence[int]]:
    for batch in batches:
        if id(batch) in halved:
            yield batch[::2]
            yield batch[1::2]
        else:
            yield batch


def _batches(clips: Clips, window: int, batching: Batching, seed: int) -> list[Sequence[int]]:
    rng = random.Random(seed)
    seconds = array("d", clips.seconds.tobytes())
    if batching.bins:
        return _binned(seconds, window, batching, seed)
    planned: list[Sequence[int]] = []
    carried: list[int] = []
    for start in range(0, len(clips), window):
        pool = [*carried, *range(start, min(start + window, len(clips)))]
        if batching.buckets > 1:
            pool.sort(key=seconds.__getitem__)
        # Each bucket holds whole batches, so that few batches have clips of two.
        sizes = [len(batch) for batch in _cut(pool, seconds, batching)]
        edges = pairwise(accumulate(map(sum, even_parts(sizes, batching.buckets, 1)), initial=0))
        buckets = [pool[first:end] for first, end in edges]
        if batching.shuffle:
            for bucket in buckets:
                rng.shuffle(bucket)
        batches = list(_cut([position for bucket in buckets for position in bucket], seconds, batching))
        carried = batches.pop() if batching.seconds or len(batches[-1]) < batching.size else []
        if batching.shuffle:
            random.Random(f"{seed}/{start}").shuffle(batches)  # not `rng`, whose state differs among ranks
        planned += [array("i", batch) for batch in batches]  # a forked worker would copy the pages of a list's numbers
    return [*planned, carried] if carried else planned


def _binned(seconds: Sequence[float], window: int, batching: Batching, seed: int) -> list[Sequence[int]]:
    """No batch has clips of two buckets. Each bucket's last batch waits for the next window to fill it."""
    rng = random.Random(seed)
    planned = list[Sequence[int]]()
    waiting = dict[int, list[int]]()
    for start in range(0, len(seconds), window):
        for position in range(start, min(start + window, len(seconds))):
            waiting.setdefault(bisect_left(batching.bins, seconds[position]), []).append(position)
        batches = []
        for number, bucket in sorted(waiting.items()):
            if batching.shuffle:
                rng.shuffle(bucket)
            *full, waiting[number] = _cut(bucket, seconds, batching)
            batches += full
        if batching.shuffle:
            random.Random(f"{seed}/{start}").shuffle(batches)
        planned += [array("i", batch) for batch in batches]
    return [*planned, *waiting.values()]


def _cut(order: list[int], seconds: Sequence[float], batching: Batching) -> Iterator[list[int]]:
    batch: list[int] = []
    longest = 0.0
    fitting = batching.fitting(0.0)
    for position in order:
        if seconds[position] > longest:
            longest = seconds[position]
            fitting = batching.fitting(seconds[position])
        if len(batch) >= fitting:
            yield batch
            batch = []
            longest = seconds[position]
            fitting = batching.fitting(seconds[position])
        batch.append(position)
    yield batch
