"""Shared libraries that the system may have."""

import ctypes
import ctypes.util
from typing import Any


def system_library(name: str) -> Any:
    """Load a library, if there is one. Its usual file is tried first, since a search starts a process."""
    try:
        return ctypes.CDLL(f"lib{name}.so.0")
    except OSError:
        found = ctypes.util.find_library(name)
        return ctypes.CDLL(found) if found else None
