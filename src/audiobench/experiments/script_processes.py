"""A profiled script's processes: starting them with hooks in them, and making sure that none outlives the command."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial

import psutil

from audiobench.experiments.output import report_folder
from audiobench.findings.units import count
from audiobench.script.exchange import END_SIGNAL, FAMILY_VARIABLE, Exchange
from audiobench.script.files.jobs import undo_all
from audiobench.script.files.journal import Journal

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
POLL_SECONDS = 0.1
GRACE_SECONDS = 15  # for a script to tidy up, once it has been ended


def start_script(words: Sequence[str], exchange: Exchange, locks: Sequence[int]) -> "subprocess.Popen[bytes]":
    """Start `python *words`."""
    variables = os.environ | exchange.hooked(os.environ)
    return subprocess.Popen([sys.executable, *words], env=variables, pass_fds=locks)


@contextmanager
def guarded(exchange: Exchange, output_dir: str | None, locks: Sequence[int]) -> Iterator[None]:
    """Have a process of its own stand by, which tidies up if this one leaves the exchange behind, as when killed."""
    command = [sys.executable, "-m", "audiobench.experiments.guardian", str(exchange.folder), output_dir or ""]
    command += map(str, locks)
    # Leaving this closes the pipe, as death would, and waits.
    with subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=locks, start_new_session=True):
        yield


@contextmanager
def noting_signals() -> Iterator[list[int]]:
    """No signal may cut short the putting back of files. One that is ignored, as under nohup, stays so."""
    received: list[int] = []
    heeded = [number for number in SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
    previous = [signal.signal(number, lambda number, frame: received.append(number)) for number in heeded]
    try:
        yield received
    finally:
        for number, handler in zip(heeded, previous, strict=True):
            signal.signal(number, handler)


def undo_leftover(journal: Journal) -> None:
    """Undo the journal of a command that was killed."""
    find_folder = cache(partial(report_folder, None))
    files = undo_all(journal, find_folder)
    if files.restored or files.moved or files.left:
        print(
            f"audiobench: an earlier profile was killed. {count(len(files.restored), 'file')} that its script had "
            f"changed are put back, and what it wrote is in {find_folder()}.",
            file=sys.stderr,
        )


def ask_to_end(exchange: Exchange, pids: Sequence[int] = ()) -> None:
    """Have each of the script's processes that has a loader end itself by an exception, and so these others."""
    wanted = {*pids, *exchange.reporting_pids()}
    for process in family_of(exchange):
        if process.pid in wanted:
            with suppress(psutil.Error):
                process.send_signal(END_SIGNAL)


def await_family(exchange: Exchange, meanwhile: Callable[[], object]) -> None:
    """Give the script's processes their time to end."""
    deadline_s = time.monotonic() + GRACE_SECONDS
    while family_of(exchange) and time.monotonic() < deadline_s:
        meanwhile()
        time.sleep(POLL_SECONDS)


def kill_family(exchange: Exchange) -> None:
    """Kill what is left of the script, parents first, so that none goes on when its children have gone."""
    deadline_s = time.monotonic() + GRACE_SECONDS
    while (family := family_of(exchange)) and time.monotonic() < deadline_s:
        for process in family:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(POLL_SECONDS / 10)


def family_of(exchange: Exchange) -> list[psutil.Process]:
    """Find the script's living processes, the oldest first. Python's tracker is left to tidy up and end by itself."""
    family = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process not in family and process.environ().get(FAMILY_VARIABLE) == str(exchange.folder):
                family.update([process, *process.children(recursive=True)])
    return sorted(filter(_is_at_work, family), key=lambda process: process.create_time())


def _is_at_work(process: psutil.Process) -> bool:
    try:
        is_tracker = "multiprocessing.resource_tracker" in " ".join(process.cmdline())
        return not is_tracker and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
