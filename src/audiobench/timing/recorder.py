"""Marks on the device's timeline, at each turn of the training thread from one activity to another."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, Literal

from audiobench.result.timings import BatchFacts, Block, Series, Usage
from audiobench.timing.clock import Clock
from audiobench.timing.workers import queued_ms_between

# "aside" is all that a series leaves out: validation, saving, and the start of an epoch, which is counted by itself.
# "backward" is a part of the step.
Activity = Literal["step", "backward", "wait", "copy", "aside"]
Weight = tuple[float, float]  # a batch's seconds of audio, and with its padding

MOST_SIZES = 100_000  # of batches, that are remembered
EMPTY_SERIES = Series([], [], [], 0, [], Usage())
EMPTY_BLOCK = Block([], EMPTY_SERIES, EMPTY_SERIES, EMPTY_SERIES, is_replayed=False)


@dataclass
class _Iteration:
    """The step on one batch, and the wait for the next."""

    first_mark: int
    size_bytes: int
    is_new_size: bool
    stepped: Weight | None
    loaded: Weight | None = None
    between_epochs_ms: float = 0.0  # of what passed for its step
    usual_wait_ms: float | None = None  # of a restart that was set aside, if it had one


@dataclass
class Recording:
    """A series whose marks the device may not have reached yet."""

    first_pull: int
    marks: list[Any] = field(default_factory=list)
    activities: list[Activity] = field(default_factory=list)  # that began at each mark
    iterations: list[_Iteration] = field(default_factory=list)
    usage: Usage = field(default_factory=Usage)

    def series(self, clock: Clock) -> Series:
        """Read the marks. This waits for the device to reach the last, so call it a while after they were made."""
        spans = list(zip(self.activities, clock.gaps_once_reached_ms(self.marks), strict=False))
        edges = [*(iteration.first_mark for iteration in self.iterations), len(spans)]
        periods_ms = []
        waits_ms = []
        copies_ms = []
        backwards_ms = []
        for iteration, (start, end) in zip(self.iterations, pairwise(edges), strict=True):
            spent_ms = defaultdict(float, step=-iteration.between_epochs_ms, wait=iteration.usual_wait_ms or 0.0)
            for activity, ms in spans[start:end]:
                spent_ms[activity] += ms
            step_ms = max(1e-3, spent_ms["step"] + spent_ms["backward"])
            periods_ms.append(round(step_ms + spent_ms["wait"] + spent_ms["copy"], 4))
            backwards_ms.append(round(spent_ms["backward"], 4))
            waits_ms.append(round(spent_ms["wait"], 4))
            copies_ms.append(round(spent_ms["copy"], 4))
        loaded = [iteration.loaded for iteration in self.iterations if iteration.loaded]
        return replace(
            EMPTY_SERIES,
            period_ms=periods_ms,
            wait_ms=waits_ms,
            copy_ms=copies_ms,
            backward_ms=backwards_ms if any(backwards_ms) else [],
            restarts=[at for at, iteration in enumerate(self.iterations) if iteration.usual_wait_ms is not None],
            audio_seconds=[round(audio, 3) for audio, _ in loaded],
            padded_seconds=[round(padded, 3) for _, padded in loaded],
            size_bytes=[iteration.size_bytes for iteration in self.iterations],
            new_sizes=[at for at, iteration in enumerate(self.iterations) if iteration.is_new_size],
            usage=self.usage,
            first_pull=self.first_pull,
            is_paced_by_step=True,
        )

    def weighed_batches(self) -> list[BatchFacts]:
        """Describe each batch that was stepped on, if they were weighed."""
        return [
            BatchFacts(iteration.size_bytes, *(round(seconds, 3) for seconds in iteration.stepped))
            for iteration in self.iterations
            if iteration.stepped
        ]


class Recorder:
    """Records series of iterations. It never waits for the device."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._recording: Recording | None = None
        self.activity: Activity = "step"
        self._turned_ms = clock.now_ms()
        self._training_ms = 0.0
        self._sizes: set[int] = set()

    def training_ms(self) -> float:
        """Read a clock of the host's that stands still for all that is set aside."""
        if self.activity == "aside":
            return self._training_ms
        return self._training_ms + self._clock.now_ms() - self._turned_ms

    def turn_to(self, activity: Activity) -> None:
        """Note that the training thread does this from now on."""
        self._training_ms = self.training_ms()
        self._turned_ms = self._clock.now_ms()
        self.activity = activity
        if self._recording:
            self._recording.marks.append(self._clock.mark())
            self._recording.activities.append(activity)

    def set_aside(self) -> None:
        """Leave out the present activity, from its beginning."""
        self.activity = "aside"
        if self._recording and self._recording.activities:
            self._recording.activities[-1] = "aside"

    def leave_out(self, between_epochs_ms: float) -> None:
        """Take this much out of the present iteration's step."""
        self._training_ms -= between_epochs_ms
        if self._recording:
            self._recording.iterations[-1].between_epochs_ms += between_epochs_ms

    def note_restart(self, wait_ms: float) -> None:
        """Count this much of a restart, which was set aside, as the present iteration's wait."""
        self._training_ms += wait_ms
        if self._recording and self._recording.iterations:
            self._recording.iterations[-1].usual_wait_ms = wait_ms

    def note_loaded(self, weight: Weight | None) -> None:
        """Note the audio of the batch that the present iteration waited for."""
        if self._recording:
            self._recording.iterations[-1].loaded = weight

    def begin_iteration(self, size_bytes: int, weight: Weight | None = None) -> None:
        """Note that a step begins, on a batch of this size."""
        if self._recording:
            is_new_size = size_bytes not in self._sizes
            self._recording.iterations.append(_Iteration(len(self._recording.marks), size_bytes, is_new_size, weight))
        if len(self._sizes) < MOST_SIZES:
            self._sizes.add(size_bytes)
        self.turn_to("step")

    def start(self, first_pull: int) -> None:
        """Start a series, whose first iteration is the next to begin."""
        self._schedule = self._clock.schedule()
        self._usage = self._clock.usage()
        self._recording = Recording(first_pull)

    def stop(self) -> Recording:
        """End the series."""
        assert self._recording
        self.turn_to("step")
        recording = self._recording
        self._recording = None
        usage = self._clock.usage_since(self._usage)
        queued_ms = queued_ms_between(self._schedule, self._clock.schedule(), usage.helpers_cpu_ms)
        recording.usage = replace(usage, helpers_queued_ms=queued_ms)
        return recording
