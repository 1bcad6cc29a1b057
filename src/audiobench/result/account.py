"""Where a script's time and memory go."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from annotated_types import MinLen

from audiobench.result.hotspots import Hotspot

TimeCategory = Literal["loader", "preparing", "model", "host", "validation", "saving", "ranks", "unexplained"]
# "step": between two batches of the training loader. "restart": it is counted with an epoch's start.
# "aside": the verdict leaves it out.
When = Literal["step", "restart", "aside"]


@dataclass(frozen=True)
class Spending:
    """One kind of work of one rank's training thread, outside the training loader. Times are a step's share of it."""

    category: TimeCategory
    when: When
    ms: float
    margin_ms: float  # of its 95% interval
    loading_ms: float = 0.0  # of `ms`, inside a loader of its own
    every_steps: float = 1.0  # at which its costliest part comes
    hotspots: list[Hotspot] = field(default_factory=list)


@dataclass(frozen=True)
class AccountRow:
    """A share of the wall time of training."""

    category: TimeCategory
    share: float
    hotspots: list[Hotspot] = field(default_factory=list, repr=False)
    loading_share: float = 0.0  # of the wall time too: the part of validation that waits for its own loader
    every_steps: float = 1.0


@dataclass(frozen=True)
class Startup:
    """From the command to the first step. A hotspot's `ms_per_batch` is all its time."""

    seconds: float
    hotspots: list[Hotspot] = field(default_factory=list, repr=False)


@dataclass(frozen=True)
class MemoryTrace:
    """One process's own memory, with what it has mapped of shared memory."""

    process: Literal["training", "worker"]
    copies: int  # on this rank
    readings: Annotated[list[tuple[int, int]], MinLen(1)]  # the step, and the bytes


@dataclass(frozen=True)
class Vitals:
    """What the kernel counted for one rank's processes, during training."""

    memory: list[MemoryTrace]
    free_bytes: int  # of memory that the rank has left, at the last reading
    batch_bytes: float = 0.0  # that the loader read from files, for each batch
    batch_disk_bytes: float = 0.0  # that storage had to deliver for those


@dataclass(frozen=True)
class MemoryUse:
    """The training process, or one worker."""

    process: Literal["training", "worker"]
    bytes: int
    bytes_per_step: float  # 0 unless it grows steadily
    hours_left: float | None  # until memory is full; None if it does not grow, or is freed before that
