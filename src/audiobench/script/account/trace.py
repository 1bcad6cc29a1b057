"""Follows the calls of a few steps, to find where a script's loop first runs its model."""

import os
import sys
import traceback
from collections.abc import Callable
from dataclasses import replace
from types import FrameType
from typing import Any

from audiobench.debug import log
from audiobench.script.account.landmarks import Landmarks
from audiobench.script.account.looks import is_model_call, offset_of, trail_of
from audiobench.timing.clock import Clock

TRACED_STEPS = 3


class EntryTrace:
    """A trace runs from the end of one backward pass to the model, and pauses while the loader gives a batch.

    The model is a module with parameters, compiled code, or any operation that autograd records.
    """

    def __init__(self, landmarks: Landmarks, clock: Clock, is_loading: Callable[[], bool]) -> None:
        self._landmarks = landmarks
        self._clock = clock
        self._is_loading = is_loading
        self._traced_steps = 0
        self._is_under_way = False
        self._last: tuple[FrameType, int, int] | None = None  # the latest event's frame, offset and line
        self._batch_mark: Any = None
        self._idle_ms = 0.0  # of the device, since that mark
        self._idle_since_ms: float | None = None
        self._spans: list[tuple[Any, Any, float]] = []  # from a batch to the model, and the idle ms in that
        os.register_at_fork(after_in_child=self.pause)

    def begin(self) -> None:
        """Trace the step that is to come, if it is one of the first."""
        self._is_under_way = self._traced_steps < TRACED_STEPS
        self._traced_steps += 1
        self._batch_mark = None
        self._resume()

    def on_batch(self) -> None:
        """Go on, now that the script has a batch."""
        if self._is_under_way:
            self._batch_mark = self._clock.mark()
            self._idle_ms = 0.0
            self._idle_since_ms = None
            self._resume()

    def pause(self) -> None:
        """Follow no calls until the next batch."""
        if sys.getprofile() == self._on_event:
            sys.setprofile(None)
        self._last = None

    def device_ms(self) -> float:
        """Give a GPU's time on a batch before the model sees it."""
        if self._clock.device == "cpu":
            return 0.0
        busy_ms = [self._clock.gaps_once_reached_ms([start, end])[0] - idle_ms for start, end, idle_ms in self._spans]
        return max(0.0, min(busy_ms, default=0.0))

    def _resume(self) -> None:
        """A profiler of the script's own is left in peace, and so is compiled code."""
        torch = sys.modules.get("torch")
        if not self._is_under_way or torch is None or sys.getprofile():
            return
        if not any(_is_compiled(frame) for frame, _ in traceback.walk_stack(sys._getframe())):
            self._count_recorded = torch.autograd._get_sequence_nr
            self._recorded = self._count_recorded()
            sys.setprofile(self._on_event)

    def _on_event(self, frame: FrameType, event: str, argument: object) -> None:
        try:
            self._follow(frame, event)
        except Exception as error:  # it would be raised in the script
            self.pause()
            log.debug("a step could not be traced: %r", error)

    def _follow(self, frame: FrameType, event: str) -> None:
        recorded = self._count_recorded()
        has_recorded = recorded != self._recorded
        self._recorded = recorded
        if self._is_loading():  # a loader may run a model of its own
            return
        self._count_idle_time()
        if has_recorded and self._last and self._enter(*self._last):
            return
        if event == "call" and _is_compiled(frame):
            self._enter(frame, offset_of(frame), frame.f_lineno)
            self.pause()
        elif event == "call" and is_model_call(frame) and self._enter(frame, offset_of(frame), frame.f_lineno):
            return
        elif caller := frame.f_back if event == "return" else frame:
            beyond = 1 if event in ("return", "c_return") else 0  # a call that is over was not the model
            self._last = caller, offset_of(caller) + beyond, caller.f_lineno
            self._landmarks.traced_lines.add((caller.f_code.co_filename, caller.f_lineno))

    def _count_idle_time(self) -> None:
        now_ms = self._clock.now_ms()
        if self._idle_since_ms is not None:
            self._idle_ms += now_ms - self._idle_since_ms
        self._idle_since_ms = None if self._clock.is_busy() else now_ms

    def _enter(self, frame: FrameType, offset: int, line: int) -> bool:
        """Take this for the model's place, unless it is in the tail of the step before, as a sum of losses is."""
        *callers, place = trail_of(frame)
        entry = (*callers, replace(place, offset=offset, frame=place.frame._replace(line=line)))
        if not self._landmarks.is_before_a_backward(entry):
            return False
        self.pause()
        self._is_under_way = False
        self._landmarks.entries.append(entry)
        if self._batch_mark is not None:
            self._spans.append((self._batch_mark, self._clock.mark(), self._idle_ms))
        return True


def _is_compiled(frame: FrameType) -> bool:
    """It is caught before the compiler takes over. A wrapper that turns it off, as for zero_grad, has no callback."""
    code = frame.f_code
    return code.co_filename.endswith("torch/_dynamo/eval_frame.py") and "callback" in code.co_freevars
