"""The course of a comparison: vet each setup, then time them in turns, saving as it goes."""

import random
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from audiobench.analysis.compare import conclude_comparison, name_of
from audiobench.cli import contestant
from audiobench.cli.arguments import Arguments
from audiobench.cli.jobs import Jobs, limit_seconds
from audiobench.cli.progress import Status
from audiobench.cli.ranks import repeating_command
from audiobench.config.compose import fit_to_save
from audiobench.config.sweep import Variant
from audiobench.errors import InputError, redact
from audiobench.machine import environment
from audiobench.result.rows import Row
from audiobench.result.saved import CompareResult

BLOCK_SHARE = 1 / 8  # of measure.seconds
MIN_AUTO_ROUNDS, MAX_AUTO_ROUNDS = 3, 20
AUTO_BUDGETS = 7  # of measure.seconds, for the whole comparison; more if there are more setups
NOT_REACHED = "The comparison stopped before it was timed."


class Contest:
    def __init__(self, arguments: Arguments, variants: list[Variant], config: dict[str, Any], status: Status) -> None:
        self._arguments, self._variants, self._config, self._status = arguments, variants, config, status
        self._settings = variants[0].settings
        repeats = self._settings.compare.repeats
        self._rounds = MIN_AUTO_ROUNDS if repeats == "auto" else repeats
        self._budget_s = self._settings.measure.seconds * max(AUTO_BUDGETS, len(variants) + 1)
        self._start_s = time.monotonic()
        self._rows = [
            Row(list(map(redact, one.overrides)), "skipped", NOT_REACHED, model=repr(one.settings.model))
            for one in variants
        ]
        self._vetted: dict[int, contestant.Vetted] = {}
        self._jobs = Jobs(self._settings.output_dir, self._result)
        self._jobs_done = 0

    def run(self) -> None:
        with self._jobs.joined(max(limit_seconds(variant.settings) for variant in self._variants)):
            self._vet_all()
            number, vetted_s = 0, time.monotonic()
            while number < self._rounds:
                # There and back, so that a machine that warms up or slows down favours none.
                for at in list(self._vetted)[:: -1 if number % 2 else 1]:
                    self._repeat(at, number)
                    self._jobs.save()
                number += 1
                # The clock decides, and never the figures, which would bias them.
                next_end_s = vetted_s + (time.monotonic() - vetted_s) * (number + 1) / number - self._start_s
                if self._settings.compare.repeats == "auto" and self._rounds == number < MAX_AUTO_ROUNDS:
                    self._rounds += self._jobs.agree(next_end_s <= self._budget_s)

    def announce(self) -> int:
        if not self._jobs.announce():
            return 0
        statuses = {row.status for row in self._rows}
        return 0 if "measured" in statuses else 1 if "failed" in statuses else 2

    def _vet_all(self) -> None:
        layouts = {variant.settings.data.layout for variant in self._variants}
        vet = partial(contestant.vet, sampling="always" if len(layouts) > 1 else "if needed")
        for at in range(len(self._rows)):
            if vetted := self._run(at, "Checking", vet, {}):
                row = replace(self._rows[at], parity=vetted.parity, setup=vetted.setup, work=vetted.work)
                if vetted.parity.passed:
                    self._rows[at], self._vetted[at] = row, vetted
                else:
                    self._rows[at] = replace(row, status="failed", reason=vetted.parity.detail)
        if not self._vetted and all(row.status == "skipped" for row in self._rows):
            raise InputError("\n".join(dict.fromkeys(row.reason or "" for row in self._rows)))

    def _repeat(self, at: int, number: int) -> None:
        vetted, row = self._vetted[at], self._rows[at]
        seed = random.Random(f"{self._variants[at].settings.seed}/{number}").getrandbits(31)  # one draw for the round
        block = partial(contestant.repeat, share=BLOCK_SHARE, earlier=row.repeats[-1] if row.repeats else None)
        if not (timed := self._run(at, f"Round {number + 1}:", block, vetted.same_reading | {"seed": seed})):
            del self._vetted[at]
            return
        timings, (read, distinct), cache = timed
        assert row.setup
        distinct = min(row.setup.corpus.clips, row.setup.distinct_clips_read + distinct)
        setup = replace(
            row.setup,
            clips_read=row.setup.clips_read + read,
            distinct_clips_read=distinct,
            cache=max(cache, row.setup.cache),
        )
        self._rows[at] = replace(row, status="measured", reason=None, setup=setup, repeats=[*row.repeats, timings])

    def _run(self, at: int, doing: str, function: Callable[..., Any], changes: dict[str, object]) -> Any:
        """What `function` gives on rank 0; or None, with the reason entered in the row."""
        share = self._jobs_done / (len(self._rows) * (1 + self._rounds))
        if self._settings.compare.repeats == "auto":
            share = min(share, (time.monotonic() - self._start_s) / self._budget_s)
        self._status.say(f"{doing} {name_of(self._rows[at])}", share)
        self._jobs_done += 1
        outcome = self._jobs.run(function, self._variants[at].settings.changed(changes))
        if outcome.status:
            status: Literal["skipped", "failed"] = "skipped" if outcome.status == 2 else "failed"
            self._rows[at] = replace(self._rows[at], status=status, reason=outcome.reason)
        return outcome.value

    def _result(self) -> CompareResult:
        facts = next((vetted.environment for vetted in self._vetted.values()), None) or environment()
        result = conclude_comparison(self._rows, self._rounds, facts)
        return replace(
            result, command=repeating_command(self._arguments, by_torchrun=True), config=fit_to_save(self._config)
        )
