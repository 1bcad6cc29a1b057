"""Scripts that are alive together, each waiting at its training loader for what it is asked."""

import math
import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from tempfile import mkdtemp
from typing import Any, TypeVar

import psutil

from audiobench.config.settings import Settings
from audiobench.distributed.budget import rank_budget
from audiobench.distributed.launcher import LOOPBACK, Place, find_place
from audiobench.errors import InputError, JobError
from audiobench.experiments.output import report_folder
from audiobench.experiments.script_commands import ScriptCommand
from audiobench.experiments.script_processes import (
    POLL_SECONDS,
    ask_to_end,
    await_family,
    family_of,
    guarded,
    kill_family,
    noting_signals,
    undo_leftover,
)
from audiobench.findings.crowding import crowded_turns_finding
from audiobench.findings.script import failure_finding, script_findings
from audiobench.host.resources import affinity
from audiobench.report.results import CompareScriptsResult, TuneScriptResult
from audiobench.result.answer import Finding
from audiobench.result.script import FileChanges
from audiobench.script.exchange import Exchange, Options
from audiobench.script.files.jobs import JobJournal
from audiobench.script.files.strangers import StrangerWatch
from audiobench.script.turns.messages import Greeting, Request, Train
from audiobench.timing.clock import Clock

R = TypeVar("R", bound=TuneScriptResult | CompareScriptsResult)

FIRST_STEPS = 8  # the most that a script takes before it greets
SHOWN_OUTPUT_BYTES = 3000  # of a script that failed
CROWDED_SHARE = 0.15  # of the cores, from which other programs are named
ROOM_RATIO = 1.25  # of a script's memory must be free, for another to start beside it


class ScriptEndedError(JobError):
    """A script ended before it had done what it was asked. If it `has_finished`, nothing went wrong in it."""

    has_finished = False


@dataclass
class Venue:
    """What all the starts of one command share."""

    settings: Settings
    signals: list[int]
    seed: int | None = None
    starts: int = 0
    files: FileChanges = field(default_factory=FileChanges)
    failures: list[ScriptEndedError] = field(default_factory=list)  # of scripts that were under way
    training_ms: float = 0.0  # of all turns of training
    others_ms: float = 0.0  # of CPU time, that other programs took on our cores during those

    def __post_init__(self) -> None:
        self.find_folder = cache(partial(report_folder, self.settings.output_dir))


def with_failures(result: R, venue: Venue) -> R:
    """Add how often the scripts were started, what became of their files, and what failed or disturbed them."""
    said = {str(error).partition(" Its output")[0]: error.traceback for error in venue.failures}
    findings: list[Finding] = [failure_finding(sentence, output) for sentence, output in said.items()]
    other_cores = venue.others_ms / max(1.0, venue.training_ms)
    if other_cores >= CROWDED_SHARE * (cores := len(affinity())):
        findings.append(crowded_turns_finding(other_cores, cores))
    return replace(
        result,
        findings=[*findings, *result.findings],
        tracebacks=list(said.values()),
        starts=venue.starts,
        files=venue.files,
    )


def check_place() -> None:
    """Under torchrun, the first rank starts all of a script's ranks itself, as often as it needs."""
    place = find_place()
    if place.world_size > 1 and (place.launcher != "torchrun" or place.ranks_here < place.world_size):
        raise InputError(
            "A script takes turns on one host. Use torchrun --nproc-per-node N on one node, with the ranks that each "
            "node has in training."
        )


@contextmanager
def open_venue(settings: Settings, seed: int | None = None) -> Iterator[Venue]:
    """No signal cuts short the putting back of files. It takes effect when a script is next waited for."""
    with noting_signals() as signals:
        yield Venue(settings, signals, seed)


class Heat:
    """Scripts that share one journal. When it is closed they are ended, and their files are put back."""

    def __init__(self, venue: Venue) -> None:
        self._venue = venue
        self._job = JobJournal(Place(), undo_leftover)
        self._watch = StrangerWatch(self._job.journal)
        self._scripts: list[RunningScript] = []
        self._guardians = ExitStack()

    def start(self, command: ScriptCommand) -> "RunningScript":
        """Start a script, and wait until it has found its training loader."""
        settings = self._venue.settings
        journal = self._job.journal
        journal.note_next_script()
        exchange = Exchange(Path(mkdtemp(prefix="audiobench-")))
        options = Options(True, settings.profile.loader, settings.measure.seconds, str(journal.folder))
        exchange.open(replace(options, takes_turns=True, seed=self._venue.seed))
        self._guardians.enter_context(guarded(exchange, settings.output_dir, self._job.locks))
        self._venue.starts += 1
        script = RunningScript(command, exchange, self._meanwhile, self._venue)
        self._scripts.append(script)
        script.start(self._job.locks)
        return script

    def close(self) -> None:
        """End the scripts, and put their files back."""
        with self._guardians:
            for script in self._scripts:
                script.hang_up()
            for script in self._scripts:
                await_family(script.exchange, self._watch.look_if_due)
                kill_family(script.exchange)
                script.reap()
            self._watch.look()
            self._venue.files = self._venue.files.joined(self._job.undo(self._venue.find_folder))
            for script in self._scripts:
                shutil.rmtree(script.exchange.folder, ignore_errors=True)

    def _meanwhile(self) -> None:
        if signals := self._venue.signals:
            raise JobError("interrupted. The script's files are put back.", 128 + signals[0])
        self._watch.look_if_due()


class RunningScript:
    """One start of a command, with all its ranks."""

    def __init__(
        self,
        command: ScriptCommand,
        exchange: Exchange,
        meanwhile: Callable[[], None],
        venue: Venue,
    ) -> None:
        self.steps = 0  # that it has been asked to take
        self._venue = venue
        self.command = command
        self.exchange = exchange
        self.greetings: list[Greeting] = []  # by rank
        self._meanwhile = meanwhile
        self._connections: list[Connection] = []
        self._processes: list[subprocess.Popen[bytes]] = []
        self._output = exchange.folder / "output"

    def start(self, locks: Sequence[int]) -> None:
        """Start it, and wait for each rank's greeting."""
        with socket.socket(socket.AF_UNIX) as listener, self._output.open("ab") as output:
            listener.bind(str(self.exchange.socket))
            listener.listen(socket.SOMAXCONN)
            for variables in _variables_of_ranks(self.command):
                process = subprocess.Popen(
                    [sys.executable, *self.command.words],
                    cwd=self.command.folder,
                    env=variables | self.exchange.hooked(variables),
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    pass_fds=locks,
                    start_new_session=True,
                )
                self._processes.append(process)
            greeted: list[tuple[Greeting, Connection]] = []
            while not greeted or len(greeted) < greeted[0][0].ranks:
                self._await(listener)
                self._connections.append(Connection(listener.accept()[0].detach()))
                greeted.append((self._receive(self._connections[-1]), self._connections[-1]))
        greeted.sort(key=lambda pair: pair[0].rank)
        self.greetings = [greeting for greeting, _ in greeted]
        self._connections = [connection for _, connection in greeted]

    def ask(self, request: Request, seconds: float = float("inf")) -> list[Any]:
        """Give each rank's reply. It raises ScriptEndedError, or TimeoutError after `seconds`."""
        if not isinstance(request, Train):
            return self._replies_to(request, seconds)
        self.steps += request.settling + request.steps
        then_ms, others_then_ms = _host_load()
        replies = self._replies_to(request, seconds)
        now_ms, others_now_ms = _host_load()
        self._venue.training_ms += now_ms - then_ms
        self._venue.others_ms += others_now_ms - others_then_ms
        return replies

    def _replies_to(self, request: Request, seconds: float) -> list[Any]:
        deadline_s = time.monotonic() + seconds
        for connection in self._connections:
            with suppress(OSError):  # it has ended
                connection.send(request)
        try:
            return [self._receive(connection, deadline_s) for connection in self._connections]
        except ScriptEndedError as error:
            if error.traceback and not error.has_finished:
                self._venue.failures.append(error)
            raise

    def has_overrun(self) -> bool:
        """Tell whether it was given more steps than its epoch has. A schedule of learning rates may then fail."""
        return self.steps + FIRST_STEPS > (self.greetings[0].epoch_batches or math.inf)

    def leaves_room(self) -> bool:
        """Tell whether another script like this one would fit in memory beside it, on the host and on each GPU."""
        held_bytes = 0
        for process in family_of(self.exchange):
            with suppress(psutil.Error):
                held_bytes += process.memory_full_info().pss
        budget = rank_budget()
        needs = [(held_bytes, budget.memory_bytes * budget.local_ranks)]
        needs += [greeting.gpu_bytes for greeting in self.greetings if greeting.gpu_bytes]
        return all(ROOM_RATIO * held < free for held, free in needs)

    def hang_up(self) -> None:
        """Have it end itself."""
        ask_to_end(
            self.exchange, [] if self.exchange.reporting_pids() else [process.pid for process in self._processes]
        )
        for connection in self._connections:
            connection.close()

    def reap(self) -> None:
        """Collect its processes, once they have been ended."""
        for process in self._processes:
            process.poll()

    def _receive(self, connection: Connection, deadline_s: float = float("inf")) -> Any:
        self._await(connection, deadline_s)
        try:
            return connection.recv()
        except (EOFError, OSError):
            await_family(self.exchange, self._meanwhile)
            raise self._ending() from None

    def _await(self, readable: Any, deadline_s: float = float("inf")) -> None:
        self._meanwhile()
        while not wait([readable], POLL_SECONDS):
            self._meanwhile()
            statuses = [process.poll() for process in self._processes]
            if any(statuses) or None not in statuses or self.exchange.ending():
                raise self._ending()
            if time.monotonic() > deadline_s:
                raise TimeoutError

    def _ending(self) -> ScriptEndedError:
        snapshots = self.exchange.snapshots()
        name = self.command.text
        with self._output.open("rb") as output:
            output.seek(max(0, self._output.stat().st_size - SHOWN_OUTPUT_BYTES))
            tail = output.read().decode(errors="replace")
        status = next(filter(None, (process.poll() for process in self._processes)), 0)
        if noted := self.exchange.ending():
            return ScriptEndedError(f"{name} could not go on. {noted[1]}", 1)
        if status or any(snapshot.traceback for snapshot in snapshots):
            return ScriptEndedError(f"{name} failed, with exit status {status or 1}. Its output ends:", 1, tail)
        facts = max((snapshot.facts for snapshot in snapshots), key=lambda facts: len(facts.loaders), default=None)
        reasons = [finding.message for finding in script_findings(facts, is_whole=True)] if facts else []
        reason = " ".join(reasons) or "Give it more steps or epochs."
        error = ScriptEndedError(f"{name} ended before it could be timed. {reason}", 1, tail)
        error.has_finished = True
        return error


class RestartingScript:
    """A script that is started again whenever it runs out of steps."""

    def __init__(self, command: ScriptCommand, venue: Venue, say: Callable[[str], None]) -> None:
        self._is_fresh = True
        self._command = command
        self._venue = venue
        self._say = say
        self._heat: Heat | None = None

    def running(self) -> RunningScript:
        if not self._heat:
            again = " again, since it ended. More steps would spare that" if self._venue.starts else ""
            self._say(f"Starting {self._command.text}{again}")
            self._heat = Heat(self._venue)
            self._running = self._heat.start(self._command)
            self._is_fresh = True
        return self._running

    def ask(self, request: Request) -> list[Any]:
        """It raises ScriptEndedError only if a fresh start ends too."""
        while True:
            try:
                replies: list[Any] = self.running().ask(request)
            except ScriptEndedError:
                self.close()
                if self._is_fresh:
                    raise
            else:
                self._is_fresh = False
                return replies

    def close(self) -> None:
        if self._heat:
            self._heat.close()
            self._heat = None


def _host_load() -> tuple[float, float]:
    """Read the time, and a running total of the CPU time on our cores that was not of this process or its family."""
    own_s = 0.0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with suppress(psutil.Error):
            own_s += sum(process.cpu_times()[:4])  # with its children that have ended
    usage = Clock().usage()
    return usage.wall_ms, usage.host_cpu_ms - 1e3 * own_s


def _variables_of_ranks(command: ScriptCommand) -> list[dict[str, str]]:
    """Each start meets on a port of its own, whatever launches its ranks."""
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        port = str(probe.getsockname()[1])
    ports = {"MASTER_PORT": port, "PET_MASTER_PORT": port}
    variables = os.environ | ports | {"PWD": str(command.folder)} | command.variables
    variables.setdefault("PYTHONHASHSEED", "0")  # so that a set has one order in every start
    ranks = find_place().world_size
    if ranks == 1:
        return [variables]
    variables |= {"MASTER_ADDR": LOOPBACK, "TORCHELASTIC_USE_AGENT_STORE": "False"}
    return [variables | dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(rank)) for rank in range(ranks)]
