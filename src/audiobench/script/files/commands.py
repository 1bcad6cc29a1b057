"""What a command that the script starts would do to files, as far as its words show. Nothing here runs it."""

import glob
import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import dropwhile, groupby, pairwise, takewhile
from pathlib import Path

from audiobench.script.files.journal import MOST_OVERWRITTEN_BYTES, Change, status_of
from audiobench.script.files.keeper import Changes, content_of, moving, name_of, tree_of

_SHELLS = frozenset({"sh", "bash", "dash", "zsh"})
_READING_PROGRAMS = frozenset(
    {
        *("awk", "cat", "cd", "cut", "date", "df", "du", "echo", "ffprobe", "free", "grep", "head", "hostname", "ls"),
        *("lscpu", "nproc", "nvidia-smi", "printf", "ps", "pwd", "sleep", "soxi", "squeue", "stat", "stty", "tail"),
        *("tr", "true", "uname", "uptime", "wc", "which", "whoami", "[", "test"),
    }
)
_READING_GIT = frozenset({"describe", "diff", "log", "rev-parse", "show", "status"})
_PIPING_PROGRAMS = frozenset({"ffmpeg", "sox"})
_DELETING_PROGRAMS = frozenset({"rm", "rmdir", "unlink"})
_COPYING_PROGRAMS = frozenset({"cp", "ln", "mv", "rsync"})
_CREATING_PROGRAMS = frozenset({"mkdir", "tee", "touch", "truncate"})
_FORESEEN_PROGRAMS = _DELETING_PROGRAMS | _CREATING_PROGRAMS | {"cp", "ln", "mv"}
_LEADING_WORDS = re.compile(
    r"[{}!]|if|then|elif|else|fi|do|done|env|exec|command|nice|nohup|time|sudo|(?!PYTHON)\w+=.*"
)
_UNNAMED_DELETING = re.compile(r"xargs[^|;]*\b(rm|mv)\b|\b(rm|mv)\b[^|;]*[$`]")
_UNHOOKING_FLAGS = re.compile(r"-[a-zA-Z]*[IES][a-zA-Z]*")
_SEPARATOR = re.compile(r"[;&|()\n]+")
_REDIRECTION = re.compile(r"&?>[>|&]?")


@dataclass(frozen=True)
class ProgramCall:
    """One program of a command, with the shell's patterns expanded."""

    folder: Path
    program: str
    words: list[str]
    outputs: list[tuple[str, Change]] = field(default_factory=list)  # of its redirections

    @property
    def is_harmless(self) -> bool:
        """Whether it surely changes no file, or is a Python that keeps its originals as the script does."""
        if any(not name.startswith("/dev/") for name, _ in self.outputs):
            return False
        name = Path(self.program).name
        if name == "git":
            return not _READING_GIT.isdisjoint(self.words[:3])
        if name in _PIPING_PROGRAMS:
            return any(word == "-" or word.startswith("pipe:") for word in self.words)
        found = Path(shutil.which(self.program) or "")
        is_this_python = name.startswith("python") and found.parent == Path(sys.executable).parent
        is_unhooked = any(map(_UNHOOKING_FLAGS.fullmatch, takewhile(lambda word: word.startswith("-"), self.words)))
        return name in _READING_PROGRAMS or (is_this_python and not is_unhooked)

    @property
    def is_foreseen(self) -> bool:
        """Whether `changes` lists all that it may change."""
        return self.is_harmless or Path(self.program).name in _FORESEEN_PROGRAMS

    def changes(self) -> Changes:
        """List what it may change. Of an unknown program, those are the small files that it names."""
        yield from ((content_of(self.folder / name), change) for name, change in self.outputs)
        name = Path(self.program).name
        paths = [name_of(self.folder / word) for word in self.words if word and not word.startswith("-")]
        if name in _DELETING_PROGRAMS or (name == "find" and {"-delete", "rm"} & set(self.words)):
            yield from ((inner, "unlink") for path in paths for inner in tree_of(path))
        elif name in _COPYING_PROGRAMS and paths:
            target = paths.pop(0 if "-t" in self.words else -1)
            yield from _copying(name, paths, target)
            if "-T" in self.words or any(word.endswith(("/.", "/")) for word in self.words):  # a folder's contents
                yield from _copying(name, [inner for path in paths for inner in path.glob("*")], target)
        elif name in _CREATING_PROGRAMS:
            yield from ((content_of(path), "edit") for path in paths)
        elif not self.is_harmless:
            yield from ((file, "edit") for file in map(content_of, paths) if _is_small_file(file))


def calls_in(words: Sequence[str], folder: Path) -> list[ProgramCall]:
    """Find the programs that a command starts in `folder`."""
    program, *rest = words
    if Path(program).name in _SHELLS and len(rest) > 1 and re.fullmatch(r"-\w*c", rest[0]):
        calls = list(_calls_in_line(rest[1], folder))
        if _UNNAMED_DELETING.search(rest[1]):  # of whatever the rest of the line names
            calls += [ProgramCall(call.folder, "rm", call.words) for call in calls]
        return calls
    return [ProgramCall(folder, program, rest)]


def _calls_in_line(line: str, folder: Path) -> Iterator[ProgramCall]:
    lexer = shlex.shlex(line.replace("`", ";"), posix=True, punctuation_chars=";&|()<>\n")
    lexer.whitespace = " \t"
    lexer.whitespace_split = True
    try:
        tokens = list(lexer)
    except ValueError:  # the shell will refuse it too, or it holds what only a shell can read
        yield ProgramCall(folder, "sh", [])
        return
    for is_separator, group in groupby(tokens, lambda token: bool(_SEPARATOR.fullmatch(token))):
        if is_separator:
            continue
        call = _call_of([os.path.expandvars(os.path.expanduser(token)) for token in group], folder)  # noqa: PTH111
        if call.program == "cd" and call.words:
            folder = folder / call.words[0]
        yield call


def _call_of(tokens: list[str], folder: Path) -> ProgramCall:
    words: list[str] = []
    outputs: list[tuple[str, Change]] = []
    for before, token in pairwise(["", *tokens]):
        if _REDIRECTION.fullmatch(before):
            if not token.isdigit():  # 2>&1 names no file
                outputs.append((token, "append" if ">>" in before else "edit"))
        elif not _REDIRECTION.fullmatch(token):
            words += sorted(glob.glob(token, root_dir=folder)) or [token]  # noqa: PTH207
    program, *rest = list(dropwhile(_LEADING_WORDS.fullmatch, words)) or ["true"]
    return ProgramCall(folder, program, rest, outputs)


def _copying(program: str, sources: list[Path], target: Path) -> Changes:
    for source in sources:
        new_path = content_of(target) / source.name if target.is_dir() else target
        if program == "mv":
            yield from moving(source, new_path)
        elif program == "ln":
            yield from ((target, "unlink"), (new_path, "unlink"))
        elif status_of(new_path) is None:
            yield new_path, "edit"
        else:
            yield from ((content_of(new_path / path.relative_to(source)), "edit") for path in tree_of(source))
    if program == "rsync":  # it replaces files by renaming, and may delete others
        yield from ((path, "unlink") for path in tree_of(target))


def _is_small_file(path: Path) -> bool:
    status = status_of(path)
    return status is not None and status.st_size <= MOST_OVERWRITTEN_BYTES and path.is_file()
