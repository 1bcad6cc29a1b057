"""Samples the stack of the main thread, inside its own process, while it makes a batch.

A thread alone would blame the wrong line, since it runs only when the GIL is let go. So would a signal handler alone,
which runs only after an operator such as `A @ B` has ended. Here a timer on the CPU clock puts a byte in a pipe at
each tick, and whichever of the two gets to run first takes it. The thread also looks in at random, for waiting.
"""

import ctypes
import dis
import gc
import os
import random
import resource
import select
import signal
import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple, TypeVar

from audiobench.timing import audio_calls
from audiobench.timing.audio_calls import AudioCalls
from audiobench.timing.cpu_timer import CpuTimer
from audiobench.timing.frames import is_own

T = TypeVar("T")

SIGNAL = signal.SIGURG  # programs seldom use it, and a stray one is ignored
TICK_NS = 4_000_000  # with the looks below, it costs a loader on one core under a tenth of its speed
LOOK_MS = (2, 10)  # the least and the most between two looks of the thread
HELD_SECONDS = 0.004  # a wait this long, during which the thread could not get the GIL, was in a call that holds it
MAX_UNSEEN_RATIO = 2.0  # of all waiting, over that which looks met. More is most likely the hypervisor's doing
_RESUME = dis.opmap.get("RESUME")
_holding_gil = ctypes.PyDLL(None)  # for reads during which the sampled thread must not move on


class Frame(NamedTuple):
    file: str
    function: str
    line: int


Stack = tuple[Frame, ...]  # the innermost frame first


class Spent(NamedTuple):
    """Milliseconds."""

    python: float = 0.0  # on the CPU, in short stretches that hold the GIL
    native: float = 0.0  # on the CPU otherwise
    waiting: float = 0.0
    queued: float = 0.0


@dataclass
class Samples:
    """Totals over `batches`."""

    batches: int = 0
    spent: dict[Stack, Spent] = field(default_factory=dict)
    audio: AudioCalls = field(default_factory=AudioCalls)

    def add(self, stack: Stack, spent: Spent) -> None:
        """Charge a stack with more."""
        self.spent[stack] = Spent(*map(sum, zip(self.spent.get(stack, Spent()), spent, strict=True)))


@dataclass
class _Call:
    base: FrameType
    waited_s: float  # at the last look
    looks: bool
    children_s: float  # the CPU time of the children that had ended, at the last look
    waiting_at: Stack | None = None  # then
    waiting_looks: Counter[Stack] = field(default_factory=Counter)  # since a child last ended


class Sampler:
    """Make it on the main thread, and `call` it there. It raises OSError where the kernel lacks what it needs."""

    def __init__(self) -> None:
        self._ident = threading.get_ident()
        task = f"/proc/self/task/{threading.get_native_id()}"
        self._cpu_clock = time.pthread_getcpuclockid(self._ident)
        self._timer = CpuTimer(SIGNAL, TICK_NS)
        self._stat = os.open(f"{task}/stat", os.O_RDONLY)
        self._schedule = os.open(f"{task}/schedstat", os.O_RDONLY) if os.access(f"{task}/schedstat", os.R_OK) else -1
        self._reader, self._writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._call: _Call | None = None
        self._python = Counter[Stack]()
        self._native = Counter[Stack]()
        self._waits_s = defaultdict[Stack, float](float)
        self._batches = 0
        self._audio = AudioCalls()
        self._in_threads = defaultdict[Stack, Counter[tuple[Stack, bool]]](Counter)  # by the stack that waited for them
        self._cpu_s = self._queued_s = self._waited_s = self._own_cpu_s = 0.0
        self._children_s = defaultdict[Stack, float](float)
        self._is_parked = self._is_closed = False
        self._thread = threading.Thread(target=self._watch, name="audiobench-sampler", daemon=True)
        self._thread.start()

    def call(self, function: Callable[..., T], *arguments: Any, looks: bool = True) -> T:
        """Call `function(*arguments)`, which makes one batch. It leaves the process's signal handling as it was.

        Without `looks` it costs less, and sees no waiting.
        """
        with self._audio.noting():
            return self._sample(function, arguments, looks=looks)

    def _sample(self, function: Callable[..., T], arguments: tuple[Any, ...], *, looks: bool) -> T:
        handler = signal.signal(SIGNAL, self._on_tick)
        signal.siginterrupt(SIGNAL, False)
        wakeup = signal.set_wakeup_fd(self._writer, warn_on_full_buffer=False)
        before = self._clocks_s()
        self._call = call = _Call(sys._getframe(), before[2], looks, _children_cpu_s())
        if self._is_parked and looks:
            os.write(self._writer, b"\0")
        self._timer.resume()
        try:
            batch = function(*arguments)
            self._batches += 1
            return batch
        finally:
            self._timer.pause()
            self._call = None
            after = self._clocks_s()
            if call.waiting_at:
                self._waits_s[call.waiting_at] += max(0.0, after[2] - call.waited_s)
            self._charge_children(call)
            self._cpu_s += after[0] - before[0]
            self._queued_s += after[1] - before[1]
            self._waited_s += after[2] - before[2]
            signal.set_wakeup_fd(wakeup)
            signal.signal(SIGNAL, signal.SIG_DFL if handler is None else handler)
            del call  # it holds this frame, which holds the batch

    def samples(self) -> Samples:
        """The samples give the shares, and the kernel's own clocks the totals."""
        python = Counter(self._python)
        native = Counter(self._native)
        waits_s = dict(self._waits_s)
        ticks = max(1, python.total() + native.total())
        seen_s = sum(waits_s.values())
        tick_ms = 1e3 * self._cpu_s / ticks
        queued_ms = 1e3 * self._queued_s / ticks
        # Up to the thread's own CPU time of the waiting was for the GIL, which the thread held.
        waited_s = min(max(seen_s, self._waited_s - self._own_cpu_s), self._waited_s, MAX_UNSEEN_RATIO * seen_s)
        scale = 1e3 * max(0.0, waited_s) / (seen_s or 1.0)
        samples = Samples(self._batches, audio=self._audio)
        for stack in {*python, *native, *waits_s}:
            waiting_ms = waits_s.get(stack, 0.0) * scale
            children_ms = min(waiting_ms, 1e3 * self._children_s.get(stack, 0.0))
            spent = Spent(
                python=python[stack] * tick_ms,
                native=native[stack] * tick_ms + children_ms,
                waiting=waiting_ms - children_ms,
                queued=(python[stack] + native[stack]) * queued_ms,
            )
            if threads := Counter(self._in_threads.get(stack)):  # its wait goes to the lines that it waited for
                for (inner, is_running), looks in threads.items():
                    ms = spent.waiting * looks / threads.total()
                    samples.add(inner + stack, Spent(native=ms) if is_running else Spent(waiting=ms))
                spent = spent._replace(waiting=0.0)
            samples.add(stack, spent)
        return samples

    def close(self) -> None:
        self._is_closed = True
        os.write(self._writer, b"\0")
        self._thread.join()
        self._timer.close()
        for descriptor in {self._stat, self._schedule, self._reader, self._writer} - {-1}:
            os.close(descriptor)

    def _on_tick(self, number: int, frame: FrameType | None) -> None:
        if (ticks := self._take_ticks()) and (call := self._call):
            tally = self._python if ticks == 1 else self._native
            tally[_stack(frame, call.base)] += ticks

    def _watch(self) -> None:
        dice = random.Random()  # its own, since the global one is the user's
        poll = select.poll()
        poll.register(self._reader, select.POLLIN)
        while not self._is_closed:
            self._is_parked = True  # first, or a call that starts just now would not wake it
            self._is_parked = not (self._call and self._call.looks)
            wait_ms = dice.randint(*LOOK_MS)
            due_s = time.perf_counter() + wait_ms / 1e3
            poll.poll(None if self._is_parked else wait_ms)
            ticks = self._take_ticks()
            if self._call:
                self._look(self._call, ticks, 0.0 if self._is_parked else time.perf_counter() - due_s, wait_ms / 1e3)
                self._own_cpu_s = time.thread_time()

    def _look(self, call: _Call, ticks: int, late_s: float, interval_s: float) -> None:
        stack = _stack(frame_of(self._ident), call.base)
        cpu_s, _, waited_s = self._clocks_s()
        self._native[stack] += ticks
        if not call.looks:
            return
        self._charge_children(call)
        earlier = call.waiting_at
        new_s = max(0.0, waited_s - call.waited_s)
        call.waiting_at = None
        call.waited_s = waited_s
        # This read lets go of the GIL, so a thread that waited only for that is running by the time of it.
        if not _is_running(os.pread(self._stat, 1024, 0)) and time.clock_gettime(self._cpu_clock) == cpu_s:
            if stack and _waits_for_threads(stack):
                self._in_threads[stack].update(_working_threads())
            call.waiting_at = stack
            call.waiting_looks[stack] += 1
            self._waits_s[stack] += new_s
            return
        rest_s = min(new_s, interval_s) if earlier else 0.0  # of the wait that the last look met
        if earlier:
            self._waits_s[earlier] += rest_s
        if min(late_s, new_s - rest_s) > HELD_SECONDS:
            self._waits_s[stack] += new_s - rest_s

    def _charge_children(self, call: _Call) -> None:
        """A line that waits for a child process, such as ffmpeg, is at work on the CPU through that child."""
        new_s = _children_cpu_s() - call.children_s
        if new_s <= 0:
            return
        looks = call.waiting_looks
        call.waiting_looks = Counter()
        call.children_s += new_s
        for stack, count in list(looks.items()):
            self._children_s[stack] += new_s * count / looks.total()

    def _take_ticks(self) -> int:
        buffer = ctypes.create_string_buffer(4096)
        size = max(0, _holding_gil.read(self._reader, buffer, len(buffer)))
        return buffer.raw[:size].count(SIGNAL)

    def _clocks_s(self) -> tuple[float, float, float]:
        """Give the sampled thread's time on a core, queued for one, and otherwise."""
        buffer = ctypes.create_string_buffer(128)
        is_read = _holding_gil.pread(self._schedule, buffer, len(buffer) - 1, ctypes.c_long(0)) > 0
        cpu_s = time.clock_gettime(self._cpu_clock)
        queued_s = int(buffer.value.split()[1]) / 1e9 if is_read else 0.0
        return cpu_s, queued_s, time.perf_counter() - cpu_s - queued_s


def _is_running(stat: bytes) -> bool:
    return stat.rpartition(b") ")[2].startswith(b"R")


def _waits_for_threads(stack: Stack) -> bool:
    return stack[0].file == threading.__file__


def _working_threads() -> Iterator[tuple[Stack, bool]]:
    """Give the stack of each thread that is at work in the user's code or a pool's task, and whether it is running."""
    for thread in threading.enumerate():
        stack = _stack(frame_of(thread.ident or 0), None)
        if thread is threading.main_thread() or not stack or _waits_for_threads(stack):
            continue
        if any(is_own(frame.file) or frame.function.endswith("_WorkItem.run") for frame in stack):
            with suppress(OSError):  # it has ended
                yield stack, _is_running(Path(f"/proc/self/task/{thread.native_id}/stat").read_bytes())


def _children_cpu_s() -> float:
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return used.ru_utime + used.ru_stime


def frame_of(ident: int) -> FrameType | None:
    """On Python 3.11, a garbage collection inside `_current_frames` can deadlock."""
    if sys.version_info[:2] != (3, 11) or not gc.isenabled():
        return sys._current_frames().get(ident)
    gc.disable()
    try:
        return sys._current_frames().get(ident)
    finally:
        gc.enable()


def _stack(frame: FrameType | None, base: FrameType | None) -> Stack:
    """Walk from `frame` up to `base`. A function that is only being entered has spent nothing: its caller has."""
    if frame and frame is not base and frame.f_code.co_code[frame.f_lasti] == _RESUME:
        frame = frame.f_back
    frames: list[Frame] = []
    while frame and frame is not base:
        file = frame.f_code.co_filename
        if file == __file__:  # the handler, and what it called
            frames.clear()
        elif file != audio_calls.__file__:
            frames.append(located(frame))
        frame = frame.f_back
    return tuple(frames)


def located(frame: FrameType) -> Frame:
    """Say where a frame stands."""
    code = frame.f_code
    return Frame(code.co_filename, getattr(code, "co_qualname", code.co_name), frame.f_lineno or _line_before(frame))


def _line_before(frame: FrameType) -> int:
    """Find the line for an instruction that has no line, such as the jump at a loop's end."""
    lines = [line for start, _, line in frame.f_code.co_lines() if line and start <= frame.f_lasti]
    return lines[-1] if lines else frame.f_code.co_firstlineno
