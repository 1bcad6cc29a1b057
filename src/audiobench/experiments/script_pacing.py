"""Sizes a script's turns of training, and keeps what they show of its epochs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from audiobench.analysis.races import Epochs, slowest
from audiobench.experiments.script_turns import RunningScript, ScriptEndedError
from audiobench.result.races import LoaderSetting, Turn
from audiobench.script.turns.messages import EndEpoch, EpochEnded, Greeting, Train, Trained
from audiobench.timing.loading import Pace

WARM_UP_STEPS = (4, 16, 64, 256)
WARM_UP_SHARE = 0.25  # of a turn
WHOLE_EPOCH_TURNS = 3  # an epoch that takes less than so many turns is timed whole
LONG_EPOCH_MS = 600_000  # a longer one's restart is too rare to count
SHORT_EPOCH_MS = 60_000  # a shorter one is ended once, to time the script's own work before the next
NOTABLE_RESTART_SHARE = 0.02  # of the time: a smaller one is timed only once


class Pacer:
    """One script's. Each turn takes about `turn_ms`."""

    def __init__(self, greeting: Greeting, turn_ms: float) -> None:
        self.epochs = Epochs(greeting.epoch_batches)
        self.step_ms = 0.0
        self.first_turn: Turn | None = None
        self.has_new_loaders: bool | None = None  # for each epoch; None: no second epoch was seen
        self._turn_ms = turn_ms
        self._batches_per_update = 1
        self._most_steps = math.inf

    def warm_up(self, ask: Callable[[Train], list[Trained]], setting: LoaderSetting | None) -> None:
        """Train until the step's time is known. A single one says little, since some gather several batches first."""
        for steps in WARM_UP_STEPS:
            self.first_turn = turn = self.read(ask(Train(setting, 0, 0, steps, 0.0)))
            if turn and steps * turn.period_ms > WARM_UP_SHARE * self._turn_ms and steps >= self._batches_per_update:
                return

    def request(self, pace: Pace, earlier: Sequence[Turn], setting: LoaderSetting | None = None) -> Train:
        """Size a turn with new workers of a `setting`, or else the script's own. `earlier` are its turns so far."""
        batches = self.epochs.batches or math.inf
        epoch_ms = batches * pace.period_ms
        if epoch_ms < WHOLE_EPOCH_TURNS * self._turn_ms and batches <= self._most_steps:
            return Train(setting, 0, 0, int(batches), pace.filling_ms, is_whole_epoch=True, times_restart=True)
        steps = max(2, int(min(pace.timed_steps(self._turn_ms), self._most_steps, batches / 2)))
        unit = math.lcm(self._batches_per_update, pace.round_batches if steps % pace.round_batches == 0 else 1)
        steps = unit * math.ceil(steps / unit)
        is_notable = not earlier or self.epochs.restart_ms(earlier) > NOTABLE_RESTART_SHARE * pace.period_ms
        return Train(
            setting,
            untimed=0 if setting else pace.capacity,
            settling=pace.settling_steps(steps),
            steps=steps,
            rest_ms=pace.filling_ms,
            times_restart=epoch_ms < LONG_EPOCH_MS and is_notable,
        )

    def read(self, replies: Sequence[Trained]) -> Turn | None:
        """Take in the ranks' replies. None means that a rank could not use the setting."""
        turns = [reply.turn for reply in replies if reply.turn]
        if len(turns) < len(replies):
            return None
        self.epochs.batches = replies[0].epoch_batches or self.epochs.batches
        self._batches_per_update = max(1, replies[0].batches_per_update)
        turn = slowest(turns)
        self.step_ms = max(1e-3, turn.period_ms - turn.wait_ms)
        return turn

    def shorten(self, request: Train) -> Train:
        """Note that a fresh start of the script ended within this turn, and give a shorter one."""
        self._most_steps = max(2, request.steps // 3)
        return replace(request, steps=int(self._most_steps), is_whole_epoch=False)

    def has_short_epochs(self, turns: Sequence[Turn]) -> bool:
        """Tell whether the work between two epochs could matter."""
        return (self.epochs.batches or math.inf) * self.epochs.pace_ms(turns) < SHORT_EPOCH_MS

    def end_epoch(self, script: RunningScript, seconds: float) -> bool:
        """Let an epoch end, and time what follows. Tell whether the script went on to another in `seconds`."""
        try:
            replies: list[EpochEnded] = script.ask(EndEpoch(), seconds)
        except (ScriptEndedError, TimeoutError):
            return False
        self.epochs.between_ms = max(reply.between_ms for reply in replies)
        self.has_new_loaders = any(reply.has_new_loader for reply in replies)
        return True
