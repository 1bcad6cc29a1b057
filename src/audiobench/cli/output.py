"""Where a command's result goes."""

import os
from collections.abc import Sequence
from datetime import datetime
from itertools import count
from pathlib import Path

from rich.console import Console
from rich.text import Text

from audiobench.errors import InputError
from audiobench.report.terminal import show
from audiobench.report.text import printable
from audiobench.result.saved import REPORT_FILE, AnyResult, refuse_used_folder

DEFAULT_PARENT = Path("outputs")


def check_output_dir(output_dir: str | None, data_path: str | Sequence[str] | None = None) -> None:
    """Fail now, and not after the measurement, if the result could not be saved. Creates nothing."""
    folder = Path(output_dir).expanduser() if output_dir else DEFAULT_PARENT
    if output_dir:
        refuse_used_folder(folder)
    else:
        refuse_inside_corpus(data_path, folder, "output_dir")
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise InputError(f"Cannot write to {folder}: {existing} is not a writable folder. Set output_dir.")


def publish(result: AnyResult, output_dir: str | None) -> None:
    """Save the result, and show it."""
    announce(result, save(result, output_dir))


def save(result: AnyResult, output_dir: str | None) -> Path:
    """Returns the folder."""
    folder = Path(output_dir).expanduser() if output_dir else _new_folder()
    try:
        result.save(folder)
    except InputError as error:  # another run took the folder meanwhile; this measurement must not be lost
        if not output_dir:
            raise
        Console(stderr=True).print(Text(printable(str(error))))
        result.save(folder := _new_folder())
    return folder


def announce(result: AnyResult, folder: Path) -> None:
    console = Console(width=min(Console().width, 120))
    show(result, console)
    console.print(Text(printable(f"Report: {folder / REPORT_FILE}")), soft_wrap=True)


def _new_folder() -> Path:
    stamp = datetime.now().strftime("%Y-%m-%d_%H-%M-%S")
    for number in count(1):
        folder = DEFAULT_PARENT / (stamp if number == 1 else f"{stamp}_{number}")
        try:
            folder.mkdir(parents=True)
        except FileExistsError:
            continue
        break
    return folder


def refuse_inside_corpus(path: str | Sequence[str] | None, folder: Path, key: str) -> None:
    """Nothing is written into a folder that is read as a corpus."""
    for one in [path] if isinstance(path, str) else path or ():
        corpus, inside = Path(one.partition("**")[0] or ".").expanduser().resolve(), folder.resolve()
        is_read = inside.is_relative_to(corpus) and not any(part[0] == "." for part in inside.relative_to(corpus).parts)
        if is_read and corpus.is_dir():
            raise InputError(f"{key} lies inside the corpus {one}, which is never written to. Choose another {key}.")
