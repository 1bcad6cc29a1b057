"""Raw timings to a Result."""

from collections.abc import Sequence
from typing import Any

from audiobench.analysis.audit import placement_findings
from audiobench.analysis.findings import find_causes
from audiobench.analysis.stall import estimate_stall
from audiobench.analysis.steady import counted_steps, loader_alone_ms
from audiobench.analysis.straggler import find_straggler
from audiobench.result import Placement, Result, Setup, Summary, Timings


def conclude(
    timings: Timings, environment: dict[str, Any], setup: Setup | None = None, placement: Sequence[Placement] = ()
) -> Result:
    stall = estimate_stall(timings)
    ranks = counted_steps(timings)
    steps = sum(len(block.indices) for block in ranks[0])
    audio_seconds = sum(sum(block.audio_seconds) for rank in ranks for block in rank)
    padded_seconds = sum(sum(block.padded_seconds) for rank in ranks for block in rank)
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
        audio_seconds_per_second=audio_seconds / steps / stall.end_to_end_ms * 1e3 if audio_seconds else None,
        padding_share=1 - audio_seconds / padded_seconds if audio_seconds else None,
        world_size=len(timings.ranks),
        slowest_rank=find_straggler(timings).rank,
    )
    findings = find_causes(summary, timings, setup) + placement_findings(list(placement))
    return Result(
        summary=summary,
        findings=findings,
        setup=setup,
        placement=list(placement),
        environment=environment,
        timings=timings,
    )
