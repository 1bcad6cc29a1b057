"""`audiobench diff`: two saved results of one loader."""

from typing import Annotated

from pydantic import Field

from audiobench.analysis.analysis import Analysis
from audiobench.analysis.differences import changes_between, differences
from audiobench.analysis.slowdown import find_slowdown, outcome_of
from audiobench.findings.requirements import slowdown_findings
from audiobench.report.results import DiffResult, open_run
from audiobench.result.changes import Change
from audiobench.schema import SHARE, Section

MOST_SLOWDOWN = 5  # a share: whoever types 10 means 10%
REFERENCE_NEEDS = ("cpu", "python", "numpy")  # on which the reference workload's own time depends
BATCHING_KEYS = ("loader.batch", "loader.bucket", "loader.m", "loader.quadratic", "pipeline.")


class DiffSettings(Section):
    max_slowdown: Annotated[float, Field(ge=0, lt=MOST_SLOWDOWN), SHARE] | None = Field(
        None, description="a share: diff, and compare on commands, exit 1 if the loader is surely slower than that"
    )


def diff(before_path: str, after_path: str, settings: DiffSettings) -> DiffResult:
    before = open_run(before_path, "diff")
    after = open_run(after_path, "diff")
    unlike = differences(before, after)
    slowdown = find_slowdown(
        Analysis(before.timings, before.setup),
        Analysis(after.timings, after.setup),
        is_like_host=not any(difference.name in REFERENCE_NEEDS for difference in unlike),
        is_same_data=not any(
            difference.area == "data" or difference.name.startswith(BATCHING_KEYS) for difference in unlike
        ),
    )
    ratio = slowdown.ratio
    most = settings.max_slowdown
    loader = Change("loader_ms", before.summary.loader_ms, after.summary.loader_ms, ratio.value, ratio.interval)
    outcome = None if most is None else outcome_of(ratio.interval, 1 + most)
    return DiffResult(
        findings=slowdown_findings(outcome, most),
        environment=after.environment,
        paths=(before_path, after_path),
        changes=[loader, *changes_between(before, after, ratio)],
        differences=unlike,
        basis=slowdown.basis,
        machine_ratio=slowdown.machine_ratio,
        summaries=(before.summary, after.summary),
        max_slowdown=most,
        outcome=outcome,
    )
