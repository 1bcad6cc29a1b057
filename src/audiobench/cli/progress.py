"""Standard error: progress, as a bar in a terminal or plain lines in a log; and errors."""

import sys
import time

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from audiobench.masking import masked
from audiobench.report.escaping import printable

LOG_EVERY_SECONDS = 10


def print_error(error: Exception) -> None:
    """An expected error has no traceback of its own, but may carry that of the user's code in another process."""
    if str(error):
        text = f"audiobench: {error}\n{getattr(error, 'traceback', '')}".rstrip()
        print(printable(masked(text)), file=sys.stderr, flush=True)


class Status:
    """Draws only when told something. A thread that animated it would compete with the step for the GIL."""

    def __init__(self, *, quiet: bool = False) -> None:
        self._console = Console(stderr=True, quiet=quiet)
        self._bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            console=self._console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
            disable=not self._console.is_terminal,
        )
        self._task = self._bar.add_task("Starting")
        self._logged = ("", 0.0)

    def __enter__(self) -> "Status":
        self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._console.is_terminal:
            self._bar.stop()

    def say(self, doing: str, share: float = 0.0) -> None:
        if self._console.is_terminal:
            self._bar.update(self._task, description=doing, completed=100 * share, refresh=True)
        elif doing != self._logged[0] or time.monotonic() - self._logged[1] >= LOG_EVERY_SECONDS:
            self._console.print(f"{doing}: {share:.0%}" if share >= 0.01 else doing, markup=False, highlight=False)
            self._logged = (doing, time.monotonic())
