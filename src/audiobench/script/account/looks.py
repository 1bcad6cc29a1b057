"""A thread that looks at another thread's stack, at random moments. It sends no signal and sets no hook."""

import dis
import os
import random
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, Generic, TypeVar

from audiobench.timing.sampler import Frame, Stack, frame_of, located

T = TypeVar("T", covariant=True)

DEFAULT_SWITCH_SECONDS = 0.005  # Python's, after which a thread that holds the GIL is asked for it
SHORT_SWITCH_SECONDS = 0.0002
ENOUGH_LOOKS = 2000  # beyond which they grow rarer, so that a long run pays next to nothing
# Threads that hardly need the GIL, so that it changes nothing how soon they get it.
_QUIET_THREADS = ("audiobench", "QueueFeederThread", "_pin_memory_loop", "TMonitor")
_PACKAGE = str(Path(__file__).parents[2]) + os.sep


@dataclass(frozen=True, eq=False)
class Place:
    """One instruction, at which a frame stands. There is one object for each, so they compare by identity."""

    code: CodeType
    offset: int
    frame: Frame
    is_model: bool  # it is the call of a module that has parameters

    @property
    def is_ours(self) -> bool:
        """Whether it is audiobench's."""
        return self.frame.file.startswith(_PACKAGE)


Trail = tuple[Place, ...]  # the outermost first

_places: dict[tuple[int, int, bool], Place] = {}
_models: dict[tuple[int, type], bool] = {}


def trail_of(frame: FrameType | None) -> Trail:
    """Describe a stack, in a few microseconds."""
    places = []
    while frame:
        code = frame.f_code
        key = id(code), frame.f_lasti, is_model_call(frame)
        if key not in _places:
            _places[key] = Place(code, offset_of(frame), located(frame), is_model=key[2])
        places.append(_places[key])
        frame = frame.f_back
    return tuple(reversed(places))


def offset_of(frame: FrameType) -> int:
    """Find a frame's instruction. Python stands a little before or after a call, by how it has optimised that."""
    code = frame.f_code.co_code
    offset = max(0, frame.f_lasti)
    while dis.opname[code[offset]] == "CACHE":
        offset -= 2
    if dis.opname[code[offset]] == "PRECALL":
        while dis.opname[code[offset]] != "CALL":
            offset += 2
    return offset


def is_model_call(frame: FrameType) -> bool:
    """Tell whether this frame is the call of one of torch's modules, and that has parameters."""
    if frame.f_code.co_name != "_wrapped_call_impl" or (module := frame.f_locals.get("self")) is None:
        return False
    key = id(module), type(module)
    if key not in _models:
        _models[key] = _has_parameters(module)
    return _models[key]


def _has_parameters(module: object) -> bool:
    """It runs none of the script's code, and bears a module that another thread is changing."""
    fields = vars(module)
    if any(parameter is not None for parameter in _values(fields.get("_parameters"))):
        return True
    return any(child is not None and _has_parameters(child) for child in _values(fields.get("_modules")))


def _values(mapping: Any) -> list[object]:
    return list(mapping.values()) if mapping is not None else []


def as_stack(trail: Trail) -> Stack:
    """Give it as hotspots take it, without audiobench's own frames."""
    return tuple(place.frame for place in reversed(trail) if not place.is_ours)


@dataclass(frozen=True, slots=True)
class Look(Generic[T]):
    """It stands for the time since the look before."""

    trail: Trail
    ms: float
    cpu_ms: float
    moment: T


class StackWatch(Generic[T]):
    """Watches the thread that makes it. `describe` says what else holds at each look, or with None ends the watch.

    A look needs the GIL, which a thread keeps for 5 ms unless it calls something that lets go. Short stretches of
    Python would so be charged to the next such call. If it `is_exact`, Python is told to switch sooner, for as long as
    no thread of the script could gain by that.
    """

    def __init__(self, interval_ms: float, describe: Callable[[], T | None], *, is_exact: bool) -> None:
        self.looks: list[Look[T]] = []
        self.looking = threading.RLock()  # whoever holds it keeps looks away
        self._interval_s = interval_ms / 1e3
        self._describe = describe
        self._is_exact = is_exact
        self._watched = threading.current_thread()
        self._cpu_clock = time.pthread_getcpuclockid(threading.get_ident())
        self._is_closed = False
        os.register_at_fork(after_in_child=self._on_fork)
        threading.Thread(target=self._watch, name="audiobench-looks", daemon=True).start()

    def close(self) -> None:
        """Look no more. It waits for a look, since a thread that is inside torch when Python ends would abort it."""
        with self.looking:
            self._is_closed = True
            self._switch_after(DEFAULT_SWITCH_SECONDS)
            self._is_exact = False

    def _switch_after(self, seconds: float) -> None:
        """Any other interval is the script's own."""
        if self._is_exact and round(sys.getswitchinterval(), 5) in (DEFAULT_SWITCH_SECONDS, SHORT_SWITCH_SECONDS):
            sys.setswitchinterval(seconds)

    def _on_fork(self) -> None:
        self.looking = threading.RLock()  # the thread that may hold the old one is not in this process
        self.close()

    def _watch(self) -> None:
        dice = random.Random()  # its own, since the global one is the user's
        trails: dict[Trail, Trail] = {}
        start_s = last_s = time.perf_counter()
        with suppress(OSError):  # the watched thread has ended
            last_cpu_s = time.clock_gettime(self._cpu_clock)
            while True:
                time.sleep(dice.uniform(0.5, 1.5) * max(self._interval_s, (last_s - start_s) / ENOUGH_LOOKS))
                with self.looking:
                    if self._is_closed:
                        return
                    trail = trail_of(frame_of(self._watched.ident or 0))
                    if (moment := self._describe()) is None:
                        return
                    self._switch_after(SHORT_SWITCH_SECONDS if self._is_alone() else DEFAULT_SWITCH_SECONDS)
                now_s = time.perf_counter()
                cpu_s = time.clock_gettime(self._cpu_clock)
                trail = trails.setdefault(trail, trail)
                self.looks.append(Look(trail, 1e3 * (now_s - last_s), 1e3 * (cpu_s - last_cpu_s), moment))
                last_s = now_s
                last_cpu_s = cpu_s

    def _is_alone(self) -> bool:
        names = (
            f"{thread.name} {type(thread).__name__}" for thread in threading.enumerate() if thread != self._watched
        )
        return all(any(quiet in name for quiet in _QUIET_THREADS) for name in names)
