"""Each kind of result, and its file."""

import json
import os
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, get_args

from audiobench.errors import InputError
from audiobench.result.answer import CorpusFacts, Finding, Setup, Summary
from audiobench.result.checks import Contents, Coverage, Parity, Placement, Split
from audiobench.result.rows import Row
from audiobench.result.timings import Timings
from audiobench.result.tuning import BatchTrial, Budget, Confirmation, Prediction, Trial
from audiobench.result.watched import Watched
from audiobench.schema import parse

FORMAT_VERSION = 1
RESULT_FILE = "result.json"
REPORT_FILE = "report.md"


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
            assert isinstance(self, AnyResult)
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
    prediction: Prediction | None = None
    timings: Timings = field(repr=False)

    def __str__(self) -> str:
        """The verdict and the findings, in words."""
        from audiobench.report.headline import verdict_lines

        return "\n".join([*verdict_lines(self), *(f"- {finding.message}" for finding in self.findings)])


@dataclass(frozen=True, kw_only=True)
class CheckResult(_Saved):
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
class CompareResult(_Saved):
    kind: Literal["compare"] = "compare"
    summary: None = None
    recommended: list[str]  # a row's overrides; empty if no two rows could be ranked
    rows: list[Row]
    rounds: int  # that were planned; an interrupted comparison has fewer repeats


@dataclass(frozen=True, kw_only=True)
class TuneResult(_Saved):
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
    def chosen(self) -> Trial | None:
        words = [word for word in self.recommended if not word.startswith("loader.batch_")]
        return next((trial for trial in self.trials if trial.overrides == words and trial.summary), None)


@dataclass(frozen=True, kw_only=True)
class WatchResult(_Saved):
    """It has no summary, since watching alone cannot give a verdict."""

    kind: Literal["watch"] = "watch"
    summary: None = None
    watched: Watched


AnyResult = Result | CheckResult | CompareResult | TuneResult | WatchResult
_KINDS: dict[str, type[AnyResult]] = {kind.kind: kind for kind in get_args(AnyResult)}


def refuse_used_folder(folder: Path) -> None:
    """Raise InputError if saving into `folder` would overwrite a result or a report."""
    for name in (RESULT_FILE, REPORT_FILE):
        if (folder / name).exists():
            raise InputError(f"{folder / name} already exists, and is never overwritten. Choose another folder.")


def update_result(result: AnyResult, folder: Path) -> None:
    """Replace the result that this command saved earlier. A crash leaves one or the other, whole."""
    partial = folder / f".{RESULT_FILE}.partial"
    try:
        partial.write_text(_to_json(result), encoding="utf-8")
        partial.replace(folder / RESULT_FILE)
    except OSError as error:
        raise InputError(f"Cannot save the result in {folder}: {error.strerror}.") from None


def load_result(path: str | os.PathLike[str]) -> AnyResult:
    """Read a saved `result.json`, given the file or its folder."""
    file = Path(path) / RESULT_FILE if Path(path).is_dir() else Path(path)
    try:
        data = json.loads(file.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from None
    except ValueError as error:
        hint = f" Give the {RESULT_FILE} beside it." if file.name == REPORT_FILE else ""
        raise InputError(f"{file} is not valid JSON: {error}.{hint}") from None
    if not isinstance(data, dict) or "format_version" not in data:
        raise InputError(f"{file} is not an audiobench result: it has no format_version.")
    if data["format_version"] != FORMAT_VERSION:  # it is the first, so there is no earlier one to migrate
        raise InputError(
            f"{file} has format version {data['format_version']!r}, and this audiobench reads {FORMAT_VERSION}. "
            "Upgrade audiobench."
        )
    try:
        return parse(_KINDS.get(str(data.get("kind")), Result), data)
    except InputError as error:
        raise InputError(f"{file} is damaged, or from a later audiobench: {error}") from None


def _to_json(result: _Saved) -> str:
    text = json.dumps(asdict(result), indent=1, allow_nan=False)
    # One line per list of numbers. A string cannot match, since JSON escapes its line breaks.
    return re.sub(r"\[\n[-+\d.e,\s]+\]", lambda numbers: "".join(numbers[0].split()), text) + "\n"
