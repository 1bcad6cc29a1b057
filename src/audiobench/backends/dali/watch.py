"""Waits for a DALI pipeline, and notices when its own reader is stuck."""

import ctypes
import queue
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

from audiobench.backends.workers import POLL_SECONDS, WAITING_CAUSE
from audiobench.errors import WorkerError

IDLE_SHARE = 0.01  # of a core: a process that uses less only polls


class ReaderWatch:
    """Nothing can interrupt DALI's wait, so a thread of its own makes it. Close the watch to end that thread."""

    def __init__(self, pipeline: Any, timeout_s: float) -> None:
        self._pipeline = weakref.ref(pipeline)
        self._timeout_s = timeout_s
        self._calls = queue.SimpleQueue[Callable[[], Any] | None]()
        self._outcomes = queue.SimpleQueue[Any]()
        threading.Thread(target=self._serve, name="audiobench-dali", daemon=True).start()

    def call(self, function: Callable[[], Any]) -> Any:
        """Call one of the pipeline's methods. Polls are counted, and not seconds, so that a job can be suspended."""
        self._calls.put(function)
        idle_polls = 0
        while idle_polls * POLL_SECONDS < self._timeout_s:
            used_s = time.process_time()
            try:
                outcome = self._outcomes.get(timeout=POLL_SECONDS)
            except queue.Empty:
                idle_polls = idle_polls + 1 if time.process_time() - used_s < IDLE_SHARE * POLL_SECONDS else 0
                continue
            if isinstance(outcome, BaseException):
                raise outcome
            return outcome
        self._abandon()
        raise WorkerError(f"DALI's reader has done nothing for {self._timeout_s:g} s.\n{WAITING_CAUSE}")

    def close(self) -> None:
        """End the thread, unless it is stuck."""
        self._calls.put(None)

    def _serve(self) -> None:
        while function := self._calls.get():
            try:
                self._outcomes.put(function())
            except BaseException as error:
                self._outcomes.put(error)
            del function  # it holds the pipeline

    def _abandon(self) -> None:
        """Freeing the pipeline would wait for its reader, and so would DALI's handler at exit."""
        pipeline = self._pipeline()
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(pipeline))
        getattr(pipeline, "_pipes", set()).discard(self._pipeline)
