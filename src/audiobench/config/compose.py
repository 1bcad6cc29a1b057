"""Override words to a plain, resolved config, through Hydra's compose API.

`@hydra.main` is avoided: it gives each rank its own output folder, and owns the process.
"""

import json
import math
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any, cast

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from audiobench.config.nemo import is_its_key, read_nemo
from audiobench.config.recipe import Recipe
from audiobench.errors import InputError, redact, suggestion

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the configs inside the package; a checkout keeps them at its top.
CONFIG_ROOT = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parents[1] / "configs"
GROUPS = ("backend", "data", "pipeline", "model")
OPTION_LABELS = ("backend.name", "data.layout", "pipeline.name", "model.name")
CONFIG_NAME = "--config-name="  # it travels among the overrides
LIST_KEYS = ("data.path", "data.manifest", "pipeline.mix_noise.path", "pipeline.reverb.path")
PATH_KEYS = (*LIST_KEYS, "data.cache_dir", "output_dir", "pack.to", "recipe")
_WEIGHT = re.compile(r"(\d+\.?\d*|\.\d+)(e-?\d+)?")
RECIPE_PATH_KEY = re.compile(r"\+*(model\.)?train_ds\..*(filepaths?|_path)")


class OtherOptionError(InputError):
    """The key exists, but not in the option that was chosen from its group."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


def compose(words: Sequence[str], config_dir: Path | None = None) -> dict[str, Any]:
    """Give the config that `words` give. `config_dir` adds the user's own options to the groups."""
    if not (named := [parse_override(word) for word in words if str(word).startswith("recipe=")]):
        config = _compose(words, config_dir)
        return compose([*words, f"recipe={config['recipe']}"], config_dir) if config.get("recipe") else config
    if (path := named[-1].value()) is None:
        return _compose(words, config_dir)
    recipe = Recipe(str(path), _with_its_defaults)
    own = list[str]()
    given = dict[str, Any]()
    for word in words:
        override = None if str(word).startswith(CONFIG_NAME) else parse_override(word)
        if override and is_its_key(recipe, override.key_or_group) and not override.is_sweep_override():
            recipe.apply(override)
            continue
        own.append(word)
        if override:
            given[override.key_or_group] = override.value()
    settings, reading = read_nemo(recipe, given)
    groups = given.keys() & GROUPS
    if "backend._target_" in given:
        groups.add("backend")
    first = []
    for key, value in settings.items():
        if key not in groups:
            adding = "+" if key.count(".") > 1 else ""
            first.append(f"{adding}{key}={_literal(value)}")
    return _compose([*first, *own], config_dir) | {"recipe_reading": asdict(reading)}


def _with_its_defaults(file: Path) -> Any:
    with _own_hydra(file.parent):
        return OmegaConf.to_container(hydra.compose(file.name))


def _literal(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_literal, value))}]"
    if isinstance(value, str) and not value.isidentifier():
        return _quoted(value.replace("${", r"\${"))
    return json.dumps(value).strip('"')


def _compose(words: Sequence[str], config_dir: Path | None) -> dict[str, Any]:
    options = group_options(config_dir)
    names = [word.removeprefix(CONFIG_NAME) for word in words if isinstance(word, str) and word.startswith(CONFIG_NAME)]
    overrides = [parse_override(word) for word in words if not str(word).startswith(CONFIG_NAME)]
    for override in overrides:
        if override.is_sweep_override():
            raise InputError(
                f"{override.input_line} lists several values. To set them against each other, use compare."
            )
    choices = [override for override in overrides if override.key_or_group in GROUPS]
    given = {override.key_or_group for override in overrides}
    if "backend._target_" in given and "backend" not in given:
        own = (word.replace("+backend._target_", "backend._target_") for word in words)
        return _compose(["backend=custom", *own], config_dir)
    for choice in choices:
        if choice.value() not in options[choice.key_or_group]:
            hint = suggestion(str(choice.value()), options[choice.key_or_group])
            raise InputError(f"{choice.input_line} is not an option. {hint}")
    search = [f"hydra.searchpath=[{_quoted(f'file://{config_dir.resolve()}')}]"] if config_dir else []
    # A group of the user's own, as in +experiment=mine, can bring keys too.
    choices += [
        override
        for override in overrides
        if config_dir and override.is_add() and (config_dir / override.key_or_group).is_dir()
    ]
    with _own_hydra():
        primary = _primary(names[-1], config_dir) if names else "config"
        chosen = (*search, *(str(choice.input_line) for choice in choices))
        keys = set(_option_keys.__wrapped__(primary, chosen) if config_dir else _option_keys(primary, chosen))
        for override in overrides:
            _check_key(override, keys, options)
            keys |= {override.key_or_group, override.key_or_group.rpartition(".")[0]}
        # +pipeline.mix_noise.path serves alike whether or not the pipeline has that stage already.
        lines = [re.sub(r"^\+(?=pipeline\.)", "++", str(override.input_line)) for override in overrides]
        return _resolve(primary, search + lines, resolve=True)


def group_options(config_dir: Path | None = None) -> dict[str, dict[str, Path]]:
    """Give the file of each option of each group."""
    if config_dir and not config_dir.is_dir():
        raise InputError(f"The config folder {config_dir} does not exist.")
    options = {group: {file.stem: file for file in sorted((CONFIG_ROOT / group).glob("*.yaml"))} for group in GROUPS}
    if config_dir:
        for group in GROUPS:
            for file in sorted((config_dir / group).glob("*.yaml")):
                if file.stem in options[group]:
                    raise InputError(f"{file} has a packaged option's name, so Hydra would ignore it. Rename it.")
                options[group][file.stem] = file
    return options


def fit_to_save(config: Any) -> Any:
    """Give the config with no credentials in its URLs, and with text for the numbers that JSON lacks."""
    if isinstance(config, dict):
        return {key: fit_to_save(value) for key, value in config.items()}
    if isinstance(config, list):
        return list(map(fit_to_save, config))
    if isinstance(config, float) and not math.isfinite(config):
        return str(config)
    return redact(config) if isinstance(config, str) else config


def to_yaml(config: dict[str, Any]) -> str:
    return OmegaConf.to_yaml(config)


def parse_override(word: str) -> Override:
    if not isinstance(word, str):
        raise InputError(f"Each override is a string of its own, and got a {type(word).__name__}. Unpack it with *.")
    key, equals, value = word.partition("=")
    if not equals and not word.startswith("~"):
        raise InputError(f"Expected key=value, and got {word!r}. For data, write data.path={word}")
    is_recipes = bool(RECIPE_PATH_KEY.fullmatch(key))
    if (is_recipes or key.lstrip("+") in PATH_KEYS) and value != "null" and not value.startswith(("'", '"')):
        word = f"{key}={_quoted(_verbatim(value))}"  # Hydra's grammar would trip on braces, spaces and accents
        if is_recipes and re.match(r"\{\s*(cuts|recording)\s*:", value):  # a Shar set's fields
            word = f"{key}={value}"
        elif (is_recipes or key.lstrip("+") in LIST_KEYS) and _is_list(value):
            word = f"{key}={_quoted_list(value)}"
    try:
        return OverridesParser.create().parse_override(word)
    except HydraException:
        raise InputError(f"Cannot parse the override {word!r}. Quote a value that has special characters.") from None


def _is_list(value: str) -> bool:
    return value[:1] + value[-1:] == "[]" and not os.path.lexists(value)


def _quoted_list(value: str, *, is_inner: bool = False) -> str:
    """Quote each entry. Hydra's parser cannot find them, since it takes a pattern's braces for a dictionary."""
    entries = (entry.strip() for entry in re.split(r",(?![^{\[]*[}\]])", value[1:-1]))
    if value.startswith("[["):
        entries = (entry.strip() for entry in re.split(r"(?<=\])\s*,\s*(?=\[)", value[1:-1]))
    first, *rest = entries
    is_weighted = is_inner and len(rest) == 1 and _WEIGHT.fullmatch(rest[0])  # as in a recipe's [[a.json,3],[b.json,1]]
    return f"[{','.join([_quoted_entry(first), *(rest if is_weighted else map(_quoted_entry, rest))])}]"


def _quoted_entry(entry: str) -> str:
    if _is_list(entry):
        return _quoted_list(entry, is_inner=True)
    return _quoted(_verbatim(entry.strip("'\"")))


def _verbatim(path: str) -> str:
    """A file that is really named so holds no interpolation."""
    return path.replace("${", r"\${") if os.path.lexists(path) else path


def _quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


@contextmanager
def _own_hydra(folder: Path = CONFIG_ROOT) -> Iterator[None]:
    """Hydra is a singleton, and the caller may be a Hydra app: set its instance aside."""
    theirs = GlobalHydra.instance().hydra
    GlobalHydra.instance().hydra = None
    try:
        with hydra.initialize_config_dir(str(folder), version_base="1.3"):
            yield
    finally:
        GlobalHydra.instance().hydra = theirs


def _primary(name: str, config_dir: Path | None) -> str:
    """Name a config that is the packaged one, and then the user's."""
    name = name.removesuffix(".yaml")
    if config_dir is None or not (file := config_dir / f"{name}.yaml").is_file():
        raise InputError(f"--config-name {name} needs a --config-dir that holds {name}.yaml.")
    if name == "config":
        raise InputError(f"{file} has the packaged config's name, so Hydra would ignore it. Rename it.")
    try:
        own = OmegaConf.to_container(OmegaConf.load(file))
    except (OSError, OmegaConfBaseException, yaml.YAMLError, ValueError) as error:
        raise InputError(f"{file} is not a valid config: {error}") from None
    has_base = isinstance(own, dict) and any(default in ("config", "/config") for default in own.get("defaults") or ())
    ConfigStore.instance().store("_audiobench_", {"defaults": ["_self_", *([] if has_base else ["config"]), name]})
    return "_audiobench_"


def _resolve(primary: str, overrides: list[str], *, resolve: bool) -> dict[str, Any]:
    try:
        config = hydra.compose(primary, overrides)
        return cast(dict[str, Any], OmegaConf.to_container(config, resolve=resolve, throw_on_missing=resolve))
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError) as error:
        lines = [line.strip() for line in str(error).splitlines() if line.strip()]
        lines = lines[:4]
        if any("${" in word for word in overrides):
            lines.append(r"If ${ is part of a name, write it \${, in single quotes.")
        raise InputError("The config cannot be composed: " + "\n".join(lines)) from None


@cache
def _option_keys(primary: str, choices: tuple[str, ...]) -> frozenset[str]:
    """Composing takes a tenth of a second. The packaged options do not change, so their keys may be kept."""
    return frozenset(_keys(_resolve(primary, list(choices), resolve=False)))


def _keys(config: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in config.items():
        yield f"{prefix}{key}"
        if isinstance(value, dict):
            yield from _keys(value, f"{prefix}{key}.")


def _check_key(override: Override, keys: set[str], options: dict[str, dict[str, Path]]) -> None:
    key = override.key_or_group
    group = key.partition(".")[0]
    if key in OPTION_LABELS and (option := str(override.value())) in options[group]:
        raise InputError(f"{key} only labels the option that was chosen. Write {group}={option}.")
    if key in keys:
        return
    if not (override.is_add() or override.is_force_add()):
        raise _unknown_key(key, keys, options)
    # Another option's key would be ignored. But a pipeline takes any stage, and a user's model any argument.
    takes_any = group == "pipeline" or f"{group}._target_" in keys
    if not takes_any and isinstance(error := _unknown_key(key, keys, options), OtherOptionError):
        raise error


def _unknown_key(key: str, keys: set[str], options: dict[str, dict[str, Path]]) -> InputError:
    group = key.partition(".")[0]
    if group == "what_if":
        return InputError(f"{key} is a key of plan, and of report: audiobench report outputs/x/result.json {key}=...")
    if group == "diff":
        return InputError(f"{key} is a key of diff: audiobench diff before/ after/ {key}=...")
    packaged = {option: file for option, file in options.get(group, {}).items() if file.is_relative_to(CONFIG_ROOT)}
    owners = [name for name, file in packaged.items() if key in _keys(yaml.safe_load(file.read_text()), f"{group}.")]
    if owners := sorted(owners, key="custom".__eq__):  # the user's own comes last
        return OtherOptionError(key, f"{key} belongs to {group}={' or '.join(owners)}. Choose that, or leave it out.")
    same_name = [known for known in keys if known.rpartition(".")[2] in (key, key.rpartition("_")[2])]
    hint = f"Did you mean {same_name[0]}?" if len(same_name) == 1 else suggestion(key, keys)
    return InputError(f"{key} is not a config key. {hint}")
