"""Ends a job in which one rank has failed or frozen, and has all ranks agree on which."""

import json
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, astuple, dataclass
from typing import Any, ClassVar

import psutil

from audiobench.distributed.group import collectives_entered
from audiobench.distributed.launcher import find_place
from audiobench.distributed.liveness import Beat, Liveness
from audiobench.errors import JobError

BEAT_SECONDS = 0.5
MISSED_BEATS = 5  # enough to tell who is gone, once a broken connection has shown that someone is
_FAILURE_KEY = "failure"


@dataclass(frozen=True)
class Failure:
    """The first thing that went wrong in the job."""

    message: str
    status: int
    reporter: int  # the rank that prints it
    node: str
    traceback: str = ""


class Watchdog:
    """A thread in each rank that trades heartbeats through the launcher's store."""

    # Told why the job ends, when the watchdog has to end the process itself. The process's entry point sets it.
    last_words: ClassVar[Callable[[JobError], object]] = print

    def __init__(self, store: Any, rank: int, world_size: int, timeout_s: float) -> None:
        self._store = store
        self._rank = rank
        self._timeout_s = timeout_s
        self._keys = [f"beat/{other}" for other in range(world_size)]
        self._liveness = Liveness(world_size, time.monotonic())
        self._beats = self._collectives = 0
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="audiobench-watchdog", daemon=True)
        for key in self._keys:  # so that reading them never blocks
            store.compare_set(key, "", json.dumps(astuple(Beat())))
        self._thread.start()

    def stop(self) -> None:
        self._stop.set()
        self._thread.join(2 * BEAT_SECONDS)
        with suppress(RuntimeError):  # the store may have gone with its host
            self._beat(leaving=True)

    def report(self, message: str, status: int, traceback: str = "") -> Failure:
        """Record a failure unless one is recorded already, and return the one that stands."""
        own = Failure(message, status, self._rank, _node(), traceback)
        try:
            return Failure(**json.loads(self._store.compare_set(_FAILURE_KEY, "", json.dumps(asdict(own)))))
        except RuntimeError:
            return own

    def explain_lost_connection(self) -> Failure | None:
        """A collective broke. Wait long enough for the rank at fault to own up, or to fall silent."""
        try:
            for _ in range(MISSED_BEATS + 2):
                if failure := self.recorded():
                    return failure
                time.sleep(BEAT_SECONDS)
            if silent := self._liveness.silent(time.monotonic(), MISSED_BEATS * BEAT_SECONDS):
                return self.report(f"{_ranks(silent)} died without a word: killed, perhaps for lack of memory.", 1)
        except RuntimeError:
            return self._store_lost()
        return None

    def recorded(self) -> Failure | None:
        return Failure(**json.loads(self._store.get(_FAILURE_KEY))) if self._store.check([_FAILURE_KEY]) else None

    def error_for(self, failure: Failure) -> JobError:
        """Make the error with which this rank ends.

        Only one on each node has the message, so that its log has it once.
        """
        if failure.reporter == self._rank or (failure.node != _node() and not find_place().local_rank):
            return JobError(failure.message, failure.status, failure.traceback)
        return JobError("", failure.status)

    def _watch(self) -> None:
        while not self._stop.wait(BEAT_SECONDS):
            try:
                failure = self._look()
            except RuntimeError:
                failure = self._store_lost()
            if failure is None:
                continue
            # The rank that failed is on its way out. One that waits in a collective has to be ended from here.
            if self._stop.wait(2 * BEAT_SECONDS):
                return
            Watchdog.last_words(self.error_for(failure))
            for worker in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    worker.kill()
            os._exit(failure.status)

    def _look(self) -> Failure | None:
        self._beat(leaving=False)
        self._liveness.hear([Beat(*json.loads(beat)) for beat in self._store.multi_get(self._keys)], time.monotonic())
        now_s = time.monotonic()
        limit = f"{self._timeout_s:g} s (timeout_seconds)"
        silent = self._liveness.silent(now_s, self._timeout_s)
        stuck = self._liveness.stuck(now_s, self._timeout_s)
        if silent:
            return self.report(f"{_ranks(silent)} has given no sign of life for {limit}: frozen, or killed.", 1)
        if stuck:
            return self.report(f"{_ranks(stuck)} has kept the others waiting for {limit}: frozen, or very slow.", 1)
        return self.recorded()

    def _beat(self, leaving: bool) -> None:
        self._beats += 1
        self._collectives = max(self._collectives, collectives_entered())
        self._store.set(self._keys[self._rank], json.dumps(astuple(Beat(self._beats, self._collectives, leaving))))

    def _store_lost(self) -> Failure:
        return Failure("the node of rank 0 has gone, and the job's store with it. Its log says why.", 1, -1, "")


def _node() -> str:
    return os.environ.get("GROUP_RANK", os.uname().nodename)


def _ranks(ranks: list[int]) -> str:
    return f"rank {', '.join(map(str, ranks))}"
