"""A training command as the user types it, and how it is started. No shell runs it, so the hooks cannot be lost."""

import os
import re
import shlex
import shutil
import sys
from dataclasses import dataclass, field
from pathlib import Path

from audiobench.errors import InputError

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_SHELL_SYNTAX = re.compile(r"[|&;]+|[\d&]?[<>].*(?<!>)|>+")  # but not a token such as <unk>
_UNHOOKING_FLAG = re.compile(r"-[a-zA-Z]*[EIS]")
_FLAGS_WITH_VALUES = ("-W", "-X")


@dataclass(frozen=True)
class ScriptCommand:
    text: str  # as it was typed
    words: list[str]  # that follow `python`
    variables: dict[str, str] = field(default_factory=dict)
    folder: Path = field(default_factory=Path.cwd)


def parse_command(text: str) -> ScriptCommand:
    """Read `[cd FOLDER &&] [NAME=value ...] PROGRAM ...`, where the program is Python, or a tool of its own."""
    try:
        words = [os.path.expandvars(os.path.expanduser(word)) for word in shlex.split(text)]  # noqa: PTH111
    except ValueError as error:
        raise InputError(f"The command {text} cannot be read: {error}.") from None
    folder = Path.cwd()
    if words[:1] == ["cd"] and words[2:3] == ["&&"]:
        folder /= words[1]
        words = words[3:]
    if not folder.is_dir():
        raise InputError(f"The folder {folder} does not exist.")
    if syntax := next(filter(_SHELL_SYNTAX.fullmatch, words), None):
        raise InputError(f"No shell runs {text}, so it cannot have {syntax}. Only `cd FOLDER &&` may lead it.")
    variables = {}
    while words and (words[0] == "env" or _ASSIGNMENT.fullmatch(words[0])):
        if assignment := _ASSIGNMENT.fullmatch(words.pop(0)):
            variables[assignment[1]] = assignment[2]
    if not words:
        raise InputError(f"The command {text} names no program.")
    return ScriptCommand(text, _after_python(words, folder), variables, folder)


def _after_python(words: list[str], folder: Path) -> list[str]:
    program, *arguments = words
    own_folder = Path(sys.executable).parent
    if re.fullmatch(r"python[\d.]*", Path(program).name):
        if "/" in program and (folder / program).parent.resolve() != own_folder.resolve():
            raise InputError(f"{program} is not this environment's Python. Run audiobench from that environment.")
        _check_arguments(arguments, folder)
        return arguments
    if program.endswith(".py"):
        _check_arguments(words, folder)
        return words
    tool = shutil.which(program, path=f"{own_folder}{os.pathsep}{os.environ.get('PATH', '')}")
    if tool and Path(tool).parent == own_folder and Path(tool).read_bytes().startswith(b"#!"):
        return [tool, *arguments]
    raise InputError(
        f"{program} is neither Python nor a tool of this environment, such as torchrun, so what it does to your files "
        "could not be undone. Give the python or torchrun command that it runs."
    )


def _check_arguments(arguments: list[str], folder: Path) -> None:
    words = iter(arguments)
    for word in words:
        if word in ("-m", "-c"):
            return
        if word in _FLAGS_WITH_VALUES:
            next(words, None)
        elif _UNHOOKING_FLAG.match(word) and not word.startswith(_FLAGS_WITH_VALUES):
            raise InputError(f"Python's {word} would keep audiobench out of the script. Leave it out.")
        elif not word.startswith("-"):
            if not (folder / word).exists():
                raise InputError(f"The script {word} does not exist in {folder}.")
            return
    raise InputError("A command must name a script: python train.py --lr 1e-4")
