"""The course of `tune`: the batch size, then the loader, each confirmed afresh."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

from audiobench.analysis.trials import pace_ms, usual_seconds
from audiobench.analysis.tuned import changes_between, overrides_between, trial_rows, tuning_findings
from audiobench.cli import contestant, probes
from audiobench.cli.arguments import Arguments
from audiobench.cli.jobs import Jobs, limit_seconds
from audiobench.cli.progress import Status
from audiobench.cli.ranks import repeating_command
from audiobench.config.compose import redacted
from audiobench.config.settings import Settings
from audiobench.errors import JobError
from audiobench.ranks.fresh import Outcome
from audiobench.result.saved import TuneResult
from audiobench.result.timings import Timings
from audiobench.result.tuning import BatchTrial, Confirmation, Setting
from audiobench.tuning.batch_size import fits, is_out_of_memory, knee, search_sizes
from audiobench.tuning.confirm import confirm
from audiobench.tuning.search import Search, Space

TRIAL_SHARE = 0.1  # of measure.seconds
USUAL_JOBS = 20  # for the progress bar


class Tuner:
    def __init__(self, arguments: Arguments, settings: Settings, config: dict[str, Any], status: Status) -> None:
        self._arguments, self._settings, self._config, self._status = arguments, settings, config, status
        self._jobs, self._started = Jobs(settings.output_dir, self.result), count()
        self._timed: dict[Setting, Timings] = {}  # the last time
        self._recommended: list[str] = []
        self._batch_trials: list[BatchTrial] = []
        self._confirmations: list[Confirmation] = []
        self._reasons: dict[Setting, str] = {}
        self._repeats: dict[Setting, list[Timings]] = {}
        self._clips_read = 0
        self._finished = False

    def run(self) -> None:
        with self._jobs.joined(limit_seconds(self._settings)):
            self.survey()
            if self._settings.tune.batch and self._survey.setup.emulated == "no":
                self._tune_batch()
            self._tune_loader()
            self._finished = True

    def announce(self) -> int:
        return int(self._jobs.announce() and self.result().summary is None)

    def survey(self) -> None:
        outcome = self._run("Timing the stages", probes.survey, {})
        if outcome.status:
            raise JobError(outcome.reason, outcome.status)
        self._survey: probes.Survey = outcome.value
        setup = self._survey.setup
        self._start = Setting(setup.workers, "thread" if setup.is_dali else setup.pool, self._settings.loader.prefetch)

    def time(self, setting: Setting, seed: int = 0, doing: str = "Trying") -> Timings | None:
        """One block, in a fresh job."""
        block = partial(contestant.repeat, share=TRIAL_SHARE, earlier=self._timed.get(setting))
        outcome = self._run(doing, block, changes_between(self._start, setting), seed)
        if outcome.status:
            self._reasons[setting] = outcome.reason
            return None
        self._timed[setting], (read, _), _ = outcome.value
        self._clips_read += read
        return self._timed[setting]

    def result(self) -> TuneResult:
        setup = self._survey.setup
        setup = replace(
            setup, clips_read=self._clips_read, distinct_clips_read=min(self._clips_read, setup.corpus.clips)
        )
        result = TuneResult(
            summary=None,
            findings=[],
            recommended=self._recommended,
            trials=trial_rows(self._repeats, self._reasons, setup, self._survey.environment),
            batch_trials=self._batch_trials,
            confirmations=self._confirmations,
            finished=self._finished,
            budget=self._survey.budget,
            setup=setup,
            command=repeating_command(self._arguments, by_torchrun=True),
            config=redacted(self._config),
            environment=self._survey.environment,
        )
        return replace(
            result, summary=result.chosen.summary if result.chosen else None, findings=tuning_findings(result)
        )

    def _tune_batch(self) -> None:
        loader = self._settings.loader
        key, start = (
            ("batch_seconds", loader.batch_seconds) if loader.batch_seconds else ("batch_size", loader.batch_size)
        )

        def probe(size: float, seed: int | None = None) -> BatchTrial:
            task = partial(probes.probe_batch, with_memory=seed is None)
            outcome = self._run("Confirming:" if seed else "Trying", task, {f"loader.{key}": size}, seed or 0)
            if outcome.status:
                return BatchTrial(
                    size, "out_of_memory" if is_out_of_memory(outcome.reason) else "failed", outcome.reason
                )
            return replace(outcome.value, size=size)  # type: ignore[no-any-return]

        def rate_at(size: float) -> Callable[[], float]:
            seeds = count(1)
            return lambda: probe(size, next(seeds)).rate

        self._batch_trials = search_sizes(start, probe, on_host=self._survey.environment["gpu"] is None)
        self._jobs.save()
        if (size := knee(self._batch_trials)) in (None, start) or self._batch_trials[0].status == "failed":
            return
        assert size
        first, best = self._batch_trials[0], next(one for one in self._batch_trials if one.size == size)
        words = [f"loader.{key}={size:g}"]
        if fits(first):  # a change of optimisation has to earn itself by speed
            gain = best.rate / first.rate
            if gain < 1.05:
                return
            self._confirmations.append(confirm(words, gain, rate_at(start), rate_at(size), is_cheaper=False))
            if not self._confirmations[-1].confirmed:
                return
        self._settings, self._recommended = self._settings.changed({f"loader.{key}": size}), list(words)
        self.survey()

    def _tune_loader(self) -> None:
        setup, start = self._survey.setup, self._start

        def attempt(setting: Setting) -> Timings | None:
            self._repeats = dict(search.repeats)
            if self._repeats:
                self._jobs.save()
            return self.time(setting, len(search.repeats.get(setting, ())))

        def rate_at(setting: Setting) -> Callable[[], float | None]:
            seeds, usual = count(100), usual_seconds([one for some in search.repeats.values() for one in some])

            def rate() -> float | None:
                timings = self.time(setting, next(seeds), "Confirming:")
                return 1 / pace_ms(timings, setup, usual) if timings else None

            return rate

        space = Space(self._survey.budget, least_workers=int(setup.is_dali), pools=not setup.is_dali)
        search = Search(start, space, attempt, setup)
        best = search.run()
        self._repeats = search.repeats
        if best in (None, start):
            return
        assert best
        words = overrides_between(start, best)
        if start in search.readings:
            gain, is_cheaper = (
                search.readings[start].pace_ms / search.readings[best].pace_ms,
                best.workers < start.workers,
            )
            is_cheaper |= best.workers == start.workers and search.cost(best) < search.cost(start)
            self._confirmations.append(confirm(words, gain, rate_at(start), rate_at(best), is_cheaper=is_cheaper))
            if not self._confirmations[-1].confirmed:
                return
        self._recommended += words

    def _run(
        self, doing: str, function: Callable[..., Any], changes: dict[str, object], seed: int | None = None
    ) -> Outcome:
        """With a `seed`, it is a trial on the clips that the survey found."""
        number, settings = next(self._started), self._settings.changed(changes)
        what = " ".join(f"{key}={value}" for key, value in changes.items())
        if seed is not None:
            what = what or "the setting that you gave"
            settings = settings.changed(self._survey.same_reading | {"seed": (settings.seed + seed) % 2**31})
        self._status.say(f"{doing} {what}".strip(), number / max(USUAL_JOBS, number + 4))
        return self._jobs.run(function, settings)
