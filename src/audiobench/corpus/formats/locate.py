"""Finding the audio files that a list names."""

import os
import re
from collections.abc import Iterator
from itertools import product
from pathlib import Path

from audiobench.corpus.catalog import AUDIO_FORMATS, format_of
from audiobench.corpus.storage import paths
from audiobench.corpus.storage.sources import Source
from audiobench.errors import InputError

CHECKED_FILES = 20_000
CHECKED_URLS = 4
EXTENSIONS = (".mp3", ".wav", ".flac")  # for a bare name, as in LJ Speech and the first Common Voice
_ROOT = re.compile(r"^(\$\w+|\$?\{\w+\})/")  # SpeechBrain's placeholder for the corpus's folder


class Locator:
    """Looks for a relative path in each of `folders` in turn, and in the working folder after `home`, or else last.

    Only the first files are looked for, since a million lookups on network storage take hours. The rest are taken to be
    in the folder that had the last, and one that is not there is named when it is read.
    """

    def __init__(self, *folders: str, may_be_missing: bool, home: str | None = None) -> None:
        at = folders.index(home) + 1 if home else len(folders)
        working = [] if paths.is_remote(folders[0]) else [str(Path.cwd())]
        self._folders = list(dict.fromkeys([*folders[:at], *working, *folders[at:]]))
        self._likely = dict.fromkeys([*folders[:at][:2], *working])
        self._may_be_missing = may_be_missing
        self._usual = folders[0]
        self._lookups = 0
        self._is_respelt = False
        self._extension = ""
        self._has_found = False
        self._last = ("", Source(""))

    def find(self, written: str) -> Source:
        """Find the file, with its size if that was looked up."""
        if written != self._last[0]:  # a recording's segments mostly stand together
            self._last = (written, self._look_for(written))
        return self._last[1]

    def _look_for(self, written: str) -> Source:
        if written[0] == "~":
            written = os.path.expanduser(written)  # noqa: PTH111
        usual = paths.join(self._usual, _respelt(written) if self._is_respelt else written)
        if self._extension and format_of(written) not in AUDIO_FORMATS:
            usual += self._extension
        self._lookups += 1
        if self._lookups > (CHECKED_URLS if paths.is_remote(usual) else CHECKED_FILES):
            return Source(usual)
        guesses = () if format_of(written) in AUDIO_FORMATS else EXTENSIONS
        extensions = dict.fromkeys([self._extension if guesses else "", "", *guesses])
        ways: dict[str, tuple[str, str, str]] = {}

        def places() -> Iterator[str]:
            for way in product(extensions, dict.fromkeys([written, _respelt(written)]), self._folders):
                extension, spelling, folder = way
                if (path := paths.join(folder, spelling + extension)) not in ways:
                    ways[path] = way
                    yield path

        if found := paths.first_found(places()):
            extension, spelling, self._usual = ways[found[0]]
            self._is_respelt = self._is_respelt or spelling != written
            self._extension = extension or self._extension
            self._has_found = True
            return Source(*found)
        if self._may_be_missing:
            return Source(usual)
        if _ROOT.match(written):
            raise InputError(f"{written} starts with a placeholder. Run audiobench in the folder that it stands for.")
        where = "" if usual == written else f" (looked in {' and '.join(self._likely)})"
        remedy = "To leave such rows out, set data.on_error=skip."
        if not self._has_found:  # skipping would most likely leave nothing
            remedy = "If the audio is inside tars, give those as data.path, and this list as data.manifest."
        raise InputError(f"no such file: {written}{where}. {remedy}")


def _respelt(written: str) -> str:
    """Respell a path that Windows, a spreadsheet or SpeechBrain wrote."""
    return _ROOT.sub("", written.strip().strip('"').replace("\\", "/"))
