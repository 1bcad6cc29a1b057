"""Find the arrays inside a batch, however it is nested."""

from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from types import ModuleType
from typing import Any


def arrays_in(value: Any, name: str = "batch", _seen: set[int] | None = None) -> Iterator[tuple[str, Any]]:
    """Each tensor or NumPy array under `value`, with the expression that reaches it."""
    seen = set() if _seen is None else _seen
    if id(value) in seen or isinstance(value, str | bytes | int | float | type | ModuleType):
        return
    seen.add(id(value))
    if hasattr(value, "shape") and hasattr(value, "nbytes"):
        yield name, value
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
        yield from arrays_in(child, child_name, seen)
