"""The command line, in which torch's workers spend more CPU time: 15% with `timeout_seconds=115`, 20% with 120.2."""

import time
from collections.abc import Iterator
from functools import partialmethod
from typing import Any

from audiobench.backends.batch import Batch
from audiobench.backends.workers import Batches
from audiobench.cli.main import main
from audiobench.experiments import compare, run
from audiobench.experiments.tasks import time_turns
from benchmarks.planted import spend

SHARES = {115: 0.15, 120.2: 0.2}
_of_worker, _run = Batches.of_worker, run.run


def _slower(dataset: Batches, share: float, number: int) -> Iterator[Batch]:
    start = time.process_time()  # with the worker's thread that hands batches over
    for batch in _of_worker(dataset, number):
        spend("burn", share * 1e3 * (time.process_time() - start))
        start = time.process_time()
        yield batch


def _plant(settings: Any) -> Any:
    if share := SHARES.get(settings.timeout_seconds):
        Batches.of_worker = partialmethod(_slower, share)  # type: ignore[method-assign,assignment]
    return settings


def repeat(settings: Any, turns: Iterator[None], earlier: Any) -> Any:
    return time_turns(_plant(settings), turns, earlier)


if __name__ == "__main__":
    compare.time_turns = repeat  # type: ignore[attr-defined,assignment]
    run.run = lambda settings, progress: _run(_plant(settings), progress)
    raise SystemExit(main())
