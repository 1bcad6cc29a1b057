"""What is left of a plan once a clip has turned out to be bad."""

from collections import Counter
from collections.abc import Collection
from itertools import zip_longest

import numpy as np

from audiobench.backends.job import Batching
from audiobench.backends.worker_plan import WorkerPlan
from audiobench.corpus.catalog import Clip
from audiobench.errors import InputError
from audiobench.loader.batching import plan_share, with_steps


def plan_rest(
    planned: list[WorkerPlan],
    batching: Batching,
    bad: Collection[Clip],
    delivered: Counter[str],
    steps: int | None,
    endless: bool,
) -> list[WorkerPlan]:
    """Plan the clips that are neither bad nor delivered. Given `steps`, repeat some to keep up with the other ranks."""
    unclaimed = delivered.copy()

    def is_due(clip: Clip) -> bool:
        if clip.without_text() in bad:
            return False
        unclaimed[clip.id] -= 1
        return unclaimed[clip.id] < 0

    # In the order that they came, so that of two clips with one id, the right one counts as delivered.
    due: list[list[list[int]]] = [[] for _ in planned]
    for turn in zip_longest(*(plan.batches for plan in planned), fillvalue=()):
        for plan, batch, kept in zip(planned, turn, due, strict=True):
            kept.append([at for at in batch if is_due(plan.clips[at])])
    rest = [plan.part(list(filter(None, kept))) for plan, kept in zip(planned, due, strict=True)]
    clips = planned[0].clips.joined(plan.clips for plan in rest)
    if not clips and (steps or endless):
        everything = planned[0].clips.joined(plan.clips for plan in planned)
        if (sound := next((at for at, clip in enumerate(everything) if clip.without_text() not in bad), None)) is None:
            raise InputError("None of this rank's clips can be read. Run audiobench check to list the bad ones.")
        clips = everything[sound : sound + 1]
        rest[0] = WorkerPlan(clips, [[0]])
    if batching.seconds:
        return rest if steps is None else with_steps(rest, steps)
    # DALI's own readers need every batch but the last to be full, so these are planned afresh.
    fewest = (steps - 1) * batching.size + 1 if steps else 0
    count = len(clips) + -len(clips) % batching.size if endless else max(len(clips), fewest)
    return plan_share(clips.take(np.arange(count) % max(1, len(clips))), batching, len(planned), seed=len(bad))
