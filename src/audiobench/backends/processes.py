"""Workers that are a DataLoader's processes: starting them, noticing that one has failed, and stopping them."""

import gc
import signal
import sys
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import psutil
import torch
from torch.utils.data import DataLoader, IterableDataset

from audiobench.backends.batch import Batch
from audiobench.backends.job import Job
from audiobench.backends.workers import POLL_SECONDS, WAITING_CAUSE, Batches
from audiobench.errors import InputError, WorkerError
from audiobench.host.resources import MORE_SHARED_MEMORY, SHARED_MEMORY
from audiobench.host.signals import holding_interrupts

DYING_SECONDS = 0.2  # a worker's sockets close a moment before it can be seen to have ended
LIKELY_CAUSES = {
    "SIGKILL": "That is how the system ends a process when memory runs out. Lower loader.workers or the batch size.",
    "SIGBUS": f"Most likely {SHARED_MEMORY} is full. {MORE_SHARED_MEMORY}",
    "SIGSEGV": "Most likely a decoder crashed on a damaged clip, which audiobench check would name.",
}


def from_data_loader(dataset: Batches, job: Job) -> Generator[Batch, None, None]:
    with closing(Processes(dataset, job, dataset.seed, pins=job.pin_memory)) as processes:
        yield from processes.epoch()


class Processes:
    """If they are `kept`, each call of `epoch` after the first iterates the dataset again in the same processes."""

    def __init__(self, dataset: IterableDataset[Any], job: Job, seed: int, *, pins: bool, kept: bool = False) -> None:
        self._job = job
        self._iterator: Any = None
        self._watch: _Watch | None = None
        self._loader = DataLoader(
            dataset,
            batch_size=None,
            num_workers=job.workers,
            prefetch_factor=job.prefetch if job.workers else None,
            pin_memory=job.device.type == "cuda" and pins,
            persistent_workers=kept,
            worker_init_fn=_start_worker,
            generator=torch.Generator().manual_seed(seed),  # or it would draw from the user's global one
        )

    def epoch(self) -> Iterator[Any]:
        job = self._job
        device = self._job.device
        if self._iterator is not None:
            with closing(_Watch(self._iterator, job.timeout_seconds)) as self._watch:
                iter(self._loader)  # it waits for each worker's answer
        else:
            # The pinning thread takes the current device, and would otherwise open a context on GPU 0.
            on_device = torch.cuda.device(device) if device.type == "cuda" else nullcontext()
            with on_device, _not_collecting(), holding_interrupts():
                iterator: Any = iter(self._loader)
                self._iterator = iterator
                if job.workers:
                    # Torch's own handler would raise wherever the training thread happens to be.
                    torch._C._remove_worker_pids(id(iterator))
                    iterator._worker_pids_set = False
                    iterator._try_get_data = partial(self._await_item, iterator._try_get_data)
        with closing(_Watch(self._iterator, job.timeout_seconds)) as self._watch:
            for item in iter(self._iterator.__next__, None):
                if isinstance(item, InputError):
                    raise item
                yield item

    def are_alive(self) -> bool:
        return all(worker.is_alive() for worker in self._iterator._workers)

    def close(self) -> None:
        """Dropping the iterator would stop them too, but a traceback can keep it alive."""
        iterator = self._iterator
        self._iterator = None
        self._loader._iterator = None
        if self._watch:
            self._watch.close()
        if workers := getattr(iterator, "_workers", None):
            vars(iterator).pop("_try_get_data", None)
            for worker in workers:
                if _status(worker.pid) == psutil.STATUS_STOPPED:  # it would take no other signal
                    worker.kill()
            iterator._shutdown_workers()

    def _await_item(self, try_get: Callable[[float], tuple[bool, Any]], timeout: float = 0.0) -> tuple[bool, Any]:
        """Stand for the iterator's own wait."""
        workers = self._iterator._workers
        watch = self._watch
        assert watch
        watch.wait = object()
        try:
            while not (got := try_get(POLL_SECONDS))[0]:
                _require_alive(workers)
            return got
        except (RuntimeError, OSError, EOFError):
            if watch.error:
                raise watch.error from None
            for worker in workers:
                worker.join(DYING_SECONDS / len(workers))
            _require_alive(workers)
            raise
        finally:
            watch.wait = None


class _Watch:
    """Kills the workers once an awaited one has used no CPU time for `timeout_s`. One that does is only slow.

    It needs a thread: taking a batch off the queue asks its worker for the memory, and that has no time limit.
    """

    def __init__(self, iterator: Any, timeout_s: float) -> None:
        self.wait: object | None = None  # a new one for each batch that is awaited
        self.error: WorkerError | None = None
        self._closed = threading.Event()
        if hasattr(iterator, "_workers"):
            threading.Thread(None, self._poll, "audiobench-workers", (iterator, timeout_s), daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _poll(self, iterator: Any, timeout_s: float) -> None:
        """Polls are counted, and not seconds, so that a job can be suspended."""
        workers = iterator._workers
        idle_polls = 0
        seen = None
        while not self._closed.wait(POLL_SECONDS):
            if (wait := self.wait) is None:
                continue
            awaited = iterator._task_info.get(iterator._rcvd_idx, ())[:1] or range(len(workers))
            before = seen
            seen = (wait, [_cpu_seconds(workers[number].pid) for number in awaited])
            idle_polls = idle_polls + 1 if seen == before else 0
            if idle_polls * POLL_SECONDS >= timeout_s:
                self.error = _silent(workers, awaited[0], timeout_s)
                for worker in workers:
                    worker.kill()
                return


def _silent(workers: list[Any], awaited: int, timeout_s: float) -> WorkerError:
    stopped = [number for number, worker in enumerate(workers) if _status(worker.pid) == psutil.STATUS_STOPPED]
    number, cause = (stopped[0], "A signal or a debugger has stopped it.") if stopped else (awaited, WAITING_CAUSE)
    return WorkerError(f"{_named(number, workers[number])} has done nothing for {timeout_s:g} s.\n{cause}")


def _require_alive(workers: list[Any]) -> None:
    for number, worker in enumerate(workers):
        if (status := worker.exitcode) and status > 0:
            raise WorkerError(f"{_named(number, worker)} exited with status {status}.") from None
        if status:
            name = next((known.name for known in signal.Signals if known == -status), f"signal {-status}")
            raise WorkerError(
                f"{_named(number, worker)} was killed by {name}.\n{LIKELY_CAUSES.get(name, '')}".strip()
            ) from None


def _named(number: int, worker: Any) -> str:
    return f"The loader's worker {number} (process {worker.pid})"


def _status(pid: int) -> str | None:
    with suppress(psutil.Error):
        return psutil.Process(pid).status()
    return None


def _cpu_seconds(pid: int) -> float | None:
    with suppress(psutil.Error):
        return sum(psutil.Process(pid).cpu_times()[:4])
    return None


@contextmanager
def _not_collecting() -> Iterator[None]:
    """A forked worker that collects an inherited DALI pipeline or loader crashes. So it is born with no collector."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _start_worker(worker: int) -> None:
    gc.freeze()  # what it inherited
    gc.enable()
    # Ctrl-C can cut the hand-over of a batch short. The thread that serves it here would print that through this hook.
    printing = sys.excepthook
    sys.excepthook = lambda kind, *rest: None if issubclass(kind, ConnectionError | EOFError) else printing(kind, *rest)
