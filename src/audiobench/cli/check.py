"""`audiobench check`: read one whole epoch, and check coverage, placement and parity. Nothing is timed."""

from collections import Counter

from audiobench.analysis.audit import FAILURES, coverage_findings, parity_findings, placement_findings
from audiobench.cli.arguments import Arguments
from audiobench.cli.progress import Status
from audiobench.cli.ranks import on_every_rank
from audiobench.config.settings import Settings
from audiobench.machine import environment
from audiobench.ranks.coverage import audit_epoch
from audiobench.result.checks import Split
from audiobench.result.saved import CheckResult


def main(arguments: Arguments) -> int:
    return on_every_rank(arguments, _check)


def _check(arguments: Arguments, settings: Settings, status: Status) -> CheckResult | None:
    from audiobench.cli.trial import open_trial  # only now, so that a mistyped key is answered without torch

    with open_trial(arguments, settings, status, "never") as trial:
        loader, job = trial.loader, trial.loader._job
        workers = 0 if settings.backend.is_dali else job.workers  # DALI's threads share each batch
        coverage = audit_epoch(
            ((batch.ids, batch.seconds) for batch in loader),
            [clip.id for clip in job.catalog.clips],
            workers,
            trial.team,
            lambda share: status.say("Reading one epoch", share),
        )
        status.say("Checking placement", 1.0)
        placement = trial.first_step()
        status.say("Checking parity", 1.0)
        parity = trial.parity()
    if trial.team.rank != 0:
        return None
    shard_clips = list(Counter(clip.path for clip in job.catalog.clips if clip.member).values())
    split = Split(trial.split_by, settings.loader.uneven, workers, job.batching.size, shard_clips, job.batching.seconds)
    findings = placement_findings(placement) + parity_findings(parity) + coverage_findings(coverage, split)
    return CheckResult(
        passed=not any(finding.code in FAILURES for finding in findings),
        findings=findings,
        backend=settings.backend.name,
        corpus=trial.corpus,
        split=split,
        coverage=coverage,
        parity=parity,
        placement=placement,
        environment=environment(),
    )
