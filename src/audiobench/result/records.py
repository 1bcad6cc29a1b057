"""What each kind of result holds."""

from dataclasses import dataclass, field, fields
from typing import Any, Literal

from audiobench.result.account import AccountRow, MemoryUse, Startup
from audiobench.result.answer import CorpusFacts, Finding, Setup, Summary
from audiobench.result.changes import Basis, Change, Difference, Outcome
from audiobench.result.checks import Contents, Coverage, Parity, Placement, Split
from audiobench.result.hotspots import Hotspot
from audiobench.result.plans import Conditions, Evidence, Option, Prediction
from audiobench.result.races import CommandRow, Edit, TriedSetting
from audiobench.result.rows import Ratio, Row
from audiobench.result.script import FileChanges, ScriptFacts
from audiobench.result.timings import Timings
from audiobench.result.tuning import BatchTrial, Budget, Confirmation, Trial
from audiobench.result.watched import Watched

FORMAT_VERSION = 1
FieldPath = tuple[str | int, ...]


@dataclass(frozen=True, kw_only=True)
class Record:
    """What every kind of result holds."""

    format_version: int = FORMAT_VERSION
    kind: str
    summary: Summary | None
    findings: list[Finding]
    command: str | None = None
    tracebacks: list[str] = field(default_factory=list, repr=False)  # of the setups that raised, once each
    placement: list[Placement] = field(default_factory=list, repr=False)
    config: dict[str, Any] | None = field(default=None, repr=False)
    environment: dict[str, Any] = field(repr=False)
    # Fields of the file that this release does not know. They are written back in their places.
    unknown: list[tuple[FieldPath, Any]] = field(default_factory=list, repr=False)


@dataclass(frozen=True, kw_only=True)
class RunRecord(Record):
    """One run: the answer, and the raw timings and settings that it follows from."""

    kind: Literal["run"] = "run"
    summary: Summary
    setup: Setup | None = None
    prediction: Prediction | None = None
    hotspots: list[Hotspot] = field(default_factory=list, repr=False)
    timings: Timings = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class ProfileRecord(Record):
    """A user's script. It has a summary and timings if enough steps were timed, and otherwise what was watched."""

    kind: Literal["profile"] = "profile"
    script: ScriptFacts
    account: list[AccountRow] = field(default_factory=list)  # the largest first
    startup: Startup | None = None
    memory: list[MemoryUse] = field(default_factory=list)
    files: FileChanges = field(default_factory=FileChanges, repr=False)
    prediction: Prediction | None = None
    hotspots: list[Hotspot] = field(default_factory=list, repr=False)
    watched: Watched | None = None
    timings: Timings | None = field(default=None, repr=False)

    def as_run(self) -> RunRecord | None:
        if not (self.summary and self.timings):
            return None
        shared = {field.name for field in fields(RunRecord)} - {"kind", "setup"}
        return RunRecord(**{name: getattr(self, name) for name in shared})


@dataclass(frozen=True, kw_only=True)
class CheckRecord(Record):
    kind: Literal["check"] = "check"
    summary: None = None
    passed: bool
    backend: str
    corpus: CorpusFacts
    split: Split
    coverage: Coverage
    parity: Parity | None = None
    contents: Contents | None = None


@dataclass(frozen=True, kw_only=True)
class CompareRecord(Record):
    kind: Literal["compare"] = "compare"
    summary: None = None
    recommended: list[str]  # a row's overrides; empty if no two rows could be ranked
    rows: list[Row]
    rounds: int  # that were planned; an interrupted comparison has fewer repeats
    prediction: Option | None = None  # the best of the options
    options: list[Option] = field(default_factory=list)  # a what-if for each measured row


@dataclass(frozen=True, kw_only=True)
class TuneRecord(Record):
    """Its summary is that of the setting to use."""

    kind: Literal["tune"] = "tune"
    recommended: list[str]  # empty: change nothing
    trials: list[Trial]  # the first is the setting that was given
    batch_trials: list[BatchTrial]
    confirmations: list[Confirmation]
    finished: bool
    budget: Budget
    setup: Setup = field(repr=False)  # as given, at the recommended batch size
    prediction: Prediction | None = None

    @property
    def batch_overrides(self) -> list[str]:
        return [word for word in self.recommended if word.startswith("loader.batch_")]

    @property
    def chosen(self) -> Trial | None:
        words = [word for word in self.recommended if word not in self.batch_overrides]
        return next((trial for trial in self.trials if trial.overrides == words and trial.summary), None)


@dataclass(frozen=True, kw_only=True)
class TuneScriptRecord(Record):
    """`tune` on a user's script."""

    kind: Literal["tune_script"] = "tune_script"
    summary: None = None
    edits: list[Edit]  # empty: change nothing
    gain: Ratio | None  # of the best other setting, over the script's own; None if the search found none
    trials: list[TriedSetting]  # the first is the script's own
    chosen: int  # the one among them to use
    script: ScriptFacts
    budget: Budget
    epoch_batches: int | None
    between_epochs_ms: float | None  # of the script's own work; None: it was not seen
    is_on_gpu: bool
    is_split_on_trust: bool = False  # a library splits its stream, whose epoch was too long to check
    starts: int = 0  # of the script
    files: FileChanges = field(default_factory=FileChanges, repr=False)
    hotspots: list[Hotspot] = field(default_factory=list, repr=False)  # under the chosen setting, if it still waits


@dataclass(frozen=True, kw_only=True)
class CompareScriptsRecord(Record):
    """`compare` on commands. The first row is the baseline."""

    kind: Literal["compare_scripts"] = "compare_scripts"
    summary: None = None
    rows: list[CommandRow]
    scripts: list[ScriptFacts] = field(repr=False)
    apart_because: str  # why fresh runs alternated; empty if the commands took brief turns
    max_slowdown: float | None
    outcome: Outcome | None
    counts_between_epochs: bool
    is_on_gpu: bool
    starts: int
    files: FileChanges = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class PlanRecord(Record):
    kind: Literal["plan"] = "plan"
    summary: None = None
    recommended: list[str]  # an option's overrides
    options: list[Option]  # the first is the loader as it is
    conditions: Conditions  # as they were given
    words: list[str]  # the overrides that describe the loader as it is, for the commands
    evidence: Evidence = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class DiffRecord(Record):
    """Its environment is that of the later result."""

    kind: Literal["diff"] = "diff"
    summary: None = None
    paths: tuple[str, str]
    changes: list[Change]  # loader_ms, and then the stages or hotspots that account for it
    differences: list[Difference]
    basis: Basis
    machine_ratio: float | None  # of the reference workload's times
    summaries: tuple[Summary, Summary] = field(repr=False)
    max_slowdown: float | None
    outcome: Outcome | None


@dataclass(frozen=True, kw_only=True)
class WatchRecord(Record):
    """It has no summary, since watching alone cannot give a verdict."""

    kind: Literal["watch"] = "watch"
    summary: None = None
    watched: Watched
