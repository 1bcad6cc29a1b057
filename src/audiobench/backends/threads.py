"""Iterators that run in threads, as a DataLoader runs them in processes."""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


def in_threads(
    sources: Sequence[Iterator[T]], depth: int, prepare: Callable[[], object] | None = None
) -> Generator[T, None, None]:
    """An item from each source in turn. Each has a thread, which calls `prepare` and then works `depth` ahead."""
    threads = [ThreadPoolExecutor(1, "audiobench-loader", prepare) for _ in sources]
    try:
        turns = list(zip(threads, sources, strict=True)) * depth
        pending = deque((thread, source, thread.submit(next, source, None)) for thread, source in turns)
        while pending:
            thread, source, future = pending.popleft()
            if (item := future.result()) is not None:
                pending.append((thread, source, thread.submit(next, source, None)))
                yield item
    finally:
        for wait in (False, True):  # cancel on all of them before waiting for any
            for thread in threads:
                thread.shutdown(wait, cancel_futures=True)
