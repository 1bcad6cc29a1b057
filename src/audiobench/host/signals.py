"""Ctrl-C and SIGTERM, remembered.

An interrupt can surface as any error: inside a decoder's callback, or as a worker that died of the same signal.
"""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_received: list[int] = []


@contextmanager
def catching_interrupts() -> Iterator[None]:
    """Both signals raise KeyboardInterrupt, so that either one unwinds the stack and stops the workers."""

    def interrupt(number: int, frame: FrameType | None) -> None:
        _received.append(number)
        raise KeyboardInterrupt

    previous = {number: signal.signal(number, interrupt) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        _received.clear()
        for number, handler in previous.items():
            signal.signal(number, handler)


@contextmanager
def holding_interrupts() -> Iterator[None]:
    """Ctrl-C takes effect only afterwards. During a fork it would be lost, in a hook whose errors Python ignores."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGINT) is None:
        yield  # no handler runs on this thread, or the handler is not Python's
        return
    held: list[int] = []
    previous = signal.signal(signal.SIGINT, lambda number, frame: held.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
        if held:
            signal.raise_signal(signal.SIGINT)


def signal_behind(error: BaseException) -> int | None:
    """Find the signal that led to `error`, if one did."""
    if _received:
        return _received[0]
    return signal.SIGINT if isinstance(error, KeyboardInterrupt) else None
