"""What the blocks leave out is added to their stall, and each check that disagrees with them widens its interval."""

from dataclasses import replace
from itertools import product
from statistics import fmean, median

from audiobench.analysis.contention import Contention
from audiobench.analysis.delivery import Drift, queue_wait_ms, scanned_ms
from audiobench.analysis.rare import Rare, Recurring
from audiobench.analysis.stall import Stall
from audiobench.analysis.steady import CountedSteps, steady_indices
from audiobench.analysis.unseen_device import DeviceStep
from audiobench.result.timings import RankTimings, ReadAhead, Timings

LEAST_DISAGREEMENT = 0.02  # of the stall, between the blocks and a check on them
DISAGREEING_SPREADS = 3  # standard deviations of a block
REGAINED_ERROR = 0.3  # of the waiting that a queue spares after a slow step
MOST_COPY_SHARE = 0.9  # of a script's step
RESTART_ERROR = 0.1  # of a restart's time, however well the few that were timed agree


def unbroken_share(timings: Timings, ranks: list[list[CountedSteps]], rare: Rare) -> tuple[float, float] | None:
    """Give the stall in plain training, if there was any, and half the gap between its own halves."""
    for blocks in zip(*ranks, strict=True):
        loops = [block.block.unbroken for block in blocks if block.block.unbroken]
        burst = max(rank.read_ahead.burst for rank in timings.ranks)
        if loops and len(indices := steady_indices(loops, burst, *rare.pause_pulls, slow=rare.slow)) > 1:
            periods = max(([loop.period_ms[at] for at in indices] for loop in loops), key=sum)
            alone_ms = max(fmean(block.model_ms) for block in blocks)
            middle = len(periods) // 2
            whole, first, second = (
                1 - alone_ms / fmean(part) for part in (periods, periods[:middle], periods[middle:])
            )
            return whole, abs(first - second) / 2
    return None


def checked_against_loop(stall: Stall, loop: tuple[float, float] | None) -> Stall:
    if loop is None or abs(loop[0] - stall.share) <= LEAST_DISAGREEMENT + DISAGREEING_SPREADS * stall.spread:
        return stall
    return stall.widened("unbroken", loop[0] - loop[1], loop[0] + loop[1])


def scanned_share(timings: Timings, step_ms: float) -> float:
    """Give the stall that the scan's batches would cause, pauses aside."""
    wait_ms = max(
        queue_wait_ms([ms for waits in scanned_ms(rank) for ms in waits], step_ms, rank.read_ahead.capacity)
        for rank in timings.ranks
    )
    return wait_ms / max(1e-9, wait_ms + step_ms)


def checked_against_scan(stall: Stall, scanned: float) -> Stall:
    is_beyond = scanned > max(0.0, stall.interval[1]) + LEAST_DISAGREEMENT
    return stall.widened("scan", stall.share, scanned + LEAST_DISAGREEMENT) if is_beyond else stall


def with_contention(stall: Stall, contention: Contention) -> Stall:
    """The blocks hold its likeliest share. Their own noise and its noise are independent, but are simply added."""
    low, high = stall.interval
    low = 1 - (1 - low) * (1 - contention.low) / (1 - contention.share)
    high = 1 - (1 - high) * (1 - contention.high) / (1 - contention.share)
    unexplained_ms = contention.unexplained * stall.step_ms / (1 - contention.share)
    unexplained_ms = min(unexplained_ms, stall.parts_ms["contention"])
    parts_ms = stall.parts_ms | {
        "contention": stall.parts_ms["contention"] - unexplained_ms,
        "unexplained": stall.parts_ms["unexplained"] + unexplained_ms,
    }
    return replace(stall, parts_ms=parts_ms).widened("contention", low, high)


def with_copy(stall: Stall, timings: Timings) -> Stall:
    """Move a script's copy to the GPU from its step to the loading. It may hide a pinned one on another stream."""
    ranks = [rank for rank in timings.ranks if rank.copies_in_step]
    copy_ms = min(MOST_COPY_SHARE * stall.step_ms, max(map(usual_copy_ms, ranks), default=0.0))
    if not copy_ms:
        return stall
    low, high = stall.interval
    share = copy_ms / stall.end_to_end_ms
    moved = replace(
        stall,
        step_ms=stall.step_ms - copy_ms,
        interval=(low + share, min(1.0, high + share)),
        parts_ms=stall.parts_ms | {"device": stall.parts_ms["device"] + copy_ms},
    )
    return moved if any(rank.unpinned_bytes for rank in ranks) else moved.widened("copy", low, high)


def usual_copy_ms(rank: RankTimings) -> float:
    """Give the time of a batch's copy to the device, as the loader alone showed it."""
    return median([ms for block in rank.blocks for ms in block.loader.copy_ms] or [0.0])


def with_device_step(stall: Stall, step: DeviceStep | None) -> Stall:
    """The blocks take its time to be exact, and went faster than it for as long as its queue was filling."""
    if step is None:
        return stall
    margin = step.margin_ms / stall.end_to_end_ms
    stall = replace(stall, step_ms=step.mean_ms, end_to_end_ms=stall.end_to_end_ms + step.mean_ms - stall.step_ms)
    return stall.widened("contention", stall.interval[0] - margin, stall.interval[1] + margin)


def with_drift(stall: Stall, drift: Drift | None, works_ahead: bool) -> Stall:
    """The part of a stream that was not seen may go on as it ended, or follow the trend."""
    if not (drift and drift.is_sure):
        return stall
    shares = []
    for loader_ms, seen_share in product((drift.late_ms, drift.end_ms), drift.seen_shares):
        unseen_ms = max(stall.step_ms, loader_ms) if works_ahead else stall.step_ms + loader_ms
        shares.append(1 - stall.step_ms / (seen_share * stall.end_to_end_ms + (1 - seen_share) * unseen_ms))
    return stall.widened("drift", min(shares), max(shares))


def with_pauses(stall: Stall, pauses: Recurring, ahead: ReadAhead) -> Stall:
    """While one worker pauses the others get ahead, which may hide pauses of their own."""
    if not pauses.count:
        return stall
    return stall.with_cost(
        "pauses", max(0.0, pauses.low_ms - _regained_ms(stall, pauses, ahead)), pauses.mean_ms, pauses.high_ms
    )


def with_slow_steps(stall: Stall, rare: Rare, ahead: ReadAhead) -> Stall:
    """Both sides get the same share of them."""
    slow = rare.slow_steps
    if not slow.count:
        return stall
    low, high = stall.interval
    regained_ms = _regained_ms(stall, slow, ahead)

    def after(share: float, ms: float, regained: float = 1.0) -> float:
        together_ms = stall.step_ms / max(1e-9, 1 - share)
        spared_ms = min(regained * regained_ms * ms / slow.mean_ms, max(0.0, together_ms - stall.step_ms))
        return 1 - (stall.step_ms + ms) / (together_ms + ms - spared_ms)

    moved = replace(
        stall,
        step_ms=stall.step_ms + slow.mean_ms,
        end_to_end_ms=stall.end_to_end_ms + slow.mean_ms - regained_ms,
        interval=(after(low, slow.mean_ms), after(high, slow.mean_ms)),
        parts_ms=stall.parts_ms | {"waiting": stall.parts_ms["waiting"] - regained_ms},
    )
    most = after(high, slow.low_ms, 1 - REGAINED_ERROR)
    if rare.may_be_the_loaders:
        most = max(most, stall.with_cost("slow_steps", 0.0, 0.0, slow.mean_ms).interval[1])
    return moved.widened("slow_steps", after(low, slow.high_ms, 1 + REGAINED_ERROR), most)


def with_restarts(stall: Stall, timings: Timings) -> Stall:
    """Give the stall of a whole epoch. Ranks restart side by side, so the slowest counts."""
    if not (epoch := timings.ranks[0].epoch) or not epoch.counts_restarts:
        return stall
    rank = max(timings.ranks, key=lambda rank: fmean(rank.restart_ms or [rank.first_batch_ms]))
    times_ms = rank.restart_ms or [rank.first_batch_ms]
    usual_ms = max(1, rank.read_ahead.burst) * stall.parts_ms["waiting"]  # of any round, which the stall has counted
    low_ms = min(*times_ms, (1 - RESTART_ERROR) * fmean(times_ms)) if rank.restart_ms else 0.0
    high_ms = max(*times_ms, (1 + RESTART_ERROR) * fmean(times_ms))
    low_ms, mean_ms, high_ms = (max(0.0, ms - usual_ms) for ms in (low_ms, fmean(times_ms), high_ms))
    batches = epoch.cut_at or epoch.batches or float("inf")
    stall = stall.with_cost("restart", low_ms / batches, mean_ms / batches, high_ms / batches)
    if epoch.drawn != "start" or epoch.seen == epoch.batches:
        return stall
    # A stream may end, or do again whatever delayed its first batch, right after the last batch that was seen.
    return stall.with_cost("first_wait", 0.0, 0.0, max(0.0, mean_ms / epoch.seen - mean_ms / batches))


def with_first_sight(stall: Stall, loader_ms: float, extra_ms: float, works_ahead: bool) -> Stall:
    """Clips that a worker has met before may be cheaper, by `extra_ms` of the loader's time, than training's."""
    wait_ms = min(extra_ms, max(0.0, loader_ms + extra_ms - stall.end_to_end_ms)) if works_ahead else extra_ms
    return stall.with_cost("first_sight", 0.0, 0.0, wait_ms)


def _regained_ms(stall: Stall, events: Recurring, ahead: ReadAhead) -> float:
    """Give what a step wins back.

    During a long event a starved loader fills its queue, of which it had half a round made already.
    """
    queued = max(0.0, ahead.capacity - ahead.burst / 2)
    return min(events.mean_ms, stall.parts_ms["waiting"], queued * stall.end_to_end_ms / events.every)
