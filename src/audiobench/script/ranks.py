"""Agreement between a script's ranks, through their process group's store, so that none enters a collective alone."""

import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

from audiobench.distributed.launcher import find_place
from audiobench.result.script import Ending

POLL_SECONDS = 0.5
ASK_SECONDS = 0.02  # between two looks at what the other ranks have said
END_SECONDS = 60
LOADS = b"loads"


class Ranks:
    """Of a script that has no process group, or has not started it yet, there is one."""

    def __init__(self) -> None:
        self.size = 1
        self._store = cast(Any, None)
        self._stop = threading.Event()
        self._listener: threading.Thread | None = None

    def connect(self, on_end: Callable[[Ending, str], object]) -> None:
        """From now on, when one rank ends the profile, a thread calls `on_end` on the others."""
        dist = sys.modules.get("torch.distributed")
        if self._store or not (dist and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
            return
        prefix = f"audiobench/profile/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"
        self.size = dist.get_world_size()
        self._store = dist.PrefixStore(prefix, dist.distributed_c10d._get_default_store())
        self._listener = threading.Thread(target=self._listen, args=(on_end,), name="audiobench-ranks", daemon=True)
        self._listener.start()

    def disconnect(self) -> None:
        """A thread that is inside torch when Python ends would abort the process."""
        self._stop.set()
        if self._listener:
            self._listener.join(POLL_SECONDS)

    def say_unloaded(self, backward_passes: int) -> None:
        """Tell the others that this rank has made so many passes, and has found no training loader of its own."""
        if self._store:
            self._store.set(f"rank {find_place().rank}", str(backward_passes))

    def all_load(self, backward_passes: int) -> bool:
        """Say that this rank found its loader after so many passes, and learn whether every rank has one.

        Under Accelerate's dispatching, only the first has. Ranks find theirs at the same pass or never, so this waits
        for each to get that far, however long it takes.
        """
        if not self._store:
            return True
        self._store.set(f"rank {find_place().rank}", LOADS)
        everyone = all(self._loads(rank, backward_passes) for rank in range(self.size))
        return bool(self._store.compare_set("all load", "", str(everyone)) == b"True")

    def end(self, ending: Ending, cause: str) -> None:
        """Tell the other ranks, and wait until each has come here too."""
        if not self._store:
            return
        with suppress(RuntimeError):  # the store's host has gone
            self._store.compare_set("ending", "", f"{ending} {cause}".encode(errors="replace"))
            self._store.add("ended", 1)
            deadline = time.monotonic() + END_SECONDS
            while self._store.add("ended", 0) < self.size and time.monotonic() < deadline:
                time.sleep(ASK_SECONDS)

    def _loads(self, rank: int, backward_passes: int) -> bool:
        key = f"rank {rank}"
        while True:
            said = self._store.get(key) if self._store.check([key]) else b"-1"
            if said == LOADS:
                return True
            if int(said) >= backward_passes:
                return False
            time.sleep(ASK_SECONDS)

    def _listen(self, on_end: Callable[[Ending, str], object]) -> None:
        with suppress(RuntimeError):
            while not self._stop.wait(POLL_SECONDS):
                if self._store.check(["ending"]):
                    ending, _, cause = self._store.get("ending").decode().partition(" ")
                    on_end(ending, cause)
