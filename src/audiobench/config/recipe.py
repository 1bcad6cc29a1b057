"""A recipe's YAML, read as data, with an account of what became of each key. Nothing in it is imported or run."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import yaml
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.override_parser.types import Override, OverrideType
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf._utils import get_yaml_loader
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from audiobench.errors import InputError, redact, suggestion
from audiobench.result.recipe import RecipeKey
from audiobench.schema import parse

Outcome = Literal["mapped", "approximated", "left out"]

MAX_BYTES = 2**22
MAX_VALUES = 200_000  # with the aliases written out
MAX_RESOLVED_CHARACTERS = 2**24
INTERPOLATION_CHARACTERS = 2**11  # resolving an interpolation takes as long as reading so many
_OFF: list[object] = [None, False, [], {}]
_NAMES = re.compile(r"([\w-]+)\]?\s*[,}]")  # the last of each interpolation's key
_RESOLVER = re.compile(r"\$\{\s*(?!oc\.(?:env|select)\s*:)([\w.]+)\s*:")  # the caller's own, such as eval, could run it


def load_yaml(path: str) -> Any:
    try:
        with Path(path).expanduser().open("rb") as file:
            text = file.read(MAX_BYTES + 1)
        if len(text) > MAX_BYTES:
            raise InputError(f"The recipe {path} is over the limit of {MAX_BYTES:,} bytes.")
        _count_nodes(yaml.compose(text, yaml.SafeLoader), iter(range(MAX_VALUES)))  # loading would write merges out
        content = _inert(yaml.load(text, get_yaml_loader()))  # OmegaConf's, to which 1e-5 is a number
        if _resolved_size(content) > MAX_RESOLVED_CHARACTERS:
            raise InputError(f"The recipe {path} is over the limit on its size, with its interpolations written out.")
        return content
    except OSError as error:
        raise InputError(f"Cannot read the recipe {path}: {error.strerror}.") from None
    except InputError:
        raise
    except Exception as error:  # besides PyYAML's own, each tag's constructor has errors for a bad value
        raise InputError(f"The recipe {path} is not valid YAML: {' '.join(str(error).split())}") from None


def _count_nodes(node: yaml.Node | None, budget: Iterator[int]) -> None:
    if next(budget, None) is None:
        raise InputError(f"The recipe is over the limit of {MAX_VALUES:,} values, with its aliases written out.")
    if isinstance(node, yaml.CollectionNode):
        for part in node.value:
            for child in part if isinstance(part, tuple) else [part]:
                _count_nodes(child, budget)


def _resolved_size(content: Any) -> int:
    """Bound its characters. An interpolation is taken for the largest value whose key ends as its own does."""
    by_name = dict[str, list[Any]]()
    sizes = dict[str, int]()

    def index(value: Any) -> None:
        for key, part in _parts(value):
            by_name.setdefault(str(key), []).append(part)
            index(part)

    def size_of(value: Any) -> int:
        if not isinstance(value, str):
            return 1 + sum(size_of(part) for _, part in _parts(value))
        names = _NAMES.findall(value) if "${" in value else []
        for name in names:
            if name not in sizes:
                sizes[name] = 0  # meanwhile, since a key often refers to another of its own name
                sizes[name] = max(map(size_of, by_name.get(name, [])), default=0)
        return len(value) + INTERPOLATION_CHARACTERS * value.count("${") + sum(sizes[name] for name in names)

    index(content)
    return size_of(content)


def _parts(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, dict):
        return value.items()
    return enumerate(value) if isinstance(value, list) else ()


def _inert(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _inert(part) for key, part in value.items()}
    if isinstance(value, list):
        return [_inert(part) for part in value]
    if isinstance(value, str) and (found := _RESOLVER.search(value)):
        return "${" + found[1].replace(".", "_") + "_is_a_resolver_that_is_not_run}"
    return value if isinstance(value, str | int | float | None) else str(value)


def _composed(path: str, content: dict[str, Any], compose: Callable[[Path], Any]) -> Any:
    remedy = "Save the whole config as one file, with your script's --cfg job."
    if "searchpath" in str(content.get("hydra")) or "${" in str(content["defaults"]):  # either can run code
        raise InputError(f"{path} has a search path, or an interpolation in its defaults. {remedy}")
    try:
        return _inert(compose(Path(path).expanduser().resolve()))
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError, OSError) as error:
        raise InputError(f"{path} cannot be composed: {str(error).strip().splitlines()[0]}\n{remedy}") from None


def load_inputs(path: str) -> Any:
    """Read a file of inputs, with its interpolations resolved."""
    content = load_yaml(path)
    try:
        return OmegaConf.to_container(OmegaConf.create(content), resolve=True) if isinstance(content, list) else content
    except OmegaConfBaseException as error:
        raise InputError(f"{path} cannot be resolved: {str(error).splitlines()[0]}") from None


class Recipe:
    """Values are resolved only as they are asked for, so a `???` that nothing needs is no fault."""

    def __init__(self, path: str, compose: Callable[[Path], Any]) -> None:
        """`compose` joins a file with those that its `defaults` name."""
        self.path = path
        self.keys = list[RecipeKey]()
        self.settings = dict[str, Any]()
        self.doubts = list[str]()  # why NeMo's own loader may cost more
        self._asked: set[str] = set()
        self._unwritten: set[str] = set()  # keys that an override brought in without a +
        content = load_yaml(path)
        if not isinstance(content, dict):
            raise InputError(f"The recipe {path} is not a mapping of keys.")
        if content.get("defaults") not in (None, [], ["_self_"]):
            content = _composed(path, content, compose)
        with self._blaming("it"):
            self._config = OmegaConf.create(content)

    def has(self, key: str) -> bool:
        node: Any = self._config
        *parents, name = key.split(".")
        with self._blaming(key):
            for parent in parents:
                is_mapping = isinstance(node, DictConfig) and not OmegaConf.is_missing(node, parent)
                node = node.get(parent) if is_mapping else None
        return isinstance(node, DictConfig) and name in node.keys()  # noqa: SIM118 - `in` would resolve it

    def is_on(self, key: str) -> bool:
        """Tell whether a key is there, with a value that is not null, false or empty. It is not resolved."""
        return self.has(key) and self._written(key) not in _OFF

    def apply(self, override: Override) -> None:
        """Apply an override as Hydra does. But a key that audiobench reads may be added without a `+`."""
        key = override.key_or_group
        if override.type is OverrideType.CHANGE and not self.has(key):
            self._unwritten.add(key)
        try:
            ConfigLoaderImpl._apply_overrides_to_config([override], self._config)
        except HydraException as error:
            raise InputError(f"{self.path}: {' '.join(str(error).split())}") from None
        OmegaConf.set_struct(self._config, False)
        with self._blaming(key):
            self._config = OmegaConf.create(_inert(OmegaConf.to_container(self._config)))

    def get(self, key: str, kind: Any, default: Any = None, fills: str = "") -> Any:
        """Read a key as a `kind`. `fills` is our own key that would take its place."""
        self._asked.add(key)
        if not self.has(key):
            return default
        with self._blaming(key, fills):
            value = OmegaConf.select(self._config, key, throw_on_missing=True)
            if OmegaConf.is_config(value):
                value = OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
        return None if value is None else parse(kind, value, f"{self.path}: {key}")

    def names(self, section: str) -> list[str]:
        with self._blaming(section):
            node = OmegaConf.select(self._config, section) if section else self._config
        return list(map(str, node.keys())) if isinstance(node, DictConfig) else []

    def take(self, keys: str | list[str], settings: Mapping[str, Any], but: str = "") -> None:
        """Our `settings` stand for these keys; only roughly, if there is a `but`."""
        self.settings |= settings
        words = " ".join(f"{key}={_short(value)}" for key, value in settings.items())
        self.say(keys, "approximated" if but else "mapped", "; ".join(filter(None, [words, but])))

    def say(self, keys: str | list[str], outcome: Outcome, how: str) -> None:
        if isinstance(keys, str):
            keys = [keys]
        self._asked.update(keys)
        written = [f"{key}={_short(self._written(key))}" for key in keys if self.has(key)]
        self.keys.append(RecipeKey(redact(", ".join(written) or f"{keys[0]} (NeMo's default)"), outcome, redact(how)))

    def leave_rest(self, section: str, harmless: Mapping[str, object]) -> list[str]:
        """Report each key that nothing has asked for, unless it is off or has its `harmless` value. Give those."""
        left = []
        for name in self.names(section):
            if (key := f"{section}.{name}") not in self._asked and name != "_target_":
                if key in self._unwritten and name not in harmless:
                    raise self._unknown(section, key)
                value = self._written(key)
                idle_values = [harmless[name]] if name in harmless else _OFF
                if value not in idle_values:
                    self.say(key, "left out", "audiobench has nothing like it")
                    left.append(name)
        return left

    def _unknown(self, section: str, key: str) -> InputError:
        known = {asked for asked in self._asked if asked.rpartition(".")[0] == section}
        known |= {f"{section}.{name}" for name in self.names(section)}
        return InputError(
            f"{key} is not in {self.path}, and audiobench does not read it. To add it anyway, write +{key}.\n"
            f"{suggestion(key, known - self._unwritten)}"
        )

    def _written(self, key: str) -> Any:
        section, _, name = key.rpartition(".")
        node = OmegaConf.select(self._config, section) if section else self._config
        return OmegaConf.to_container(node)[name]  # type: ignore[index,call-overload]

    @contextmanager
    def _blaming(self, key: str, fills: str = "") -> Iterator[None]:
        try:
            yield
        except OmegaConfBaseException as error:
            cause = str(error).splitlines()[0]
            if isinstance(error, MissingMandatoryValue) or "Missing mandatory" in cause:
                cause = f"{key} is ??? in {self.path}"
            else:
                cause = f"{self.path}: {key} cannot be resolved ({cause})"
            alternative = f", or {fills}=..." if fills else ""
            raise InputError(f"{cause}. Fill it with {key}=...{alternative}") from None


def _short(value: object) -> str:
    text = re.sub(r"[' ]", "", repr(value)) if isinstance(value, list | dict) else str(value)
    text = {"True": "true", "False": "false", "None": "null"}.get(text, text)
    return text if len(text) <= 120 else f"{text[:117]}..."
