"""What `tune` and `compare` found when scripts took turns."""

from dataclasses import dataclass, field
from typing import Literal

from audiobench.result.changes import Change
from audiobench.result.hotspots import Hotspot
from audiobench.result.rows import Ratio
from audiobench.result.script import Where

Sameness = Literal[
    "same",
    "rounding",  # they are those that the script's own setting gives on one thread
    "draws",  # the same clips, with other random draws
    "order",  # the same clips, in another order
    "repeats",
    "drops",
    "other",  # other contents, which no random draw explains
    "unproven",  # a stream that is split anew, and could not be checked to its end
]
KEEPS_CLIPS: tuple[Sameness, ...] = ("same", "rounding", "draws", "order")


@dataclass(frozen=True)
class LoaderSetting:
    """A DataLoader's arguments that `tune` searches, by their own names."""

    num_workers: int
    prefetch_factor: int = 2
    persistent_workers: bool = False
    pin_memory: bool = False
    worker_init_fn: bool = False  # whether one is added that holds BLAS and torch to one thread

    def changes_to(self, other: "LoaderSetting") -> dict[str, int | bool]:
        """Give the arguments that turn this setting into `other`."""
        return {keyword: value for keyword, value in vars(other).items() if value != getattr(self, keyword)}


@dataclass(frozen=True)
class Edit:
    """One change for the user to make."""

    file: str
    line: int
    keyword: str  # the DataLoader's own
    value: int | bool | str
    text: str  # what to paste
    same_batches: bool  # with all the edits
    where: Where = "call"


@dataclass(frozen=True)
class Turn:
    """A brief stretch of training. With several ranks, each figure is the largest of theirs."""

    steps: int
    period_ms: float  # from one step to the next, without the wait for an epoch's first batch
    wait_ms: float  # the part of that in the loader
    restart_ms: float | None = None  # from the end of one epoch to the first batch of the next
    loading_cpu_ms: float = 0.0  # for each batch
    busy_cores: float = 0.0
    threads_per_worker: int = 0  # that were busy
    worker_bytes: int = 0
    batch_bytes: int = 0


@dataclass(frozen=True)
class TriedSetting:
    """One setting of a script's loader."""

    setting: LoaderSetting
    pace_ms: float | None  # for each step, with its share of an epoch's restart; None if it failed
    wait_share: float | None = None
    memory_bytes: int = 0  # of one rank's workers and their queue
    sameness: Sameness | None = None  # None: it was not checked
    reason: str = ""  # why it failed
    turns: list[Turn] = field(default_factory=list, repr=False)


@dataclass(frozen=True)
class CommandRow:
    """One command of a comparison. Its ratios are of speed, over the first command's."""

    command: str
    ranks: int
    workers: int
    loader_ms: float
    loading_cpu_ms: float  # for a batch
    pace_ms: float  # for each step, with its share of what lies between two epochs
    wait_share: float | None  # None: a thread prefetches, so the step's own waits were not seen
    clips_per_batch: float
    same_batches: bool
    compared_batches: int
    is_whole_epoch: bool  # that was compared
    has_next_epoch: bool = False  # the start of the script's own next epoch was compared too
    difference: str = ""  # between its batches and the first command's
    size_ratio: float = 1.0  # of the clips in its step, over the first command's. The ratios are of clips a second
    preprocessing: Ratio | None = None
    training: Ratio | None = None
    changes: list[Change] = field(default_factory=list)  # the hotspots that account for the loader's ratio
    hotspots: list[Hotspot] = field(default_factory=list, repr=False)
    loading_ms: list[float] = field(default_factory=list, repr=False)  # for a batch, in each round of turns
    training_ms: list[float] = field(default_factory=list, repr=False)  # for a step
