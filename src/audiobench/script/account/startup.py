"""What a script does before its first step."""

import time
from collections.abc import Callable
from itertools import takewhile

from audiobench.result.account import Startup
from audiobench.script.account.ledger import KEPT_HOTSPOTS, samples_of
from audiobench.script.account.looks import StackWatch, Trail
from audiobench.timing.hotspots import hotspots_from

LOOK_MS = 25.0


class StartupWatch:
    """Make it before the script's first line. The command began at `command_start_s`, on the wall clock."""

    def __init__(self, command_start_s: float, is_worker: Callable[[], bool]) -> None:
        self._start_s = command_start_s
        self._end_s: float | None = None
        self._watch = StackWatch(LOOK_MS, lambda: None if is_worker() else True, is_exact=False)

    def end(self) -> None:
        """Note that training has begun."""
        if self._end_s is None:
            self._watch.close()
            self._end_s = time.time()

    def summary(self) -> Startup:
        """Give its time so far, and its costliest lines."""
        samples = samples_of((look, _without_imports(look.trail)) for look in list(self._watch.looks))
        return Startup((self._end_s or time.time()) - self._start_s, hotspots_from([(samples, 1.0)])[:KEPT_HOTSPOTS])


def _without_imports(trail: Trail) -> Trail:
    """An import is charged to its own line. A script that `python -m` runs is not one."""
    return tuple(takewhile(lambda place: not place.frame.file.startswith("<frozen importlib"), trail))
