"""`audiobench check`: read one whole epoch, and check coverage, placement and parity. Nothing is timed."""

from collections import Counter

from audiobench.analysis.audit import (
    FAILURES,
    bad_clip_findings,
    contents_findings,
    coverage_findings,
    parity_findings,
    placement_findings,
)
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


def _check(settings: Settings, status: Status) -> CheckResult | None:
    from audiobench.cli.trial import open_trial  # only now, so that a mistyped key is answered without torch

    # It skips bad clips whatever data.on_error is, so as to list them all.
    with open_trial(settings.changed({"data.on_error": "skip"}), status, "never") as trial:
        loader, job = trial.loader, trial.loader._job
        workers = 0 if settings.backend.is_dali else job.workers  # DALI's threads share each batch
        coverage = audit_epoch(
            ((batch.ids, batch.seconds) for batch in loader),
            len(job.catalog.clips),
            lambda: (
                Counter(clip.id for clip in job.catalog.clips)
                - Counter(clip.id for clip in trial.with_skipped().bad[len(trial.corpus.bad) :])
            ),
            workers,
            trial.team,
            lambda share: status.say("Reading one epoch", share),
        )
        status.say("Checking placement", 1.0)
        placement = trial.first_step()
        status.say("Checking parity", 1.0)
        parity, corpus = trial.parity(), trial.with_skipped()
    if trial.team.rank != 0:
        return None
    shard_clips = list(map(len, job.catalog.clips.by_tar())) if job.catalog.shards else []
    split = Split(trial.split_by, settings.loader.uneven, workers, job.batching.size, shard_clips, job.batching.seconds)
    findings = placement_findings(placement) + parity_findings(parity) + coverage_findings(coverage, split)
    findings += bad_clip_findings(corpus.bad, allowed=settings.data.on_error == "skip")
    findings += contents_findings(job.catalog.contents) if job.catalog.contents else []
    return CheckResult(
        passed=not any(finding.code in FAILURES for finding in findings),
        findings=findings,
        backend=settings.backend.name,
        corpus=corpus,
        contents=job.catalog.contents,
        split=split,
        coverage=coverage,
        parity=parity,
        placement=placement,
        environment=environment(),
    )
