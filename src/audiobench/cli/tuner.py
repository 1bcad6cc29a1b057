"""The course of `tune`: the batch size, then the loader, each confirmed afresh."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

from audiobench.analysis.tuned import changes_between, overrides_between, trial_rows, tuning_findings
from audiobench.cli import contestant, probes
from audiobench.cli.arguments import Arguments
from audiobench.cli.jobs import Jobs, limit_seconds
from audiobench.cli.progress import Status
from audiobench.cli.ranks import repeating_command
from audiobench.config.compose import fit_to_save
from audiobench.config.settings import Settings
from audiobench.errors import JobError
from audiobench.ranks.fresh import Outcome
from audiobench.result.saved import TuneResult
from audiobench.result.timings import Timings
from audiobench.result.tuning import BatchTrial, Confirmation, Setting
from audiobench.tuning.batch_size import fits, is_out_of_memory, knee, search_sizes
from audiobench.tuning.judges import confirm
from audiobench.tuning.search import Judge, Search, Space

TRIAL_SHARE = 0.1  # of measure.seconds
LONG_TRIAL_SECONDS = 10  # if its loader made it so, its turns would not be brief either
USUAL_JOBS = 14  # for the progress bar


class Tuner:
    def __init__(self, arguments: Arguments, settings: Settings, config: dict[str, Any], status: Status) -> None:
        self._arguments, self._settings, self._config, self._status = arguments, settings, config, status
        self._jobs, self._started = Jobs(settings.output_dir, self.result), count()
        self._timed: dict[Setting, Timings] = {}  # the last time
        self._recommended: list[str] = []
        self._batch_trials: list[BatchTrial] = []
        self._confirmations: list[Confirmation] = []
        self._reasons: dict[Setting, str] = {}
        self._turn_seeds = count(100)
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
        space = Space(self._survey.budget, least_workers=int(setup.is_dali), pools=not setup.is_dali)
        self._search = Search(self._start, space, self._attempt, setup, self._in_turns)

    def time(self, setting: Setting, seed: int = 0) -> Timings | None:
        """One block, in a fresh job."""
        block = partial(contestant.repeat, share=TRIAL_SHARE, earlier=self._timed.get(setting))
        changes = changes_between(self._start, setting)
        outcome = self._run("Trying" if changes else "Trying the setting that you gave", block, changes, seed)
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
            trials=trial_rows(
                self._search.repeats, self._search.readings, self._reasons, setup, self._survey.environment
            ),
            batch_trials=self._batch_trials,
            confirmations=self._confirmations,
            finished=self._finished,
            budget=self._survey.budget,
            setup=setup,
            command=repeating_command(self._arguments, by_torchrun=True),
            config=fit_to_save(self._config),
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
            pair = [rate_at(start), rate_at(size)]
            self._confirmations.append(confirm(pair, 0, overrides=words, predicted_gain=gain, is_cheaper=False))
            if not self._confirmations[-1].confirmed:
                return
        self._settings, self._recommended = self._settings.changed({f"loader.{key}": size}), list(words)
        self.survey()

    def _tune_loader(self) -> None:
        search, start = self._search, self._start
        if (best := search.run()) is None or best == start:
            return
        words = overrides_between(start, best)
        if start in search.readings:
            gain = search.readings[start].pace_ms / search.readings[best].pace_ms
            is_cheaper = search.cost(best) < search.cost(start)
            judge = partial(confirm, overrides=words, predicted_gain=gain, is_cheaper=is_cheaper)
            self._confirmations.append(search.judged([start, best], judge))
            if not self._confirmations[-1].confirmed:
                return
        self._recommended += words

    def _attempt(self, setting: Setting) -> Timings | None:
        if self._search.repeats:
            self._jobs.save()
        return self.time(setting, len(self._search.repeats.get(setting, ())))

    def _in_turns(self, settings: list[Setting], judge: Judge[Any]) -> Any:
        """None where turns cannot serve: loaders that read cold would warm each other's clips."""
        longest_s = max(LONG_TRIAL_SECONDS, 2 * TRIAL_SHARE * self._settings.measure.seconds)
        is_long = any(self._timed[one].elapsed_seconds > longest_s for one in settings)
        if is_long or self._survey.setup.cache.startswith("cold"):
            return None
        self._jobs.save()
        entrants = [(changes_between(self._start, one), self._timed[one]) for one in settings]
        task = partial(
            probes.judge_in_turns, entrants=entrants, usual_seconds=self._search.usual_seconds(), judge=judge
        )
        return self._run(f"Timing {len(settings)} settings in turns", task, {}, next(self._turn_seeds)).value

    def _run(
        self, doing: str, function: Callable[..., Any], changes: dict[str, object], seed: int | None = None
    ) -> Outcome:
        """With a `seed`, it is a trial on the clips that the survey found."""
        number, settings = next(self._started), self._settings.changed(changes)
        what = " ".join(f"{key}={value}" for key, value in changes.items())
        if seed is not None:
            settings = settings.changed(self._survey.same_reading | {"seed": (settings.seed + seed) % 2**31})
        self._status.say(f"{doing} {what}".strip(), number / max(USUAL_JOBS, number + 4))
        return self._jobs.run(function, settings)
