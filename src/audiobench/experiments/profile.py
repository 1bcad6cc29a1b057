"""`audiobench profile`: starts the user's script with hooks in it, ends it when they say so, and concludes."""

import os
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from tempfile import mkdtemp

from audiobench.config.settings import Settings
from audiobench.distributed.launcher import find_place
from audiobench.errors import InputError
from audiobench.experiments.output import report_folder
from audiobench.experiments.script_processes import (
    GRACE_SECONDS,
    POLL_SECONDS,
    ask_to_end,
    guarded,
    kill_family,
    noting_signals,
    start_script,
    undo_leftover,
)
from audiobench.host.environment import environment
from audiobench.report import plots
from audiobench.report.results import ProfileResult, conclude_profile
from audiobench.result.script import Ending, FileChanges, ScriptFacts
from audiobench.script.exchange import Exchange, Options, Snapshot
from audiobench.script.files.jobs import JobJournal
from audiobench.script.files.journal import Journal
from audiobench.script.files.strangers import StrangerWatch

PROGRAM_HINTS = {
    "python": " Leave the interpreter out.",
    "torchrun": " Put it first: torchrun ... -m audiobench {} train.py",
}


def check_script(command: str, words: Sequence[str]) -> None:
    if not words or words == ["-m"]:
        raise InputError(
            f"{command} takes your script, and then its arguments: audiobench {command} train.py --lr 1e-4"
        )
    if words[0] != "-m" and not Path(words[0]).exists():
        hint = next((hint for program, hint in PROGRAM_HINTS.items() if words[0].startswith(program)), "")
        raise InputError(f"The script {words[0]} does not exist.{hint.format(command)}")


def profile(words: Sequence[str], settings: Settings) -> tuple[ProfileResult, Callable[[], Path], int]:
    """Run `python *words`. Give its result, what finds the report's folder, and any signal that interrupted it."""
    find_folder = cache(partial(report_folder, settings.output_dir))
    files = FileChanges()
    with noting_signals() as signals:
        job = JobJournal(find_place(), undo_leftover) if settings.profile.replay else None
        locks = job.locks if job else []
        exchange = Exchange(Path(mkdtemp(prefix="audiobench-")))
        journal = str(job.journal.folder) if job else None
        exchange.open(Options(settings.profile.replay, settings.profile.loader, settings.measure.seconds, journal))
        with guarded(exchange, settings.output_dir, locks):
            script = start_script(words, exchange, locks)
            _await(script, exchange, signals, job.journal if job else None)
            if job or script.returncode:  # what a script that was only watched leaves running, it means to
                kill_family(exchange)
            snapshots = exchange.snapshots()
            noted = exchange.ending()
            if job:
                files = job.undo(find_folder)
            shutil.rmtree(exchange.folder, ignore_errors=True)

    # A launcher's own process has no loader.
    nothing = Snapshot(0, ScriptFacts(settings.profile.replay, "finished"))
    best = min(snapshots, key=lambda seen: (not seen.facts.picked, not seen.facts.loaders, seen.rank), default=nothing)
    ending, cause = _ending_of(best.facts, noted, script.returncode, is_interrupted=bool(signals))
    facts = replace(best.facts, ending=ending, cause=cause)
    host = best.environment or environment()
    found = conclude_profile(facts, best.timings, best.watched, best.hotspots, best.startup, host)
    tracebacks = list(dict.fromkeys(snapshot.traceback for snapshot in snapshots if snapshot.traceback))
    return replace(found, tracebacks=tracebacks, files=files), find_folder, signals[0] if signals else 0


def _ending_of(
    facts: ScriptFacts, noted: tuple[Ending, str] | None, status: int, *, is_interrupted: bool
) -> tuple[Ending, str]:
    """The script's own process may not know that a helper ended it, or that a signal did."""
    if facts.ending not in ("finished", "interrupted"):
        return facts.ending, facts.cause
    if is_interrupted:
        return "interrupted", ""
    if noted:
        return noted
    return ("failed", _exit_cause(status)) if status else ("finished", "")


def _exit_cause(status: int) -> str:
    return f"Its exit status was {status}." if status > 0 else f"It was killed by {signal.Signals(-status).name}."


def _await(script: "subprocess.Popen[bytes]", exchange: Exchange, signals: list[int], journal: Journal | None) -> None:
    """Wait until the script has ended, by itself or by our hand.

    One that is only watched gets any signal as it came, and may take its time to save, until a second signal.
    """
    watch = StrangerWatch(journal) if journal else None
    is_told = False
    deadline_s = float("inf")
    plots.preload()
    while script.poll() is None:
        if (signals or exchange.ending()) and not is_told:
            is_told = True
            has_signal = bool(signals) and _reaches_the_script(signals[0])
            if journal:
                deadline_s = time.monotonic() + GRACE_SECONDS
            if journal and not has_signal:
                ask_to_end(exchange, [script.pid])
            elif not has_signal:
                script.send_signal(signals[0])
        if time.monotonic() > deadline_s or len(signals) > 1:
            script.kill()
        if watch:
            watch.look_if_due()
        time.sleep(POLL_SECONDS)
    if watch:
        watch.look()


def _reaches_the_script(number: int) -> bool:
    """Ctrl-C in a terminal goes to its whole foreground group."""
    with suppress(OSError), Path("/dev/tty").open("rb") as terminal:
        return number == signal.SIGINT and os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
