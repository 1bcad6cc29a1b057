"""The course of a comparison: vet each setup, then time them in turns, saving as it goes."""

import random
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from audiobench.analysis.compare import conclude_comparison, name_of
from audiobench.cli import contestant, output
from audiobench.cli.arguments import Arguments
from audiobench.cli.progress import Status
from audiobench.cli.ranks import repeating_command
from audiobench.config.compose import redacted
from audiobench.config.settings import Settings
from audiobench.config.sweep import Variant
from audiobench.errors import InputError, redact
from audiobench.machine import environment
from audiobench.ranks.fresh import Outcome, first_failure, run_fresh
from audiobench.ranks.job import joined_job
from audiobench.ranks.team import Team, place_in_job
from audiobench.result.rows import Row
from audiobench.result.saved import CompareResult, update_result

AUTO_PROCESSES, MIN_AUTO_ROUNDS = 26, 6  # a little over three minutes, on two cores
NOT_REACHED = "The comparison stopped before it was timed."


def _limit_seconds(settings: Settings) -> float:
    """For one process, after which it is taken for frozen."""
    return 4 * settings.timeout_seconds + 2 * settings.measure.seconds + 20


class Contest:
    """Under torchrun every rank runs one, and starts its own part of each job. They all hold the same rows."""

    def __init__(self, arguments: Arguments, variants: list[Variant], config: dict[str, Any], status: Status) -> None:
        self._arguments, self._variants, self._config, self._status = arguments, variants, config, status
        self._settings = variants[0].settings
        repeats = self._settings.compare.repeats
        self._rounds = max(MIN_AUTO_ROUNDS, AUTO_PROCESSES // len(variants)) if repeats == "auto" else repeats
        self._rows = [
            Row(list(map(redact, one.overrides)), "skipped", NOT_REACHED, model=repr(one.settings.model))
            for one in variants
        ]
        self._vetted: dict[int, contestant.Vetted] = {}
        self._team = Team()
        self._folder: Path | None = None
        self._jobs_done = 0

    def run(self) -> None:
        timeout_s = max(_limit_seconds(variant.settings) for variant in self._variants) + 60  # after the children
        in_job = joined_job("cpu", timeout_s) if place_in_job()[1] > 1 else nullcontext((self._team, None))
        try:
            with in_job as (self._team, _):
                if self._team.rank == 0:
                    output.check_output_dir(self._settings.output_dir)
                self._vet_all()
                for number in range(self._rounds):
                    # There and back, so that a machine that warms up or slows down favours none.
                    for at in list(self._vetted)[:: -1 if number % 2 else 1]:
                        self._repeat(at, number)
                        self._save()
        finally:
            if self._folder:
                self._save()
                self._result().save(self._folder)

    def announce(self) -> int:
        if self._team.rank != 0:
            return 0
        result = self._result()
        output.announce(result, self._folder or output.save(result, self._settings.output_dir))
        statuses = {row.status for row in result.rows}
        return 0 if "measured" in statuses else 1 if "failed" in statuses else 2

    def _vet_all(self) -> None:
        layouts = {variant.settings.data.layout for variant in self._variants}
        vet = partial(contestant.vet, sampling="always" if len(layouts) > 1 else "if needed")
        for at in range(len(self._rows)):
            if vetted := self._run(at, "Checking", vet, []):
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
        words = [f"seed={seed}", *([f"data.path={vetted.sample}"] if vetted.sample else [])]
        words += [] if vetted.setup.cache == "remote" else [f"data.cache={vetted.setup.cache.partition(',')[0]}"]
        doing = f"Round {number + 1} of {self._rounds}:"
        if not (timed := self._run(at, doing, contestant.repeat, words)):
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

    def _run(self, at: int, doing: str, function: Callable[..., Any], more_words: list[str]) -> Any:
        """What `function` gives on rank 0; or None, with the reason entered in the row."""
        jobs = len(self._rows) * (1 + self._rounds)
        self._status.say(f"{doing} {name_of(self._rows[at])}", self._jobs_done / jobs)
        self._jobs_done += 1
        arguments = replace(self._arguments, words=[*self._variants[at].words, *more_words])
        settings, launched = self._variants[at].settings.model_copy(update={"output_dir": None}), self._team.size
        try:
            if launched > 1 and settings.ranks not in (None, launched):
                raise InputError(f"The launcher started {launched} ranks. To sweep ranks, run without torchrun.")
            task = partial(function, arguments, settings)
            own = run_fresh(
                task, settings.ranks or 1, settings.device, "audiobench.cli.preload", _limit_seconds(settings)
            )
        except InputError as error:
            own = Outcome(None, 2, str(error))
        outcomes = self._team.gather(own)
        if failure := first_failure(outcomes):
            reason = redact(failure.reason) or "It was interrupted."
            self._rows[at] = replace(
                self._rows[at], status="skipped" if failure.status == 2 else "failed", reason=reason
            )
            return None
        return outcomes[0].value

    def _result(self) -> CompareResult:
        facts = next((vetted.environment for vetted in self._vetted.values()), None) or environment()
        result = conclude_comparison(self._rows, self._rounds, facts)
        return replace(
            result, command=repeating_command(self._arguments, by_torchrun=True), config=redacted(self._config)
        )

    def _save(self) -> None:
        """The report is drawn at the first save and at the end, since its plot takes a second."""
        if self._team.rank != 0:
            return
        if self._folder:
            update_result(self._result(), self._folder)
        else:
            self._folder = output.save(self._result(), self._settings.output_dir)
