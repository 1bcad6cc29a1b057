"""The raw measurement."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from annotated_types import Ge, Gt, Interval, MinLen

from audiobench.result.account import Spending, Vitals

Count = Annotated[int, Interval(ge=0, le=65_536)]  # of workers or ranks, for each of which a prediction does some work
Positive = Annotated[float, Gt(0)]
Period = Annotated[float, Gt(-1e3)]  # in ms; two clocks may disagree a little

# "across": blocks jumped about in the loader's order. "sample": a built-in loader read clips from all over its corpus.
Drawn = Literal["across", "sample", "start"]


@dataclass(frozen=True)
class Usage:
    """Host time spent over a stretch of wall time."""

    wall_ms: float = 0.0
    thread_cpu_ms: float = 0.0  # the training thread
    background_cpu_ms: float = 0.0  # the other threads of its process
    children_cpu_ms: float = 0.0  # its child processes, and theirs
    queued_ms: float = 0.0  # the training thread was runnable, but had no core
    helpers_queued_ms: float = 0.0  # likewise, its other threads and its child processes
    host_cpu_ms: float = 0.0  # all programs together, on the cores that it may use

    @property
    def helpers_cpu_ms(self) -> float:
        """The CPU time of all but the training thread."""
        return self.background_cpu_ms + self.children_cpu_ms

    @property
    def cpu_ms(self) -> float:
        return self.thread_cpu_ms + self.helpers_cpu_ms


@dataclass(frozen=True)
class Series:
    """Consecutive iterations of one experiment. Times are on the device's timeline."""

    period_ms: list[Period]  # from the end of one iteration to the end of the next
    wait_ms: list[float]  # the part inside next()
    copy_ms: list[float]  # the part inside to_device
    timed_from: Annotated[int, Ge(0)]  # earlier iterations only bring the loop to its steady state
    restarts: list[int]  # iterations that began a new epoch
    usage: Usage  # over all iterations, timed or not
    audio_seconds: list[float] = field(default_factory=list)  # of each batch that a built-in loader gave
    padded_seconds: list[float] = field(default_factory=list)
    first_pull: int = 0  # the batches that were taken before it
    first_step: int = 0  # and the steps
    is_paced_by_step: bool = False  # the loader was so far ahead that whole rounds of its workers were not needed
    size_bytes: list[int] = field(default_factory=list)  # of each batch of real training
    new_sizes: list[int] = field(default_factory=list)  # iterations whose step had met no batch of that size
    backward_ms: list[float] = field(default_factory=list)  # of a script with several ranks: the part inside backward()

    @property
    def timed_ms(self) -> list[float]:
        return self.period_ms[self.timed_from :]


@dataclass(frozen=True)
class BatchFacts:
    """One of the batches that a block's steps were on."""

    size_bytes: int
    audio_seconds: float | None = None
    padded_seconds: float | None = None


@dataclass(frozen=True)
class Workers:
    """What the scheduler saw of the workers while the loader ran alone."""

    queued_ms: float  # they were runnable, but had no core
    processes: int  # that did any work
    threads: int  # that were busy in each of those


@dataclass(frozen=True)
class Block:
    """Some of the three experiments, once each. A block with no `batches` has only the loader alone.

    Each step has a batch of its own, and `batches` has those of `together`, or a sample of them. In a stored block that
    `is_replayed`, timed step `i` of `model` and of `together` was on `batches[i % len]`.
    """

    batches: list[BatchFacts]
    model: Series
    loader: Series
    together: Series
    workers: Workers | None = None
    position: int | None = None  # in the epoch, of the middle timed step of `together`
    unbroken: Series | None = None  # plain training that went on from `together`, as a check on the blocks
    is_replayed: bool = True
    epoch: int = 0  # of real training, in which the block began
    making_ms: float | None = None  # that the workers together were busy for each batch, during `together`


@dataclass(frozen=True)
class Stretch:
    """Consecutive batches of a scan, in which the loader runs alone and at length."""

    position: int  # in the epoch, of the middle one
    first_pull: int
    wait_ms: list[float]
    size_bytes: float = 0.0  # of its mean batch


@dataclass(frozen=True)
class Lap:
    """Consecutive batches of the loader alone, and the speed of its cores meanwhile. Figures are per batch."""

    batches: int
    wall_ms: float
    cpu_ms: float  # of the workers and the training thread together
    reference_ms: Positive  # that the reference workload took on those cores
    audio_seconds: float = 0.0  # 0 if it is not known
    disturbed_ms: float = 0.0  # for which the reference workload kept workers from their cores, if that was looked at


@dataclass(frozen=True)
class Epoch:
    """How much of an epoch was seen."""

    batches: int | None  # None: the loader does not say, and did not end
    seen: int  # of those
    drawn: Drawn
    counts_restarts: bool = True
    keeps_workers: bool | None = None  # from one epoch to the next; None if it is not known
    cut_at: int | None = None  # the batches after which a profiled script starts its loader anew, if that is sooner
    trained: int | None = None  # of those seen, the ones that real training stepped on


@dataclass(frozen=True)
class ReadAhead:
    """How far a loader works ahead of its consumer."""

    burst: Count  # batches that are made side by side, and so can arrive together; 0 with no workers
    capacity: int  # batches that can be waiting
    # "prefetched": it has no queue of its own, and a thread of the script does its work ahead of the steps.
    source: Literal["declared", "probed", "unbounded", "prefetched"] = "declared"


@dataclass(frozen=True)
class RankTimings:
    """Everything that one rank timed."""

    rank: int
    host: str
    device: str
    cores: Positive  # this rank's even share of those that it may use
    read_ahead: ReadAhead
    first_batch_ms: float
    first_step_ms: float
    restart_ms: list[float]
    pulls: int  # batches taken from the loader, timed or not
    pauses_ms: list[float]  # waits far beyond the usual, among all those pulls
    loads_on_device: bool  # next() itself returned GPU tensors
    blocks: Annotated[list[Block], MinLen(1)]
    worker_bytes: int = 0  # of memory that the largest worker process has to itself
    restore_ms: float | None = None  # to copy a batch for a step that changes it; None for one that does not
    gpu: str | None = None  # the device's UUID
    epoch: Epoch | None = None  # None: a short trial, which speaks only of the steady state that it saw
    scan: list[Stretch] = field(default_factory=list)
    pause_pulls: list[int] = field(default_factory=list)  # at which each of pauses_ms came
    pause_gaps: list[int] = field(default_factory=list)  # batches from one pause to the next, with no jump between
    holds_pauses: bool = False  # each block is long enough to hold its share of them
    holds_slow_steps: bool = False
    laps: list[Lap] = field(default_factory=list)  # for `diff`
    visible_cores: int = 0  # that its affinity allows, whatever its quota
    neighbours: list[int] = field(default_factory=list)  # ranks that may use those, this one too; none if unknown
    sampler_ms: float = 0.0  # for each batch, that the training process spent in a DataLoader's sampler
    knows_rate: bool = True  # otherwise its batches' seconds give only their padding
    copies_in_step: bool = False  # a script's step copies its batch to the GPU, so only the loader alone timed that
    unpinned_bytes: int = 0  # of a batch that goes to a GPU
    spending: list[Spending] = field(default_factory=list)  # of a script's training thread
    vitals: Vitals | None = None
    device_preparing_ms: float = 0.0  # of a GPU, between a script's getting a batch and its model's seeing it


@dataclass(frozen=True)
class Timings:
    """The raw measurement."""

    ranks: Annotated[list[RankTimings], MinLen(1)]
    look: Annotated[int, Interval(ge=0, le=2)]  # at which it stopped, which sets the interval's width
    budget_seconds: float
    elapsed_seconds: float
    sampled_clips: int = 0  # of the first epoch, whose ids `describe` gave
    shared_clips: int = 0  # of those, that more than one rank read
    interrupted: bool = False

    def blocks_across_ranks(self) -> list[tuple[Block, ...]]:
        """Give each block of all ranks together. Ranks begin and end theirs at the same steps."""
        return list(zip(*(rank.blocks for rank in self.ranks), strict=True))
