"""The batches that one worker is to make, and the reading of their clips."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import numpy as np

from audiobench.corpus import audio
from audiobench.corpus.catalog import Clip, Clips

Encoded = tuple[Clip, bytes | None]  # a clip, with what `audio.read` gives for it


@dataclass(frozen=True)
class WorkerPlan:
    """The work of one worker."""

    clips: Clips  # shards are read in this order
    batches: list[Sequence[int]]  # as positions in `clips`; of a fixed size, only the last can be short
    window: int = 0  # how far reading a shard must run ahead of the batches
    resumed: tuple[int, int] | None = None  # the worker that it was planned for, and the batches that it has made

    @classmethod
    def of(cls, batches: Sequence[Sequence[Clip]]) -> "WorkerPlan":
        edges = pairwise(accumulate(map(len, batches), initial=0))
        return cls(Clips.of(clip for batch in batches for clip in batch), [range(*edge) for edge in edges])

    def clips_of(self, batch: Sequence[int]) -> list[Clip]:
        return [self.clips[position] for position in batch]

    def part(self, batches: Sequence[Sequence[int]]) -> "WorkerPlan":
        """List only these batches, and only their clips."""
        kept = np.unique([position for batch in batches for position in batch])
        renumbered: list[Sequence[int]] = [np.searchsorted(kept, batch).tolist() for batch in batches]
        return WorkerPlan(self.clips.take(kept), renumbered, self.window)

    def dealt(self, workers: int) -> list["WorkerPlan"]:
        """Deal loose files out to workers, which take turns and so keep the order of the batches."""
        return [replace(self, batches=self.batches[worker::workers]) for worker in range(workers)]

    @staticmethod
    def after(plans: Sequence["WorkerPlan"], delivered: int) -> list["WorkerPlan"]:
        """Give what is left once workers, taking turns, have made this many batches.

        The next to make one comes first.
        """
        rounds = range(max(len(plan.batches) for plan in plans))
        turns = [worker for at in rounds for worker, plan in enumerate(plans) if at < len(plan.batches)]
        made = Counter(turns[:delivered])
        rest = [replace(plan.part(plan.batches[made[at] :]), resumed=(at, made[at])) for at, plan in enumerate(plans)]
        first = turns[delivered] if delivered < len(turns) else 0
        return rest[first:] + rest[:first]

    def read(self, *, endless: bool) -> Iterator[list[Encoded]]:
        """Give the encoded clips of each batch: once, or round and round."""
        if not self.batches:
            return
        numbers = itertools.count() if endless else [0]
        planned = ((lap, batch) for lap in numbers for batch in self.batches)
        if not self.clips[0].source.in_shard:
            for _, batch in planned:
                yield [(clip, audio.read(clip)) for clip in self.clips_of(batch)]
            return
        laps = itertools.repeat(self.clips) if endless else [self.clips]
        stream = (encoded for clips in laps for encoded in audio.read_many(clips, streamed=True))
        held: dict[int, Encoded] = {}
        read = 0
        for lap, batch in planned:
            wanted = [lap * len(self.clips) + position for position in batch]
            # Keeping a window in hand spreads the reading evenly, where it would otherwise come all at once.
            while (read <= max(wanted) or len(held) < self.window + len(batch)) and (item := next(stream, None)):
                held[read] = item
                read += 1
            yield [held.pop(position) for position in wanted]
