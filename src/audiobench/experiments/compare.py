"""`audiobench compare`: check each setup, then time them in turns, saving as it goes."""

import random
import time
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Any

from audiobench.config.settings import Settings
from audiobench.config.sweep import Variant
from audiobench.corpus.discover import columnar_layout
from audiobench.distributed.devices import wants_gpu
from audiobench.errors import InputError, redact
from audiobench.experiments.child import Outcome
from audiobench.experiments.runner import Runner
from audiobench.experiments.tasks import Inspection, TimedBlock, inspect_setup, time_turns
from audiobench.experiments.timed_corpus import Sampling
from audiobench.host.environment import environment
from audiobench.loader.opening import wanted_of
from audiobench.report.results import conclude_comparison
from audiobench.result.rows import Row

ROUND_SHARE = 1 / 8  # of measure.seconds, for each setup's turns in a round
MIN_AUTO_ROUNDS, AIMED_ROUNDS, MAX_AUTO_ROUNDS = 3, 8, 20
AUTO_BUDGETS, SETUP_BUDGETS = 3.5, 0.58  # of measure.seconds: for the whole comparison; or for each setup, if more
LIVE_MEMORY_SHARE = 0.6  # that all setups may take together, going by their first batches
NOT_REACHED = "The comparison stopped before it was timed."


def default_axes(settings: Settings) -> dict[str, list[str]]:
    """Every backend and layout that makes sense here. Three ways differ from the others only on a GPU."""
    has_gpu = wants_gpu(settings.device)
    names = "torch torch_fast torch_device dali dali_cpu" if has_gpu else "torch torch_fast dali"
    features = {"backend.features": ["backend.features=host", "backend.features=device"]} if has_gpu else {}
    if recipe := settings.recipe_reading:  # its own way first, as the baseline. With no GPU, features are left out
        backends = dict.fromkeys([settings.backend.name, "torch_device", "dali", *["torch_fast"] * has_gpu])
        layouts = ["data=local", "data=tarred"][:: -1 if recipe.is_tarred else 1]
        return {"backend": [f"backend={name}" for name in backends], **features, "data": layouts}
    own = settings.data.path and columnar_layout(settings.data.path, wanted_of(settings))
    layouts = [f"data={layout}" for layout in (own, "local", "tarred") if layout]
    return {"backend": [f"backend={name}" for name in names.split()], **features, "data": layouts}


def compare(runner: Runner, variants: list[Variant]) -> None:
    settings, start_s = variants[0].settings, time.monotonic()
    is_auto = settings.compare.repeats == "auto"
    budget_s = settings.measure.seconds * max(AUTO_BUDGETS, SETUP_BUDGETS * len(variants))
    rounds = MIN_AUTO_ROUNDS if settings.compare.repeats == "auto" else settings.compare.repeats
    names = [list(map(redact, one.overrides)) for one in variants]
    rows = [Row(names[at], "skipped", NOT_REACHED, model=repr(one.settings.model)) for at, one in enumerate(variants)]
    running: dict[int, Inspection] = {}  # by row: the setups that have not failed

    def value_of(at: int, outcome: Outcome) -> Any:
        """None if it failed, with the reason entered in the row."""
        if outcome.status:
            rows[at] = replace(rows[at], status="skipped" if outcome.status == 2 else "failed", reason=outcome.reason)
            running.pop(at, None)
        return outcome.value

    def say(doing: str, done_rounds: float) -> None:
        runner.progress(
            doing, min(1.0, (time.monotonic() - start_s) / budget_s) if is_auto else done_rounds / (1 + rounds)
        )

    def time_round(number: int, together: list[int], seconds: float) -> None:
        def goes_on(turns: int, spent_s: float) -> bool:
            say(f"Round {number + 1}", 1 + number)
            if not turns or spent_s * (1 + 0.5 / turns) < seconds * len(together):
                return True
            # Where steps are slow, a second turn is brief, and tells more than the time that it would save.
            left_s = (start_s + budget_s - began_s) / max(1, rounds - number) * len(together) / max(1, len(running))
            return is_auto and turns == 1 and time.monotonic() - began_s + spent_s / 2 < left_s

        tasks, began_s = {}, time.monotonic()
        for at in together:
            seed = random.Random(f"{variants[at].settings.seed}/{number}").getrandbits(31)  # one draw for the round
            task = partial(time_turns, earlier=next(reversed(rows[at].repeats), running[at].guess))
            tasks[at] = task, variants[at].settings.changed(running[at].same_reading | {"seed": seed})
        for at, outcome in runner.run_in_turns(tasks, goes_on).items():
            if block := value_of(at, outcome):
                rows[at] = _with_repeat(rows[at], block)
        runner.save(conclude_comparison(rows, rounds, facts, settings.recipe_reading))

    with runner.joined(*(variant.settings for variant in variants)):
        inspect = partial(inspect_setup, sampling=_sampling(variants), with_parity=True)
        for at, variant in enumerate(variants):
            say(f"Checking {rows[at].name}", at / len(rows))
            if found := value_of(at, runner.run(inspect, variant.settings)):
                rows[at] = replace(rows[at], parity=found.parity, setup=found.setup, work=found.work)
                if found.parity.passed:
                    running[at] = found
                else:
                    rows[at] = replace(rows[at], status="failed", reason=found.parity.detail)
        if not running and all(row.status == "skipped" for row in rows):
            raise InputError("\n".join(dict.fromkeys(row.reason or "" for row in rows)))
        facts = next((found.environment for found in running.values()), None) or environment()
        number, checked_s, seconds = 0, time.monotonic(), ROUND_SHARE * settings.measure.seconds
        if is_auto:
            seconds = min(seconds, (start_s + budget_s - checked_s) / AIMED_ROUNDS / max(1, len(running)))
        can_share = runner.can_share_device(*(variants[at].settings for at in running))
        while number < rounds and running:
            order = list(running)[:: -1 if number % 2 else 1]
            is_one_group = can_share and _can_live_together(running.values())
            for together in [order] if is_one_group else [[at] for at in order]:
                time_round(number, together, seconds)
            number += 1
            # The clock decides, and never the figures, which would bias them.
            next_end_s = checked_s + (time.monotonic() - checked_s) * (number + 1) / number - start_s
            if is_auto and rounds == number < MAX_AUTO_ROUNDS:
                rounds += runner.agree(next_end_s <= budget_s)
        runner.save(conclude_comparison(rows, rounds, facts, settings.recipe_reading))


def _sampling(variants: list[Variant]) -> Sampling:
    layouts, stores = ({getattr(one.settings.data, key) for one in variants} for key in ("layout", "store"))
    is_unusual = stores != {"auto"} or bool(layouts & {"parquet", "arrow"} and len(layouts) > 1)
    return "every store" if is_unusual else "every layout" if len(layouts) > 1 else "if needed"


def _can_live_together(setups: Collection[Inspection]) -> bool:
    """Cold loaders would warm each other's clips."""
    return sum(one.memory_share for one in setups) <= LIVE_MEMORY_SHARE and not any(one.setup.is_cold for one in setups)


def _with_repeat(row: Row, block: TimedBlock) -> Row:
    assert row.setup
    setup = replace(
        row.setup,
        clips_read=row.setup.clips_read + block.clips_read,
        distinct_clips_read=min(row.setup.corpus.clips, row.setup.distinct_clips_read + block.distinct_clips_read),
        cache=block.cache if block.cache == "cold, unconfirmed" else row.setup.cache,
    )
    return replace(row, status="measured", reason=None, setup=setup, repeats=[*row.repeats, block.timings])
