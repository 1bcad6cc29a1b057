"""The words of a command line."""

import argparse
import math
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import dropwhile, takewhile
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn, TypeVar

from audiobench.distributed.launcher import Place
from audiobench.errors import InputError, redact, suggestion, unspaced
from audiobench.version import __version__

if TYPE_CHECKING:
    from audiobench.schema import Section

S = TypeVar("S", bound="Section")

# name: what it does. `commands.py` has a function of each name.
COMMANDS = {
    "run": "time one setup, and give a verdict (the default)",
    "profile": "give a verdict on your own script, unedited, and the lines to blame: profile train.py --lr 1e-4",
    "tune": "find the loader's best settings, and prove them: tune train.py --lr 1e-4; or a built-in loader's",
    "compare": "race commands: compare 'python a.py' 'python b.py'; or setups, such as loader.workers=2,4",
    "plan": "predict each option on a machine that is not here: plan data.path=train.json what_if.ranks=8 ...",
    "diff": "how a loader has changed between two results, for CI: diff before/ after/ diff.max_slowdown=0.1",
    "check": "describe the corpus, read one whole epoch, and check coverage, placement and parity; no timing",
    "pack": "write any corpus as shuffled, even webdataset shards: pack data.path=train.json pack.to=shards/",
    "report": "render a saved result again, or predict from it: report outputs/x/result.json what_if.step_ms=40",
}
PROFILE_KEYS = ("measure.seconds", "output_dir", "profile.loader", "profile.replay", "require.max_stall")
TUNE_KEYS = ("measure.seconds", "output_dir", "profile.loader")  # on a script
COMPARE_KEYS = (*TUNE_KEYS, "diff.max_slowdown")  # on commands
_KEY = re.compile(r"[+~]*[\w.]+=")


@dataclass(frozen=True)
class Arguments:
    command: str
    words: list[str]  # overrides, and any file that the command takes
    config_dir: Path | None
    show_help: bool
    show_config: bool
    script: Sequence[str] = ()  # what would follow `python`; or for `compare`, the commands


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[0].upper()}{message[1:]}. See audiobench --help.")


def parse_arguments(argv: Sequence[str]) -> Arguments:
    if argv and argv[0] == "profile":
        return _script_arguments("profile", argv[1:], PROFILE_KEYS)
    if argv and argv[0] == "tune" and _names_a_script(argv[1:]):
        return _script_arguments("tune", argv[1:], TUNE_KEYS)
    if argv and argv[0] == "compare" and any(map(_is_command, argv[1:])):
        return _commands_arguments(argv[1:])
    if script := next((word for word in argv if word.endswith(".py") and "=" not in word), None):
        if argv[0].isalpha() and get_close_matches(argv[0], ("profile", "tune", "compare"), n=1):
            raise InputError(f"{argv[0]} is not a command for a script. {suggestion(argv[0], COMMANDS)}")
        raise InputError(f"To measure a training script, put profile first: audiobench profile {script} ...")
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("words", nargs="*")
    parser.add_argument("-h", "--help", action="store_true")
    parser.add_argument("-m", "--multirun", action="store_true")
    parser.add_argument("-c", "--cfg", choices=["job"])
    parser.add_argument("-cd", "--config-dir", type=Path)
    parser.add_argument("-cn", "--config-name")
    parser.add_argument("--version", action="version", version=f"audiobench {__version__}")
    parsed = parser.parse_intermixed_args(argv)
    command = "run"
    words = list(map(unspaced, parsed.words))
    if words and words[0].isalpha() and (words[0] in COMMANDS or not Path(words[0]).exists()):
        command = words.pop(0)
        if command not in COMMANDS:
            raise InputError(f"{command} is not a command. {suggestion(command, COMMANDS)}")
    if parsed.multirun and command not in ("run", "compare"):
        raise InputError(f"-m compares setups, which {command} does not. Leave it out.")
    if parsed.multirun:
        command = "compare"
    if parsed.config_name:
        words = [f"--config-name={parsed.config_name}", *words]
    return Arguments(command, words, parsed.config_dir, parsed.help, parsed.cfg is not None)


def _names_a_script(argv: Sequence[str]) -> bool:
    first, second, *_ = [*dropwhile(_KEY.match, argv), "", ""]
    is_module = first == "-m" and second.replace(".", "_").isidentifier()
    return is_module or first == "--" or first.endswith(".py") or first.startswith(("python", "torchrun"))


def _is_command(word: str) -> bool:
    """A command may start with a variable, whose name is in capitals where a key's is not."""
    is_key = re.match(r"-|[+~]*[a-z_][\w.@/]*\s*=", word)
    return not is_key and bool(re.search(r"(\.py|\.sh|python[\d.]*|torchrun|launch)(\s|$)", word))


def _commands_arguments(argv: Sequence[str]) -> Arguments:
    words = [word for word in argv if _KEY.match(word) and word[0].islower()]
    commands = [word for word in argv if word not in words and word not in ("-h", "--help")]
    _check_keys(words, COMPARE_KEYS, "compare on commands, whose own go inside their quotes")
    show_help = len(words) + len(commands) < len(argv)
    are_whole = all(" " in command or command.endswith(".py") for command in commands)
    if not (show_help or (are_whole and len(commands) > 1)):
        raise InputError("compare takes two or more commands, each in quotes: compare 'python a.py' 'python b.py'")
    return Arguments("compare", words, None, show_help, False, commands)


def _check_keys(words: Sequence[str], keys: Sequence[str], owner: str) -> None:
    for key in (word.partition("=")[0] for word in words):
        if key not in keys:
            raise InputError(f"{key} is not a key of {owner}. {suggestion(key, keys)}")


def _script_arguments(command: str, argv: Sequence[str], keys: Sequence[str]) -> Arguments:
    """Our keys come first. The script, and all that follows it, is passed on as it is."""
    words = list(takewhile(_KEY.match, argv))
    script = argv[len(words) :]
    _check_keys(words, keys, f"{command} on a script, and the script's own come after its name")
    first = script[0] if script else ""
    if first.startswith("-") and first not in ("-m", "--", "-h", "--help"):
        raise InputError(f"{first} is not an option of {command}. The script's own come after its name.")
    if first != "--" and (word := _late_key(script)):
        raise InputError(
            f"{word} is a key of audiobench, so it goes before the script's name.\n"
            "If it is meant for the script, put -- before the script's name."
        )
    if first == "--":
        script = script[1:]
    return Arguments(command, words, None, first in ("-h", "--help"), False, script)


def _late_key(script: Sequence[str]) -> str | None:
    """Find one of our keys among the script's arguments.

    output_dir does not count, since many scripts have their own.
    """
    keys = tuple(f"{key}=" for key in PROFILE_KEYS if key != "output_dir")
    return next((word for word in script if word.startswith(keys)), None)


def own_keys(words: Sequence[str], group: str, kind: type[S]) -> tuple[S, list[str]]:
    """Part the keys of a `group` that is a command's own, and not in the config, from the other words."""
    from audiobench.schema import parse  # only now, so that --help does not wait for pydantic

    own = dict(word.partition("=")[::2] for word in words if word.startswith(f"{group}.") and "=" in word)
    known = [f"{group}.{name}" for name in kind.model_fields]
    for key in own:
        if key not in known:
            raise InputError(f"{key} is not a key. {suggestion(key, known)}")
    values = {key.partition(".")[2]: None if value == "null" else value for key, value in own.items()}
    return parse(kind, values, group), [word for word in words if word.partition("=")[0] not in own]


def saved_results(words: Sequence[str], number: int, usage: str) -> tuple[list[str], str | None]:
    """List the paths among `words`, and any output_dir."""
    folders = [word.removeprefix("output_dir=") for word in words if word.startswith("output_dir=")]
    paths = [word for word in words if not word.startswith("output_dir=")]
    if len(paths) != number:
        raise InputError(usage)
    return paths, next(reversed(folders), None)


def repeating_command(arguments: Arguments, place: Place) -> str:
    """Give the command that repeats this one. It leaves out output_dir, which a second run would be refused."""
    launcher = ["python"]
    nodes = math.ceil(place.world_size / place.ranks_here)
    if place.launcher in ("srun", "mpirun"):
        launcher = [place.launcher, "-n", str(place.world_size), "python"]
    elif place.world_size > 1:
        launcher = ["torchrun", "--nproc-per-node", str(place.ranks_here)]
        if nodes > 1:
            launcher += ["--nnodes", str(nodes), "--rdzv-backend", "c10d", "--rdzv-endpoint", "HOST:PORT"]
    command = [] if arguments.command == "run" else [arguments.command]
    words = [redact(word) for word in arguments.words if not word.startswith("output_dir=")]
    if _late_key(arguments.script):
        words.append("--")
    flags = ["--config-dir", str(arguments.config_dir)] if arguments.config_dir else []
    return shlex.join([*launcher, "-m", "audiobench", *command, *words, *flags, *map(redact, arguments.script)])
