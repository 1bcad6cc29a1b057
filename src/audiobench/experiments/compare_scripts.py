"""`audiobench compare 'python a.py' 'python b.py'`: their loaders take brief turns, and then their training does."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from statistics import fmean

from audiobench.analysis.differences import accounting_changes, costs_by_function
from audiobench.analysis.races import LOADING_START_MARGIN, TRAINING_START_MARGIN, inverse, speed_ratio
from audiobench.analysis.slowdown import outcome_of
from audiobench.experiments.script_commands import ScriptCommand
from audiobench.experiments.script_pacing import Pacer
from audiobench.experiments.script_turns import Heat, RunningScript, ScriptEndedError, Venue
from audiobench.findings.requirements import slowdown_findings
from audiobench.report.results import CompareScriptsResult
from audiobench.result.changes import Outcome
from audiobench.result.hotspots import Hotspot
from audiobench.result.races import CommandRow, Turn
from audiobench.script.turns.messages import Digests, Greeting, Load, Loaded, Sample
from audiobench.script.turns.sameness import first_difference, first_epoch
from audiobench.timing.loading import MOST_TIMED_BATCHES, READY_SHARE, Pace
from audiobench.timing.race import Entrant, race
from audiobench.timing.sampling import phase_seconds

# Of measure.seconds, for each command.
LOADING_SHARE = 0.5
TRAINING_SHARE = 0.2
FINISHING_SHARE = 0.5  # the most that is spent on the rest of an epoch, so that all of it is compared
LOADING_TURN_MS = 50.0
TRAINING_TURNS = 10
LEAST_ROUNDS = 4
MOST_HEATS = 8
PROBE_MS = 400.0  # of a loader's work, in which its pace and its queue are found
ALIKE_RATIO = 1.5  # loaders this close in pace are timed on the same batches
SAME_SIZE_RATIO = 1.02  # batches this close in clips are compared as they are


class _Entry:
    """One command, over all its starts."""

    def __init__(self, command: ScriptCommand) -> None:
        self.command = command
        self.greetings: list[Greeting] = []
        self.batches: list[list[Digests]] = []  # of its first start, by rank
        self.loads: list[tuple[float, float]] = []  # of each turn: a batch's ms, and its clips
        self.turns: list[Turn] = []
        self.hotspots: list[Hotspot] | None = None

    def join(self, script: RunningScript, turn_ms: float) -> None:
        """Go on with a new start."""
        self.script = script
        self.pulls = 0
        self._is_first_start = not self.greetings
        if self._is_first_start:
            self.greetings = script.greetings
            self.batches = [[] for _ in script.greetings]
            self.pacer = Pacer(script.greetings[0], turn_ms)
        self.pace = self._probe()

    def load(self, request: Load) -> list[Loaded]:
        replies: list[Loaded] = self.script.ask(request)
        self.pulls += request.untimed + request.timed
        if self._is_first_start:
            for batches, reply in zip(self.batches, replies, strict=True):
                batches += reply.batches
            if {} in replies[0].batches:
                self.pacer.epochs.batches = len(first_epoch(self.batches[0]))
        return replies

    def take_loading_turn(self, request: Load) -> bool:
        replies = self.load(request)
        self.loads.append((max(fmean(reply.pulls_ms) for reply in replies), replies[0].clips_per_batch))
        return True

    def take_training_turn(self) -> bool:
        request = self.pacer.request(replace(self.pace, step_ms=self.pacer.step_ms), self.turns)
        try:
            turn = self.pacer.read(self.script.ask(request))
        except ScriptEndedError:
            if not self.turns:
                self.pacer.shorten(request)
            raise
        assert turn
        self.turns.append(turn)
        return True

    def finish_epoch(self, seconds: float) -> None:
        """Read the rest of the first epoch, if that may fit in `seconds`."""
        affordable = int(1e3 * seconds / self.pace.loader_ms)
        known = self.pacer.epochs.batches
        if not self._is_first_start or (known and known - len(self.batches[0]) > affordable):
            return
        for _ in range(0, affordable, size := math.ceil(PROBE_MS / self.pace.loader_ms)):
            if {} not in self.batches[0]:
                self.load(Load(0, size))
        time.sleep(self.pace.filling_ms / 1e3)

    def _probe(self) -> Pace:
        """A thread or a wrapper may hide a queue, so batches that come without a wait count as queued."""
        setting = self.greetings[0].setting
        burst = setting.num_workers if setting else 1
        capacity = burst * setting.prefetch_factor if setting else 0
        time.sleep(PROBE_MS / 1e3)
        pulls_ms: list[float] = []
        while len(pulls_ms) < MOST_TIMED_BATCHES and (sum(pulls_ms) < PROBE_MS or len(pulls_ms) <= capacity + burst):
            pulls_ms += self.load(Load(0, max(2, 2 * burst, capacity, len(pulls_ms))))[0].pulls_ms
        later_ms = pulls_ms[-max(1, burst) * max(1, len(pulls_ms) // 2 // max(1, burst)) :]
        loader_ms = max(1e-3, fmean(later_ms))
        ready = next((at for at, pull_ms in enumerate(pulls_ms) if pull_ms > READY_SHARE * loader_ms), 0)
        pace = Pace(loader_ms, self.pacer.step_ms, burst, max(capacity, ready))
        time.sleep(pace.filling_ms / 1e3)
        return pace


def compare_scripts(
    commands: Sequence[ScriptCommand], max_slowdown: float | None, venue: Venue, say: Callable[[str], None]
) -> CompareScriptsResult:
    """Race the commands against the first."""
    entries = list(map(_Entry, commands))
    apart_because = _race_together(entries, venue, say)
    if apart_because:
        entries = list(map(_Entry, commands))
        _race_apart(entries, venue, say)
    rows = [_row(entry, entries[0], is_apart=bool(apart_because)) for entry in entries]
    outcome = None if max_slowdown is None else _worst_outcome(rows, max_slowdown)
    first = entries[0].greetings[0]
    return CompareScriptsResult(
        findings=slowdown_findings(outcome, max_slowdown),
        environment=first.environment,
        rows=rows,
        scripts=[entry.greetings[0].facts for entry in entries],
        apart_because=apart_because,
        max_slowdown=max_slowdown,
        outcome=outcome,
        counts_between_epochs=all(entry.pacer.epochs.between_ms is not None for entry in entries),
        is_on_gpu=bool(first.gpu_bytes),
        starts=venue.starts,
        files=venue.files,
    )


def _race_together(entries: list[_Entry], venue: Venue, say: Callable[[str], None]) -> str:
    """Give the reason, if they cannot be alive together. Scripts that run out of steps are started again."""
    seconds = venue.settings.measure.seconds
    for heats in range(1, MOST_HEATS + 1):
        with closing(Heat(venue)) as heat:
            scripts: list[RunningScript] = []
            for entry in entries:
                if scripts and not scripts[-1].leaves_room():
                    return "they do not fit in memory together"
                say(f"Starting {entry.command.text}")
                try:
                    scripts.append(heat.start(entry.command))
                except ScriptEndedError:
                    if not scripts:
                        raise
                    return "one could not start beside another"
            for entry, script in zip(entries, scripts, strict=True):
                entry.join(script, 1e3 * TRAINING_SHARE * seconds / TRAINING_TURNS)
            if heats == 1:
                _time_loaders(entries, seconds, LOADING_SHARE * seconds, say)
            try:
                _time_training(entries, seconds, TRAINING_TURNS, say)
            except ScriptEndedError:
                rounds = min(len(entry.turns) for entry in entries)
                for entry in entries:
                    del entry.turns[rounds:]
                if rounds < LEAST_ROUNDS and heats < MOST_HEATS:
                    continue
                if rounds < 2:
                    raise
            return ""
    return ""


def _race_apart(entries: list[_Entry], venue: Venue, say: Callable[[str], None]) -> None:
    seconds = venue.settings.measure.seconds

    def run_afresh(entry: _Entry) -> bool:
        say(f"Starting {entry.command.text}")
        with closing(Heat(venue)) as heat:
            entry.join(heat.start(entry.command), 1e3 * TRAINING_SHARE * seconds / LEAST_ROUNDS)
            earlier = len(entry.loads)
            _time_loaders([entry], seconds, LOADING_SHARE * seconds / LEAST_ROUNDS, say)
            entry.loads[earlier:] = [_mean_load(entry.loads[earlier:])]
            _time_training([entry], seconds, len(entry.turns) + 1, say)
        return True

    for rounds in race([Entrant(partial(run_afresh, entry)) for entry in entries]):
        if rounds == LEAST_ROUNDS:
            break


def _time_loaders(entries: list[_Entry], seconds: float, each_seconds: float, say: Callable[[str], None]) -> None:
    say("Timing the loaders")
    requests = _loading_requests(entries)
    deadline_s = time.monotonic() + each_seconds * len(entries)
    entrants = [Entrant(partial(entry.take_loading_turn, requests[entry])) for entry in entries]
    for turns in race(entrants):
        if turns % 2 == 0 and turns >= 2 * LEAST_ROUNDS and time.monotonic() > deadline_s:
            break
    say("Comparing the batches, and sampling the loaders")
    for entry in entries:
        entry.finish_epoch(FINISHING_SHARE * seconds)
        if entry.hotspots is None:
            entry.hotspots = entry.script.ask(Sample(None, phase_seconds(seconds)))[0]
            time.sleep(entry.pace.filling_ms / 1e3)


def _loading_requests(entries: list[_Entry]) -> dict[_Entry, Load]:
    """Loaders of like pace take the same batches in each round, so that the batches' own sizes cancel."""
    paces = {entry: entry.pace for entry in entries}
    loaders_ms = [pace.loader_ms for pace in paces.values()]
    if max(loaders_ms) < ALIKE_RATIO * min(loaders_ms):
        burst = math.lcm(*(pace.round_batches for pace in paces.values())) * any(pace.burst for pace in paces.values())
        shared = Pace(max(loaders_ms), 1.0, burst, max(pace.capacity for pace in paces.values()))
        paces = dict.fromkeys(entries, shared)
        most_pulls = max(entry.pulls for entry in entries)
        for entry in entries:
            entry.load(Load(most_pulls - entry.pulls, 1, shared.filling_ms))
    requests = {}
    for entry, pace in paces.items():
        untimed = pace.capacity + pace.burst
        timed = pace.in_rounds(max(untimed, min(MOST_TIMED_BATCHES, LOADING_TURN_MS / pace.loader_ms)))
        requests[entry] = Load(untimed, timed, pace.filling_ms)
    return requests


def _time_training(entries: list[_Entry], seconds: float, turns: int, say: Callable[[str], None]) -> None:
    say("Timing training")
    for _ in race([Entrant(entry.take_training_turn) for entry in entries]):
        if len(entries[0].turns) >= turns:
            break
    for entry in entries:
        if entry.pacer.epochs.between_ms is None and entry.pacer.has_short_epochs(entry.turns):
            entry.pacer.end_epoch(entry.script, seconds)


def _row(entry: _Entry, baseline: _Entry, *, is_apart: bool) -> CommandRow:
    loader_ms, clips = _mean_load(entry.loads)
    epochs = entry.pacer.epochs
    if epochs.between_ms is None or baseline.pacer.epochs.between_ms is None:  # it counts for both, or for neither
        epochs = replace(epochs, between_ms=None)
    compared = min(len(entry.batches[0]), len(baseline.batches[0]))
    difference = _difference(entry, baseline) if entry is not baseline else ""
    row = CommandRow(
        command=entry.command.text,
        loader_ms=loader_ms,
        pace_ms=epochs.pace_ms(entry.turns),
        wait_share=None if entry.greetings[0].facts.is_prefetched else epochs.wait_share(entry.turns),
        clips_per_batch=clips,
        same_batches=not difference,
        compared_batches=sum(map(bool, entry.batches[0][:compared])),
        is_whole_epoch={} in entry.batches[0][:compared],
        difference=difference,
        hotspots=entry.hotspots or [],
        loading_ms=_rounds_ms(entry, is_apart=is_apart),
        training_ms=epochs.paces_ms(entry.turns),
    )
    if entry is baseline:
        return row
    size_ratio = len(entry.greetings) * clips / (len(baseline.greetings) * _mean_load(baseline.loads)[1])
    if row.same_batches or 1 / SAME_SIZE_RATIO < size_ratio < SAME_SIZE_RATIO:
        size_ratio = 1.0
    base_epochs = (
        baseline.pacer.epochs if epochs.between_ms is not None else replace(baseline.pacer.epochs, between_ms=None)
    )
    loading = speed_ratio(
        [round_ms / size_ratio for round_ms in row.loading_ms],
        _rounds_ms(baseline, is_apart=is_apart),
        LOADING_START_MARGIN,
    )
    training = speed_ratio(
        [pace_ms / size_ratio for pace_ms in row.training_ms],
        base_epochs.paces_ms(baseline.turns),
        TRAINING_START_MARGIN,
    )
    changes = accounting_changes(
        costs_by_function(baseline.hotspots or []),
        costs_by_function(row.hotspots),
        inverse(loading),
        has_same_workers=entry.pace.burst == baseline.pace.burst and size_ratio == 1,
    )
    return replace(row, preprocessing=loading, training=training, changes=changes, size_ratio=size_ratio)


def _difference(entry: _Entry, baseline: _Entry) -> str:
    if len(entry.batches) != len(baseline.batches):
        return "it has another number of ranks"
    for ours, theirs in zip(entry.batches, baseline.batches, strict=True):
        if difference := first_difference(ours, theirs):
            return difference
    for our, their in zip(entry.greetings, baseline.greetings, strict=True):
        if our.epoch_batches and their.epoch_batches and our.epoch_batches != their.epoch_batches:
            return f"its epoch has {our.epoch_batches:,} batches, and not {their.epoch_batches:,}"
        if any(ours != theirs for ours, theirs in zip(our.model_inputs, their.model_inputs, strict=False)):
            return "its loader gives the same, but they differ by the time that they reach the model"
    return ""


def _rounds_ms(entry: _Entry, *, is_apart: bool) -> list[float]:
    """A round is there and back, or one fresh run."""
    size = 1 if is_apart else 2
    return [_mean_load(entry.loads[start : start + size])[0] for start in range(0, len(entry.loads), size)]


def _mean_load(loads: Sequence[tuple[float, float]]) -> tuple[float, float]:
    return fmean(batch_ms for batch_ms, _ in loads), fmean(clips for _, clips in loads)


def _worst_outcome(rows: Sequence[CommandRow], max_slowdown: float) -> Outcome:
    outcomes = {outcome_of(inverse(row.preprocessing).interval, 1 + max_slowdown) for row in rows if row.preprocessing}
    order: list[Outcome] = ["exceeded", "too_noisy", "met"]
    return min(outcomes, key=order.index)
