"""One command of a comparison, over all its starts."""

import math
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

from audiobench.experiments.script_commands import ScriptCommand
from audiobench.experiments.script_pacing import Pacer
from audiobench.experiments.script_turns import RunningScript, ScriptEndedError
from audiobench.result.hotspots import Hotspot
from audiobench.result.races import Turn
from audiobench.script.turns.messages import Digests, Glance, Greeting, Load, Loaded, Sample
from audiobench.script.turns.sameness import first_epoch
from audiobench.timing.loading import MOST_TIMED_BATCHES, READY_SHARE, Pace

GLANCED_BATCHES = 8
LONG_EPOCH_SHARE = 0.3  # of the time that a short epoch's end is waited for
PROBE_MS = 400.0  # of a loader's work, in which its pace and its queue are found
LOADING_TURN_MS = 20.0  # a shared core's speed changes within a second, so only very brief turns cancel that
ALIKE_RATIO = 2.0  # loaders this close in pace are timed on the same batches
MAKING_SHARE = 0.8  # of a loader's pace must be its workers' making of batches, for that to stand for it


class LoadingTurn(NamedTuple):
    batch_ms: float | None  # None: the workers had nothing to make, as at an epoch's end
    clips_per_batch: float


class Entry:
    """Call `join` with each start of the command."""

    def __init__(self, command: ScriptCommand) -> None:
        self.command = command
        self.greetings: list[Greeting] = []
        self.batches: list[list[Digests]] = []  # of its first start, by rank
        self.loading_turns: list[LoadingTurn] = []
        self.training_turns: list[Turn] = []
        self.hotspots: list[Hotspot] | None = None
        self.glances: list[list[list[Digests]]] = []  # by rank: before the script ended an epoch, and after

    def join(self, script: RunningScript, training_turn_ms: float) -> None:
        """Go on with a new start."""
        self.script = script
        self.pulls = 0
        self._is_first_start = not self.greetings
        if self._is_first_start:
            self.greetings = script.greetings
            self.batches = [[] for _ in script.greetings]
            self.pacer = Pacer(script.greetings[0], training_turn_ms)
        self._probe()

    def load(self, request: Load) -> list[Loaded]:
        """Have each rank take batches, and keep their digests."""
        replies: list[Loaded] = self.script.ask(request)
        self.pulls += request.untimed + request.timed
        if self._is_first_start:
            for batches, reply in zip(self.batches, replies, strict=True):
                batches += reply.batches
            if {} in replies[0].batches:
                self.pacer.epochs.batches = len(first_epoch(self.batches[0]))
        return replies

    def take_loading_turn(self, request: Load) -> bool:
        """Time the loader alone. With no set rest, its time is what its workers take to fill the queue again."""
        replies = self.load(request)
        batch_ms: float | None = max(fmean(reply.pulls_ms) for reply in replies)
        if request.rest_ms is None:
            batch_ms = max(map(self._making_ms, replies)) or None
        self.loading_turns.append(LoadingTurn(batch_ms, replies[0].clips_per_batch))
        return True

    def take_training_turn(self) -> bool:
        """Time training."""
        if not self.pacer.first_turn:
            self.pacer.warm_up(self.script.ask, None)
            self._let_queue_fill()
        request = self.pacer.request(replace(self.pace, step_ms=self.pacer.step_ms), self.training_turns)
        try:
            turn = self.pacer.read(self.script.ask(request))
        except ScriptEndedError:
            if not self.training_turns:
                self.pacer.shorten(request)
            raise
        assert turn
        self.training_turns.append(turn)
        return True

    def finish_epoch(self, seconds: float) -> None:
        """Read the rest of the first epoch, if that may fit in `seconds`."""
        affordable = int(1e3 * seconds / self.pace.loader_ms)
        known = self.pacer.epochs.batches
        if not self._is_first_start or (known and known - len(self.batches[0]) > affordable):
            return
        deadline_s = time.monotonic() + (math.inf if known else seconds)
        size = min(MOST_TIMED_BATCHES, math.ceil(PROBE_MS / self.pace.loader_ms))
        for _ in range(0, affordable + size, size):
            if {} in self.batches[0] or time.monotonic() > deadline_s:
                break
            self.load(Load(0, size))
        self._let_queue_fill()

    def sample(self, seconds: float) -> None:
        """Find the loader's hotspots, once."""
        if self.hotspots is None:
            self.hotspots = self.script.ask(Sample(None, seconds))[0]
            self._let_queue_fill()

    def end_epoch(self, seconds: float) -> None:
        """Let the script end an epoch, once, and see what its own work then does to its batches."""
        if self.glances:
            return
        is_short = self.pacer.has_short_epochs(self.training_turns)
        with suppress(ScriptEndedError):
            self.glances.append(self.script.ask(Glance(GLANCED_BATCHES)))
            if self.pacer.end_epoch(self.script, seconds if is_short else LONG_EPOCH_SHARE * seconds):
                self.glances.append(self.script.ask(Glance(GLANCED_BATCHES)))

    def _probe(self) -> None:
        """A thread or a wrapper may hide a queue, so batches that come without a wait count as queued."""
        setting = self.greetings[0].setting
        burst = setting.num_workers if setting else 1
        capacity = burst * setting.prefetch_factor if setting else 0
        time.sleep(PROBE_MS / 1e3)
        pulls_ms: list[float] = []
        while len(pulls_ms) < MOST_TIMED_BATCHES and (sum(pulls_ms) < PROBE_MS or self.pulls <= 2 * (capacity + burst)):
            loaded = self.load(Load(0, max(2, capacity + burst, self.pulls)))[0]
            pulls_ms += loaded.pulls_ms
        loader_ms = max(1e-3, fmean(loaded.pulls_ms))
        ready = next((at for at, pull_ms in enumerate(pulls_ms) if pull_ms > READY_SHARE * loader_ms), 0)
        self.pace = Pace(loader_ms, self.pacer.step_ms, burst, max(capacity, ready))
        self.is_paced_by_making = MAKING_SHARE < self._making_ms(loaded, burst) / loader_ms < 1 / MAKING_SHARE
        self._let_queue_fill()

    def _let_queue_fill(self) -> None:
        """Wait until the workers are idle, or they would slow the script whose turn is next."""
        time.sleep(self.pace.filling_ms / 1e3)

    def _making_ms(self, loaded: Loaded, workers: int = 0) -> float:
        return loaded.making_ms / loaded.made / (workers or self.pace.burst) if loaded.made else 0.0


def loading_requests(entries: Sequence[Entry]) -> list[Load]:
    """Size each one's turns. Loaders of like pace are brought to the same batch, so that batches' own sizes cancel."""
    paces = [entry.pace for entry in entries]
    loaders_ms = [pace.loader_ms for pace in paces]
    if max(loaders_ms) > ALIKE_RATIO * min(loaders_ms):
        return list(map(_emptying_request, paces))
    burst = math.lcm(*(pace.round_batches for pace in paces)) if any(pace.burst for pace in paces) else 0
    shared = Pace(max(loaders_ms), 1.0, burst, max(pace.capacity for pace in paces))
    most_pulls = max(entry.pulls for entry in entries)
    for entry in entries:
        entry.load(Load(most_pulls - entry.pulls, 1, shared.filling_ms))
    has_one_setting = len({entry.greetings[0].setting for entry in entries}) == 1
    if len(entries) > 1 and has_one_setting and all(entry.is_paced_by_making for entry in entries):
        return [Load(0, shared.in_rounds(LOADING_TURN_MS / shared.loader_ms), None)] * len(entries)
    return [_emptying_request(shared)] * len(entries)


def _emptying_request(pace: Pace) -> Load:
    untimed = pace.capacity + pace.burst
    timed = pace.in_rounds(max(untimed, min(MOST_TIMED_BATCHES, LOADING_TURN_MS / pace.loader_ms)))
    return Load(untimed, timed, pace.filling_ms)
