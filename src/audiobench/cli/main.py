"""The entry point: dispatch, signals and exit status."""

import atexit
import gc
import io
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

from audiobench.cli.arguments import parse_arguments
from audiobench.cli.help import command_help, help_text
from audiobench.cli.progress import print_error
from audiobench.distributed.launcher import find_place
from audiobench.errors import EXPLAINED, JobError, SetupWarning, exit_status
from audiobench.host.signals import catching_interrupts, signal_behind


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a file name must not crash a job in an ASCII locale
    atexit.register(gc.freeze)  # collecting torch's objects would hold the exit up for two seconds
    with catching_interrupts(), warnings.catch_warnings():
        warnings.simplefilter("ignore", SetupWarning)  # the result has them
        try:
            return _dispatch(sys.argv[1:] if argv is None else argv)
        except BaseException as error:
            if not isinstance(error, JobError) and (number := signal_behind(error)):
                print_error(JobError("" if find_place().launcher else "interrupted.", 128 + number))
                return 128 + number
            if not isinstance(error, EXPLAINED):
                raise
            print_error(error)
            return exit_status(error)


def _dispatch(argv: Sequence[str]) -> int:
    arguments = parse_arguments(argv)
    if arguments.show_help:
        print(command_help(arguments.command) if arguments.command in argv[:1] else help_text(arguments.config_dir))
        return 0
    if (here := str(Path.cwd())) not in sys.path:  # for a _target_, as under python -m
        sys.path.append(here)
    from audiobench.cli import commands
    from audiobench.host.compatibility import require_loader_packages

    if not (arguments.script or arguments.command in ("profile", "diff", "report")):
        require_loader_packages()
    command = commands.print_config if arguments.show_config else getattr(commands, arguments.command)
    return commands.with_verdict_shown(command, arguments)
