"""What lies inside a batch, however it is nested."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from types import ModuleType
from typing import Any


def is_array(value: Any) -> bool:
    return not isinstance(value, type) and hasattr(value, "shape") and hasattr(value, "nbytes")


def parts_of(value: Any, name: str = "batch", _seen: set[int] | None = None) -> Iterator[tuple[str, Any]]:
    """Give `value` and all that is under it, each with the expression that reaches it."""
    seen = set() if _seen is None else _seen
    if isinstance(value, str | bytes | int | float | type | ModuleType):
        yield name, value
        return
    if id(value) in seen:
        return
    seen.add(id(value))
    yield name, value
    if is_array(value):
        return
    if isinstance(value, Mapping):
        children = [(f"{name}[{key!r}]", child) for key, child in value.items()]
    elif isinstance(value, list | tuple):
        children = [(f"{name}[{index}]", child) for index, child in enumerate(value)]
    elif is_dataclass(value):
        children = [(f"{name}.{field.name}", getattr(value, field.name, None)) for field in fields(value)]
    else:
        children = [(f"{name}.{key}", child) for key, child in getattr(value, "__dict__", {}).items()]
    for child_name, child in children:
        yield from parts_of(child, child_name, seen)


def arrays_in(value: Any, name: str = "batch") -> Iterator[tuple[str, Any]]:
    """Give each tensor or NumPy array under `value`."""
    return ((path, part) for path, part in parts_of(value, name) if is_array(part))


def with_arrays(value: Any, change: Callable[[Any], Any]) -> Any:
    """Give a deep copy, with `change` of each array in its place."""
    return copy.deepcopy(value, {id(array): change(array) for _, array in arrays_in(value)})


def outer_arrays(batch: Any, depth: int = 2) -> list[Any]:
    """List a batch's outermost arrays. It is quick enough for every step, whatever else the batch holds."""
    if is_array(batch):
        return [batch]
    if not depth or isinstance(batch, str | bytes):
        return []
    if isinstance(batch, Mapping):
        parts: Iterable[Any] = batch.values()
    else:
        parts = batch if isinstance(batch, list | tuple) else getattr(batch, "__dict__", {}).values()
    return [array for part in parts for array in outer_arrays(part, depth - 1)]


def outer_bytes(batch: Any) -> int:
    """Sum the sizes of a batch's outermost arrays."""
    return sum(int(array.nbytes) for array in outer_arrays(batch))
