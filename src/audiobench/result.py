"""The saved format, `result.json`. A released field keeps its name and meaning; a new one needs a default."""

import json
import os
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from audiobench.errors import InputError
from audiobench.schema import parse

FORMAT_VERSION = 1
RESULT_FILE = "result.json"
REPORT_FILE = "report.md"

Verdict = Literal["data_bound", "compute_bound", "inconclusive"]
SplitBy = Literal["files", "whole shards", "byte ranges"]


@dataclass(frozen=True)
class Usage:
    """Host time spent over a stretch of wall time."""

    wall_ms: float = 0.0
    thread_cpu_ms: float = 0.0  # the training thread
    background_cpu_ms: float = 0.0  # the other threads of its process
    children_cpu_ms: float = 0.0  # its child processes
    queued_ms: float = 0.0  # the training thread was runnable, but had no core


@dataclass(frozen=True)
class Series:
    """Consecutive iterations of one experiment. Times are on the device's timeline."""

    period_ms: list[float]  # from the end of one iteration to the end of the next
    wait_ms: list[float]  # the part inside next()
    copy_ms: list[float]  # the part inside to_device
    timed_from: int  # earlier iterations only bring the loop to its steady state
    restarts: list[int]  # iterations that began a new epoch
    usage: Usage  # over all iterations, timed or not


@dataclass(frozen=True)
class Replayed:
    """One of the batches that a block's steps cycle through."""

    size_bytes: int
    audio_seconds: float | None = None
    padded_seconds: float | None = None


@dataclass(frozen=True)
class Block:
    """The three experiments, once each. Timed step `i` of `model` and of `together` is on `batches[i % len]`."""

    batches: list[Replayed]
    model: Series
    loader: Series
    together: Series


@dataclass(frozen=True)
class ReadAhead:
    """How far a loader works ahead of its consumer."""

    burst: int  # batches that are made side by side, and so can arrive together; 0 with no workers
    capacity: int  # batches that can be waiting
    source: Literal["declared", "probed", "unbounded"] = "declared"


@dataclass(frozen=True)
class RankTimings:
    """Everything that one rank timed."""

    rank: int
    host: str
    device: str
    cores: float  # this rank's even share of those that it may use
    read_ahead: ReadAhead
    first_batch_ms: float
    first_step_ms: float
    restart_ms: list[float]
    pulls: int  # batches taken from the loader, timed or not
    pauses_ms: list[float]  # waits far beyond the usual, among all those pulls
    loads_on_device: bool  # next() itself returned GPU tensors
    blocks: list[Block]


@dataclass(frozen=True)
class Timings:
    """The raw measurement."""

    ranks: list[RankTimings]
    look: int  # 0, 1 or 2: the look at which it stopped, which sets the interval's width
    budget_seconds: float
    elapsed_seconds: float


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


@dataclass(frozen=True)
class Finding:
    """A cause, and what to try."""

    code: str
    message: str
    overrides: list[str] = field(default_factory=list)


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
    ranks: list[RankCoverage]


@dataclass(frozen=True, kw_only=True)
class _Saved:
    """What every kind of result holds."""

    format_version: int = FORMAT_VERSION
    kind: str
    summary: Summary | None
    findings: list[Finding]
    command: str | None = None
    placement: list[Placement] = field(default_factory=list, repr=False)
    config: dict[str, Any] | None = field(default=None, repr=False)
    environment: dict[str, Any] = field(repr=False)

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write `result.json` and `report.md` with its plots into `folder`, and return the path of the first.

        A folder that holds another result is refused.
        """
        from audiobench.report.markdown import write_report

        path = Path(folder) / RESULT_FILE
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if not (path.exists() and load_result(path) == self):
                refuse_used_folder(path.parent)
                text = _to_json(self)
                with path.open("x", encoding="utf-8") as file:
                    file.write(text)
            assert isinstance(self, Result | CheckResult)
            write_report(self, path.with_name(REPORT_FILE))
        except OSError as error:
            raise InputError(f"Cannot save the result in {folder}: {error.strerror}.") from None
        return path


@dataclass(frozen=True, kw_only=True)
class Result(_Saved):
    """One run: the answer, and the raw timings and settings that it follows from."""

    kind: Literal["run"] = "run"
    summary: Summary
    setup: Setup | None = None
    timings: Timings = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class CheckResult(_Saved):
    kind: Literal["check"] = "check"
    summary: None = None
    passed: bool
    backend: str
    corpus: CorpusFacts
    split: Split
    coverage: Coverage


def refuse_used_folder(folder: Path) -> None:
    """Raise InputError if saving into `folder` would overwrite a result or a report."""
    for name in (RESULT_FILE, REPORT_FILE):
        if (folder / name).exists():
            raise InputError(f"{folder / name} already exists, and is never overwritten. Choose another folder.")


def load_result(path: str | os.PathLike[str]) -> Result | CheckResult:
    """Read a saved `result.json`, given the file or its folder."""
    file = Path(path) / RESULT_FILE if Path(path).is_dir() else Path(path)
    try:
        data = json.loads(file.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from None
    except ValueError as error:
        raise InputError(f"{file} is not valid JSON: {error}.") from None
    if not isinstance(data, dict) or "format_version" not in data:
        raise InputError(f"{file} is not an audiobench result: it has no format_version.")
    if data["format_version"] != FORMAT_VERSION:
        raise InputError(
            f"{file} has format version {data['format_version']!r}, and this audiobench reads {FORMAT_VERSION}. "
            "Upgrade audiobench."
        )
    try:
        return parse(CheckResult, data) if data.get("kind") == "check" else parse(Result, data)
    except InputError as error:
        raise InputError(f"{file} is damaged: {error}") from None


def _to_json(result: _Saved) -> str:
    text = json.dumps(asdict(result), indent=1, allow_nan=False)
    # One line per list of numbers. A string cannot match, since JSON escapes its line breaks.
    return re.sub(r"\[\n[-+\d.e,\s]+\]", lambda numbers: "".join(numbers[0].split()), text) + "\n"
