"""Where a loader's time goes, by line of the user's code."""

from dataclasses import dataclass, field
from typing import Literal

Category = Literal[
    "reading",
    "decoding",
    "resampling",
    "augmentation",
    "features",
    "tokenising",
    "collation",
    "sampler",
    "hand-over",
    "other",
]


@dataclass(frozen=True)
class Call:
    """What a line spent in one function of a library. With no `function`, in Python or in a direct call of C."""

    function: str
    category: Category
    ms_per_batch: float


@dataclass(frozen=True)
class AudioRead:
    """The commonest kind of file that a loader decoded."""

    codec: str  # empty if only resampling was seen
    rate_hz: int
    resampled_hz: int | None
    seconds_per_batch: float  # that were decoded
    read_share: float | None  # of a file's length


@dataclass(frozen=True)
class Hotspot:
    """A line of the user's own code; or a library's function, where none of the user's called it."""

    function: str
    file: str
    line: int
    category: Category
    ms_per_batch: float  # on the CPU or waiting
    waiting_share: float
    queued_ms: float  # for a core, on top of that
    python_share: float  # of ms_per_batch, in short stretches that hold the GIL and call no library
    is_own: bool
    source: str = ""
    loop: tuple[int, int] | None = None  # its first and last line, if several lines of a Python loop are counted here
    calls: list[Call] = field(default_factory=list, hash=False)
    stall_without: float | None = None  # predicted, for the costliest few
    callers: list[str] = field(default_factory=list, hash=False)  # libraries' classes on its stack, the outermost first
    audio: AudioRead | None = None  # if it decodes or resamples
