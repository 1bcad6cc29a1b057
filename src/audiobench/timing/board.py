"""Shared memory on which a DataLoader's workers note their work, and from which they learn to hold off."""

import mmap
import os
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

MOST_WORKERS = 1024
POLL_SECONDS = 0.002
_DATASET = struct.Struct("Q")  # the id of the one whose workers take part
_HOLD = struct.Struct("d")  # until when, on the monotonic clock, which all processes share
# Whether it is making a batch; the batches that it has timed; their seconds; and its pid.
_WORKER = struct.Struct("QQdQ")
_WORKERS_AT = _DATASET.size + _HOLD.size


class Work(NamedTuple):
    """What all the workers have done so far."""

    is_busy: bool
    batches: int
    making_ms: float


class Board:
    """Holding the workers leaves the step alone on the machine, and changes neither the batches nor their order."""

    def __init__(self, file: Path) -> None:
        with file.open("a+b") as opened:
            opened.truncate(_WORKERS_AT + MOST_WORKERS * _WORKER.size)
            self._memory = mmap.mmap(opened.fileno(), 0)
        self._workers = 0

    def follow(self, dataset: object, workers: int) -> None:
        """Have the workers of this dataset take part."""
        self._workers = min(workers, MOST_WORKERS)
        _DATASET.pack_into(self._memory, 0, id(dataset))

    def follows(self, dataset_id: int) -> bool:
        """Tell whether the workers of this dataset take part."""
        return _DATASET.unpack_from(self._memory) == (dataset_id,)

    def hold(self, seconds: float) -> None:
        """Have no worker start a batch for this long from now. With 0, let them go on."""
        _HOLD.pack_into(self._memory, _DATASET.size, time.monotonic() + seconds)

    def work(self) -> Work:
        """Sum up what the workers have noted."""
        notes = self._notes()
        return Work(
            is_busy=any(is_busy for is_busy, _, _, _ in notes),
            batches=sum(batches for _, batches, _, _ in notes),
            making_ms=1e3 * sum(seconds for _, _, seconds, _ in notes),
        )

    def pids(self) -> list[int]:
        """List the workers that have made a batch."""
        return [pid for _, _, _, pid in self._notes() if pid]

    def _notes(self) -> list[tuple[int, int, float, int]]:
        return list(_WORKER.iter_unpack(self._memory[_WORKERS_AT : _WORKERS_AT + self._workers * _WORKER.size]))

    @contextmanager
    def making(self, worker: int, *, is_timed: bool) -> Iterator[None]:
        """Wait out any hold, and then note a batch's making. A worker calls it."""
        while time.monotonic() < _HOLD.unpack_from(self._memory, _DATASET.size)[0]:
            time.sleep(POLL_SECONDS)
        place = _WORKERS_AT + worker % MOST_WORKERS * _WORKER.size
        _, batches, seconds, pid = _WORKER.unpack_from(self._memory, place)
        _WORKER.pack_into(self._memory, place, True, batches, seconds, pid)
        start_s = time.perf_counter()
        try:
            yield
            if is_timed:
                batches += 1
                seconds += time.perf_counter() - start_s
        finally:
            _WORKER.pack_into(self._memory, place, False, batches, seconds, os.getpid())
