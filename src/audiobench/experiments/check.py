"""`audiobench check`: read one whole epoch, and check coverage, placement and parity. Nothing is timed."""

from collections import Counter
from functools import partial

from audiobench.checks.coverage import audit_epoch
from audiobench.config.settings import Settings
from audiobench.experiments.rig import Progress, open_rig
from audiobench.findings import checks
from audiobench.host.environment import environment
from audiobench.report.results import CheckResult
from audiobench.result.checks import Split


def check(settings: Settings, progress: Progress) -> CheckResult | None:
    """Give the result on rank 0, and None on the other ranks.

    It skips bad clips whatever data.on_error is, to list them.
    """
    with open_rig(settings.changed({"data.on_error": "skip"}), progress, "never", saves=True) as rig:
        loader = rig.loader
        job = rig.loader.job
        split_by = rig.split_by
        workers = 0 if loader.backend.traits.native_threads else job.workers  # such threads share each batch

        def expected_ids() -> Counter[str]:
            met_bad = rig.with_skipped().bad[len(rig.corpus.bad) :]
            return Counter(clip.id for clip in job.catalog.clips) - Counter(clip.id for clip in met_bad)

        epoch = ((batch.ids, batch.seconds) for batch in loader)
        reading = partial(rig.progress, "Reading one epoch")
        coverage = audit_epoch(epoch, len(job.catalog.clips), expected_ids, workers, rig.group, reading)
        rig.progress("Checking placement", 1.0)
        placement = rig.first_step()
        rig.progress("Checking parity", 1.0)
        parity = rig.parity()
        corpus = rig.with_skipped()
    if rig.group.rank != 0:
        return None
    shard_clips = list(map(len, job.catalog.clips.by_shard())) if job.catalog.layout == "tarred" else []
    split = Split(split_by, settings.loader.uneven, workers, job.batching.size, shard_clips, job.batching.seconds)
    findings = checks.placement_findings(placement) + checks.parity_findings(parity)
    findings += checks.coverage_findings(coverage, split)
    findings += checks.bad_clip_findings(corpus.bad, allowed=settings.data.on_error == "skip")
    findings += checks.contents_findings(job.catalog.contents) if job.catalog.contents else []
    return CheckResult(
        passed=not any(finding.code in checks.FAILURES for finding in findings),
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
