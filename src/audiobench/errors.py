"""Errors that are expected, and so are shown without a traceback."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class InputError(ValueError):
    """Bad data or configuration. The message says what, where, and what to do."""

    def __init__(self, message: str) -> None:
        super().__init__(redact(message))


class StorageError(InputError):
    """A store has failed. That says nothing of the file that was asked for, so it is never passed over."""


class ForbiddenError(StorageError):
    """A store refuses a file. Many do that for one that is not there."""


@contextmanager
def passing_over(*kinds: type[Exception]) -> Iterator[None]:
    """Suppress these errors in a file's content, but not a failure of its store."""
    try:
        yield
    except StorageError:
        raise
    except kinds:
        pass


class PlacementError(RuntimeError):
    """Something is not on its rank's device. The message gives the rank, the thing, both devices and the fix."""


class WorkerError(RuntimeError):
    """A loader's worker has died, or does not answer. The message gives the worker, and the likely cause."""


class SetupWarning(UserWarning):
    """The installation or the launch is likely to cause trouble. The message says what to do."""


class JobError(Exception):
    """A job of several ranks has failed. The message is empty if another process prints it."""

    def __init__(self, message: str, status: int, traceback: str = "") -> None:
        super().__init__(message)
        self.status = status
        self.traceback = traceback


EXPLAINED = (InputError, PlacementError, WorkerError, JobError)


def exit_status(error: BaseException) -> int:
    """Give 2 for bad input, and 1 for a run that broke."""
    if isinstance(error, JobError):
        return error.status
    return 2 if isinstance(error, InputError) else 1


def unspaced(text: str) -> str:
    """Give the text with the spaces of its HTTP URLs encoded, so that `redact` can tell where they end."""
    return re.sub(r"https?://(?:(?!, ).)*", lambda url: url[0].replace(" ", "%20"), text) if "://" in text else text


def redact(text: str) -> str:
    """Give the text without the parts of a URL that can hold credentials: the user and password, and the query."""
    if "://" not in text:
        return text
    text = re.sub(r"(?<=://)([^\s/:]+:(?!\d+/)\S*|[^\s/]*)@", "", text)
    return re.sub(r"""(://[^\s?]*)\?[^\s'"]*""", r"\1", text)


def suggestion(word: str, valid: Iterable[str]) -> str:
    """Give a sentence naming the valid word nearest to a mistyped one, or all of them when none is near."""
    choices = sorted(valid)
    group = "".join(word.rpartition(".")[:2])  # if all share it, it would make any two of them seem near
    if not all(choice.startswith(group) for choice in choices):
        group = ""
    nearest = get_close_matches(
        word.removeprefix(group).lower(), [choice.removeprefix(group) for choice in choices], n=1
    )
    return f"Did you mean {group}{nearest[0]}?" if nearest else f"Choose from: {', '.join(choices)}."
