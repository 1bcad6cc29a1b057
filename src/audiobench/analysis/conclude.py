"""Raw timings to a Result."""

from collections.abc import Sequence
from typing import Any

from audiobench.analysis.audit import bad_clip_findings, placement_findings
from audiobench.analysis.findings import find_causes
from audiobench.analysis.predict import needs
from audiobench.analysis.stall import estimate_stall
from audiobench.analysis.steady import loader_alone_ms
from audiobench.analysis.straggler import find_straggler
from audiobench.analysis.throughput import paced_by, padding_share, storage_figures, time_shares, training_rate
from audiobench.result.answer import Setup, Summary
from audiobench.result.checks import Placement
from audiobench.result.saved import Result
from audiobench.result.timings import Timings


def conclude(
    timings: Timings, environment: dict[str, Any], setup: Setup | None = None, placement: Sequence[Placement] = ()
) -> Result:
    stall = estimate_stall(timings)
    padding = padding_share(timings)
    summary = Summary(
        verdict=stall.verdict,
        loader_ms=max(loader_alone_ms(timings)),
        step_ms=stall.step_ms,
        end_to_end_ms=stall.end_to_end_ms,
        stall_share=stall.share,
        stall_interval=stall.interval,
        stall_ms=stall.parts_ms,
        preprocess_ms=sum(setup.stage_ms.values()) if setup else None,
        stage_ms=setup.stage_ms if setup else {},
        audio_seconds_per_second=training_rate(timings, paced_by(timings, setup)),
        padding_share=padding,
        world_size=len(timings.ranks),
        slowest_rank=find_straggler(timings).rank,
        storage=storage_figures(setup, stall, len(timings.ranks)) if setup else {},
        time_shares=time_shares(timings, stall, padding),
        needs=needs(timings, setup),
    )
    findings = find_causes(summary, timings, setup) + placement_findings(list(placement))
    findings += bad_clip_findings(setup.corpus.bad, allowed=True) if setup else []
    return Result(
        summary=summary,
        findings=findings,
        setup=setup,
        placement=list(placement),
        environment=environment,
        timings=timings,
    )
