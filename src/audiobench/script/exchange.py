"""The private folder through which the command and the script's processes talk."""

import json
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from audiobench.result.account import Startup
from audiobench.result.hotspots import Hotspot
from audiobench.result.script import Ending, ScriptFacts
from audiobench.result.timings import Timings
from audiobench.result.watched import Watched

FAMILY_VARIABLE = "AUDIOBENCH_PROFILE"  # names the exchange. All that the script starts inherits it, orphans too
END_SIGNAL = signal.SIGRTMIN + 3  # has a process end by an exception. SIGTERM may be the script's, to save and requeue

# Python imports a module of this name as it starts. So the script is run by the real `python`, and so is any rank
# that it starts, as Lightning's launcher does.
_SITECUSTOMIZE = """\
import importlib.util, os, sys

folder, this = os.path.dirname(__file__), sys.modules.pop(__name__)
sys.path[:] = [entry for entry in sys.path if entry != folder]
if importlib.util.find_spec(__name__):  # the one that this would hide
    importlib.import_module(__name__)
sys.modules.setdefault(__name__, this)
if sys.prefix == {prefix!r} and importlib.util.find_spec("audiobench"):
    importlib.import_module("audiobench.script.hooks").install(os.path.dirname(folder))
"""


@dataclass(frozen=True)
class Options:
    replay: bool
    loader: int | None  # the training loader's number; None: find it
    seconds: float
    journal: str | None  # its folder; None: the script is only watched
    takes_turns: bool = False
    seed: int | None = None  # for the global generators, before the script's first line
    start_s: float = field(default_factory=time.time)


@dataclass(frozen=True)
class Snapshot:
    """All that one of the script's processes has to report so far."""

    rank: int
    facts: ScriptFacts
    timings: Timings | None = None
    watched: Watched | None = None
    hotspots: list[Hotspot] = field(default_factory=list)
    environment: dict[str, Any] | None = None
    traceback: str = ""
    startup: Startup | None = None


class Exchange:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.startup_folder = folder / "startup"  # which is to lead PYTHONPATH
        self.socket = folder / "turns"  # on which a command that gives turns listens

    def open(self, options: Options) -> None:
        """Prepare the folder. Only a Python with this one's `sys.prefix` is hooked."""
        (self.folder / "options.json").write_text(json.dumps(asdict(options)))
        self.startup_folder.mkdir()
        (self.startup_folder / "sitecustomize.py").write_text(
            _SITECUSTOMIZE.format(prefix=sys.prefix), encoding="utf-8"
        )

    def hooked(self, variables: Mapping[str, str]) -> dict[str, str]:
        """Give the variables that put the hooks into a Python which is started with these, and mark it as ours."""
        paths = [path for path in variables.get("PYTHONPATH", "").split(os.pathsep) if path]
        paths = [str(self.startup_folder), *(path for path in paths if path != str(self.startup_folder))]
        return {"PYTHONPATH": os.pathsep.join(paths), FAMILY_VARIABLE: str(self.folder)}

    def options(self) -> Options:
        return Options(**json.loads((self.folder / "options.json").read_text()))

    def put(self, snapshot: Snapshot) -> None:
        partial = self.folder / f"{threading.get_native_id()}.partial"
        partial.write_bytes(pickle.dumps(snapshot))
        partial.replace(self.folder / f"{os.getpid()}.snapshot")

    def snapshots(self) -> list[Snapshot]:
        return [pickle.loads(file.read_bytes()) for file in self.folder.glob("*.snapshot")]

    def reporting_pids(self) -> list[int]:
        """List the processes that have put a snapshot."""
        return [int(file.stem) for file in self.folder.glob("*.snapshot")]

    def note_ending(self, ending: Ending, cause: str) -> None:
        """Say why the script is being ended. The first process to say so is heard."""
        partial = self.folder / f"{threading.get_native_id()}.partial"
        partial.write_text(json.dumps([ending, cause]))
        with suppress(FileExistsError):
            os.link(partial, self.folder / "ending.json")
        partial.unlink()

    def ending(self) -> tuple[Ending, str] | None:
        """Read why the script is being ended, if it is."""
        file = self.folder / "ending.json"
        return tuple(json.loads(file.read_text())) if file.exists() else None
