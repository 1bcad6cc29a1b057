"""What `plan` starts from: the words that describe the loader, and any saved result that gives the step."""

import os
import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from audiobench.analysis.analysis import Analysis
from audiobench.analysis.predict import way_of
from audiobench.config.compose import compose, fit_to_save
from audiobench.errors import InputError
from audiobench.experiments.what_if import require_known_reads
from audiobench.report.results import open_run
from audiobench.result.damage import blaming_damage
from audiobench.result.plans import Conditions, Recorded
from audiobench.result.records import RunRecord

# The words that say what a loader does. No other is taken from a saved command.
LOADER_WORD = re.compile(
    r"[+~]*(recipe=|(data|loader|pipeline|backend)[.=]|(model\.)?(train_ds|preprocessor|spec_augment)\.)"
)
OTHER_WORD = re.compile(
    r"[+~]*(model|measure|profile|require|compare|tune|pack|device|ranks|timeout_seconds|output_dir)\b"
)
PLACE_KEYS = ("data.path", "data.manifest")  # the corpus that they name is compared once it is open
HOST_KEYS = ("data.cache", "data.cache_dir", "data.sample_clips", "data.sample_shards", "loader.workers")
BATCH_KEYS = ("batch_size", "batch_seconds", "bucket_sizes")


@dataclass(frozen=True)
class StartingPoint:
    words: list[str]
    given: Conditions
    recorded: Recorded | None
    has_data: bool  # if not, the recorded loader is all that there is
    config_dir: Path | None = None
    is_data_saved: bool = False  # only the saved result names it, so it may not be on this machine

    @property
    def loader_words(self) -> list[str]:
        """With which another command builds the same loader."""
        own = [word for word in self.words if LOADER_WORD.match(word) or not OTHER_WORD.match(word)]
        return [*own, f"--config-dir={self.config_dir}"] if self.config_dir else own


def starting_point(words: Sequence[str], config_dir: Path | None, given: Conditions) -> StartingPoint:
    paths = [word for word in words if not word.startswith(("~", "--")) and ("=" not in word or os.path.isdir(word))]  # noqa: PTH112
    own = [word for word in words if word not in paths]
    if len(paths) > 1:
        raise InputError("plan takes one saved result at most. For data, write data.path=...")
    if not paths:
        return StartingPoint(own, given, None, True, config_dir)
    run = open_run(paths[0], "plan", "For data, write data.path=...")
    with blaming_damage(paths[0]):  # now, and not after minutes of measuring
        way_of(Analysis(run.timings, run.setup))
    names_data = any(word.startswith(("data.path=", "recipe=", "--config-name=")) for word in own)
    recorded = Recorded(paths[0], True, run.timings, run.setup, run.environment["cpu"], run.environment["gpu"])
    if (saved := _saved_words(run, own)) is None:  # the user's own loader, which cannot be built here
        names_batch = any(word.startswith(("loader.batch_", "recipe=", "--")) for word in own)
        if not names_data:
            require_known_reads(given)
        elif run.summary.padding_share is None and not names_batch:
            raise InputError(
                f"{paths[0]} does not say how much audio a batch holds. Give its "
                "loader.batch_size or loader.batch_seconds."
            )
        return StartingPoint(own, given, replace(recorded, setup=None), names_data, config_dir)
    own = [*saved, *own]
    then = run.config or {}
    now = fit_to_save(compose(own, config_dir))
    if any(then["loader"].get(key) != now["loader"].get(key) for key in BATCH_KEYS) and not given.step_ms:
        raise InputError(f"The step in {paths[0]} is that of another batch size. Give what_if.step_ms for this one.")
    recorded = replace(recorded, gives_loader=_work(then, now) == _work(now, then))
    return StartingPoint(own, given, recorded, True, config_dir, not names_data)


def _saved_words(run: RunRecord, own: Sequence[str]) -> list[str] | None:
    """List the saved words of its loader that `own` do not replace.

    Give None if they name code, which a saved file never gets to run.
    """
    if not (run.setup and run.config and run.command) or "--config-" in run.command:
        return None
    replaced = {word.partition("=")[0].lstrip("+~") for word in own}
    words = None
    with suppress(ValueError):
        words = [word for word in shlex.split(run.command) if LOADER_WORD.match(word)]
    if words is None or any("_target_" in word or "${" in word or "\\" in word for word in words):
        return None

    def is_kept(key: str) -> bool:
        group = key.partition(".")[0]
        return not (
            key in replaced
            or group in replaced - {"data"}
            or key in (*HOST_KEYS, "data.store")
            or (group == "data" and "data.path" in replaced)
        )

    return [word for word in words if is_kept(word.partition("=")[0].lstrip("+~"))]


def _work(config: dict[str, Any], other: dict[str, Any]) -> list[Any]:
    """List what decides a loader's work, among the keys that both know."""
    work = [config.get("pipeline")]
    for group in ("backend", "data", "loader"):
        own = config.get(group, {})
        known = sorted(own.keys() & other.get(group, {}).keys())
        work.append({key: own[key] for key in known if f"{group}.{key}" not in (*HOST_KEYS, *PLACE_KEYS)})
    return work
