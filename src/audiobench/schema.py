"""Typed records from plain data, with errors that a user can act on."""

from collections.abc import Hashable, Mapping
from functools import cache
from typing import Any, TypeVar, cast

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError, ValidatorFunctionWrapHandler, WrapValidator

from audiobench.errors import InputError, suggestion

T = TypeVar("T")


class Section(BaseModel):
    """A group of config keys: immutable, and strict about unknown ones."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


def _as_share(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    try:
        return validate(value)
    except ValidationError as error:
        raise ValueError(f"{error.errors()[0]['msg']}. It is a share, so 0.1 means 10%") from None


SHARE = WrapValidator(_as_share)  # follows the range of a key whose user may well type 10, or 10%


def parse(kind: type[T], data: Any, prefix: str = "") -> T:
    """Read `data` as a `kind`, or raise an InputError that names the first bad key, written under `prefix`."""
    try:
        return cast(T, _adapter(cast(Hashable, kind)).validate_python(data))
    except ValidationError as error:
        raise InputError(_describe(error.errors()[0], data, prefix)) from None


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    """Build a validator once. That of a result takes a tenth of a second."""
    return TypeAdapter(kind)


def _describe(problem: Mapping[str, Any], data: Any, prefix: str) -> str:
    path = [prefix] if prefix else []
    for part in problem["loc"]:  # a location also holds the names of union members, which are no keys of the data
        if (isinstance(data, list) and part in range(len(data))) or (isinstance(data, dict) and part in data):
            data = data[part]
            path.append(str(part))
    if problem["type"] == "missing":
        return f"{'.'.join([*path, str(problem['loc'][-1])])} is missing."
    key = ".".join(path)
    if problem["type"] == "too_short" and data == []:
        return f"{key} is empty."
    if problem["type"] == "extra_forbidden":
        return f"{key} is not a key that audiobench reads."
    if problem["type"] == "literal_error":
        choices = problem["ctx"]["expected"].split("'")[1::2]
        return f"{key}={data} is not valid. {suggestion(str(data), choices)}"
    reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    return f"{key}: {reason}." if isinstance(data, dict | list) else f"{key}={data} is not valid: {reason}."
