"""Keeps the account of one training thread, from the script's third batch."""

from collections.abc import Callable
from dataclasses import replace

from audiobench.result.timings import RankTimings
from audiobench.script.account.landmarks import Landmarks
from audiobench.script.account.ledger import Ledger, Moment
from audiobench.script.account.looks import StackWatch
from audiobench.script.account.trace import EntryTrace
from audiobench.script.account.vitals import VitalsWatch
from audiobench.timing.scripted import ScriptedTraining

LOOK_MS = 9.0  # on average. Each look stops the step for about 0.2 ms


class Accountant:
    """Make it on the training thread. `step` counts the training loader's batches.

    Unless the script `has_passes`, which are backward ones, a step is traced from its batch.
    """

    def __init__(
        self, training: ScriptedTraining, step: Callable[[], int], is_loading: Callable[[], bool], *, has_passes: bool
    ) -> None:
        self._training = training
        self._step = step
        self._first_step = step()
        self._last_step: int | None = None
        self.is_capturing = False
        self._has_passes = has_passes
        self._landmarks = Landmarks()
        self.trace = EntryTrace(self._landmarks, training.clock, is_loading)
        self.watch = StackWatch(LOOK_MS, self._moment, is_exact=True)
        self.ledger = Ledger(self.watch.looks, self._landmarks, training.recorder.training_ms)
        self._vitals = VitalsWatch(step, training.board.pids)

    @property
    def has_found_model(self) -> bool:
        """Without that, no work can be seen to come before it."""
        return bool(self._landmarks.entries)

    def on_batch(self) -> None:
        """Note that the script has got a batch."""
        if not self._has_passes:
            self.trace.begin()
        self.trace.on_batch()

    def on_backward(self) -> None:
        """Note that a backward pass begins, or that a script which makes none has updated its weights."""
        self.trace.pause()
        self._landmarks.on_backward()
        self.ledger.on_progress()

    def on_capture(self, *, is_capturing: bool) -> None:
        """Ask the device nothing while it captures a graph."""
        self.trace.pause()
        with self.watch.looking:
            self.is_capturing = is_capturing

    def complete(self, rank: RankTimings) -> RankTimings:
        """Add the account so far to what the engine has timed."""
        timed_step = self._first_step + (rank.blocks[0].together.first_pull if rank.blocks else 0)
        return replace(
            rank,
            spending=self.ledger.spending(self._first_step, timed_step, self._last_step or self._step()),
            vitals=self._vitals.summary(),
            device_preparing_ms=self.trace.device_ms(),
        )

    def close(self) -> None:
        """Stop watching."""
        self._last_step = self._last_step or self._step()
        self.trace.pause()
        self._vitals.close()
        self.watch.close()

    def _moment(self) -> Moment:
        recorder = self._training.recorder
        is_busy = self.is_capturing or self._training.clock.is_busy()
        return Moment(self._step(), recorder.training_ms(), recorder.activity, is_busy)
