"""`audiobench compare`: check each setup, then time them in turns, saving as it goes."""

import random
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from audiobench.config.settings import Settings
from audiobench.config.sweep import Variant
from audiobench.corpus.discover import columnar_layout
from audiobench.distributed.devices import wants_gpu
from audiobench.errors import InputError, redact
from audiobench.experiments.child import Outcome
from audiobench.experiments.runner import Runner
from audiobench.experiments.tasks import Inspection, TimedTurns, inspect_setup, time_turns
from audiobench.experiments.timed_corpus import Sampling
from audiobench.host.environment import environment
from audiobench.loader.opening import wanted_of
from audiobench.report.results import conclude_comparison
from audiobench.result.rows import Row
from audiobench.timing.race import AIMED_RACE_ROUNDS, LEAST_RACE_ROUNDS, Contestant, race

ROUND_SHARE = 1 / 8  # of measure.seconds, for each setup's turns in a round
MOST_AUTO_ROUNDS = 20
AUTO_BUDGETS = 3.5  # of measure.seconds, for the whole comparison
SETUP_BUDGETS = 0.58  # and for each setup, if that comes to more
LIVE_MEMORY_SHARE = 0.6  # that all setups may take together, going by their first batches
NOT_REACHED = "The comparison stopped before it was timed."


def default_axes(settings: Settings) -> dict[str, list[str]]:
    """List every backend and layout that makes sense here. Some ways differ from the others only on a GPU."""
    has_gpu = wants_gpu(settings.device)
    backends = ["torch", "torch_fast", "dali"]
    layouts = ["local", "tarred"]
    if recipe := settings.recipe_reading:  # its own way comes first, as the baseline
        backends = [settings.backend.name, "torch_device", "dali"]
        if has_gpu:
            backends.append("torch_fast")
        if recipe.is_tarred:
            layouts.reverse()
    else:
        if has_gpu:
            backends = ["torch", "torch_fast", "torch_device", "dali", "dali_cpu"]
        if settings.data.path and (own := columnar_layout(settings.data.path, wanted_of(settings))):
            layouts.insert(0, own)
    axes = {"backend": [f"backend={name}" for name in dict.fromkeys(backends)]}
    if has_gpu:
        axes["backend.features"] = ["backend.features=host", "backend.features=device"]
    return axes | {"data": [f"data={layout}" for layout in layouts]}


@dataclass
class _Entry:
    """One setup, and what is known of it so far."""

    settings: Settings
    row: Row
    inspection: Inspection | None = None  # None unless it is still to be timed

    def drop_out(self, outcome: Outcome) -> None:
        """Enter in the row why the setup failed, or was refused."""
        self.row = replace(self.row, status="skipped" if outcome.status == 2 else "failed", reason=outcome.reason)
        self.inspection = None

    def task(self, round_number: int) -> tuple[Callable[..., TimedTurns], Settings]:
        """Give what a fresh job does for this setup in a round. All setups get the same draw of clips."""
        assert self.inspection
        seed = random.Random(f"{self.settings.seed}/{round_number}").getrandbits(31)
        earlier = self.row.repeats[-1] if self.row.repeats else self.inspection.guess
        settings = self.settings.changed(self.inspection.same_reading | {"seed": seed})
        return partial(time_turns, earlier=earlier), settings

    def add_repeat(self, timed: TimedTurns) -> None:
        """Enter one round's timings in the row."""
        setup = self.row.setup
        assert setup
        setup = replace(
            setup,
            clips_read=setup.clips_read + timed.clips_read,
            distinct_clips_read=min(setup.corpus.clips, setup.distinct_clips_read + timed.distinct_clips_read),
            cache=timed.cache if timed.cache == "cold, unconfirmed" else setup.cache,
        )
        repeats = [*self.row.repeats, timed.timings]
        self.row = replace(self.row, status="measured", reason=None, setup=setup, repeats=repeats)


@dataclass
class _Heat(Contestant):
    """Setups that are alive together. Its turn is one round of theirs."""

    entries: list[_Entry]
    time_round: Callable[[list[_Entry]], None]

    def take_turn(self) -> None:
        self.time_round([entry for entry in self.entries if entry.inspection])
        self.entries.reverse()
        self.is_running = any(entry.inspection for entry in self.entries)


class _Comparison:
    """The course of one `compare`."""

    def __init__(self, runner: Runner, variants: list[Variant]) -> None:
        self._runner = runner
        self._settings = settings = variants[0].settings
        self._entries = [_Entry(variant.settings, _unreached_row(variant)) for variant in variants]
        self._start_s = time.monotonic()
        self._budget_s = settings.measure.seconds * max(AUTO_BUDGETS, SETUP_BUDGETS * len(variants))
        self._is_auto = settings.compare.repeats == "auto"
        self._planned_rounds = LEAST_RACE_ROUNDS if settings.compare.repeats == "auto" else settings.compare.repeats
        self._done_rounds = 0
        self._round_s = ROUND_SHARE * settings.measure.seconds  # for each setup
        self._environment: dict[str, Any] = {}

    def check_setups(self) -> None:
        """Check each setup's placement and parity. Those that pass are to be timed."""
        inspect = partial(inspect_setup, sampling=self._sampling(), with_parity=True)
        for number, entry in enumerate(self._entries):
            self._say(f"Checking {entry.row.name}", number / len(self._entries))
            outcome = self._runner.run(inspect, entry.settings)
            if outcome.status:
                entry.drop_out(outcome)
                continue
            found = outcome.value
            entry.row = replace(entry.row, parity=found.parity, setup=found.setup, work=found.work)
            if found.parity.passed:
                entry.inspection = found
                self._environment = self._environment or found.environment
            else:
                entry.row = replace(entry.row, status="failed", reason=found.parity.detail)
        if not self._running() and all(entry.row.status == "skipped" for entry in self._entries):
            raise InputError("\n".join(dict.fromkeys(entry.row.reason or "" for entry in self._entries)))

    def time_rounds(self) -> None:
        """Time the planned rounds. With `auto`, the clock adds more; the figures never do, which would bias them."""
        running = self._running()
        checked_s = self._spent_s()
        if self._is_auto:
            self._round_s = min(self._round_s, (self._budget_s - checked_s) / AIMED_RACE_ROUNDS / max(1, len(running)))
        groups = [[entry] for entry in running]
        if running and self._can_live_together(running):
            groups = [running]
        for rounds in race([_Heat(group, self._time_round) for group in groups]):
            self._done_rounds = rounds
            if rounds < self._planned_rounds:
                continue
            next_end_s = self._spent_s() + (self._spent_s() - checked_s) / rounds
            if not (self._is_auto and rounds < MOST_AUTO_ROUNDS and self._runner.agree(next_end_s <= self._budget_s)):
                break
            self._planned_rounds += 1
        self._save()

    def _time_round(self, entries: list[_Entry]) -> None:
        began_s = self._spent_s()
        rounds_left = max(1, self._planned_rounds - self._done_rounds)
        affordable_s = (self._budget_s - began_s) / rounds_left * len(entries) / len(self._running())

        def goes_on(turns: int, turns_s: float) -> bool:
            self._say(f"Repeat {self._done_rounds + 1}", 1 + self._done_rounds)
            if turns_s * (1 + 0.5 / turns) < self._round_s * len(entries):
                return True
            # Where steps are slow, a second turn is brief, and tells more than the time that it would save.
            return self._is_auto and turns == 1 and self._spent_s() - began_s + turns_s / 2 < affordable_s

        self._say(f"Repeat {self._done_rounds + 1}", 1 + self._done_rounds)
        tasks = dict(enumerate(entry.task(self._done_rounds) for entry in entries))
        for number, outcome in self._runner.run_in_turns(tasks, goes_on).items():
            if outcome.status:
                entries[number].drop_out(outcome)
            else:
                entries[number].add_repeat(outcome.value)
        self._save()

    def _running(self) -> list[_Entry]:
        return [entry for entry in self._entries if entry.inspection]

    def _sampling(self) -> Sampling:
        layouts = {entry.settings.data.layout for entry in self._entries}
        stores = {entry.settings.data.store for entry in self._entries}
        if stores != {"auto"} or (layouts & {"parquet", "arrow"} and len(layouts) > 1):
            return "every store"
        return "every layout" if len(layouts) > 1 else "if needed"

    def _can_live_together(self, entries: list[_Entry]) -> bool:
        inspections = [entry.inspection for entry in entries if entry.inspection]
        fit_in_memory = sum(found.memory_share for found in inspections) <= LIVE_MEMORY_SHARE
        would_warm_each_other = any(found.setup.is_cold for found in inspections)
        can_share_device = self._runner.can_share_device(*(entry.settings for entry in entries))
        return can_share_device and fit_in_memory and not would_warm_each_other

    def _spent_s(self) -> float:
        return time.monotonic() - self._start_s

    def _say(self, doing: str, done_rounds: float) -> None:
        share = self._spent_s() / self._budget_s if self._is_auto else done_rounds / (1 + self._planned_rounds)
        self._runner.progress(doing, min(1.0, share))

    def _save(self) -> None:
        rows = [entry.row for entry in self._entries]
        facts = self._environment or environment()
        self._runner.save(conclude_comparison(rows, self._planned_rounds, facts, self._settings.recipe_reading))


def compare(runner: Runner, variants: list[Variant]) -> None:
    """Check each setup, and then time those that passed in rounds."""
    comparison = _Comparison(runner, variants)
    with runner.joined(*(variant.settings for variant in variants)):
        comparison.check_setups()
        comparison.time_rounds()


def _unreached_row(variant: Variant) -> Row:
    return Row(list(map(redact, variant.overrides)), "skipped", NOT_REACHED, model=repr(variant.settings.model))
