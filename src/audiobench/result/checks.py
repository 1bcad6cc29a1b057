"""What the checks of placement, coverage and parity found."""

from dataclasses import dataclass
from typing import Annotated, Literal

from annotated_types import MinLen

from audiobench.result.answer import SplitBy

MIN_RESAMPLE_DB = 40  # how far a resampler's passband error, and its aliases, must lie below the signal


@dataclass(frozen=True)
class Placement:
    """Where one thing, or one group of tensors, was found."""

    rank: int
    item: str
    found: str
    expected: str
    status: Literal["ok", "warning", "fault", "unchecked"]
    note: str = ""  # for a fault or a warning, the fix

    def __str__(self) -> str:
        return f"rank {self.rank}: {self.item} is on {self.found}, expected {self.expected}. {self.note}".rstrip()


@dataclass(frozen=True)
class Split:
    """How an epoch was shared out."""

    by: SplitBy
    uneven: str
    workers: int  # per rank, that each make whole batches
    batch_size: int
    shard_clips: list[int]
    batch_seconds: float | None = None


@dataclass(frozen=True)
class RankCoverage:
    rank: int
    clips: int
    batches: int
    audio_seconds: float
    idle_workers: int


@dataclass(frozen=True)
class Coverage:
    """What one epoch delivered over all ranks, against the corpus."""

    unique: int
    repeated: int
    missing: int
    repeated_ids: list[str]  # the first few
    missing_ids: list[str]
    shared_ids: int  # clips of the corpus whose id an earlier clip has
    ranks: Annotated[list[RankCoverage], MinLen(1)]


@dataclass(frozen=True)
class Encoding:
    codec: str
    rate_hz: int
    channels: int
    clips: int


@dataclass(frozen=True)
class Contents:
    """What the headers of a corpus's sound clips say."""

    seconds: float
    percentiles: dict[str, float]  # of the clips' seconds
    encodings: list[Encoding]
    transcripts: int  # clips that have one
    overstated: int  # clips whose manifest says that they are longer than they are


@dataclass(frozen=True)
class StageError:
    """One stage against the reference, on equal input, for the worst clip."""

    stage: str
    mean: float
    max: float


@dataclass(frozen=True)
class Parity:
    """A backend against the reference pipeline, on a sample of the clips."""

    passed: bool
    stage: str | None  # the first that diverges; "ids" if other clips came
    detail: str
    clips: int
    errors: list[StageError]
    resample_db: float | None  # the resampler's passband error, below the signal; None if no clip was resampled
