"""Stands between a script and its files, in each of its Python processes."""

import os
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

from audiobench.script.exchange import Exchange
from audiobench.script.files.commands import calls_in
from audiobench.script.files.journal import Journal
from audiobench.script.files.keeper import FILE_EVENTS, Keeper
from audiobench.script.files.native import Writer
from audiobench.script.guards import Guarded, is_upload, may_change_files, saved_bytes
from audiobench.script.profiler import Profiler

ENV_POSITION = 11  # among the arguments of `Popen.__init__`
SHOWN_CHARACTERS = 200  # of a command


class Safety:
    """Keeps the original of each file before it changes, and ends the script before what could not be undone."""

    def __init__(self, profiler: Profiler, journal: Journal, exchange: Exchange) -> None:
        self._profiler = profiler
        self._journal = journal
        self._exchange = exchange
        self._saved_bytes: int | None = None  # of the smallest thing that this process has saved
        self.keeper = Keeper(journal, [exchange.folder], lambda cause: profiler.end("stopped", cause))

    def on_audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Python calls this before each of many things that it does."""
        if event in FILE_EVENTS:
            self.keeper.on_event(event, arguments)
        elif event == "os.system":
            os.environ.update(self._exchange.hooked(os.environ))
            self._on_command(["sh", "-c", os.fsdecode(arguments[0])], None)
        elif event == "subprocess.Popen":
            self._on_command(list(map(os.fsdecode, arguments[1])), arguments[2])
        elif event == "http.client.send" and self._saved_bytes and is_upload(arguments[1], self._saved_bytes):
            self._end_in_training(f"send a file to {arguments[0].host}")

    def write(self, writer: Writer, original: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        """Stand for a function that writes from native code."""
        with self.keeper.keeping(writer.changes(arguments, keywords)):
            returned = original(*arguments, **keywords)
        is_weights = writer.module in ("torch.serialization", "safetensors") and not self._profiler.is_loading()
        if is_weights and self._profiler.is_saving() and (size := saved_bytes(writer.path.among(arguments, keywords))):
            self._saved_bytes = min(size, self._saved_bytes or size)
        return returned

    def start_process(self, original: Callable[..., None], /, *arguments: Any, **keywords: Any) -> None:
        """Stand for `Popen`, so that a Python which is given a path of its own keeps its originals too."""
        given = os.environ if keywords.get("env") is None else keywords["env"]
        if len(arguments) <= ENV_POSITION:
            keywords["env"] = {**given, **self._exchange.hooked(given)}
        original(*arguments, **keywords)

    def upload(self, uploader: Guarded, original: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        """Stand for a function that changes what a server holds."""
        if uploader.applies(*arguments, **keywords):
            self._end_in_training(f"change files on a server, through {uploader.module.partition('.')[0]}")
        return original(*arguments, **keywords)

    def _on_command(self, words: list[str], folder: Any) -> None:
        """A loader's commands, such as an ffmpeg for each clip, are its work. So is tidying up, once it has ended."""
        calls = calls_in(words, Path(os.fsdecode(folder or ".")).absolute())
        is_loading = self._profiler.is_loading()
        is_tidying = self._profiler.is_ended and all(call.is_foreseen for call in calls)
        has_trained = self._saved_bytes or self._profiler.is_ended or self._journal.has_stepped()
        if has_trained and not (is_loading or is_tidying) and may_change_files(calls):
            command = words[2] if words[1:2] == ["-c"] else shlex.join(words)
            self._end_in_training(f"run a command that could change files: {command[:SHOWN_CHARACTERS]}")
        for call in calls:
            if call.is_foreseen or not is_loading:
                self.keeper.keep(call.changes(), by_command=True)

    def _end_in_training(self, doing: str) -> None:
        if self._profiler.is_ended or self._journal.training_start_s() is not None:
            self._profiler.end("saving", f"The script was ended, because it was about to {doing}.")
