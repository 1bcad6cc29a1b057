"""All of a script's wall time, in rows that sum to it. The engine gives the totals, and looks at stacks divide them."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np

from audiobench.analysis.intervals import Values
from audiobench.analysis.stall import Stall
from audiobench.result.account import AccountRow, Spending, TimeCategory, When
from audiobench.result.hotspots import Hotspot
from audiobench.result.timings import Block, Timings

MOST_PREPARING_SHARE = 0.99  # of a step


def preparing_shares(timings: Timings) -> tuple[float, float, float]:
    """Give the share of the step that is work on a batch before the model: at least, most likely and at most."""
    parts = step_parts_ms(timings)
    if not (preparing_ms := parts.get("preparing")):
        return 0.0, 0.0, 0.0
    rest_ms = sum(parts.values()) - preparing_ms
    margins_ms = [part.margin_ms for part in _spending(timings, "step") if part.category == "preparing"]
    margin_ms = math.hypot(*margins_ms) / len(timings.ranks)
    margin_ms *= math.sqrt(1 + preparing_ms / max(1e-9, rest_ms))  # a look that it gains, the rest loses
    costs_ms = max(0.0, preparing_ms - margin_ms), preparing_ms, preparing_ms + margin_ms
    low, likely, high = (min(MOST_PREPARING_SHARE, ms / max(1e-9, ms + rest_ms)) for ms in costs_ms)
    return low, likely, high


def with_preparing(stall: Stall, timings: Timings) -> Stall:
    """Move that work from the step to the stall."""
    least, likely, most = preparing_shares(timings)
    if not likely:
        return stall
    low, high = stall.interval
    interval = 1 - (1 - low) * (1 - likely), 1 - (1 - high) * (1 - likely)
    moved = replace(stall, step_ms=stall.step_ms * (1 - likely), interval=interval)
    return moved.widened("preparing", 1 - (1 - low) * (1 - least), 1 - (1 - high) * (1 - most))


def waiting_for_ranks_ms(timings: Timings) -> float:
    """Give the mean rank's wait for the others in a backward pass, beyond what their late batches explain.

    Ranks leave a backward pass together, so the one that came last spent least in it, whichever that is.
    """
    waits_ms: list[float] = []
    for blocks in timings.blocks_across_ranks():
        if len(blocks) > 1 and all(block.together.backward_ms for block in blocks):
            backward_ms = np.array([block.together.backward_ms for block in blocks])
            waits_ms.extend(backward_ms.mean(axis=0) - backward_ms.min(axis=0) - _late_ms(blocks))
    return max(0.0, fmean(waits_ms)) if waits_ms else 0.0


def late_batches_ms(timings: Timings) -> float:
    """Give the mean rank's wait inside its step for another's late batch, which the stall holds already."""
    return float(np.mean(np.concatenate([_late_ms(blocks) for blocks in timings.blocks_across_ranks()])))


def _late_ms(blocks: Sequence[Block]) -> Values:
    """Give, for each step of one block, how much longer the latest rank waited for its batch than the mean one."""
    waits_ms = np.array([block.together.wait_ms for block in blocks])
    return np.asarray(waits_ms.max(axis=0) - waits_ms.mean(axis=0))


def account_ms(timings: Timings, stall: Stall, restarted: Stall) -> dict[TimeCategory, float]:
    """Give each row's time for a step. `stall` is that between restarts, and `restarted` that of a whole epoch."""
    ranks = len(timings.ranks)
    rows = defaultdict[TimeCategory, float](float)
    in_step = step_parts_ms(timings)
    if not any(in_step.values()):
        in_step = {"unexplained": 1.0}
    for category, ms in in_step.items():
        rows[category] += stall.step_ms * ms / sum(in_step.values())
    for part in _spending(timings, "aside"):
        rows[part.category] += part.ms / ranks
    between_ms = sum(part.ms for part in _spending(timings, "restart")) / ranks
    between_ms = min(between_ms, restarted.end_to_end_ms - stall.end_to_end_ms)
    rows["preparing"] += between_ms
    rows["unexplained"] += stall.parts_ms["unexplained"]
    rows["loader"] = max(0.0, restarted.end_to_end_ms - stall.step_ms - stall.parts_ms["unexplained"] - between_ms)
    return {category: ms for category, ms in rows.items() if ms > 0 or category == "loader"}


def step_parts_ms(timings: Timings) -> dict[TimeCategory, float]:
    """Divide the mean rank's step, as its looks saw it."""
    parts = defaultdict[TimeCategory, float](float)
    for part in _spending(timings, "step"):
        parts[part.category] += part.ms / len(timings.ranks)
    if len(timings.ranks) == 1 or not parts:
        return parts
    late_ms = late_batches_ms(timings)
    in_collectives_ms = min(parts["ranks"], late_ms)
    parts["ranks"] -= in_collectives_ms
    parts["model"] -= min(parts["model"], late_ms - in_collectives_ms)
    waiting_ms = min(parts["model"], waiting_for_ranks_ms(timings))
    parts["model"] -= waiting_ms
    parts["ranks"] += waiting_ms
    return parts


def account_rows(timings: Timings, rows_ms: dict[TimeCategory, float], loaders: Sequence[Hotspot]) -> list[AccountRow]:
    """List the rows, the largest first. A row's lines are those of the rank that spends most on it."""
    total_ms = sum(rows_ms.values())
    rows = []
    for category, ms in sorted(rows_ms.items(), key=lambda row: -row[1]):
        by_rank = ([part for part in rank.spending if part.category == category] for rank in timings.ranks)
        parts = sorted(max(by_rank, key=lambda parts: sum(part.ms for part in parts)), key=lambda part: -part.ms)
        if not parts:
            rows.append(AccountRow(category, ms / total_ms, list(loaders) if category == "loader" else []))
            continue
        hotspots = sorted((found for part in parts for found in part.hotspots), key=lambda found: -found.ms_per_batch)
        loading = sum(part.loading_ms for part in parts) / max(1e-9, sum(part.ms for part in parts))
        rows.append(AccountRow(category, ms / total_ms, hotspots, loading * ms / total_ms, parts[0].every_steps))
    return rows


def _spending(timings: Timings, when: When) -> list[Spending]:
    return [part for rank in timings.ranks for part in rank.spending if part.when == when]
