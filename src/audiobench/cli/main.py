"""The entry point: dispatch, signals and exit status."""

import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from types import FrameType

from audiobench.cli.arguments import help_text, parse_arguments
from audiobench.errors import InputError, JobError, PlacementError
from audiobench.report.text import printable


def main(argv: Sequence[str] | None = None) -> int:
    received: list[int] = []

    def interrupt(number: int, frame: FrameType | None) -> None:
        received.append(number)
        raise KeyboardInterrupt

    previous = {number: signal.signal(number, interrupt) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        return _dispatch(sys.argv[1:] if argv is None else argv)
    except BaseException as error:
        if isinstance(error, JobError):
            return _fail(str(error), error.status)
        # An interrupt can surface as any error: inside a decoder's callback, or as a worker that died of it.
        if received or isinstance(error, KeyboardInterrupt):
            return _fail("" if "RANK" in os.environ else "interrupted.", 128 + (received or [signal.SIGINT])[0])
        if isinstance(error, InputError | PlacementError):
            return _fail(str(error), 2 if isinstance(error, InputError) else 1)
        raise
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _fail(message: str, status: int) -> int:
    if message:
        print(f"audiobench: {printable(message)}", file=sys.stderr, flush=True)
    return status


def _dispatch(argv: Sequence[str]) -> int:
    arguments = parse_arguments(argv)
    if arguments.show_help:
        print(help_text(arguments.config_dir))
        return 0
    if arguments.show_config:
        from audiobench.config.compose import compose, to_yaml

        print(to_yaml(compose(arguments.words, arguments.config_dir)), end="")
        return 0
    return int(import_module(f"audiobench.cli.{arguments.command}").main(arguments))
