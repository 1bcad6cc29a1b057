"""Sums up looks at the training thread, by the rows of the account."""

import math
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise, takewhile
from pathlib import Path
from typing import NamedTuple

from audiobench.result.account import Spending, TimeCategory, When
from audiobench.script.account.categories import category_between_epochs, category_in_step
from audiobench.script.account.landmarks import Landmarks
from audiobench.script.account.looks import Look, Place, Trail, as_stack, trail_of
from audiobench.timing.hotspots import hotspots_from
from audiobench.timing.recorder import Activity
from audiobench.timing.sampler import Samples, Spent

OVERDUE_MS = 50.0  # beyond the longest that the rest of a step has lately taken
RECENT_STEPS = 32
KEPT_HOTSPOTS = 8
REGULAR_SHARE = 0.1  # of the mean gap between two occurrences, by which regular ones may differ
# audiobench's functions, which show on a stack what the script has called.
_LOADING = ("_next_batch", "iterate")
_TRAINING_LOADER = ("pull", "start_epoch")
_SAVING = "save"
_PASSING_ON = ("patched", "backward", "timed_wait", "<lambda>")


class Moment(NamedTuple):
    """What held when a look was taken."""

    step: int
    training_ms: float
    activity: Activity
    is_device_busy: bool


@dataclass(frozen=True)
class Interlude:
    """The time between an epoch's last step and the next epoch's iterator, without validation loaders and saving."""

    total_ms: float = 0.0
    data_ms: float = 0.0
    data_site: str = ""  # the line that took most of that


class _Entry(NamedTuple):
    """Where a look is booked."""

    category: TimeCategory
    when: When
    part: Trail
    is_loading: bool = False


class Ledger:
    """`looks` is a list that grows. `training_ms` reads a clock that stands still for validation and saving."""

    def __init__(self, looks: list[Look[Moment]], landmarks: Landmarks, training_ms: Callable[[], float]) -> None:
        self._looks = looks
        self._landmarks = landmarks
        self._training_ms = training_ms
        self._progress_ms: float | None = None  # None: the script is inside its loader
        self._rests_ms: deque[float] = deque(maxlen=RECENT_STEPS)
        self._between_epochs: dict[int, _Entry] = {}  # by the look's id
        self._entries: dict[tuple[int, Activity, bool], _Entry | None] = {}

    def on_progress(self) -> None:
        """Note a batch or a backward pass."""
        self._progress_ms = self._training_ms()

    def on_pull(self, *, is_first: bool) -> None:
        """Note that the script asks for a batch."""
        if not self._landmarks.pull:
            self._landmarks.pull = trail_of(sys._getframe())
        if self._progress_ms is not None and not is_first:
            self._rests_ms.append(self._training_ms() - self._progress_ms)
        self._progress_ms = None

    def take_interlude(self, *, has_new_loader: bool) -> Interlude:
        """At the start of an epoch, judge the time since the last step by what was seen in it."""
        progress_ms = self._progress_ms
        self._progress_ms = None
        if progress_ms is None or not self._rests_ms:
            return Interlude()
        start_ms = progress_ms + max(self._rests_ms)
        total_ms = self._training_ms() - start_ms
        if total_ms < OVERDUE_MS:
            return Interlude()
        data: list[tuple[Look[Moment], Trail]] = []
        seen_ms = 0.0
        for look in takewhile(lambda look: look.moment.training_ms > start_ms, reversed(self._looks)):
            if look.moment.activity == "step" and not _is_ours(look.trail):
                trail = self._landmarks.aligned(look.trail)
                category = category_between_epochs(trail, self._landmarks, has_new_loader=has_new_loader)
                part = self._landmarks.own_part(trail)
                self._between_epochs[id(look)] = _Entry(
                    category, "restart" if category == "preparing" else "aside", part
                )
                seen_ms += look.ms
                if category == "preparing":
                    data.append((look, part))
        if not (hotspots := hotspots_from([(samples_of(data), 1.0)])):
            return Interlude(total_ms)
        site = f"{hotspots[0].function} ({Path(hotspots[0].file).name}:{hotspots[0].line})"
        return Interlude(total_ms, total_ms * sum(look.ms for look, _ in data) / seen_ms, site)

    def spending(self, first_step: int, timed_step: int, last_step: int) -> list[Spending]:
        """Sum up the looks since `first_step`. Inside steps, they count only from `timed_step`, after the warm-up."""
        tasks = defaultdict[tuple[TimeCategory, When, Place], list[tuple[Look[Moment], _Entry]]](list)
        for look in list(self._looks):
            entry = self._between_epochs.get(id(look)) or self._entry(look)
            if entry and (entry.when != "step" or look.moment.step >= timed_step):
                tasks[entry.category, entry.when, entry.part[0]].append((look, entry))
        rows = defaultdict[tuple[TimeCategory, When], list[_Task]](list)
        for (category, when, _), booked in tasks.items():
            task = _Task.of(booked, timed_step if when == "step" else first_step, last_step)
            is_a_metric = category == "validation" and when == "step" and task.is_in_most_steps
            rows["host" if is_a_metric else category, when].append(task)
        return [_spending(category, when, row) for (category, when), row in rows.items()]

    def _entry(self, look: Look[Moment]) -> _Entry | None:
        key = id(look.trail), look.moment.activity, look.moment.is_device_busy
        if key not in self._entries:
            self._entries[key] = self._book(look.trail, look.moment)
        return self._entries[key]

    def _book(self, trail: Trail, moment: Moment) -> _Entry | None:
        """Give None for the training loader and for audiobench itself, which the engine times."""
        ours = [place.code.co_name for place in trail if place.is_ours]
        trail = self._landmarks.aligned(trail)
        if not trail or moment.activity == "wait" or any(name in _TRAINING_LOADER for name in ours):
            return None
        part = self._landmarks.own_part(trail)
        if _SAVING in ours:
            return _Entry("saving", "aside", part)
        if moment.activity == "aside" and any(name in _LOADING for name in ours):
            return _Entry("validation", "aside", part, is_loading=True)
        if _is_ours(trail):
            return None
        if moment.activity == "aside":
            return _Entry("validation", "aside", part)
        return _Entry("model" if moment.is_device_busy else category_in_step(trail, self._landmarks), "step", part)


def _is_ours(trail: Trail) -> bool:
    return any(place.is_ours and place.code.co_name not in _PASSING_ON for place in trail)


@dataclass(frozen=True)
class _Task:
    """The looks that lie beneath one line of the loop."""

    booked: Sequence[tuple[Look[Moment], _Entry]]
    weight: float  # that turns their total into a step's share
    every_steps: float  # 1 unless it comes in a cycle
    error: float  # as a share

    @classmethod
    def of(cls, booked: Sequence[tuple[Look[Moment], _Entry]], first_step: int, last_step: int) -> "_Task":
        """What comes in a cycle is divided by whole cycles, wherever in one the run has ended."""
        steps = sorted({look.moment.step for look, _ in booked})
        gaps = [later - earlier for earlier, later in pairwise(steps)] or [steps[0]]
        every_steps = max(1.0, sum(gaps) / len(gaps))
        is_cycle = max(steps[0] - first_step, last_step - steps[-1]) <= every_steps + 1
        if not is_cycle:
            every_steps = max(1, last_step - first_step) / len(steps)
        is_regular = is_cycle and max(gaps) - min(gaps) <= max(1, REGULAR_SHARE * every_steps)
        error = 2 / math.sqrt(len(booked) if is_regular and len(gaps) > 1 else len(steps))
        return cls(booked, 1 / (len(steps) * every_steps), every_steps if is_regular else 1.0, error)

    @property
    def is_in_most_steps(self) -> bool:
        return self.weight * len({look.moment.step for look, _ in self.booked}) > 1 / 2

    @property
    def ms(self) -> float:
        return self.weight * sum(look.ms for look, _ in self.booked)


def _spending(category: TimeCategory, when: When, tasks: Sequence[_Task]) -> Spending:
    weighted = [(samples_of((look, entry.part) for look, entry in task.booked), task.weight) for task in tasks]
    return Spending(
        category=category,
        when=when,
        ms=sum(task.ms for task in tasks),
        margin_ms=math.hypot(*(task.ms * task.error for task in tasks)),
        loading_ms=sum(task.weight * look.ms for task in tasks for look, entry in task.booked if entry.is_loading),
        every_steps=max(tasks, key=lambda task: task.ms).every_steps,
        hotspots=hotspots_from(weighted)[:KEPT_HOTSPOTS],
    )


def samples_of(looks: Iterable[tuple[Look[object], Trail]]) -> Samples:
    """Sum up looks by the part of each one's stack that is given with it."""
    totals = defaultdict[Trail, list[float]](lambda: [0.0, 0.0])
    for look, part in looks:
        totals[part][0] += look.ms
        totals[part][1] += min(look.ms, look.cpu_ms)
    samples = Samples()
    for part, (ms, cpu_ms) in totals.items():
        samples.add(as_stack(part), Spent(native=cpu_ms, waiting=ms - cpu_ms))
    return samples
