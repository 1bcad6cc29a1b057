"""Several loaders under one step, in turns so brief that a machine's drift cancels. Only the end to end is timed."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from statistics import fmean
from typing import Any

from audiobench.ranks.team import Team
from audiobench.result.timings import Timings
from audiobench.timing.clock import Clock
from audiobench.timing.experiment import Experiment
from audiobench.timing.feed import Feed
from audiobench.timing.plan import BLOCKS_PER_BUDGET, plan_block
from audiobench.timing.rig import Rig

MAX_SAMPLE_BATCHES, CLOSE_SHARE = 24, 0.02


@dataclass(frozen=True)
class Turn:
    step_ms: float  # end to end, on the slowest rank
    audio_seconds: float  # in the mean batch that was loaded meanwhile; 0 if it is not known


@contextmanager
def in_turns(
    feeds: Sequence[Feed],
    earlier: Sequence[Timings],
    step: Callable[[Any], object],
    turn_seconds: float,
    find_clock: Callable[[], Clock],
    team: Team,
) -> Iterator[tuple[list[Callable[[], Turn]], float]]:
    """For each feed, which must be endless, a function that gives it a turn; and the seconds of a turn, in all.

    `earlier` has a measurement of each feed.
    """
    budget_ms = 1e3 * turn_seconds * BLOCKS_PER_BUDGET
    with ExitStack() as stack:
        rigs, paces = [Rig(feed, step, find_clock(), team) for feed in feeds], []
        for rig, feed, timings in zip(rigs, feeds, earlier, strict=True):
            stack.callback(rig.stream.close)
            paces.append(Experiment(rig, feed, budget_ms, find_clock, team, timings).common_pace(restarts=True))
        batch = _usual_batch(rigs[0], earlier)

        def turn(at: int, numbers: Iterator[int]) -> Turn:
            plan = plan_block(paces[at], budget_ms, next(numbers))
            rigs[at].series(plan.drain_pulls, 0, load=True)
            together = rigs[at].series(plan.settle_steps, plan.together_steps, load=True, batches=[batch])
            rigs[at].await_idle_loader(plan.refill_ms)
            timed = slice(together.timed_from, None)
            everyone = team.gather((fmean(together.period_ms[timed]), fmean(together.audio_seconds[timed] or [0.0])))
            return Turn(max(ms for ms, _ in everyone), fmean(audio for _, audio in everyone))

        plans = [plan_block(pace, budget_ms, None) for pace in paces]
        rigs[0].series(plans[0].warm_steps, 0, load=False, batches=[batch])
        rigs[0].await_idle_loader(max(plan.refill_ms for plan in plans))
        turn_ms = fmean(
            replace(plan, replayed=0, warm_steps=0, model_steps=0, loader_pulls=0).duration_ms(pace)
            for plan, pace in zip(plans, paces, strict=True)
        )
        yield [partial(turn, at, count()) for at in range(len(feeds))], turn_ms / 1e3


def _usual_batch(rig: Rig, earlier: Sequence[Timings]) -> Any:
    """One of the mean padded length. A loader that keeps the step fed goes at this batch's pace, and one that starves
    it at the pace of all its batches, so any other length would skew their ratio in every turn alike."""
    blocks = [block for timings in earlier for rank in timings.ranks for block in rank.blocks]
    usual = fmean(
        [one for block in blocks for one in block.loader.padded_seconds + block.together.padded_seconds] or [0]
    )
    best, least_gap = None, math.inf
    for _ in range(MAX_SAMPLE_BATCHES):
        batch, record = rig.take(rig.stream.pull())
        if (gap := abs((record.padded_seconds or usual) - usual)) < least_gap:
            best, least_gap = batch, gap
        if least_gap <= CLOSE_SHARE * usual:
            break
    return best
