"""A cause of lost time, as data, and the one place where it is put into words."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from audiobench.findings.units import ms
from audiobench.result.answer import Finding

# The part of the time that a cause accounts for. The first four are the keys of `Summary.stall_ms`.
Lost = Literal[
    "waiting", "device", "contention", "unexplained", "restarts", "ranks", "padding", "other loaders", "step"
]

BEYOND_WORKERS = ("device", "contention")  # no number of workers wins these back
CURED_BY_WORKERS = ("too_few_workers", "waiting_for_io", "near_balance")


@dataclass(frozen=True)
class Cause:
    """Why some of training's time is lost, and what would win it back."""

    code: str
    evidence: str
    cure: str = ""
    overrides: list[str] = field(default_factory=list)  # that try the cure
    needs_idle_cores: bool = False  # other programs would give the same evidence
    lost: Lost = "waiting"
    cost_ms: float = 0.0  # for each step; 0 where only the limit is named, and not what it costs

    @property
    def message(self) -> str:
        """Its evidence and its cure."""
        return f"{self.evidence} {self.cure}".rstrip()


def ranked_findings(causes: Sequence[Cause], end_to_end_ms: float) -> list[Finding]:
    """Word the causes of one measurement, with the costliest first."""
    workers_help = any(cause.code in CURED_BY_WORKERS for cause in causes)
    findings = []
    for cause in sorted(causes, key=lambda cause: -cause.cost_ms):
        sentences = [cause.evidence, cause.cure]
        overrides = cause.overrides
        if cause.lost == "waiting":
            sentences.insert(0, f"Each step waits {ms(cause.cost_ms)} ms for its batch.")
        elif cause.lost in BEYOND_WORKERS and workers_help:  # their predicted gain allows for this
            sentences.insert(1, "That part would remain with more workers.")
            overrides = [word for word in overrides if not word.startswith("loader.workers")]
        elif cause.lost in BEYOND_WORKERS:
            sentences.insert(1, "More workers will not help.")
        findings.append(
            Finding(cause.code, " ".join(filter(None, sentences)), overrides, cause.cost_ms / end_to_end_ms)
        )
    return findings
