"""Which clips make which batch. It is settled before anything is read, so an epoch's steps are known on every rank."""

import heapq
import math
import random
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, cycle, islice, pairwise

import numpy as np

from audiobench.backends.split import even_parts
from audiobench.corpus.catalog import Clip, Clips

MIN_WINDOW_CLIPS = 256


@dataclass(frozen=True)
class Batching:
    size: int
    shuffle: bool
    seconds: float | None = None  # the most padded audio in a batch; it takes the place of `size`
    buckets: int = 1

    @property
    def unit(self) -> int:
        """A slice of this many clips, or a multiple, leaves no short batch."""
        return 1 if self.seconds else self.size

    def window(self, clips: Clips) -> int:
        """Shards are read in order, and this many encoded clips at a time are held to be shuffled and bucketed."""
        typical = self.seconds / max(0.01, float(clips.seconds.mean())) if self.seconds else self.size
        return math.ceil(max(MIN_WINDOW_CLIPS, self.buckets * typical) / self.unit) * self.unit


@dataclass(frozen=True)
class Strand:
    """The work of one worker."""

    clips: Clips  # shards are read in this order
    batches: list[Sequence[int]]  # as positions in `clips`; of a fixed size, only the last can be short
    window: int = 0  # how far reading a shard must run ahead of the batches

    @classmethod
    def of(cls, batches: Sequence[Sequence[Clip]]) -> "Strand":
        edges = pairwise(accumulate(map(len, batches), initial=0))
        return cls(Clips.of(clip for batch in batches for clip in batch), [range(*edge) for edge in edges])

    def clips_of(self, batch: Sequence[int]) -> list[Clip]:
        return [self.clips[position] for position in batch]

    def part(self, batches: Sequence[Sequence[int]]) -> "Strand":
        """Only these batches, and only their clips."""
        kept = np.unique([position for batch in batches for position in batch])
        return Strand(self.clips.take(kept), [np.searchsorted(kept, batch).tolist() for batch in batches], self.window)

    def dealt(self, workers: int) -> list["Strand"]:
        """For loose files, which any worker can read: taking turns, they keep the order of the batches."""
        return [replace(self, batches=self.batches[worker::workers]) for worker in range(workers)]


def plan_share(share: Clips, batching: Batching, workers: int, seed: int) -> list[Strand]:
    """Ranks use one seed, so that at each step they draw from the same bucket, and none waits for longer clips."""
    if not share or share[0].member is None:
        return Strand(share, _batches(share, len(share) or 1, batching, seed)).dealt(workers)
    window = batching.window(share)
    ahead = window if batching.shuffle or batching.buckets > 1 else 0
    parts = even_parts(share, workers, batching.unit)
    return [Strand(part, _batches(part, window, batching, seed + at), ahead) for at, part in enumerate(parts)]


def steps_of(strands: list[Strand]) -> int:
    return sum(len(strand.batches) for strand in strands)


def with_steps(strands: list[Strand], steps: int) -> list[Strand]:
    """Leave out the last batches; or halve the largest, and repeat clips only when none can be halved."""
    strands = [replace(strand, batches=list(strand.batches)) for strand in strands]
    while steps_of(strands) > steps:
        max(strands, key=lambda strand: len(strand.batches)).batches.pop()
    while missing := steps - steps_of(strands):
        divisible = (batch for strand in strands for batch in strand.batches if len(batch) > 1)
        if halved := set(map(id, heapq.nlargest(missing, divisible, key=len))):
            for strand in strands:
                pairs = ((batch[::2], batch[1::2]) if id(batch) in halved else (batch,) for batch in strand.batches)
                strand.batches[:] = [part for pair in pairs for part in pair]
        else:
            busy = [at for at, strand in enumerate(strands) if strand.batches]
            for turn, at in enumerate(busy):
                clips, batches = strands[at].clips, strands[at].batches
                again = [batch[0] for batch in islice(cycle(batches), len(range(turn, missing, len(busy))))]
                singles = [[len(clips) + number] for number in range(len(again))]
                strands[at] = replace(
                    strands[at], clips=clips.joined([clips, clips.take(again)]), batches=[*batches, *singles]
                )
    return strands


def _batches(clips: Clips, window: int, batching: Batching, seed: int) -> list[Sequence[int]]:
    rng, seconds = random.Random(seed), array("d", clips.seconds.tobytes())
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
        for bucket in buckets if batching.shuffle else ():
            rng.shuffle(bucket)
        batches = list(_cut([position for bucket in buckets for position in bucket], seconds, batching))
        carried = batches.pop() if batching.seconds or len(batches[-1]) < batching.size else []
        if batching.shuffle:
            random.Random(f"{seed}/{start}").shuffle(batches)  # not `rng`, whose state differs among ranks
        planned += [array("i", batch) for batch in batches]  # a forked worker would copy the pages of a list's numbers
    return [*planned, carried] if carried else planned


def _cut(order: list[int], seconds: Sequence[float], batching: Batching) -> Iterator[list[int]]:
    batch: list[int] = []
    longest = 0.0
    for position in order:
        longest = max(longest, seconds[position])
        is_full = longest * (len(batch) + 1) > batching.seconds if batching.seconds else len(batch) == batching.size
        if batch and is_full:
            yield batch
            batch, longest = [], seconds[position]
        batch.append(position)
    yield batch
