"""Shared libraries that the system may have."""

import ctypes
import ctypes.util
from typing import Any


def system_library(name: str) -> Any:
    """None if there is none. Its usual file is tried first, since a search starts a process."""
    try:
        return ctypes.CDLL(f"lib{name}.so.0")
    except OSError:
        return ctypes.CDLL(found) if (found := ctypes.util.find_library(name)) else None
