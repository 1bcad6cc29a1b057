"""`audiobench tune`: the batch size, then the loader, each confirmed afresh."""

import itertools
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, cast

from audiobench.config.settings import Settings
from audiobench.experiments.child import Outcome
from audiobench.experiments.runner import Runner
from audiobench.experiments.tasks import Inspection, inspect_setup, judge_in_turns, probe_batch, time_block
from audiobench.findings.tuning import tuning_findings
from audiobench.report.results import TuneResult
from audiobench.result.timings import Timings
from audiobench.result.tuning import BatchTrial, Setting
from audiobench.tuning.batch_size import KNEE, fits, is_out_of_memory, knee, search_sizes
from audiobench.tuning.confirm import Rate, confirm
from audiobench.tuning.search import Judge, Search, Space

TRIAL_SHARE = 0.1  # of measure.seconds
LONG_TRIAL_SECONDS = 10  # if its loader made a trial this long, its turns would not be brief either
USUAL_JOBS = 14  # for the progress bar
FIRST_TURN_SEED = 100  # past those of the trials


class Trials:
    """Fresh jobs on one setup, each with a few settings changed. All read the clips that its inspection found."""

    def __init__(self, runner: Runner, settings: Settings) -> None:
        self.runner = runner
        self.settings = settings
        runner.progress("Timing the stages", 0.0)
        self.found: Inspection = runner.run(inspect_setup, settings).unwrap()
        setup = self.found.setup
        self.start = Setting(setup.workers, "thread" if setup.has_threads else "process", setup.prefetch)
        self.reasons: dict[Setting, str] = {}  # of those that failed
        self.clips_read = 0
        self._latest: dict[Setting, Timings] = {}
        self._started = itertools.count(1)
        self._turn_seeds = itertools.count(FIRST_TURN_SEED)

    def run(self, doing: str, task: Callable[..., Any], changes: dict[str, object], seed: int) -> Outcome:
        number = next(self._started)
        what = " ".join(f"{key}={value}" for key, value in changes.items())
        self.runner.progress(f"{doing} {what}".strip(), number / max(USUAL_JOBS, number + 4))
        same = self.found.same_reading | {"seed": (self.settings.seed + seed) % 2**31}
        return self.runner.run(task, self.settings.changed(changes | same))

    def time(self, setting: Setting, seed: int = 0) -> Timings | None:
        """Time one block of `setting`; None if it failed."""
        task = partial(time_block, share=TRIAL_SHARE, earlier=self._latest.get(setting))
        changes = self.start.changes_to(setting)
        doing = "Trying" if changes else "Trying the setting that you gave"
        outcome = self.run(doing, task, changes, seed)
        if outcome.status:
            self.reasons[setting] = outcome.reason
            return None
        self._latest[setting] = outcome.value.timings
        self.clips_read = self.clips_read + outcome.value.clips_read
        return self._latest[setting]

    def in_turns(self, settings: list[Setting], judge: Judge[Any], usual_seconds: float) -> Any:
        """Judge brief turns. Give None where turns would be long, or cold loaders would warm each other."""
        longest_s = max(LONG_TRIAL_SECONDS, 2 * TRIAL_SHARE * self.settings.measure.seconds)
        if self.found.setup.is_cold or any(self._latest[setting].elapsed_seconds > longest_s for setting in settings):
            return None
        entrants = [(self.start.changes_to(setting), self._latest[setting]) for setting in settings]
        task = partial(judge_in_turns, entrants=entrants, usual_seconds=usual_seconds, judge=judge)
        return self.run(f"Timing {len(settings)} settings in turns", task, {}, next(self._turn_seeds)).value


def tune(runner: Runner) -> None:
    settings = runner.settings
    with runner.joined(settings):
        trials = Trials(runner, settings)
        result = TuneResult(
            summary=None,
            findings=[],
            recommended=[],
            trials=[],
            batch_trials=[],
            confirmations=[],
            finished=False,
            budget=trials.found.budget,
            setup=trials.found.setup,
            environment=trials.found.environment,
        )
        if settings.tune.batch and result.setup.emulated == "no" and not settings.loader.bucket_sizes:
            result, changes = _tune_batch(trials, result)
            if changes:
                trials = Trials(runner, settings.changed(changes))
        _tune_loader(trials, result)


def _tune_batch(trials: Trials, result: TuneResult) -> tuple[TuneResult, dict[str, object]]:
    """Give the result so far, and the change to make, if any."""
    loader = trials.settings.loader
    key = "loader.batch_seconds" if loader.batch_seconds else "loader.batch_size"
    start = loader.batch_seconds or loader.batch_size

    def probe(size: float, seed: int = 0) -> BatchTrial:
        task = partial(probe_batch, size=size, with_memory=not seed)
        outcome = trials.run("Confirming:" if seed else "Trying", task, {key: size}, seed)
        if outcome.status:
            return BatchTrial(size, "out_of_memory" if is_out_of_memory(outcome.reason) else "failed", outcome.reason)
        return cast(BatchTrial, outcome.value)

    def rate_at(size: float) -> Rate:
        seeds = itertools.count(1)
        return lambda: probe(size, next(seeds)).rate

    sizes = search_sizes(start, probe, on_host=result.environment["gpu"] is None)
    result = replace(result, batch_trials=sizes)
    trials.runner.save(result)
    if (size := knee(sizes)) is None or size == start or sizes[0].status == "failed":
        return result, {}
    words = [f"{key}={size:g}"]
    if fits(sizes[0]):  # a change of optimisation has to earn itself by speed
        if (gain := next(trial.rate for trial in sizes if trial.size == size) / sizes[0].rate) < KNEE:
            return result, {}
        pair = [rate_at(start), rate_at(size)]
        confirmation = confirm(pair, 0, overrides=words, predicted_gain=gain, is_cheaper=False)
        result = replace(result, confirmations=[confirmation])
        if not confirmation.confirmed:
            return result, {}
    return replace(result, recommended=words), {key: size}


def _tune_loader(trials: Trials, result: TuneResult) -> None:
    setup = trials.found.setup
    start = trials.start
    is_native = trials.found.setup.traits.native_threads

    def save(result: TuneResult) -> None:
        distinct = min(trials.clips_read, setup.corpus.clips)
        read = replace(setup, clips_read=trials.clips_read, distinct_clips_read=distinct)
        result = replace(result, setup=read, trials=search.trials(trials.reasons))
        summary = result.chosen.summary if result.chosen else None
        trials.runner.save(replace(result, summary=summary, findings=tuning_findings(result, search.readings)))

    def attempt(setting: Setting) -> Timings | None:
        if search.repeats:
            save(result)
        return trials.time(setting, len(search.repeats.get(setting, ())))

    def in_turns(settings: list[Setting], judge: Judge[Any]) -> Any:
        save(result)
        return trials.in_turns(settings, judge, search.usual_seconds())

    space = Space(trials.found.budget, least_workers=1 if is_native else 0, pools=not is_native)
    search = Search(start, space, attempt, setup, in_turns)
    best = search.run()
    words = start.overrides_to(best) if best else []
    if best and words and start in search.readings:
        gain = search.readings[start].pace_ms / search.readings[best].pace_ms
        judge = partial(
            confirm, overrides=words, predicted_gain=gain, is_cheaper=search.cost(best) < search.cost(start)
        )
        confirmation = search.judged([start, best], judge)
        result = replace(result, confirmations=[*result.confirmations, confirmation])
        if not confirmation.confirmed:
            words = []
    save(replace(result, recommended=result.recommended + words, finished=True))
