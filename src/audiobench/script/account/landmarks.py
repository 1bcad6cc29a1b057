"""The places in a script's loop at which a batch arrives, meets the model, and has its backward pass.

A stack is told from these by its position in the code, so that steps need no hook on the model.
"""

import dis
import os
import sys
from collections.abc import Callable
from dataclasses import replace
from types import FrameType
from typing import Any

from audiobench.script.account.looks import Place, Trail, is_model_call, offset_of, trail_of
from audiobench.timing.clock import Clock

TRACED_STEPS = 2  # which the engine does not time
MOST_BACKWARDS = 8


class Landmarks:
    """What the first steps showed of the loop."""

    def __init__(self) -> None:
        self.pull: Trail = ()  # none if another thread takes the batches
        self.entries: list[Trail] = []  # at which a step first ran the model
        self.backwards: list[Trail] = []

    def on_backward(self) -> None:
        """Note the caller's place, in the first steps."""
        if len(self.backwards) < MOST_BACKWARDS:
            self.backwards.append(trail_of(sys._getframe()))

    def aligned(self, trail: Trail) -> Trail:
        """Give a stack as if its loop had been called from where it was in the first steps."""
        known = [landmark for landmark in (self.pull, *self.entries, *self.backwards) if landmark]
        depth = min((parting(known[0], landmark) for landmark in known), default=0)
        if len(known) < 2 or depth >= len(known[0]):
            return trail
        loop = known[0][depth].code
        found = next((at for at, place in enumerate(trail) if place.code is loop), None)
        is_unique = all(place.code is not loop for place in known[0][:depth])
        return known[0][:depth] + trail[found:] if found is not None and is_unique else trail

    def own_part(self, trail: Trail) -> Trail:
        """Leave out the frames that only lead to the loop, and through it to a landmark."""
        return trail[max(parting(trail, landmark) for landmark in (self.pull, *self.entries, *self.backwards)) :]

    def feeds_the_model(self, trail: Trail) -> bool:
        """Tell whether it wraps the loader, or comes before the model and gives a value."""
        if not self.entries:
            return False
        if self.pull and parting(trail, self.pull) > parting(self.entries[0], self.pull):
            return True
        return self.is_before_the_model(trail) and not _discards(trail[parting(trail, self.entries[0])])

    def is_before_the_model(self, trail: Trail) -> bool:
        """Tell whether a step comes here before it first runs the model."""
        return bool(self.entries) and all(_precedes(trail, entry) for entry in self.entries)

    def is_before_a_backward(self, trail: Trail) -> bool:
        """Tell whether a backward pass is still to come in its step. With none in the script, one always is."""
        return not self.backwards or any(_precedes(trail, mark) or _shares_line(trail, mark) for mark in self.backwards)


def parting(trail: Trail, landmark: Trail) -> int:
    """Find the depth of the last function that two stacks have in common."""
    depth = 0
    for own, other, own_callee, other_callee in zip(trail, landmark, trail[1:], landmark[1:], strict=False):
        if own.code is not other.code or own.offset != other.offset or own_callee.code is not other_callee.code:
            break
        depth += 1
    return depth


def _shares_line(trail: Trail, landmark: Trail) -> bool:
    depth = parting(trail, landmark)
    return trail[depth].frame == landmark[depth].frame


def _precedes(trail: Trail, landmark: Trail) -> bool:
    depth = parting(trail, landmark)
    return trail[depth].code is landmark[depth].code and trail[depth].offset < landmark[depth].offset


def _discards(place: Place) -> bool:
    """Tell whether it is a call whose result is thrown away."""
    later = (found.opname for found in dis.get_instructions(place.code) if found.offset > place.offset)
    return next(later, "") == "POP_TOP"


class EntryTrace:
    """Follows one step's calls until it first runs the model, and notes that place among the landmarks.

    That is a module with parameters, compiled code, or any operation that autograd records.
    """

    def __init__(self, landmarks: Landmarks, clock: Clock, is_loading: Callable[[], bool]) -> None:
        self._landmarks = landmarks
        self._clock = clock
        self._is_loading = is_loading
        self._traced_steps = 0
        self._spans: list[tuple[Any, Any, float]] = []  # from the batch to the model, and the device's idle ms in that
        os.register_at_fork(after_in_child=self.stop)

    def start(self) -> None:
        """Trace the step that begins, if it is one of the first. A profiler of the script's own is left in peace."""
        self.stop()
        torch = sys.modules.get("torch")
        if torch is None or self._traced_steps >= TRACED_STEPS or sys.getprofile():
            return
        self._traced_steps += 1
        self._count_recorded = torch.autograd._get_sequence_nr
        self._recorded = self._count_recorded()
        self._last: tuple[FrameType | None, int, int] = (None, 0, 0)  # a frame, its offset and its line
        self._start_mark = self._clock.mark()
        self._idle_ms = 0.0
        self._idle_since_ms: float | None = None
        sys.setprofile(self._on_event)

    def stop(self) -> None:
        """End any trace."""
        if sys.getprofile() == self._on_event:
            sys.setprofile(None)
            self._last = (None, 0, 0)

    def device_ms(self) -> float:
        """Give a GPU's time on a batch before the model sees it."""
        if self._clock.device == "cpu":
            return 0.0
        busy_ms = [self._clock.gaps_once_reached_ms([start, end])[0] - idle_ms for start, end, idle_ms in self._spans]
        return max(0.0, min(busy_ms, default=0.0))

    def _on_event(self, frame: FrameType, event: str, argument: object) -> None:
        if self._is_loading():  # a loader may run a model of its own
            self._recorded = self._count_recorded()
            return
        self._count_idle_time()
        if self._count_recorded() != self._recorded:
            self._enter(*self._last)
        elif event == "call" and (is_model_call(frame) or _is_compiled(frame)):
            self._enter(frame, offset_of(frame), frame.f_lineno)
        elif caller := frame.f_back if event == "return" else frame:
            beyond = 1 if event in ("return", "c_return") else 0  # a call that is over was not the model
            self._last = caller, offset_of(caller) + beyond, caller.f_lineno

    def _count_idle_time(self) -> None:
        now_ms = self._clock.now_ms()
        if self._idle_since_ms is not None:
            self._idle_ms += now_ms - self._idle_since_ms
        self._idle_since_ms = None if self._clock.is_busy() else now_ms

    def _enter(self, frame: FrameType | None, offset: int, line: int) -> None:
        self.stop()
        if frame:
            *callers, place = trail_of(frame)
            entry = replace(place, offset=offset, frame=place.frame._replace(line=line))
            self._landmarks.entries.append((*callers, entry))
            self._spans.append((self._start_mark, self._clock.mark(), self._idle_ms))


def _is_compiled(frame: FrameType) -> bool:
    """It is caught before the compiler takes over. A wrapper that turns it off, as for zero_grad, has no callback."""
    code = frame.f_code
    return code.co_filename.endswith("torch/_dynamo/eval_frame.py") and "callback" in code.co_freevars
