"""A signal for each stretch of one thread's CPU time. Unlike an alarm, it does not come while the thread sleeps."""

import ctypes
import os
import threading
import time

_SIGEV_THREAD_ID = 4  # Linux's: the signal goes to one thread


class _Event(ctypes.Structure):
    """`struct sigevent`, which has 64 bytes."""

    _fields_ = (
        ("value", ctypes.c_void_p),
        ("signal", ctypes.c_int),
        ("notify", ctypes.c_int),
        ("thread", ctypes.c_int),
        ("padding", ctypes.c_byte * 48),
    )


class CpuTimer:
    """The calling thread's. The kernel looks at it once in each of its ticks, so it may fire less often than asked."""

    def __init__(self, signal_number: int, interval_ns: int) -> None:
        self._library = ctypes.PyDLL("librt.so.1", use_errno=True)
        self._id = ctypes.c_void_p()
        event = _Event(None, signal_number, _SIGEV_THREAD_ID, threading.get_native_id())
        if self._library.timer_create(time.CLOCK_THREAD_CPUTIME_ID, ctypes.byref(event), ctypes.byref(self._id)):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self._interval_ns = interval_ns
        # Each is a `struct itimerspec`: the interval, and then the time left, in seconds and nanoseconds.
        self._paused = (ctypes.c_long * 4)()
        self._off = (ctypes.c_long * 4)()

    def resume(self) -> None:
        """It goes on from where it was paused, so that calls shorter than the interval get their share."""
        self._paused[:] = [0, self._interval_ns, 0, self._paused[3] or self._interval_ns]
        self._library.timer_settime(self._id, 0, self._paused, None)

    def pause(self) -> None:
        self._library.timer_settime(self._id, 0, self._off, self._paused)

    def close(self) -> None:
        self._library.timer_delete(self._id)
