"""What `tune` tried."""

from dataclasses import astuple, dataclass, field
from typing import Annotated, Literal

from annotated_types import MinLen

from audiobench.result.answer import Summary
from audiobench.result.rows import Ratio
from audiobench.result.timings import Timings


@dataclass(frozen=True)
class Budget:
    """One rank's even share of its host."""

    local_ranks: int
    cores: float  # logical
    physical_cores: float
    memory_bytes: int  # free
    shared_bytes: int  # free in /dev/shm


@dataclass(frozen=True)
class Setting:
    workers: int
    pool: Literal["process", "thread"]  # DALI's is "thread"
    prefetch: int

    def changes_to(self, other: "Setting") -> dict[str, object]:
        """Give the config keys that turn this setting into `other`."""
        keys = ("loader.workers", "backend.pool", "loader.prefetch")
        return {key: new for key, old, new in zip(keys, astuple(self), astuple(other), strict=True) if new != old}

    def overrides_to(self, other: "Setting") -> list[str]:
        return [f"{key}={value}" for key, value in self.changes_to(other).items()]


@dataclass(frozen=True)
class Trial:
    """One setting of the loader."""

    setting: Setting
    overrides: list[str]  # those that set it apart from the first
    status: Literal["measured", "failed"]
    reason: str | None = None
    summary: Summary | None = None
    pace_ms: float | None = None  # end to end, for a batch of average length; trials are ranked by it
    limit: str | None = None  # "model", or what holds the loader back
    memory_bytes: int | None = None  # of the workers and their queue
    repeats: list[Timings] = field(default_factory=list, repr=False)


@dataclass(frozen=True)
class BatchTrial:
    """The model alone at one batch size."""

    size: float  # clips, or seconds if loader.batch_seconds is set
    status: Literal["measured", "out_of_memory", "failed"]
    reason: str | None = None
    rate: float = 0.0  # unpadded audio seconds a second over all ranks, on ordinary batches
    memory_share: float = 0.0  # of the device's memory, at its peak on a batch of the longest clip


@dataclass(frozen=True)
class Confirmation:
    """Fresh runs of a proposal and of what it would replace, in turns."""

    overrides: Annotated[list[str], MinLen(1)]
    predicted_gain: float  # from the search
    gain: Ratio | None  # None if a run failed
    rounds: int
    confirmed: bool
