"""Where a command's result goes."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from itertools import count
from pathlib import Path

from audiobench.errors import InputError
from audiobench.report.escaping import printable
from audiobench.report.results import AnyResult
from audiobench.result.files import refuse_used_folder, saving_in

DEFAULT_PARENT = Path("outputs")


class UnsavedError(InputError):
    """A result could not be saved. The error carries it, so that its verdict can still be shown."""

    def __init__(self, message: str, result: AnyResult) -> None:
        super().__init__(message)
        self.result = result


@contextmanager
def saving(result: AnyResult) -> Iterator[None]:
    """Turn a failure to save into an error that carries the result."""
    try:
        yield
    except InputError as error:
        raise UnsavedError(str(error), result) from None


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


def report_folder(output_dir: str | None) -> Path:
    """Name `output_dir`, or else make a new folder."""
    return Path(output_dir).expanduser() if output_dir else _new_folder()


def save_new(result: AnyResult, find_folder: Callable[[], Path]) -> Path:
    """Save the result in the folder that is found for it, or failing that in a new one. Return the folder."""
    with saving(result):
        folder = find_folder()
        try:
            result.save(folder)
        except InputError as error:  # it is full, or another run took it meanwhile
            print(printable(str(error)), file=sys.stderr)
            folder = _new_folder()
            result.save(folder)
    return folder


def _new_folder() -> Path:
    stamp = datetime.now().strftime("%Y-%m-%d_%H-%M-%S")
    folder = DEFAULT_PARENT / stamp
    for number in count(2):
        with saving_in(folder), suppress(FileExistsError):
            folder.mkdir(parents=True)
            break
        folder = DEFAULT_PARENT / f"{stamp}_{number}"
    return folder


def refuse_inside_corpus(path: str | Sequence[str] | None, folder: Path, key: str) -> None:
    """Nothing is written into a folder that is read as a corpus."""
    for pattern in [path] if isinstance(path, str) else path or ():
        corpus = Path(pattern.partition("**")[0] or ".").expanduser().resolve()
        inside = folder.resolve()
        is_read = inside.is_relative_to(corpus) and not any(part[0] == "." for part in inside.relative_to(corpus).parts)
        if is_read and corpus.is_dir():
            raise InputError(
                f"{key} lies inside the corpus {pattern}, which is never written to. Choose another {key}."
            )
