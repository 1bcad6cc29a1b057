"""Each command, from its words to its exit status.

Experiments are imported only once the words have been checked, so that a mistyped key is answered without torch.
"""

import secrets
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, TypeVar

from rich.console import Console
from rich.text import Text

from audiobench.cli.arguments import Arguments, own_keys, repeating_command, saved_results
from audiobench.cli.progress import Status, print_error
from audiobench.config.compose import compose, fit_to_save, to_yaml
from audiobench.config.settings import Settings, settings_from
from audiobench.config.sweep import Variant, expand, split_sweeps
from audiobench.distributed.budget import rank_budget
from audiobench.distributed.launcher import find_place
from audiobench.errors import InputError
from audiobench.experiments.child import start_server
from audiobench.experiments.output import UnsavedError, check_output_dir, report_folder, save_new
from audiobench.experiments.starting_point import starting_point
from audiobench.experiments.what_if import WhatIf, with_prediction
from audiobench.findings.requirements import stall_findings, stall_outcome
from audiobench.findings.units import count
from audiobench.host.signals import signal_behind
from audiobench.masking import masked
from audiobench.report.escaping import printable
from audiobench.report.results import (
    AnyResult,
    CheckResult,
    CompareResult,
    CompareScriptsResult,
    PlanResult,
    TuneScriptResult,
    open_result,
)
from audiobench.report.terminal import show
from audiobench.result.damage import blaming_damage
from audiobench.result.files import REPORT_FILE

if TYPE_CHECKING:
    from audiobench.experiments.runner import Runner
    from audiobench.experiments.script_turns import Venue

R = TypeVar("R", TuneScriptResult, CompareScriptsResult)

STATUSES = {"met": 0, "exceeded": 1, "too_noisy": 3}
ONE_FOR_ALL = ("compare.repeats", "output_dir")
MEASURING = "the script trains for real until the answer is in. Then it is ended, and its files are put back."
IN_TURNS = "training is real, and is thrown away. Afterwards, every file that it changed is put back."
WATCHING = "the script is only watched. It trains and saves as usual, to its end."


def with_verdict_shown(command: Callable[[Arguments], int], arguments: Arguments) -> int:
    """Run the command. A result that it cannot save is still printed."""
    try:
        return command(arguments)
    except UnsavedError as error:
        _show(error.result, None)
        raise


def run(arguments: Arguments) -> int:
    with _runner(arguments, arguments.words) as runner:
        from audiobench.experiments.run import run

        runner.run_once(run)
    return _announce(runner) or (_required(runner.saved[0], runner.settings) if runner.saved else 0)


def profile(arguments: Arguments) -> int:
    from audiobench.experiments.profile import check_script, profile

    check_script("profile", arguments.script)
    settings = settings_from(compose(arguments.words))
    place = find_place()
    if place.rank == 0:
        check_output_dir(settings.output_dir)
        print(f"audiobench: {MEASURING if settings.profile.replay else WATCHING}", file=sys.stderr, flush=True)
    result, find_folder, interrupt = profile(arguments.script, settings)
    if place.rank == 0:
        findings = [*stall_findings(result.summary, settings.require.max_stall), *result.findings]
        result = replace(result, findings=findings, command=repeating_command(arguments, place))
        folder = save_new(result, find_folder)
        print(file=sys.stderr)  # the script may have left a progress bar's line open
        _show(result, folder)
    has_failed = result.script.ending == "failed" or (place.rank == 0 and not result.script.picked)
    if interrupt:
        return 128 + interrupt
    if has_failed:
        return 1
    return 0 if place.rank else _required(result, settings)


def check(arguments: Arguments) -> int:
    with _runner(arguments, arguments.words) as runner:
        from audiobench.experiments.check import check

        runner.run_once(check)
    return _announce(runner)


def compare(arguments: Arguments) -> int:
    if arguments.script:
        return _compare_scripts(arguments)
    start_server()
    setups = variants(arguments)
    if len(setups) < 2:
        raise InputError(
            "That is one setup. Give a key a list, such as loader.workers=2,4, or leave backend or data out."
        )
    with _runner(arguments, setups[0].words) as runner:
        from audiobench.experiments.compare import compare

        compare(runner, setups)
    return _announce(runner)


def _compare_scripts(arguments: Arguments) -> int:
    from audiobench.experiments.compare_scripts import compare_scripts
    from audiobench.experiments.diff import DiffSettings
    from audiobench.experiments.script_commands import parse_command

    limits, words = own_keys(arguments.words, "diff", DiffSettings)
    commands = list(map(parse_command, arguments.script))
    result = _in_turns(arguments, words, partial(compare_scripts, commands, limits.max_slowdown), secrets.randbits(31))
    return STATUSES[result.outcome or "met"] if result else 0


def _in_turns(
    arguments: Arguments, words: list[str], race: Callable[["Venue", Callable[[str], None]], R], seed: int | None
) -> R | None:
    """Under torchrun, the first rank starts all of a script's ranks, and the others have nothing to do."""
    from audiobench.experiments.script_turns import check_place, open_venue

    settings = settings_from(compose(words))
    check_place()
    place = find_place()
    if place.rank:
        return None
    check_output_dir(settings.output_dir)
    print(f"audiobench: {IN_TURNS}", file=sys.stderr, flush=True)
    with open_venue(settings, seed) as venue, Status() as status:
        result = race(venue, lambda doing: status.say(masked(doing)))
    result = replace(result, command=repeating_command(arguments, place))
    _show(result, save_new(result, venue.find_folder))
    return result


def tune(arguments: Arguments) -> int:
    if arguments.script:
        from audiobench.experiments.profile import check_script
        from audiobench.experiments.tune_script import tune_script

        check_script("tune", arguments.script)
        _in_turns(arguments, arguments.words, partial(tune_script, arguments.script), None)
        return 0
    with _runner(arguments, arguments.words) as runner:
        from audiobench.experiments.tune import tune

        tune(runner)
    return _announce(runner)


def pack(arguments: Arguments) -> int:
    settings = _checked(settings_from(compose(arguments.words, arguments.config_dir)))
    with Status() as status:
        from audiobench.experiments.pack import pack_corpus

        lines = pack_corpus(settings, status.say)
    print(printable("\n".join(lines)))
    return 0


def plan(arguments: Arguments) -> int:
    what_if, words = own_keys(arguments.words, "what_if", WhatIf)
    start = starting_point(words, arguments.config_dir, what_if.conditions())
    start_server()
    with _runner(arguments, start.words) as runner:
        from audiobench.experiments.plan import plan

        plan(runner, start)
    return _announce(runner)


def diff(arguments: Arguments) -> int:
    from audiobench.experiments.diff import DiffSettings, diff

    settings, words = own_keys(arguments.words, "diff", DiffSettings)
    usage = "diff takes two saved results, and diff.max_slowdown or output_dir if you like: diff before/ after/"
    (before, after), output_dir = saved_results(words, 2, usage)
    check_output_dir(output_dir)
    with blaming_damage(before, after):
        result = replace(diff(before, after, settings), command=repeating_command(arguments, find_place()))
        result.document()
    _show(result, save_new(result, partial(report_folder, output_dir)))
    return STATUSES[result.outcome or "met"]


def report(arguments: Arguments) -> int:
    what_if, words = own_keys(arguments.words, "what_if", WhatIf)
    usage = "report takes one saved result, and what_if keys or output_dir if you like: report x/ what_if.step_ms=40"
    (path,), output_dir = saved_results(words, 1, usage)
    result = open_result(path)
    check_output_dir(output_dir)
    with blaming_damage(path), TemporaryDirectory(prefix="audiobench-") as scratch:
        if what_if.model_fields_set:
            result = with_prediction(result, what_if)
        result.save(scratch)  # first there, so that a damaged result leaves nothing behind
    _show(result, save_new(result, partial(report_folder, output_dir)))
    return 0


def print_config(arguments: Arguments) -> int:
    """Print the config, for `--cfg job`. Lists give a document for each setup that they stand for."""
    if arguments.command == "plan":
        what_if, words = own_keys(arguments.words, "what_if", WhatIf)
        arguments = replace(arguments, words=starting_point(words, arguments.config_dir, what_if.conditions()).words)
    is_sweep = arguments.command == "compare" and any(
        len(values) > 1 for values in split_sweeps(arguments.words).values()
    )
    setups = (
        [(variant.words, variant.overrides) for variant in variants(arguments)] if is_sweep else [(arguments.words, [])]
    )
    for words, name in setups:
        if name:
            print(f"--- # {' '.join(name)}")
        print(to_yaml(compose(words, arguments.config_dir)), end="")
    return 0


def variants(arguments: Arguments) -> list[Variant]:
    """List the setups that `compare` is to rank."""
    axes = split_sweeps(arguments.words)
    for key in ONE_FOR_ALL:
        if len(axes.get(key, ())) > 1:
            raise InputError(f"{key} is one value for the whole comparison, and cannot be a list.")
    if all(len(values) == 1 for values in axes.values()):
        from audiobench.experiments.compare import default_axes

        # Another backend's keys would be refused here, and the layouts do not depend on them.
        words = [word for word in arguments.words if not word.lstrip("+~").startswith("backend.")]
        usual = default_axes(settings_from(compose(words, arguments.config_dir)))
        if "backend" in axes:  # the keys of the others do not apply
            usual.pop("backend.features", None)
        axes = usual | axes
    return [replace(variant, settings=_checked(variant.settings)) for variant in expand(axes, arguments.config_dir)]


def _required(result: AnyResult, settings: Settings) -> int:
    most = settings.require.max_stall
    return 0 if most is None else STATUSES[stall_outcome(result.summary, most)]


def _checked(settings: Settings) -> Settings:
    from audiobench.pipeline.pipeline import pipeline_from  # which the light install cannot import

    pipeline_from(settings.pipeline)
    return settings


@contextmanager
def _runner(arguments: Arguments, words: list[str]) -> Iterator["Runner"]:
    config = compose(words, arguments.config_dir)
    place = find_place()
    budget = rank_budget()
    settings = _checked(settings_from(config))
    if settings.require.max_stall is not None and arguments.command != "run":
        raise InputError(f"require.max_stall tests the verdict of run or profile, and {arguments.command} gives none.")
    if place.world_size == 1:  # in a job, rank 0 checks it once the other ranks can be told
        check_output_dir(settings.output_dir, settings.data.path)
    ranks = max(budget.local_ranks, settings.ranks or 1) if place.world_size == 1 else budget.local_ranks
    cores = budget.cores * budget.local_ranks
    if ranks > max(1, round(cores, 2)) and not place.local_rank:
        print(f"audiobench: warning: {ranks} ranks share {count(round(cores, 2), 'core')}.", file=sys.stderr)
    runner = None
    try:
        with Status(quiet=place.rank != 0) as status:
            status.say("Loading PyTorch")
            from audiobench.distributed.watchdog import Watchdog
            from audiobench.experiments.runner import Runner

            Watchdog.last_words = print_error
            runner = Runner(settings, fit_to_save(config), repeating_command(arguments, place), status.say)
            yield runner
    except BaseException as error:
        if runner and runner.saved and signal_behind(error):
            _show(*runner.saved)
        raise


def _announce(runner: "Runner") -> int:
    """Show the result, on the rank that has it, and give the exit status that it calls for."""
    if runner.saved is None:
        return 0
    _show(*runner.saved)
    result = runner.saved[0]
    match result:
        case CheckResult():
            return int(not result.passed)
        case PlanResult():
            return 0
        case CompareResult():
            statuses = {row.status for row in result.rows}
            if "measured" in statuses:
                return 0
            return 1 if "failed" in statuses else 2
    return int(result.summary is None)


def _show(result: AnyResult, folder: Path | None) -> None:
    console = Console(width=min(Console().width, 120))
    show(masked(result, result.command or "").document(), console)
    if folder:
        console.print(Text(printable(f"Report: {folder / REPORT_FILE}")), soft_wrap=True)
