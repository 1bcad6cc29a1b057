"""`audiobench check`: read one whole epoch, and check coverage and placement. Nothing is timed."""

from collections import Counter
from contextlib import closing

from audiobench.analysis.audit import FAILURES, coverage_findings, placement_findings
from audiobench.cli.arguments import Arguments
from audiobench.cli.progress import Status
from audiobench.cli.ranks import on_every_rank
from audiobench.config.settings import Settings
from audiobench.machine import environment
from audiobench.ranks.coverage import audit_epoch
from audiobench.result import CheckResult, Split


def main(arguments: Arguments) -> int:
    return on_every_rank(arguments, _check)


def _check(arguments: Arguments, settings: Settings, status: Status) -> CheckResult | None:
    from audiobench.cli.trial import open_trial  # only now, so that a mistyped key is answered without torch

    with open_trial(arguments, settings, status, may_sample=False) as trial:
        loader, job = trial.loader, trial.loader._job
        workers = 0 if settings.backend.name == "dali" else job.workers  # DALI's threads share each batch
        coverage = audit_epoch(
            ((batch.ids, batch.seconds) for batch in loader),
            [clip.id for clip in job.catalog.clips],
            workers,
            trial.team,
            lambda share: status.say("Reading one epoch", share),
        )
        status.say("Checking placement", 1.0)
        with closing(loader._start_epoch()) as epoch:
            batch = next(epoch, None)
            placements = trial.team.gather(trial.checked_step(batch))
    if trial.team.rank != 0:
        return None
    placement = [row for rows in placements for row in rows]
    shard_clips = list(Counter(clip.path for clip in job.catalog.clips if clip.member).values())
    split = Split(trial.split_by, settings.loader.uneven, workers, job.batch_size, shard_clips)
    findings = placement_findings(placement) + coverage_findings(coverage, split)
    return CheckResult(
        passed=not any(finding.code in FAILURES for finding in findings),
        findings=findings,
        backend=settings.backend.name,
        corpus=trial.corpus,
        split=split,
        coverage=coverage,
        placement=placement,
        environment=environment(),
    )
