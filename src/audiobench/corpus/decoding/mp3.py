"""MP3 through the system's libmpg123: libsndfile's own decoder, but built with its vector instructions."""

from ctypes import byref, c_double, c_long, c_size_t, c_void_p
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from audiobench.host.libraries import system_library

ADD_FLAGS = 2
QUIET = 0x20
GAPLESS = 0x40
FORCE_FLOAT = 0x400
NEED_MORE = -10
NEW_FORMAT = -11
DONE = -12
SPARE_FRAMES = 1152  # so that audio past the stated end shows


@cache
def library() -> Any:
    """Load libmpg123, or give None if the system has none."""
    if mpg123 := system_library("mpg123"):
        mpg123.mpg123_init()
        mpg123.mpg123_new.restype = c_void_p
    return mpg123


def decode(data: bytes, frames: int, channels: int) -> NDArray[np.float32] | None:
    """Give [frames, channels]; or None unless the file holds just that, in one format."""
    mpg123 = library()
    out = np.empty((frames + SPARE_FRAMES, channels), np.float32)
    size = c_size_t()
    if not (handle := c_void_p(mpg123.mpg123_new(None, None))):
        return None
    try:
        if mpg123.mpg123_param(handle, ADD_FLAGS, c_long(QUIET | GAPLESS | FORCE_FLOAT), c_double(0)):
            return None
        room = c_void_p(out.ctypes.data), c_size_t(out.nbytes), byref(size)
        if mpg123.mpg123_open_feed(handle):
            return None
        if mpg123.mpg123_decode(handle, data, c_size_t(len(data)), *room) != NEW_FORMAT:
            return None
        status = mpg123.mpg123_decode(handle, None, c_size_t(0), *room)
    finally:
        mpg123.mpg123_delete(handle)
    return out[:frames] if status in (NEED_MORE, DONE) and size.value == out[:frames].nbytes else None
