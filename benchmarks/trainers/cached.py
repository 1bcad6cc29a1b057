"""cached.py SCRIPT MODULE:CLASS...: prints the share of its time that a script saves on cached batches.

Real and cached turns alternate in one process. A cached turn steps on the batches of the turn before it, and the
named modules give what they gave then.
"""

import copy
import os
import pkgutil
import runpy
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader

TURNS = 20
STEPS = 12
SETTLING_STEPS = 4  # in which the queue empties again


class Turns:
    def __init__(self) -> None:
        self.is_cached = False
        self.outputs: deque[Any] = deque()
        self.seconds = {False: 0.0, True: 0.0}

    def remembering(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        def remembered(*arguments: Any, **keywords: Any) -> Any:
            if self.is_cached:
                return self.outputs.popleft()
            self.outputs.append(forward(*arguments, **keywords))
            return self.outputs[-1]

        return remembered

    def batches(self, real: Iterator[Any]) -> Iterator[Any]:
        for turn in range(TURNS + 1):
            kept: list[Any] = []
            for self.is_cached in (False, True):
                start_s = 0.0
                for step, batch in enumerate(kept if self.is_cached else islice(real, SETTLING_STEPS + STEPS)):
                    if not self.is_cached:
                        kept.append(copy.copy(batch))
                    yield batch
                    if step == SETTLING_STEPS - 1:
                        start_s = time.perf_counter()
                if turn:  # the first warms up
                    self.seconds[self.is_cached] += time.perf_counter() - start_s
        print("\n", 1 - self.seconds[True] / self.seconds[False], flush=True)
        del real
        os._exit(0)


def main(script: str, *modules: str) -> None:
    turns = Turns()
    for name in modules:
        kind = pkgutil.resolve_name(name)
        kind.forward = turns.remembering(kind.forward)
    iterate = DataLoader.__iter__
    DataLoader.__iter__ = lambda loader: turns.batches(iterate(loader))  # type: ignore[method-assign,assignment,return-value]
    sys.argv = [script]
    runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    main(*sys.argv[1:])
