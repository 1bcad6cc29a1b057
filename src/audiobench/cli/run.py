"""`audiobench run`: one setup, one verdict."""

from typing import Any

from audiobench.cli.arguments import Arguments
from audiobench.cli.progress import Status
from audiobench.cli.ranks import on_every_rank
from audiobench.config.settings import Settings
from audiobench.result import Placement, Result, Setup


def main(arguments: Arguments) -> int:
    return on_every_rank(arguments, _run)


def _run(arguments: Arguments, settings: Settings, status: Status) -> Result | None:
    # Imported only now, so that a mistyped key is answered without waiting for torch.
    from audiobench.analysis.conclude import conclude
    from audiobench.cli.trial import open_trial
    from audiobench.ranks.placement import raise_on_fault
    from audiobench.timing.measure import measure

    with open_trial(arguments, settings, status, may_sample=True) as trial:
        placement: list[Placement] = []

        def step(batch: Any) -> None:
            if placement:
                trial.trainer.step(batch)
                return
            placement.extend(trial.checked_step(batch))
            raise_on_fault(placement)

        status.say("Warming up")
        measured = measure(
            trial.loader,
            step,
            device=trial.device,
            seconds=settings.measure.seconds,
            progress=lambda share: status.say("Measuring", share),
        )
        placements = trial.team.gather(placement)
        reads = trial.team.gather((trial.loader._clips_fed, trial.loader._distinct_clips_fed))
    if trial.team.rank != 0:
        return None
    status.say("Timing the stages", 1.0)
    job, backend = trial.loader._job, trial.loader._backend
    setup = Setup(
        backend=settings.backend.name,
        reader=backend.reader,
        features_on=backend.features_on,
        pipeline=settings.pipeline.name,
        workers=job.workers,
        batch_size=job.batch_size,
        corpus=trial.corpus,
        split_by=trial.split_by,
        clips_read=sum(clips for clips, _ in reads),
        distinct_clips_read=min(trial.corpus.clips, sum(distinct for _, distinct in reads)),
        model=trial.trainer.name,
        emulated=trial.trainer.emulated,
        stage_ms=trial.loader._stage_ms(),
    )
    return conclude(measured.timings, measured.environment, setup, [row for rows in placements for row in rows])
