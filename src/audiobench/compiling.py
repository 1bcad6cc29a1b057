"""Numba, with the options that every kernel here takes."""

from collections.abc import Callable
from typing import Any

from numba import njit

inlined: Any = njit(inline="always")


def compiled(function: Callable[..., Any], **options: Any) -> Any:
    """It releases the GIL, and checks neither bounds nor divisions."""
    try:
        return njit(nogil=True, error_model="numpy", cache=True, **options)(function)
    except RuntimeError:  # there is no folder that it may write to, so each process compiles it
        return njit(nogil=True, error_model="numpy", **options)(function)


def summing(function: Callable[..., Any]) -> Any:
    """Compile a function that is free to add in any order, without which a sum cannot be vectorised."""
    return compiled(function, fastmath={"reassoc", "contract"})
