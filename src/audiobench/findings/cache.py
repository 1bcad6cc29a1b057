"""Whether a script's loader was timed on files that lay in the page cache, and what that leaves unknown."""

from collections.abc import Sequence

from audiobench.analysis.analysis import Analysis
from audiobench.findings.units import percent, size
from audiobench.result.hotspots import Hotspot
from audiobench.result.script import ScriptFacts

LEAST_BATCH_BYTES = 2**15  # a loader that reads no file still reads its pipes
WARM_SHARE = 0.5
WAITING_SHARE = 0.2  # of a loader's time. With more, its bytes may well have come over a network


def cached_share(analysis: Analysis, facts: ScriptFacts) -> float | None:
    """Give the share of the loader's bytes for which no disk was read; None if it reads next to nothing."""
    vitals = [rank.vitals for rank in analysis.timings.ranks if rank.vitals]
    read_bytes = sum(own.batch_bytes for own in vitals)
    has_workers = any(trace.process == "worker" for own in vitals for trace in own.memory)
    is_loaders = has_workers or facts.opens_files  # the training process reads other things too
    if not is_loaders or read_bytes <= LEAST_BATCH_BYTES * len(vitals):
        return None
    return max(0.0, 1 - sum(own.batch_disk_bytes for own in vitals) / read_bytes)


def cache_sentence(analysis: Analysis, facts: ScriptFacts) -> str:
    """Say it beside a verdict that a cold cache could overturn."""
    share = cached_share(analysis, facts)
    if share is None or share < WARM_SHARE:
        return ""
    return (
        f"Of what the loader read, {percent(share)} needed no local disk, as when it is in the page cache: "
        "on files that are cold, it may be slower."
    )


def outgrown_cache(analysis: Analysis, facts: ScriptFacts, hotspots: Sequence[Hotspot], memory_bytes: int) -> str:
    """Say why a warm run does not stand for training, if the epoch is too large to stay in memory."""
    rank = analysis.timings.ranks[0]
    if (cached_share(analysis, facts) or 0.0) < WARM_SHARE or not (rank.vitals and rank.epoch and rank.epoch.batches):
        return ""
    epoch_bytes = rank.vitals.batch_bytes * rank.epoch.batches * len(analysis.ranks)
    waiting_ms = sum(hotspot.ms_per_batch * hotspot.waiting_share for hotspot in hotspots)
    is_warm = waiting_ms < WAITING_SHARE * sum(hotspot.ms_per_batch for hotspot in hotspots)
    if not is_warm or facts.repeats_files or epoch_bytes < memory_bytes:
        return ""
    return (
        f"The files that this run read were in the page cache, as after an earlier run with the same seed. An epoch "
        f"reads about {size(epoch_bytes)}, which does not fit there, so training reads from storage. "
        "Profile it with another seed."
    )
