"""The user's own code, named in the config by Hydra's `_target_`."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, cast

from hydra.errors import HydraException
from hydra.utils import instantiate

from audiobench.errors import InputError


@dataclass(frozen=True)
class Target:
    key: str  # where the config has it
    config: dict[str, Any]  # `_target_`, and its arguments

    @classmethod
    def of(cls, key: str, config: Mapping[str, Any]) -> "Target":
        if not isinstance(config.get("_target_"), str):
            raise InputError(f"{key}._target_ must name your class or function, as in {key}._target_=my_package.thing")
        return cls(key, dict(config))

    @property
    def path(self) -> str:
        return str(self.config["_target_"])

    def build(self) -> Callable[..., Any]:
        """Build the callable that Hydra instantiates. A function that wants more arguments is left uncalled."""
        built = self.instantiate()
        if not callable(built):
            raise InputError(f"{self.key}._target_={self.path} gave a {type(built).__name__}, which is not callable.")
        return cast(Callable[..., Any], built)

    def instantiate(self, *first: object) -> Any:
        """Build the object, with `first` before the config's own arguments."""
        try:
            partial = instantiate(self.config, _partial_=True, _convert_="all")
            is_function = inspect.isfunction(partial.func) or inspect.isbuiltin(partial.func)
            is_left = not first and (self.config.get("_partial_") or (is_function and _wants_more(partial)))
            return partial if is_left else partial(*first)
        except InputError:
            raise
        except (HydraException, TypeError, ValueError) as error:
            cause = error.__cause__ or error
            raise InputError(
                f"{self.key}._target_={self.path} cannot be built: {type(cause).__name__}: {cause}\n"
                "It is imported from the working folder, PYTHONPATH or an installed package."
            ) from None


def _wants_more(function: Any) -> bool:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # a built-in with no signature, such as torch.tanh
        return inspect.isbuiltin(function.func)
    return any(
        parameter.default is parameter.empty and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        for parameter in parameters
    )
