"""Comma lists to the setups that they stand for."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, product
from pathlib import Path

from hydra.errors import HydraException

from audiobench.config.compose import CONFIG_NAME, LIST_KEYS, OtherOptionError, compose, parse_override
from audiobench.config.settings import Settings, settings_from
from audiobench.errors import InputError

MAX_SETUPS = 200


@dataclass(frozen=True)
class Variant:
    overrides: list[str]  # those that set it apart
    words: list[str]  # all of them
    settings: Settings


def split_sweeps(words: Sequence[str]) -> dict[str, list[str]]:
    """List, for each key, the overrides that it takes in turn. A later word for a key replaces an earlier."""
    return {word.partition("=")[0]: _values(word) for word in words}


def expand(axes: Mapping[str, list[str]], config_dir: Path | None) -> list[Variant]:
    """List every combination. A key such as backend.pool applies to those options of a swept group that have it."""
    if (size := math.prod(map(len, axes.values()))) > MAX_SETUPS:
        raise InputError(f"These lists make {size:,} setups, and a comparison takes at most {MAX_SETUPS}.")
    swept = [key for key, values in axes.items() if len(values) > 1]
    variants: list[Variant] = []
    unused: dict[str, OtherOptionError | None] = {}
    for combination in product(*axes.values()):
        chosen = dict(zip(axes, combination, strict=True))
        while True:
            try:
                settings = settings_from(compose(list(chosen.values()), config_dir))
                break
            except OtherOptionError as error:
                if error.key.partition(".")[0] not in swept or chosen.pop(error.key, None) is None:
                    raise
                unused.setdefault(error.key, error)
        unused |= dict.fromkeys(chosen)
        variant = Variant([chosen[key] for key in swept if key in chosen], list(chosen.values()), settings)
        if set(swept) <= set(chosen) or variant not in variants:
            variants.append(variant)
    if errors := [error for error in unused.values() if error]:
        raise errors[0]
    return variants


def _values(word: str) -> list[str]:
    key, _, value = word.partition("=")
    if word.startswith(CONFIG_NAME):
        return [word]
    if key in LIST_KEYS and not value.startswith(("'", '"')) and not (os.path.lexists(value) or "?" in value):
        is_list = value[:1] + value[-1:] == "[]"
        paths = [value] if is_list else re.split(r",(?![^{\[]*[}\]])", value)  # but not inside a brace pattern
        return [f"{key}={path}" for path in paths]
    override = parse_override(word)
    if not override.is_sweep_override():
        return [word]
    try:
        values = [f"{key}={value}" for value in islice(override.sweep_string_iterator(), MAX_SETUPS + 1)]
    except (HydraException, AssertionError):
        values = []
    if not values:
        raise InputError(f"Cannot sweep {word}. List the values, with commas between them.")
    return values
