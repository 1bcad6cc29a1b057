"""`audiobench tune train.py`: search, check the batches, confirm, and say what to edit."""

import shlex
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial

from audiobench.analysis.races import TRAINING_START_MARGIN, speed_ratio
from audiobench.distributed.budget import rank_budget
from audiobench.errors import InputError
from audiobench.experiments.script_checks import BatchChecks
from audiobench.experiments.script_commands import ScriptCommand
from audiobench.experiments.script_pacing import Pacer
from audiobench.experiments.script_turns import RestartingScript, ScriptEndedError, Venue, with_failures
from audiobench.findings.edits import Outcome, changes_words, edits_of, tuning_findings
from audiobench.report.results import TuneScriptResult
from audiobench.result.hotspots import Hotspot
from audiobench.result.races import LoaderSetting, TriedSetting, Turn
from audiobench.result.rows import Ratio
from audiobench.result.tuning import Budget
from audiobench.script.turns.messages import Sample
from audiobench.timing.loading import Pace
from audiobench.timing.race import Entrant, race
from audiobench.timing.sampling import phase_seconds
from audiobench.tuning.script_search import WAITING_SHARE, SettingSearch

TURN_SHARE = 1 / 30  # of measure.seconds
SEARCHING_RATIO = 1.5  # times measure.seconds, after which close settings get only one more turn
LEAST_CONFIRMING_TURNS = 4
MOST_CONFIRMING_TURNS = 10  # as far as they fit in measure.seconds
WORTHWHILE_GAIN = 1.05


def tune_script(words: Sequence[str], venue: Venue, say: Callable[[str], None]) -> TuneScriptResult:
    """Tune `python *words`."""
    with closing(RestartingScript(ScriptCommand(shlex.join(words), list(words)), venue, say)) as script:
        result = _Tuning(script, venue.settings.measure.seconds, say).run()
    reasons = {trial.reason for trial in result.trials}  # each of which has a finding of its own
    venue.failures[:] = [failure for failure in venue.failures if failure.traceback not in reasons]
    return with_failures(result, venue)


class _Tuning:
    def __init__(self, script: RestartingScript, seconds: float, say: Callable[[str], None]) -> None:
        self._script = script
        self._seconds = seconds
        self._say = say
        self._greeting = greeting = script.running().greetings[0]
        if not (greeting.setting and greeting.traits):
            raise InputError(
                f"tune sets a DataLoader's arguments, and this script trains on a {greeting.facts.loaders[-1].kind}. "
                "To prove a change of your own, use audiobench compare."
            )
        self._start = greeting.setting
        self._budget = _budget_of_rank(greeting.facts.world_size)
        self._pacer = Pacer(greeting, 1e3 * TURN_SHARE * seconds)
        keywords = greeting.facts.sites.keys() | {"num_workers"}
        if not greeting.gpu_bytes:
            keywords.discard("pin_memory")
        self._search = SettingSearch(self._start, keywords, self._budget, self._pacer.epochs, self._take_turn)
        self._checks = BatchChecks(script, self._pacer, self._start, greeting.traits, seconds)
        self._search.is_allowed = self._checks.is_allowed
        self._failures: dict[LoaderSetting, str] = {}

    def run(self) -> TuneScriptResult:
        try:
            self._pacer.warm_up(self._script.ask, self._start)
        except ScriptEndedError:
            if not self._pacer.first_turn:
                raise
        deadline_s = time.monotonic() + SEARCHING_RATIO * self._seconds
        search = partial(self._search.run, lambda: time.monotonic() < deadline_s)
        chosen = search()
        while chosen != self._start and not self._is_safe(chosen):
            chosen = search()
        rounds = {} if chosen == self._start else self._confirm(chosen)
        pacer = self._pacer
        is_chosen = bool(rounds) and _is_worthwhile(self._gain(rounds, chosen))
        kept = chosen if is_chosen else self._start
        hotspots = self._sample(kept)
        if is_chosen and not self._checks.has_ended_epoch and pacer.has_short_epochs(rounds[chosen]):
            pacer.end_epoch(self._script.running(), self._seconds)

        for setting, turns in rounds.items():
            self._search.turns[setting] = turns
        gain = self._gain(rounds, chosen) if rounds else None
        outcome = Outcome(
            kept=kept,
            is_saturated=self._search.is_saturated(kept),
            short_of=self._search.short_of,
            own_generators=self._checks.own_generators,
            refuses_persistence=self._checks.has_ended_epoch and not self._checks.may_persist,
        )
        result = TuneScriptResult(
            findings=[],
            environment=self._greeting.environment,
            script=self._greeting.facts,
            edits=edits_of(self._start, kept, self._greeting.facts, self._checks.sameness.get(kept)),
            gain=gain,
            trials=list(map(self._tried, self._search.turns)),
            chosen=list(self._search.turns).index(kept),
            budget=self._budget,
            epoch_batches=pacer.epochs.batches,
            between_epochs_ms=pacer.epochs.between_ms,
            is_split_on_trust=is_chosen and self._checks.is_on_trust,
            hotspots=hotspots,
            is_on_gpu=bool(self._greeting.gpu_bytes),
        )
        return replace(result, findings=list(tuning_findings(result, outcome)))

    def _take_turn(self, setting: LoaderSetting, earlier: Sequence[Turn] | None = None) -> Turn | None:
        if earlier is None:
            self._say(f"Trying {changes_words(self._start, setting)}")
            earlier = self._search.turns.get(setting, [])
        request = self._pacer.request(self._expected_pace(setting), earlier, setting)
        while True:
            try:
                replies = self._script.ask(request)
            except ScriptEndedError as error:
                if error.has_finished and request.steps > 2:
                    request = self._pacer.shorten(request)
                    continue
                if setting == self._start:
                    raise
                self._failures[setting] = error.traceback or str(error)
                return None
            if failure := max(reply.failure for reply in replies):
                self._failures[setting] = failure
            return self._pacer.read(replies)

    def _expected_pace(self, setting: LoaderSetting) -> Pace:
        """Go by the turn in which a batch's making took least, since a loader that keeps up only shows a bound."""
        workers = setting.num_workers
        step_ms = self._pacer.step_ms
        turns = self._search.turns
        assert self._pacer.first_turn
        seen = [(known, turn) for known in turns for turn in turns[known]] or [(self._start, self._pacer.first_turn)]
        starved = [
            turn.period_ms * known.num_workers if known.num_workers else turn.wait_ms
            for known, turn in seen
            if turn.wait_ms > WAITING_SHARE * turn.period_ms
        ]
        loader_ms = min(starved, default=step_ms / 2) / max(1, workers)
        if (own := turns.get(setting)) and workers and own[-1].wait_ms > WAITING_SHARE * own[-1].period_ms:
            loader_ms = own[-1].period_ms
        return Pace(max(1e-3, loader_ms), step_ms, workers, workers * setting.prefetch_factor)

    def _confirm(self, chosen: LoaderSetting) -> dict[LoaderSetting, list[Turn]]:
        """A search picks its luckiest setting, so the gain comes from new turns alone."""
        self._say(f"Confirming {changes_words(self._start, chosen)}")
        rounds: dict[LoaderSetting, list[Turn]] = {self._start: [], chosen: []}

        def take_turn(setting: LoaderSetting) -> bool:
            if turn := self._take_turn(setting, rounds[setting]):
                rounds[setting].append(turn)
            return bool(turn)

        deadline_s = time.monotonic() + self._seconds
        for turns in race([Entrant(partial(take_turn, setting)) for setting in rounds]):
            if chosen in self._failures:
                self._search.turns[chosen] = []
                return {}
            if turns == MOST_CONFIRMING_TURNS or (turns >= LEAST_CONFIRMING_TURNS and time.monotonic() > deadline_s):
                break
        return rounds

    def _gain(self, rounds: dict[LoaderSetting, list[Turn]], chosen: LoaderSetting) -> Ratio:
        paces_ms = self._pacer.epochs.paces_ms
        return speed_ratio(paces_ms(rounds[chosen]), paces_ms(rounds[self._start]), TRAINING_START_MARGIN)

    def _sample(self, setting: LoaderSetting) -> list[Hotspot]:
        if self._pacer.epochs.wait_share(self._search.turns[setting]) <= WAITING_SHARE:
            return []
        self._say("Sampling the loader")
        return list(self._script.ask(Sample(setting, phase_seconds(self._seconds)))[0])

    def _tried(self, setting: LoaderSetting) -> TriedSetting:
        epochs = self._pacer.epochs
        if not (turns := self._search.turns[setting]):
            return TriedSetting(setting, None, reason=self._failures[setting])
        return TriedSetting(
            setting,
            pace_ms=epochs.pace_ms(turns),
            wait_share=None if self._greeting.facts.is_prefetched else epochs.wait_share(turns),
            memory_bytes=self._search.memory_bytes(setting),
            sameness=self._checks.sameness.get(setting),
            turns=turns,
        )

    def _is_safe(self, setting: LoaderSetting) -> bool:
        self._say(f"Checking the batches of {changes_words(self._start, setting)}")
        try:
            self._checks.check(setting)
        except ScriptEndedError as error:
            self._failures[setting] = error.traceback or str(error)
            self._search.turns[setting] = []
            return False
        return self._checks.is_allowed(setting)


def _is_worthwhile(gain: Ratio) -> bool:
    return gain.value >= WORTHWHILE_GAIN and gain.interval[0] > 1


def _budget_of_rank(ranks: int) -> Budget:
    """The script may have started its ranks itself."""
    own = rank_budget()
    share = own.local_ranks / ranks
    memory = (int(share * own.memory_bytes), int(share * own.shared_bytes))
    return Budget(ranks, share * own.cores, share * own.physical_cores, *memory)
