"""What a measurement does next. Each decision is a pure function of what has been seen."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from audiobench.analysis.analysis import Analysis
from audiobench.analysis.memory import may_be_growing
from audiobench.analysis.shapes import may_hide_a_stall
from audiobench.analysis.stall import LOOK_ALPHAS, MIN_BLOCKS, STALL_LIMIT
from audiobench.debug import log

Move = Literal["block", "look", "step alone", "settle", "stop"]

LAST_LOOK = len(LOOK_ALPHAS) - 1
# Shares of the budget:
LOOKS = (0.12, 0.35, 0.63)  # the last ends the training, which leaves the rest to the loader alone
BLOCK_SHARE = 0.02
SETTLING_SHARE = 0.04  # the most that is given to emptying the queue that filled during the first steps
ALONE_SHARE = 0.12  # the most that one timing of the step alone may take
SECOND_EPOCH_END = 1.25  # by when a second epoch that began within the budget has been seen for long enough

CLEAR_WIDTH = 0.06  # an early look ends the training only if the interval is this narrow, or far above the mark
CLEAR_ROW_MARGIN = 0.02  # of the time, for each row of a script's account
CLEARLY_FED = 0.8 * STALL_LIMIT
CLEARLY_STARVED = 2 * STALL_LIMIT  # one slow step that is still to come could undo a smaller stall
MOST_BLOCK_STEPS = 1000


class Recent(NamedTuple):
    """What recent blocks showed. For each field, the largest of all ranks' suits them all."""

    period_ms: float  # with its share of restarts
    wait_ms: float
    step_ms: float
    batch_bytes: int
    burst: int
    capacity: int
    may_have_queue: bool
    is_waiting: bool
    is_saturated: bool
    may_contend: bool
    has_unseen_workers: bool
    is_often_alone: bool


@dataclass(frozen=True)
class Seen:
    """How far training has come. All ranks go by the first one's, and so make the same moves."""

    spent_share: float  # of the budget
    warm_share: float  # of the budget, that the first steps took
    looks: int
    blocks: int
    second_epoch_blocks: int | None  # None: the first epoch has not ended
    epoch_end_share: float | None  # of the budget, at which it will; None if that is not known
    wants_step_alone: bool
    is_clear: bool = False  # at the look that has just been taken


def next_move(last: Move, seen: Seen) -> Move:
    """Choose what follows the `last` move. After any that paused training, the queue has to settle."""
    if last == "block" and due_look(seen) is not None:
        return "look"
    if last == "look" and (seen.is_clear or due_look(seen) == LAST_LOOK):
        return "stop"
    if last in ("block", "look") and seen.wants_step_alone:
        return "step alone"
    return "settle" if last in ("look", "step alone") else "block"


def due_look(seen: Seen) -> int | None:
    """Give the number of the look at the figures that is due, if one is."""
    if seen.blocks < MIN_BLOCKS or _awaits_second_epoch(seen):
        return None
    if seen.spent_share >= LOOKS[LAST_LOOK]:
        return LAST_LOOK
    return seen.looks if seen.spent_share >= LOOKS[seen.looks] + seen.warm_share else None


def _awaits_second_epoch(seen: Seen) -> bool:
    """If the first epoch ends within the budget, what follows it is seen too."""
    if seen.spent_share >= SECOND_EPOCH_END:
        return False
    if seen.second_epoch_blocks is not None:
        return seen.second_epoch_blocks < MIN_BLOCKS
    return seen.epoch_end_share is not None and seen.epoch_end_share <= 1 + SETTLING_SHARE


def steps_of_a_block(recent: Recent, budget_ms: float) -> int:
    """Size the next block. A loader that is waited for delivers in rounds of its workers, so it gets whole ones."""
    steps = max(2, min(MOST_BLOCK_STEPS, round(BLOCK_SHARE * budget_ms / recent.period_ms)))
    return recent.burst * math.ceil(steps / recent.burst) if recent.is_waiting and recent.burst else steps


def is_clear(analysis: Analysis) -> bool:
    """Tell whether training can end early. Whether a long first wait comes again is left to the loader alone."""
    low, high = analysis.stall.interval
    keeps_up = analysis.epoch.interval[1] - analysis.epoch.doubts.get("first_wait", 0.0) < CLEARLY_FED
    is_starved = analysis.verdict == "data_bound" and analysis.epoch.share > CLEARLY_STARVED
    is_narrow = high - low <= max(CLEAR_WIDTH, (low - STALL_LIMIT) / 2)
    may_get_quicker = may_hide_a_stall(analysis.counted, analysis.block_stall.step_ms)
    log.debug("stall %.3f to %.3f; the step may get quicker on known shapes: %s", low, high, may_get_quicker)
    return is_narrow and (keeps_up or is_starved) and not may_get_quicker and not _has_open_account(analysis)


def _has_open_account(analysis: Analysis) -> bool:
    """Tell whether a row of a script's account is still rough, or its memory may be growing."""
    rank = analysis.timings.ranks[0]
    total_ms = analysis.epoch.end_to_end_ms + sum(part.ms for part in rank.spending if part.when == "aside")
    margins_ms = [
        part.margin_ms * math.sqrt(max(0.0, 1 - part.ms / total_ms))
        for part in rank.spending
        if part.category != "model"
    ]
    traces = [trace for own in analysis.timings.ranks if own.vitals for trace in own.vitals.memory]
    return max(margins_ms, default=0.0) > CLEAR_ROW_MARGIN * total_ms or any(map(may_be_growing, traces))
