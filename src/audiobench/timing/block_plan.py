"""How many iterations each part of a block takes. Pure functions, so every rank reaches the same plan."""

import math
import random
from dataclasses import dataclass, fields, replace

BLOCKS_PER_BUDGET = 50  # a block's timed end-to-end steps aim at this share of the budget
MAX_TIMED_STEPS = 1000
MAX_REPLAYED_BATCHES = 32
MAX_REPLAYED_BYTES = 512 * 2**20
UNBROKEN_SHARE, MOST_UNBROKEN_SHARE = 0.08, 0.2  # of the budget, for plain training; it lasts two blocks at least
READY_SHARE = 0.25  # of a round of the workers: pulls that take less found their batches in a queue
WITHIN_STEP_SHARE = 0.8  # of a step, which leaves room for a batch that is costlier than most
SLOW_BLOCK_STEPS, BRIEF_STEPS = 8, 2  # timed: in a block whose untimed steps take most of it; and in a brief one
LONGER_LOADING_SHARE = 0.05  # of the budget, that the loader alone may take in a full block among brief ones
AMPLE_RATIO = 2  # a loader this much faster than the step keeps its queue full, whenever its workers deliver
STEPPING_TURN_EVERY = 4
SHIFTED_SHARE = 0.25  # of turns take a batch more, so as not to fall in step with something periodic in the loader
STARVING_RATIO = 1.15  # a loader this much slower than the step never gets ahead, so has no queue to refill


@dataclass(frozen=True)
class Pace:
    """What is known so far. For every field, more means a longer or safer block."""

    loader_ms: float
    handover_ms: float  # the cost of taking a batch that is ready
    step_ms: float
    burst: int
    capacity: int
    run_ahead: int
    sync_every: int
    batch_bytes: int
    restarts: int
    pause_every: int = 0  # batches between the loader's long pauses, once blocks are sized to hold one each
    slow_every: int = 0  # likewise, steps between those that take far longer, as when they log
    waiting_ms: float = 0.0  # of the usual step, for its batch

    @property
    def together_ms(self) -> float:
        if self.capacity == 0:
            return self.loader_ms + self.step_ms
        return max(self.loader_ms, self.step_ms + self.handover_ms)

    @property
    def refill_ms(self) -> float:
        return (self.capacity + self.burst) * self.loader_ms


@dataclass(frozen=True)
class BlockPlan:
    replayed: int  # batches copied for the steps to cycle through
    refill_ms: float  # idle time in which the loader fills its queue and goes quiet
    warm_steps: int
    model_steps: int
    device_idle_ms: float  # in which an unseen device finishes the steps that it has queued
    drain_pulls: int
    loader_pulls: int
    prime_steps: int
    settle_steps: int
    together_steps: int
    ready_ms: float = 0.0  # while rounds of pulls take less than this, a queue that nobody declared is being emptied
    is_paced_by_step: bool = False
    unbroken_steps: int = 0

    @property
    def pulls(self) -> int:
        untimed = self.replayed + self.drain_pulls + self.settle_steps
        return untimed + self.loader_pulls + self.together_steps + self.unbroken_steps

    def duration_ms(self, pace: Pace) -> float:
        steps_ms = (self.warm_steps + self.model_steps) * pace.step_ms
        pulls_ms = (self.replayed + max(0, self.drain_pulls - pace.capacity) + self.loader_pulls) * pace.loader_ms
        return self.refill_ms + steps_ms + pulls_ms + (self.settle_steps + self.together_steps) * pace.together_ms


def slowest(paces: list[Pace]) -> Pace:
    """One pace that suits all ranks."""
    return Pace(**{field.name: max(getattr(pace, field.name) for pace in paces) for field in fields(Pace)})


def plan_block(pace: Pace, budget_ms: float, seed: int | None) -> BlockPlan:
    """One block's plan. `seed` varies the plans of blocks that follow one another; None is for a block on its own."""
    burst, refill_ms = max(1, pace.burst), pace.refill_ms
    # A deep queue makes each block costly to prepare, so it earns a longer timed part.
    target_ms = max(budget_ms / BLOCKS_PER_BUDGET, min(refill_ms / 2, budget_ms / 15))
    # So do slow steps, of which each block spends a few untimed.
    target_ms = max(target_ms, min(6 * pace.together_ms, budget_ms / 25))
    wanted = min(MAX_TIMED_STEPS, target_ms / max(pace.together_ms, 1e-3))
    # An epoch restart takes `burst` + 1 iterations out of the count, and one whole burst must be left.
    fewest = 3 * burst if pace.restarts else 2
    # Whole rounds of many workers would take slow steps far past the budget.
    is_paced_by_step = burst > 2 * wanted and AMPLE_RATIO * pace.loader_ms < pace.step_ms and not pace.restarts
    unit = math.lcm(1 if is_paced_by_step else burst, pace.sync_every)
    # A block as long as the cycle of pauses, or of slow steps, holds exactly one, wherever it starts.
    together = _round_up(max(fewest, wanted), math.lcm(pace.pause_every or 1, pace.slow_every or 1))
    together = max(round(together / unit) * unit, _round_up(fewest, unit))
    loader = together if pace.pause_every else _round_up(max(fewest, wanted / 3), burst)

    fits = MAX_REPLAYED_BYTES // max(1, pace.batch_bytes)
    replayed = max(1, min(MAX_REPLAYED_BATCHES, fits, math.ceil(min(wanted, together) / 3)))
    model = min(together, _round_up(max(8, wanted / 2), math.lcm(replayed, pace.sync_every)))
    model = together if pace.slow_every else model

    # The workers go on while the queue is being emptied, which leaves more to pull.
    made_meanwhile = pace.handover_ms / max(pace.loader_ms - pace.handover_ms, pace.handover_ms, 1e-6)
    drain = pace.capacity + pace.burst + math.ceil(pace.capacity * made_meanwhile)
    if pace.burst > 1 and pace.loader_ms > pace.step_ms:
        # Idling lined the workers up. In training the quicker ones are ahead, by more the deeper their queues are.
        drain += max(0, pace.capacity - 2 * pace.burst) // 2
    # Blocks of one length could fall in step with something periodic in the loader, and always miss it.
    shift = 0 if seed is None else random.Random(seed).randint(0, min(loader, math.ceil(wanted / 3)))
    settle = max(pace.burst, _steps_to_refill(pace, most=int(1.5 * wanted)))
    return BlockPlan(
        replayed=replayed,
        refill_ms=refill_ms,
        warm_steps=_round_up(max(replayed + 2 * pace.run_ahead, pace.sync_every), replayed),
        model_steps=model,
        device_idle_ms=pace.run_ahead * pace.step_ms,
        drain_pulls=drain + shift,
        loader_pulls=loader,
        prime_steps=pace.run_ahead,
        settle_steps=max(pace.sync_every, _steps_to_refill(pace, most=settle) if is_paced_by_step else settle),
        together_steps=together,
        ready_ms=READY_SHARE * burst * max(pace.loader_ms, pace.waiting_ms),
        is_paced_by_step=is_paced_by_step,
    )


def plan_brief_block(plan: BlockPlan, pace: Pace) -> BlockPlan:
    """Only the step, alone and together, if that is all that is left to measure; else `plan`.

    Where a worker makes a whole batch within one step, the queue stays full, and needs no emptying or settling. So a
    slow, noisy step is timed in several times as many blocks, whose two sides lie close in time.
    """
    fits = 0 < pace.burst * pace.loader_ms < WITHIN_STEP_SHARE * pace.step_ms
    is_plain = not (pace.run_ahead or pace.restarts or pace.pause_every or pace.slow_every or pace.sync_every > 1)
    if not (fits and is_plain and plan.together_steps <= SLOW_BLOCK_STEPS):
        return plan
    return BlockPlan(1, 0.0, 1, BRIEF_STEPS, 0.0, 0, 0, 0, 0, BRIEF_STEPS, is_paced_by_step=True)


def with_longer_loading(plan: BlockPlan, pace: Pace, budget_ms: float, blocks: int) -> BlockPlan:
    """For a full block that times the loader alone on behalf of so many `blocks`, the others being brief."""
    fitting = LONGER_LOADING_SHARE * budget_ms / max(pace.loader_ms, 1e-3)
    pulls = _round_up(min(blocks * plan.loader_pulls, fitting), max(1, pace.burst))
    return replace(plan, loader_pulls=max(plan.loader_pulls, pulls))


def with_unbroken_loop(plan: BlockPlan, pace: Pace, budget_ms: float) -> BlockPlan:
    """The plan, followed by plain training; unless its blocks are so long that they are plain training themselves."""
    step_ms = max(pace.together_ms, 1e-3)
    blocks = max(2, round(min(UNBROKEN_SHARE * budget_ms / step_ms, 4 * MAX_TIMED_STEPS) / plan.together_steps))
    steps = blocks * plan.together_steps
    return replace(plan, unbroken_steps=steps) if steps * step_ms <= MOST_UNBROKEN_SHARE * budget_ms else plan


def plan_single_block(pace: Pace, budget_ms: float) -> BlockPlan:
    """The longest block that fits. The loader alone is timed for half as long as both together."""
    for twentieths in range(12, 0, -1):
        timed_ms = budget_ms * twentieths / 20
        plan = plan_block(pace, timed_ms * BLOCKS_PER_BUDGET, seed=None)
        pulls = min(MAX_TIMED_STEPS, timed_ms / 2 / max(pace.loader_ms, 1e-3))
        plan = replace(
            plan,
            loader_pulls=_round_up(max(2, pulls, 3 * pace.burst * pace.restarts), max(1, pace.burst)),
            warm_steps=plan.warm_steps + 2 * pace.sync_every,  # a new process's heap is still growing
        )
        if pace.loader_ms > 2 * pace.step_ms:  # the copies then hardly matter, and each costs a whole batch's loading
            plan = replace(plan, replayed=1)
        if plan.duration_ms(pace) <= budget_ms:
            break
    return plan


def plan_turn(pace: Pace, timed_ms: float, number: int) -> BlockPlan:
    """A block among other loaders' blocks. Both of the loader's experiments are timed for about `timed_ms`.

    Where the step is slow and is kept fed, most turns leave it out, so that the loader alone gets many more.
    """
    plan, burst = plan_block(pace, timed_ms * BLOCKS_PER_BUDGET, None), max(1, pace.burst)
    is_slow = pace.step_ms > timed_ms and pace.sync_every == 1
    is_starved, filling_ms = STARVING_RATIO * pace.loader_ms > pace.step_ms, pace.capacity * pace.loader_ms
    fitting = min(MAX_TIMED_STEPS, timed_ms / max(pace.loader_ms, 1e-3))
    pulls = _round_up(max(1 + (not is_starved), round(fitting), 3 * burst * pace.restarts), burst)
    drain = plan.drain_pulls + (random.Random(number).random() < SHIFTED_SHARE)
    if is_slow and not is_starved and number % STEPPING_TURN_EVERY:
        return BlockPlan(0, filling_ms, 0, 0, 0.0, drain, pulls, 0, 0, 0, plan.ready_ms)
    model = 1 if is_slow else min(plan.model_steps, 1 + timed_ms / 4 / max(pace.step_ms, 1e-3))
    if pace.loader_ms > AMPLE_RATIO * pace.step_ms and pace.sync_every == 1 and pace.burst == 1:
        # The queue is empty and stays so. One step, while the next batch is being made, is all the settling it needs.
        plan = replace(plan, prime_steps=max(1, plan.prime_steps), settle_steps=0)
    return replace(
        plan,
        replayed=1,
        refill_ms=filling_ms if is_starved else pace.burst * pace.loader_ms,  # a full queue lacks only one round
        warm_steps=max(1 + 2 * pace.run_ahead, pace.sync_every),
        model_steps=_round_up(model, pace.sync_every),
        drain_pulls=drain,
        loader_pulls=pulls,
    )


def _steps_to_refill(pace: Pace, most: int) -> int:
    """A loader that keeps up trains with a full queue. Refilling it is extra work that must not be timed."""
    consumer_ms = pace.step_ms + pace.handover_ms
    room = pace.capacity + (2 if pace.run_ahead else 0)  # priming leaves an unseen device's queue not quite full
    if room == 0 or (pace.loader_ms > STARVING_RATIO * consumer_ms and not pace.pause_every):
        return 0
    if pace.loader_ms >= consumer_ms:  # near the balance the queue's depth wanders, and takes longest to settle
        return most
    return min(most, math.ceil(room * pace.loader_ms / (consumer_ms - pace.loader_ms)))


def _round_up(count: float, unit: int) -> int:
    return math.ceil(count / unit) * unit
