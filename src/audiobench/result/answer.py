"""What was measured, and what follows from it."""

from dataclasses import dataclass, field
from typing import Literal

Verdict = Literal["data_bound", "compute_bound", "inconclusive"]
SplitBy = Literal["files", "whole shards", "byte ranges"]
CacheState = Literal["warm", "cold", "cold, unconfirmed", "remote"]


@dataclass(frozen=True)
class BadClip:
    id: str
    location: str
    cause: str


@dataclass(frozen=True)
class SlowClip:
    id: str
    ms: float  # to read and decode
    seconds: float


@dataclass(frozen=True)
class LeftOut:
    """Things of one kind, in or beside a corpus, that were passed over for one reason."""

    what: str  # a noun, such as "list", "audio file" or "row"
    count: int
    why: str
    example: str


@dataclass(frozen=True)
class Reading:
    """How data.path was understood."""

    lists: list[str] = field(default_factory=list)  # that said which clips there are
    left_out: list[LeftOut] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # on what was chosen, such as a column or a unit


@dataclass(frozen=True)
class CorpusFacts:
    """The data that a built-in loader read."""

    path: str | None  # None: the built-in, synthetic corpus
    layout: str
    clips: int
    shards: int
    size_bytes: int
    source_bytes: int  # of all that the user has, which is more than size_bytes for a converted sample
    formats: list[str]
    converted_from_clips: int | None = None  # the size of the corpus that this is a converted sample of
    out_of_range: int = 0  # clips that loader.min_seconds and max_seconds left out
    source: str = ""  # what its layout was recognised as
    unread_shards: int = 0  # that a timed run did not look into
    bad: list[BadClip] = field(default_factory=list)  # left out
    gzipped: bool = False
    cut_from_segments: bool = False  # it is a converted sample, of clips that had an offset, a duration or a channel
    reading: Reading = field(default_factory=Reading)

    @property
    def has_row_groups(self) -> bool:
        """Whether its shards are those of Parquet or Arrow files."""
        return self.layout in ("parquet", "arrow")

    @property
    def tar_bytes(self) -> float | None:
        """The mean size of a shard. None unless the corpus is the user's own tars, and not a converted sample."""
        if self.layout != "tarred" or self.converted_from_clips or not (self.path and self.shards):
            return None
        return self.size_bytes / self.shards

    @property
    def sequential_shards(self) -> str | None:
        """What its shards are called, if they cannot be entered in the middle."""
        if self.gzipped:
            return "gzipped shard"
        return "row group" if self.layout == "parquet" else None


@dataclass(frozen=True)
class Traits:
    """What other code needs to know of a backend, so that none asks for its name."""

    native_threads: bool = False  # its workers are threads outside Python, at least one, which share each batch
    serial_reader: bool = False  # it asks remote storage for one clip after another, however many workers it has
    one_reader: bool = False  # one thread reads for all its workers, from any storage
    kept_workers: bool = False  # they outlive an epoch, and hand batches over in memory that they reuse
    stage_note: str = ""  # on how to read its stages' costs
    merged_stages: tuple[tuple[str, ...], ...] = ()  # neighbours whose costs are known only together
    # The override that does the same work in another way, where there is one:
    features_on_gpu: str | None = None
    features_in_workers: str | None = None
    tuned_stages: str | None = None
    quicker_decoder: str | None = None


@dataclass(frozen=True)
class Setup:
    """What the command line built. A user's own loader and step have none."""

    backend: str
    reader: str
    features_on: str  # "cpu" or "cuda"
    pipeline: str
    workers: int
    batch_size: int
    corpus: CorpusFacts
    split_by: SplitBy
    clips_read: int  # by all ranks, counting repeats
    distinct_clips_read: int
    model: str
    emulated: Literal["no", "sleep", "busy"]  # "busy": it holds the GIL or occupies the GPU
    stage_ms: dict[str, float]
    pool: Literal["process", "thread"] = "process"
    batch_seconds: float | None = None  # if set, batch_size is not used
    buckets: int = 1
    fixed_seconds: float | None = None  # the length to which the pipeline pads every clip
    step_is_fixed: bool = False  # it takes as long whatever the batch
    cache: CacheState = "warm"
    batch_bytes: float = 0.0  # read from storage
    batch_opens: float = 0.0
    slowest_clips: list[SlowClip] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # the backend's own, to be said beside the verdict
    traits: Traits = Traits()
    prefetch: int = 2
    first_sight_ms: float = 0.0  # that a batch costs one worker more when its process has not met its clips before
    repeats_clips: bool = False  # a worker met the same clips again
    audio_second_bytes: float = 0.0  # read from storage
    store: str = "auto"  # how the converted sample is kept
    feature_error: float | None = None  # the store's mean change in the features, over their standard deviation
    ruled_out: list[str] = field(default_factory=list)  # stages that stored features leave no waveform for
    left_to_gpu: list[str] = field(default_factory=list)  # a recipe's stages that did not run, since there is no GPU
    whole_tars: int | None = None  # of each rank, if a recipe's loader gives its workers whole ones
    idle_workers: int = 0  # that the recipe asks for beyond those, and that are not among `workers`
    idle_stages: list[str] = field(default_factory=list)  # that had nothing to do to any of the sampled clips

    @property
    def has_threads(self) -> bool:
        return self.traits.native_threads or self.pool == "thread"

    @property
    def gains_from_threads(self) -> bool:
        """Whether threads would spare it the start of worker processes, and the hand-over from them."""
        return bool(self.workers) and not (self.has_threads or self.traits.kept_workers)

    @property
    def is_cold(self) -> bool:
        return self.cache in ("cold", "cold, unconfirmed")


@dataclass(frozen=True)
class Summary:
    """The answer. docs/results.md defines each field."""

    verdict: Verdict
    loader_ms: float
    step_ms: float
    end_to_end_ms: float
    stall_share: float
    stall_interval: tuple[float, float]
    stall_ms: dict[str, float]
    preprocess_ms: float | None
    stage_ms: dict[str, float]
    audio_seconds_per_second: float | None
    padding_share: float | None
    world_size: int
    slowest_rank: int
    time_shares: dict[str, float] = field(default_factory=dict)
    storage: dict[str, float] = field(default_factory=dict)
    needs: dict[str, float] = field(default_factory=dict)
    epoch_stall_share: float | None = None  # None only in a result that was saved without it
    epoch_stall_interval: tuple[float, float] | None = None
    other_programs_cores: float = 0.0  # that programs outside the job kept busy; 0 unless that held it up
    preparing_ms: float = (
        0.0  # of `step_ms`: a script's work on a batch before its model, which the epoch's stall holds
    )

    @property
    def headline(self) -> tuple[float, float, float]:
        """The stall that the verdict follows, and the ends of its interval."""
        share = self.stall_share if self.epoch_stall_share is None else self.epoch_stall_share
        return share, *(self.epoch_stall_interval or self.stall_interval)

    @property
    def starves_under_ms(self) -> float:
        """The loader's pace. It kept up with the end-to-end one, so a slower figure for it alone is noise."""
        return min(self.loader_ms, self.end_to_end_ms)


@dataclass(frozen=True)
class Finding:
    """A cause, and what to try."""

    code: str
    message: str
    overrides: list[str] = field(default_factory=list, hash=False)

    share: float | None = None  # of the time, that this cause costs; None for a finding that is not a loss
    where: str = ""  # the overrides go, if the finding is of a user's script
