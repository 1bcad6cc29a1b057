"""What is predicted for another machine, and what `plan` measures for that."""

from dataclasses import dataclass, field
from typing import Literal

from audiobench.result.answer import Setup
from audiobench.result.checks import Parity
from audiobench.result.timings import Count, Lap, Positive, Timings, Usage

PredictedLimit = Literal["model", "workers", "latency", "cpu", "gil", "hand_over", "storage", "shards", "reader"]


@dataclass(frozen=True)
class Conditions:
    """The `what_if` keys. None: as it was measured; or, for workers, the best."""

    step_ms: float | None = None
    workers: Count | None = None
    ranks: Count | None = None
    hosts: Count | None = None
    cores: float | None = None  # of one host
    memory_gb: float | None = None  # of one host
    hours: float | None = None  # of audio in the corpus
    storage_mb_per_second: float | None = None  # for all ranks together
    latency_ms: float | None = None  # of each request
    gpu_hour_cost: float | None = None

    @property
    def has_storage(self) -> bool:
        return self.storage_mb_per_second is not None or self.latency_ms is not None


@dataclass(frozen=True)
class Prediction:
    """A measured setup under other conditions. Nothing here was measured."""

    step_ms: float
    workers: int
    ranks: int
    cores: float  # of one host
    loader_ms: float
    end_to_end_ms: float
    stall_share: float
    audio_seconds_per_second: float | None
    limit: PredictedLimit
    beyond_measured: list[str]  # each way in which it reaches past what was measured
    stall_interval: tuple[float, float] | None = None  # None only in a result that was saved without it
    epoch_hours: float | None = None
    gpu_hours_lost: float | None = None  # in an epoch, by all ranks
    money_lost: float | None = None  # in an epoch
    terabytes: float | None = None
    megabytes_per_second: float | None = None  # that all ranks read


@dataclass(frozen=True, kw_only=True)
class Option(Prediction):
    name: str
    overrides: list[str]
    convert_core_hours: float | None = None  # once, for the whole corpus
    other_work: list[str] = field(default_factory=list)  # stages that it leaves out, for which it is not recommended
    timed_ms: float | None = None  # of a step, where one rank of it ran on the machine that made the plan


@dataclass(frozen=True)
class Kept:
    """The sample in one store."""

    store: str  # "auto": in its own codec
    audio_second_bytes: float
    convert_ms: float  # of CPU time, for a second of audio
    feature_error: float | None = None


@dataclass(frozen=True)
class Storage:
    """The storage that holds the corpus today, as this machine reads it."""

    latency_ms: float
    megabytes_per_second: float
    is_saturated: bool  # if not, it can give more than that
    request_cpu_ms: float  # of the client
    megabyte_cpu_ms: float


@dataclass(frozen=True)
class Survey:
    """The corpus, as a sample of it shows it."""

    setup: Setup  # of the loader as it is, with no costs
    clips: int  # in the sample
    hours: float  # in the corpus
    batch_clips: float
    batch_seconds: Positive  # of audio, unpadded
    has_segments: bool
    kept: list[Kept]
    storage: Storage | None  # None: the corpus is local, and fits in memory


@dataclass(frozen=True)
class Cost:
    """One backend on one store, with one worker and its data in memory."""

    backend: str
    store: str
    is_packed: bool  # it reads shards that are yet to be written
    reason: str | None = None  # why it was not measured
    parity: Parity | None = None
    handover_ms: float = 0.0  # that a ready batch costs the training thread, with the copy to its device
    setup: Setup | None = field(default=None, repr=False)
    laps: list[Lap] = field(default_factory=list, repr=False)


@dataclass(frozen=True)
class RankShare:
    """One rank's step, and its part of the storage. None is no limit."""

    step_ms: Positive
    latency_ms: float | None = None
    megabytes_per_second: float | None = None

    @property
    def has_link(self) -> bool:
        return self.latency_ms is not None or self.megabytes_per_second is not None


@dataclass(frozen=True)
class Stretch:
    """A second or so of a plain training loop. Times are of one step."""

    steps: Positive
    step_ms: Positive
    wait_ms: float
    median_wait_ms: float
    link_bytes: float  # that came over the link meanwhile
    usage: Usage


@dataclass(frozen=True)
class TimedOption:
    """One rank of an option, as it ran here."""

    cost: Count  # the index of its backend and store among the costs
    workers: Count
    share: RankShare
    stretches: list[Stretch] = field(default_factory=list, repr=False)  # none if it failed


@dataclass(frozen=True)
class Recorded:
    """The measurement that gave the step."""

    path: str | None  # of a saved result; None if it was made for the plan
    gives_loader: bool  # it stands for the loader as it is, too
    timings: Timings = field(repr=False)
    setup: Setup | None = field(repr=False)
    cpu: str = ""
    gpu: str | None = None


@dataclass(frozen=True)
class Evidence:
    """All that a plan is worked out from, so that it can be worked out again for other conditions."""

    survey: Survey | None  # None: there is only a recorded loader
    costs: list[Cost]
    recorded: Recorded | None
    workers: Count | None  # as it is; None: the default for the cores
    step_cpu_share: float | None  # the cores that the step keeps busy; None if that is not known
    cores: float
    memory_bytes: int
    unread: str = ""  # why the recorded data could not be read here
    timed: list[TimedOption] = field(default_factory=list)
