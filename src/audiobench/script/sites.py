"""Finds where the user would change their loader's arguments: a line of their code, a flag, or a key of a config."""

import ast
import linecache
import re
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from types import FrameType
from typing import Any

from audiobench.result.script import Site
from audiobench.timing.frames import is_own

KEYWORDS = ("num_workers", "prefetch_factor", "persistent_workers", "pin_memory")
WORKERS_POSITION = 5  # among a DataLoader's arguments
TRAINER_PREFIX = "dataloader_"  # of the same arguments in Hugging Face's TrainingArguments
MOST_CONFIG_BYTES = 2**20
MOST_BUILDS = 256  # that are remembered
ONE_THREAD = '__import__("threadpoolctl").threadpool_limits(1)'
_HELD_OUT = re.compile(r"(?<![a-z])(val|valid|validation|dev|test|eval|predict)(?![a-z])")


@dataclass(frozen=True)
class _Build:
    """The user's line that led to a loader's making."""

    dataset: int  # its id
    loader: int
    file: str
    line: int
    keywords: frozenset[str]  # that the loader was given


@dataclass(frozen=True)
class _Option:
    """A value that the script took from outside its code."""

    path: str  # such as model.train_ds.num_workers
    value: str
    site: Site


class SiteFinder:
    """The hooks tell it of each loader that is made, and of each command line that is parsed."""

    def __init__(self) -> None:
        self._builds: list[_Build] = []
        self._trainer_arguments: _Build | None = None
        self._flags: list[_Option] = []
        self._folder = Path.cwd()
        self._words = sys.orig_argv[1:]

    def build_loader(self, original: Callable[..., None], loader: Any, /, *arguments: Any, **keywords: Any) -> None:
        """Stand for a DataLoader's `__init__`."""
        original(loader, *arguments, **keywords)
        if frame := _own_frame():
            build = _Build(id(loader.dataset), id(loader), *frame, frozenset(keywords))
            self._builds = [*self._builds[-MOST_BUILDS:], build]

    def build_trainer_arguments(self, original: Callable[..., None], /, *arguments: Any) -> None:
        """Stand for the `__post_init__` of TrainingArguments."""
        original(*arguments)
        if frame := _own_frame():
            self._trainer_arguments = _Build(0, 0, *frame, frozenset())

    def parse_flags(
        self, original: Callable[..., Any], parser: ArgumentParser, /, *arguments: Any, **keywords: Any
    ) -> Any:
        """Stand for argparse's `parse_known_args`."""
        parsed = original(parser, *arguments, **keywords)
        given = arguments[0] if arguments else keywords.get("args")
        if given is None or set(given) <= set(sys.argv):  # otherwise they are not the command line's
            self._flags += self._flags_of(parser, parsed[0])
        return parsed

    def sites(self, loader: Any, *, is_trainers: bool) -> dict[str, Site]:
        """Find the site of each argument that the user can set. Call it beneath the script's training loop."""
        inner = getattr(loader, "dataset", None)
        datasets = {id(inner), id(getattr(inner, "dataset", inner))}  # Accelerate wraps a stream
        builds = [build for build in reversed(self._builds) if build.dataset in datasets]
        if not builds:
            return {}
        builds.sort(key=lambda build: build.loader != id(loader))
        # A framework makes its own loader from the user's.
        build = next((build for build in builds if _call_at(build)), builds[0])
        prefix = ""
        if is_trainers and not _call_at(build):
            build = self._trainer_arguments or build
            prefix = TRAINER_PREFIX
        options = [*self._flags, *_options_in(self._words), *_hydras_options(), *self._config_options()]
        call = _call_at(build)
        sites = {keyword: _site_of(prefix + keyword, getattr(loader, keyword), build, call, options)
                 for keyword in KEYWORDS}  # fmt: skip
        sites["num_workers"] = sites["num_workers"] or Site("library", build.file, build.line, "num_workers={}")
        can_add_function = call and not prefix and not loader.multiprocessing_context
        sites["worker_init_fn"] = _thread_site(build, call if can_add_function else None, bool(loader.worker_init_fn))
        return {keyword: site for keyword, site in sites.items() if site}

    def _flags_of(self, parser: ArgumentParser, values: Namespace) -> Iterator[_Option]:
        typed = {word.partition("=")[0] for word in self._words}
        for action in parser._actions:
            flags = [flag for flag in action.option_strings if not re.match("--no[-_]", flag)]
            if flags and action.const is not False and hasattr(values, action.dest):
                flag = max(flags, key=lambda flag: (flag in typed, len(flag), "_" in flag))
                form = flag if action.nargs == 0 else f"{flag} {{}}"
                yield _Option(action.dest, str(getattr(values, action.dest)), Site("command", "", 0, form))

    def _config_options(self) -> Iterator[_Option]:
        import yaml

        for word in self._words:
            file = self._folder / word.rpartition("=")[2]
            with suppress(OSError, ValueError, RecursionError, yaml.YAMLError):
                if file.suffix in (".yaml", ".yml", ".json") and file.stat().st_size < MOST_CONFIG_BYTES:
                    yield from _options_of_node(yaml.compose(file.read_bytes(), yaml.SafeLoader), "", file)


def _site_of(name: str, value: object, build: _Build, call: ast.Call | None, options: list[_Option]) -> Site | None:
    """An option is the site if it has the argument's value, and the name that the call reads it by."""
    argument = _argument_of(call, name) if call else None
    is_unpacked = call and not argument and name in build.keywords
    read_name = name if is_unpacked or not call else _name_read_by(argument)
    unpacked = [keyword.value for keyword in call.keywords if not keyword.arg] if call else []
    holders = {_name_read_by(node) for value in ([argument] if argument else unpacked) for node in ast.walk(value)}
    if call and argument and sum(read_name == _name_read_by(node) for node in ast.walk(call)) > 1:
        read_name = None  # that option feeds other arguments too
    fitting = [
        option
        for option in options
        if option.path.rpartition(".")[2].replace("-", "_") == read_name
        and option.value.lower() in (str(value).lower(), "none" if name.endswith("prefetch_factor") else "\0")
        and not _HELD_OUT.search(option.path.rpartition(".")[0])
    ]

    def rank(option: _Option) -> tuple[int, bool]:
        return len(holders.intersection(option.path.split("."))), "train" in option.path

    likeliest = [option for option in fitting if rank(option) == max(map(rank, fitting))]
    if len({option.path.replace("-", "_") for option in likeliest}) == 1:
        site = likeliest[0].site
        return site if site.file else replace(site, file=build.file, line=build.line)
    if not call:
        return None
    return Site("library" if is_unpacked else "call", build.file, build.line, f"{name}={{}}")


def _thread_site(build: _Build, call: ast.Call | None, has_function: bool) -> Site:
    """A function that the loader has must still be called. If the call does not show it, a variable serves."""
    own = _argument_of(call, "worker_init_fn") if call and has_function else None
    if not call or (has_function and not own):
        return Site("environment", build.file, build.line, "OPENBLAS_NUM_THREADS=1")
    body = f"(({ast.unparse(own)})(worker), {ONE_THREAD})" if own else ONE_THREAD
    return Site("call", build.file, build.line, f"worker_init_fn=lambda worker: {body}")


def _call_at(build: _Build) -> ast.Call | None:
    """Find the call that makes a loader, or Trainer's arguments, on a line. With none, a library makes it."""
    with suppress(SyntaxError, ValueError):  # it has been edited since it was imported
        for node in ast.walk(ast.parse("".join(linecache.getlines(build.file)))):
            is_here = isinstance(node, ast.Call) and node.lineno <= build.line <= (node.end_lineno or node.lineno)
            if is_here and isinstance(node, ast.Call) and re.search("Loader$|Arguments$", ast.unparse(node.func)):
                return node
    return None


def _argument_of(call: ast.Call, name: str) -> ast.expr | None:
    if name == "num_workers" and len(call.args) > WORKERS_POSITION:
        return call.args[WORKERS_POSITION]
    return next((keyword.value for keyword in call.keywords if keyword.arg == name), None)


def _name_read_by(node: ast.AST | None) -> str | None:
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name) | ast.Subscript(slice=ast.Constant(value=str(name))):
            return name
        case ast.Call(func=ast.Attribute(attr="get"), args=[ast.Constant(value=str(name)), *_]):
            return name
    return None


def _options_in(words: list[str]) -> Iterator[_Option]:
    for word, following in pairwise([*words, ""]):
        key, has_value, value = word.partition("=")
        if has_value:
            yield _Option(key.lstrip("+-"), value, Site("command", "", 0, f"{key}={{}}"))
        elif word.startswith("--"):
            yield _Option(word.lstrip("-"), following, Site("command", "", 0, f"{word} {{}}"))


def _hydras_options() -> Iterator[_Option]:
    for frame in _frames():
        if frame.f_code.co_name == "run_job" and (config := frame.f_locals.get("task_cfg")) is not None:
            yield from _overrides_of(sys.modules["omegaconf"].OmegaConf.to_container(config), "")


def _overrides_of(config: Mapping[Any, Any], prefix: str) -> Iterator[_Option]:
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from _overrides_of(value, f"{prefix}{key}.")
        else:
            yield _Option(f"{prefix}{key}", str(value), Site("command", "", 0, f"{prefix}{key}={{}}"))


def _options_of_node(node: Any, prefix: str, file: Path) -> Iterator[_Option]:
    for key, value in node.value if node and node.id == "mapping" else ():
        if value.id == "scalar":
            form = f"{key.style or ''}{key.value}{key.style or ''}: {{}}"
            yield _Option(f"{prefix}{key.value}", value.value, Site("config", str(file), key.start_mark.line + 1, form))
        yield from _options_of_node(value, f"{prefix}{key.value}.", file)


def _own_frame() -> tuple[str, int] | None:
    """A subclass's `__init__` only passes its arguments on."""
    for frame in _frames():
        is_subclass = frame.f_code.co_name == "__init__" and hasattr(type(frame.f_locals.get("self")), "_get_iterator")
        if is_own(frame.f_code.co_filename) and not is_subclass:
            return frame.f_code.co_filename, frame.f_lineno
    return None


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame:
        yield frame
        frame = frame.f_back
