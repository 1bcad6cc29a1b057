"""The stall that would remain without a hotspot."""

from collections.abc import Sequence
from dataclasses import replace

from audiobench.analysis.analysis import Analysis
from audiobench.analysis.load import SATURATED
from audiobench.result.hotspots import Hotspot

PREDICTED = 3


def with_predictions(hotspots: Sequence[Hotspot], analysis: Analysis) -> list[Hotspot]:
    """The costliest few get a `stall_without`, if training waits for its loader."""
    if not analysis.has_loader_alone:
        return list(hotspots)
    if analysis.verdict == "compute_bound" or (analysis.crowding and not _mostly_waits(hotspots)):
        return list(hotspots)
    return [
        replace(hotspot, stall_without=_stall_without(hotspot, hotspots, analysis)) if place < PREDICTED else hotspot
        for place, hotspot in enumerate(hotspots)
    ]


def _mostly_waits(hotspots: Sequence[Hotspot]) -> bool:
    """Other programs do not slow such a loader."""
    waiting_ms = sum(hotspot.ms_per_batch * hotspot.waiting_share for hotspot in hotspots)
    return 2 * waiting_ms > sum(hotspot.ms_per_batch for hotspot in hotspots)


def _stall_without(gone: Hotspot, hotspots: Sequence[Hotspot], analysis: Analysis) -> float:
    """Predict the stall by shares, since the samples come from a moment at which the cores had another speed."""
    model = analysis.model
    stall = analysis.stall
    setup = analysis.setup
    total_ms = sum(hotspot.ms_per_batch for hotspot in hotspots)
    total_cpu_ms = sum(hotspot.ms_per_batch * (1 - hotspot.waiting_share) for hotspot in hotspots)
    if setup:  # only the user's own stages were sampled
        others_ms = max(0.0, sum(setup.stage_ms.values()) - total_ms)
        total_ms = total_ms + others_ms
        total_cpu_ms = total_cpu_ms + others_ms
    kept = 1 - gone.ms_per_batch / total_ms
    kept_cpu = 1 - gone.ms_per_batch * (1 - gone.waiting_share) / max(1e-9, total_cpu_ms)
    if model.limit == "cpu" and model.load.busy_cores < SATURATED * model.load.cores:
        kept_cpu = kept  # other programs hold the cores, which slows all of a worker's time and not its CPU time alone
    lighter = replace(
        model,
        worker_ms=model.worker_ms * kept,
        cpu_ms=model.cpu_ms * kept_cpu,
        floor_ms=model.floor_ms * (1.0 if model.limit == "hand_over" else kept),
    )
    saved_ms = model.end_to_end_ms(model.load.workers) - lighter.end_to_end_ms(model.load.workers)
    return max(0.0, 1 - analysis.epoch.step_ms / max(stall.step_ms, analysis.epoch.end_to_end_ms - saved_ms))
