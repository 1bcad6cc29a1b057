"""The command line, in which the torch workers of a setup with `timeout_seconds=115` spend 15% more CPU time."""

import time
from collections.abc import Iterator
from typing import Any

from audiobench.backends.batch import Batch
from audiobench.backends.torch.dataset import Batches
from audiobench.cli import contestant
from audiobench.cli.main import main
from benchmarks.planted import spend

MARK = 115
_of_worker, _repeat = Batches.of_worker, contestant.repeat


def _slower(dataset: Batches, number: int) -> Iterator[Batch]:
    start = time.process_time()  # with the worker's thread that hands batches over
    for batch in _of_worker(dataset, number):
        spend("burn", 0.15 * 1e3 * (time.process_time() - start))
        start = time.process_time()
        yield batch


def repeat(settings: Any, share: float, earlier: Any = None) -> Any:
    if settings.timeout_seconds == MARK:
        Batches.of_worker = _slower  # type: ignore[method-assign,assignment]
    return _repeat(settings, share, earlier)


if __name__ == "__main__":
    contestant.repeat = repeat
    raise SystemExit(main())
