"""Limits that the user set, so that a job in CI can fail."""

from audiobench.analysis.slowdown import outcome_of
from audiobench.analysis.stall import STALL_LIMIT
from audiobench.result.answer import Finding, Summary
from audiobench.result.changes import Outcome

_MORE = "A larger measure.seconds narrows it."


def stall_outcome(summary: Summary | None, max_stall: float) -> Outcome:
    """As for the verdict, what is unexplained does not count against the loader, and a doubt does not clear it."""
    if summary is None:
        return "too_noisy"
    _, low, high = summary.headline
    outcome = outcome_of((low - summary.stall_ms["unexplained"] / summary.end_to_end_ms, high), max_stall)
    is_doubted = summary.verdict == "inconclusive" and high < STALL_LIMIT
    return "too_noisy" if is_doubted else outcome


def stall_findings(summary: Summary | None, max_stall: float | None) -> list[Finding]:
    if max_stall is None:
        return []
    key = f"require.max_stall={max_stall:g}"
    outcome = stall_outcome(summary, max_stall)
    said = {
        "met": f"Passed: training surely waits no more than {key} allows.",
        "exceeded": f"Failed: training surely waits more than {key} allows.",
        "too_noisy": f"Too noisy to tell whether training waits more than {key} allows. {_MORE}",
    }[outcome]
    return [Finding(f"stall_{outcome}", said if summary else f"There is no verdict, so {key} cannot be tested.")]


def slowdown_findings(outcome: Outcome | None, max_slowdown: float | None) -> list[Finding]:
    if outcome is None:
        return []
    key = f"diff.max_slowdown={max_slowdown:g}"
    said = {
        "met": f"Passed: the loader is surely no slower than {key} allows.",
        "exceeded": f"Failed: the loader is surely slower than {key} allows.",
        "too_noisy": (
            f"Too noisy to tell whether the loader is slower than {key} allows: the interval holds that limit."
        ),
    }
    return [Finding(f"slowdown_{outcome}", said[outcome])]
