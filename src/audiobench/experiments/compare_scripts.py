"""`audiobench compare 'python a.py' 'python b.py'`: their loaders take brief turns, and then their training does."""

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from statistics import fmean

from audiobench.analysis.differences import accounting_changes, costs_by_function
from audiobench.analysis.races import TRAINING_START_MARGIN, inverse, loading_start_margin, speed_ratio
from audiobench.analysis.slowdown import outcome_of
from audiobench.experiments.script_commands import ScriptCommand
from audiobench.experiments.script_entry import Entry, LoadingTurn, loading_requests
from audiobench.experiments.script_turns import Heat, RunningScript, ScriptEndedError, Venue, with_failures
from audiobench.findings.requirements import slowdown_findings
from audiobench.report.results import CompareScriptsResult
from audiobench.result.changes import Outcome
from audiobench.result.races import CommandRow
from audiobench.script.turns.sameness import first_difference, first_epoch, is_equal
from audiobench.timing.race import Entrant, race
from audiobench.timing.sampling import phase_seconds

# Of measure.seconds, for each command.
LOADING_SHARE = 0.6
TRAINING_SHARE = 0.2
FINISHING_SHARE = 0.5  # the most that is spent on the rest of an epoch, so that all of it is compared
TRAINING_TURNS = 10
OVERRUN = 2  # times the share of training, for the steps that are not timed
LEAST_ROUNDS = 4
MOST_ROUNDS = 24  # into which the loaders' turns are grouped, since neighbouring turns share their noise
MOST_HEATS = 8
SAME_SIZE_RATIO = 1.02  # batches this close in clips are compared as they are

Say = Callable[[str], None]


def compare_scripts(
    commands: Sequence[ScriptCommand], max_slowdown: float | None, venue: Venue, say: Say
) -> CompareScriptsResult:
    """Race the commands against the first."""
    entries = list(map(Entry, commands))
    apart_because = _race_together(entries, venue, say)
    if apart_because:
        entries = list(map(Entry, commands))
        _race_apart(entries, venue, say)
    counts_between_epochs = all(entry.pacer.epochs.between_ms is not None for entry in entries)
    if not counts_between_epochs:  # it counts for all, or for none
        for entry in entries:
            entry.pacer.epochs.between_ms = None
    rounds_ms = _loading_rounds_ms(entries)
    rows = [_row(entry, entries[0], loading_ms) for entry, loading_ms in zip(entries, rounds_ms, strict=True)]
    rows[1:] = [_with_ratios(row, rows[0]) for row in rows[1:]]
    outcome = None if max_slowdown is None else _worst_outcome(rows, max_slowdown)
    first = entries[0].greetings[0]
    result = CompareScriptsResult(
        findings=slowdown_findings(outcome, max_slowdown),
        environment=first.environment,
        rows=rows,
        scripts=[entry.greetings[0].facts for entry in entries],
        apart_because=apart_because,
        max_slowdown=max_slowdown,
        outcome=outcome,
        counts_between_epochs=counts_between_epochs,
        is_on_gpu=bool(first.gpu_bytes),
        starts=venue.starts,
        files=venue.files,
    )
    return with_failures(result, venue)


# Timing.


def _race_together(entries: list[Entry], venue: Venue, say: Say) -> str:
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
                _time_loaders(entries, seconds, LOADING_SHARE, say)
            try:
                _time_training(entries, seconds, TRAINING_TURNS, say)
            except ScriptEndedError as error:
                if not (error.has_finished or any(script.has_overrun() for script in scripts)):
                    raise
                if (rounds := _keep_whole_rounds(entries)) < LEAST_ROUNDS and heats < MOST_HEATS:
                    continue
                if rounds < 2:
                    raise
            break
    return ""


def _keep_whole_rounds(entries: list[Entry]) -> int:
    rounds = min(len(entry.training_turns) for entry in entries)
    for entry in entries:
        del entry.training_turns[rounds:]
    return rounds


def _race_apart(entries: list[Entry], venue: Venue, say: Say) -> None:
    seconds = venue.settings.measure.seconds

    def run_afresh(entry: Entry) -> bool:
        say(f"Starting {entry.command.text}")
        with closing(Heat(venue)) as heat:
            entry.join(heat.start(entry.command), 1e3 * TRAINING_SHARE * seconds / LEAST_ROUNDS)
            earlier = len(entry.loading_turns)
            _time_loaders([entry], seconds, LOADING_SHARE / LEAST_ROUNDS, say)
            turns = entry.loading_turns[earlier:]
            entry.loading_turns[earlier:] = [LoadingTurn(*map(fmean, zip(*turns, strict=True)))]
            _time_training([entry], seconds, len(entry.training_turns) + 1, say)
        return True

    for rounds in race([Entrant(partial(run_afresh, entry)) for entry in entries]):
        if rounds == LEAST_ROUNDS:
            break


def _time_loaders(entries: list[Entry], seconds: float, share: float, say: Say) -> None:
    say("Timing the loaders")
    requests = zip(entries, loading_requests(entries), strict=True)
    deadline_s = time.monotonic() + share * seconds * len(entries)
    for turns in race([Entrant(partial(entry.take_loading_turn, request)) for entry, request in requests]):
        if turns % 2 == 0 and turns >= LEAST_ROUNDS and time.monotonic() > deadline_s:
            break
    say("Comparing the batches, and sampling the loaders")
    for entry in entries:
        entry.finish_epoch(FINISHING_SHARE * seconds)
        entry.sample(phase_seconds(seconds))


def _time_training(entries: list[Entry], seconds: float, turns: int, say: Say) -> None:
    say("Timing training")
    deadline_s = time.monotonic() + OVERRUN * TRAINING_SHARE * seconds * len(entries)
    for _ in race([Entrant(entry.take_training_turn) for entry in entries]):
        if len(entries[0].training_turns) >= (turns if time.monotonic() < deadline_s else min(turns, LEAST_ROUNDS)):
            break
    for entry in entries:
        entry.end_epoch(seconds)


# Concluding.


def _loading_rounds_ms(entries: list[Entry]) -> list[list[float]]:
    """Give each one's time for a batch in each round, from the turns in which all had batches to make."""
    turns_ms = zip(*([turn.batch_ms or 0.0 for turn in entry.loading_turns] for entry in entries), strict=True)
    whole = [batches_ms for batches_ms in turns_ms if all(batches_ms)]
    size = 1 if len(whole) < 2 * LEAST_ROUNDS else 2 * max(1, len(whole) // (2 * MOST_ROUNDS))
    starts = range(0, len(whole) - size + 1, size)
    return [[fmean(own_ms[start : start + size]) for start in starts] for own_ms in zip(*whole, strict=True)]


def _row(entry: Entry, baseline: Entry, loading_ms: list[float]) -> CommandRow:
    epochs = entry.pacer.epochs
    turns = entry.training_turns
    compared = entry.batches[0][: len(baseline.batches[0])]
    difference = "" if entry is baseline else _difference(entry, baseline)
    return CommandRow(
        command=entry.command.text,
        ranks=len(entry.greetings),
        workers=entry.pace.burst,
        loader_ms=fmean(loading_ms),
        loading_cpu_ms=fmean(turn.loading_cpu_ms for turn in turns),
        pace_ms=epochs.pace_ms(turns),
        wait_share=None if entry.greetings[0].facts.is_prefetched else epochs.wait_share(turns),
        clips_per_batch=fmean(turn.clips_per_batch for turn in entry.loading_turns),
        same_batches=not difference,
        compared_batches=len(first_epoch(compared)),
        has_next_epoch=_may_compare_next_epoch(entry, baseline),
        is_whole_epoch={} in compared,
        difference=difference,
        hotspots=entry.hotspots or [],
        loading_ms=loading_ms,
        training_ms=epochs.paces_ms(turns),
    )


def _difference(entry: Entry, baseline: Entry) -> str:
    if len(entry.batches) != len(baseline.batches):
        return "it has another number of ranks"
    for ours, theirs in zip(entry.batches, baseline.batches, strict=True):
        if difference := first_difference(ours, theirs):
            return difference
    for our, their in zip(entry.greetings, baseline.greetings, strict=True):
        if our.epoch_batches and their.epoch_batches and our.epoch_batches != their.epoch_batches:
            return f"its epoch has {our.epoch_batches:,} batches, and not {their.epoch_batches:,}"
        if any(ours != theirs for ours, theirs in zip(our.model_inputs, their.model_inputs, strict=False)):
            return "the loaders give the same, but the models are given other data"
    if _may_compare_next_epoch(entry, baseline) and not all(map(is_equal, entry.glances[1], baseline.glances[1])):
        return "they differ from the second epoch on"
    return ""


def _may_compare_next_epoch(entry: Entry, baseline: Entry) -> bool:
    """Each has had its own turns. If that has set their generators apart already, no more can be learnt."""
    has_both = len(entry.glances) == len(baseline.glances) == 2
    return has_both and all(map(is_equal, entry.glances[0], baseline.glances[0]))


def _with_ratios(row: CommandRow, baseline: CommandRow) -> CommandRow:
    size_ratio = row.ranks * row.clips_per_batch / (baseline.ranks * baseline.clips_per_batch)
    if row.same_batches or 1 / SAME_SIZE_RATIO < size_ratio < SAME_SIZE_RATIO:
        size_ratio = 1.0
    cpu_share = max(side.loading_cpu_ms / side.loader_ms for side in (row, baseline))
    loading = speed_ratio(row.loading_ms, baseline.loading_ms, loading_start_margin(cpu_share), size_ratio)
    training = speed_ratio(row.training_ms, baseline.training_ms, TRAINING_START_MARGIN, size_ratio)
    changes = accounting_changes(
        costs_by_function(baseline.hotspots),
        costs_by_function(row.hotspots),
        inverse(loading),
        has_same_workers=row.workers == baseline.workers and size_ratio == 1,
    )
    return replace(
        row, preprocessing=loading, training=training, changes=changes if loading.differs else [], size_ratio=size_ratio
    )


def _worst_outcome(rows: Sequence[CommandRow], max_slowdown: float) -> Outcome:
    outcomes = {outcome_of(inverse(row.preprocessing).interval, 1 + max_slowdown) for row in rows if row.preprocessing}
    order: list[Outcome] = ["exceeded", "too_noisy", "met"]
    return min(outcomes, key=order.index)
