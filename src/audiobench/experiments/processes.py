"""A task in a fresh process, or in a fresh job of several, so that no setup inherits another's state."""

import itertools
import multiprocessing
import os
import pickle
import signal
import socket
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

import psutil
import torch
import torch.distributed as dist

from audiobench.distributed.devices import wants_gpu
from audiobench.distributed.gloo import GLOO_VARIABLE
from audiobench.distributed.group import TRIAL_VARIABLE
from audiobench.distributed.launcher import LOOPBACK, find_place, meeting_point
from audiobench.errors import InputError
from audiobench.experiments.child import Outcome, run_task, start_server
from audiobench.experiments.rig import Progress, silent
from audiobench.findings.units import size
from audiobench.host.resources import total_memory_bytes
from audiobench.host.signals import holding_interrupts

GRACE_SECONDS = 5  # for ranks to end by themselves, and again once they are told to
POLL_SECONDS = 0.5
RANK_BYTES = 2**28  # the least that a process has to itself once it has imported torch

_trials = itertools.count()


def run_fresh(
    task: Callable[..., Any], ranks: int, device_choice: str, limit_s: float, progress: Progress | None = None
) -> Outcome:
    """Give the outcome of `task`, which must pickle, on the first rank here; or the first failure of any.

    Under a launcher every rank calls this, and their children form the job. Otherwise it starts `ranks` of them.
    With `progress`, this is the command's only job: its ranks keep their output, and `task` is given a `Progress`.
    """
    with started(task, ranks, device_choice, progress) as job:
        return job.wait(limit_s)


@dataclass(frozen=True)
class FreshJob:
    """The processes of one task on this host, in the order of their ranks."""

    processes: dict[Path, BaseProcess]  # by the file in which each leaves its outcome
    turns: list[Connection]  # none, unless it takes turns
    news: Connection
    progress: Progress

    def tell(self, goes_on: bool) -> None:
        """Give a job that is waiting its turn, or have it finish."""
        for pipe in self.turns:
            pipe.send(goes_on)

    def wait(self, limit_s: float) -> Outcome:
        """Wait until it ends, or wants a turn. A process may hang on its way out, so its outcome is what counts."""
        deadline_s = time.monotonic() + limit_s
        outcomes: dict[int, Outcome] = {}
        pending = dict(enumerate(self.processes.values()))
        while pending and time.monotonic() < deadline_s:
            wait([self.news, *self.turns, *(process.sentinel for process in pending.values())], POLL_SECONDS)
            while self.news.poll():
                self.progress(*self.news.recv())
            for rank in list(pending):
                if outcome := self._outcome(rank):
                    outcomes[rank] = outcome
                    del pending[rank]
            if failure := first_failure(outcomes.values()):  # another rank may yet say why
                deadline_s = min(deadline_s, time.monotonic() + (0 if failure.reason else GRACE_SECONDS))
        if failure := first_failure(outcomes.values()):
            return failure
        if pending:
            return Outcome(None, 1, f"It had not ended after {limit_s:.0f} s: frozen, or very slow (timeout_seconds).")
        if not outcomes[0].is_waiting:
            for process in self.processes.values():
                process.join(GRACE_SECONDS)
        return outcomes[0]

    def _outcome(self, rank: int) -> Outcome | None:
        file, process = list(self.processes.items())[rank]
        exit_code = process.exitcode  # asked first, since it may leave its file and end meanwhile
        if file.exists():
            return cast(Outcome, pickle.loads(file.read_bytes()))  # our own child wrote it, in a private folder
        if exit_code is not None:
            who = f"rank {rank}" if len(self.processes) > 1 else "Its process"
            return Outcome(None, 1, f"{who} {_describe_exit(exit_code)}")
        if self.turns and self.turns[rank].poll():
            return Outcome(self.turns[rank].recv(), is_waiting=True)
        return None


@contextmanager
def started(
    task: Callable[..., Any],
    ranks: int,
    device_choice: str,
    progress: Progress | None = None,
    *,
    in_turns: bool = False,
) -> Iterator[FreshJob]:
    """Start a job, as `run_fresh` does. A task that runs `in_turns` is given an iterator of them."""
    context = multiprocessing.get_context("spawn") if progress else _forking_context()
    with TemporaryDirectory(prefix="audiobench-") as scratch, _places(ranks, device_choice) as places:
        news, sender = context.Pipe(duplex=False)
        processes = dict[Path, BaseProcess]()
        pipes = [context.Pipe() for _ in places if in_turns]  # both ends stay open here, so a death breaks none
        try:
            for number, place in enumerate(places):
                file = Path(scratch, str(number))
                turns = pipes[number][1] if in_turns else None
                arguments = (pickle.dumps(task), os.environ | place, file, sender if progress else None, turns)
                process = context.Process(target=run_task, args=arguments)
                # A spawned child reads some variables as it imports. One that is half started would die noisily.
                with _variables(place if context.get_start_method() == "spawn" else {}), holding_interrupts():
                    process.start()
                    processes[file] = process
            yield FreshJob(processes, [ours for ours, _ in pipes], news, progress or silent)
        finally:
            _end(list(processes.values()))


def first_failure(outcomes: Iterable[Outcome]) -> Outcome | None:
    """Give the failure, among those of a job's ranks, that says why."""
    return min(
        (outcome for outcome in outcomes if outcome.status), key=lambda failure: not failure.reason, default=None
    )


@cache
def _forking_context() -> Any:
    """Use forks of a server, unless one of its imports has started CUDA's driver, after which a fork cannot use it."""
    start_server()
    context = multiprocessing.get_context("forkserver")
    if not torch.cuda.is_available():
        return context
    probe = context.Process(target=_start_cuda, daemon=True)
    with holding_interrupts():
        probe.start()
    probe.join()
    return multiprocessing.get_context("spawn") if probe.exitcode else context


def _start_cuda() -> None:
    try:
        torch.cuda.init()
    except RuntimeError:
        raise SystemExit(1) from None


@contextmanager
def _variables(variables: dict[str, str]) -> Iterator[None]:
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


@contextmanager
def _places(ranks: int, device_choice: str) -> Iterator[list[dict[str, str]]]:
    """Give the variables of each child: for several, those that torchrun would set."""
    shared = {TRIAL_VARIABLE: str(next(_trials)), "TORCHELASTIC_USE_AGENT_STORE": "True"}  # a store is running
    if find_place().world_size > 1:
        host, port = meeting_point()
        yield [shared | {"MASTER_ADDR": host, "MASTER_PORT": str(port)}]
        return
    if ranks == 1:
        yield [shared]
        return
    if ranks * RANK_BYTES > (memory := total_memory_bytes()):
        raise InputError(f"ranks={ranks} would take {size(ranks * RANK_BYTES)} to start, and there is {size(memory)}.")
    if wants_gpu(device_choice) and ranks > torch.cuda.device_count():
        raise InputError(
            f"ranks={ranks} needs a GPU for each, and {torch.cuda.device_count()} are visible.\n"
            "Use fewer ranks, or device=cpu to let cores stand in for GPUs."
        )
    # Local ranks need no network, nor a host name that resolves.
    defaults = {"OMP_NUM_THREADS": "1"} | ({GLOO_VARIABLE: "lo"} if "lo" in psutil.net_if_addrs() else {})
    shared |= {name: value for name, value in defaults.items() if name not in os.environ}
    listener = socket.create_server((LOOPBACK, 0))
    port = listener.getsockname()[1]
    # torch 2.4's default store, libuv's, refuses a listening socket.
    store = dist.TCPStore(LOOPBACK, port, is_master=True, master_listen_fd=listener.detach(), use_libuv=False)
    shared |= {"MASTER_ADDR": LOOPBACK, "MASTER_PORT": str(store.port), "TORCHELASTIC_RESTART_COUNT": "0"}
    shared |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks), "GROUP_RANK": "0"}
    yield [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)]


def _describe_exit(code: int) -> str:
    how = f"was killed by {signal.Signals(-code).name}." if code < 0 else f"ended with status {code}."
    return how + (" Did it run out of memory?" if code == -signal.SIGKILL else "")


def _end(processes: list[BaseProcess]) -> None:
    family: list[psutil.Process] = []
    for process in filter(BaseProcess.is_alive, processes):
        with suppress(psutil.Error):
            own = psutil.Process(process.pid)
            family += [own, *own.children(recursive=True)]
            own.send_signal(signal.SIGKILL if own.status() == psutil.STATUS_STOPPED else signal.SIGTERM)
    deadline = time.monotonic() + GRACE_SECONDS
    for process in processes:
        process.join(max(0.0, deadline - time.monotonic()))
    for member in family:
        with suppress(psutil.Error):
            member.kill()
