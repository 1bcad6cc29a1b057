"""`audiobench run`: one setup, one verdict."""

from dataclasses import replace
from typing import Any

from audiobench.cli.arguments import Arguments
from audiobench.cli.progress import Status
from audiobench.cli.ranks import on_every_rank
from audiobench.config.settings import Settings
from audiobench.result.checks import Placement
from audiobench.result.saved import Result


def main(arguments: Arguments) -> int:
    return on_every_rank(arguments, _run)


def _run(settings: Settings, status: Status) -> Result | None:
    # Imported only now, so that a mistyped key is answered without waiting for torch.
    from audiobench.analysis.conclude import conclude
    from audiobench.cli.trial import open_trial
    from audiobench.ranks.placement import raise_on_fault
    from audiobench.timing.measure import measure

    with open_trial(settings, status, "if needed") as trial:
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
        clips_read, corpus = trial.clips_read(), trial.with_skipped()
    if trial.team.rank != 0:
        return None
    status.say("Timing the stages", 1.0)
    setup = replace(trial.describe(clips_read), corpus=corpus)
    return conclude(measured.timings, measured.environment, setup, [row for rows in placements for row in rows])
