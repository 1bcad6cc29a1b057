"""What else differs between two results: their stages and hotspots, and what they ran on."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import Any

from audiobench.result.changes import Area, Change, Difference
from audiobench.result.hotspots import Hotspot
from audiobench.result.records import RunRecord
from audiobench.result.rows import Ratio

NAMED_SHARE = 0.2  # of the loader's change, for which a stage must account
OWN_RATIO = 1.5  # a stage stands out if it changed this much more than the loader did
SOLE_SHARE = 0.8  # or if it accounts for so much of that change by itself
LEAST_SHARE = 0.03  # of all stages' time
MOST_DRIFT = 1.6  # between two moments of one machine
NOT_SETTINGS = ("output_dir", "require", "recipe_reading")
_CORPUS_FACTS = ("path", "layout", "source", "clips", "shards", "size_bytes", "formats", "out_of_range")
_MACHINE_FACTS = ("cpu", "cores", "memory_bytes", "gpu", "system")
ABSENT = "(none)"

Costs = defaultdict[str, float]  # ms for each batch


def changes_between(before: RunRecord, after: RunRecord, loader: Ratio) -> list[Change]:
    """List what accounts for the `loader`'s change from one result to another."""
    if bool(before.setup) != bool(after.setup):
        return []
    workers = {result.timings.ranks[0].read_ahead.burst for result in (before, after)}
    return accounting_changes(_costs(before), _costs(after), loader, has_same_workers=len(workers) == 1)


def accounting_changes(old: Costs, new: Costs, loader: Ratio, *, has_same_workers: bool) -> list[Change]:
    """List the stages or hotspots that account for the `loader`'s change, and any that came or went; the largest first.

    They were timed at another moment than the loader. So the later ones are scaled until their sum has changed as the
    loader has; or, if its workers changed, not at all.
    """
    if not (sum(old.values()) and sum(new.values())):
        return []
    total_ms = sum(old.values())
    scale = total_ms * loader.value / sum(new.values())
    follows_loader = has_same_workers and 1 / MOST_DRIFT < scale < MOST_DRIFT
    if not follows_loader:
        scale = 1.0
    added_ms = {name: scale * new[name] - old[name] for name in (*old, *new)}

    def is_named(name: str) -> bool:
        if abs(added_ms[name]) < LEAST_SHARE * total_ms:
            return False
        if not follows_loader:
            return not old[name] / MOST_DRIFT < new[name] < old[name] * MOST_DRIFT
        has_share = loader.differs and added_ms[name] / (total_ms * (loader.value - 1)) >= NAMED_SHARE
        # If all grew alike, the cause is none of them.
        stands_out = abs(added_ms[name]) > abs(loader.value - 1) * min(OWN_RATIO * old[name], SOLE_SHARE * total_ms)
        # No part can shrink by more than all of itself, so that test would miss the cause of a large gain.
        shrank_most = loader.value < 1 and OWN_RATIO * scale * new[name] < loader.value * old[name]
        return (has_share and (stands_out or shrank_most)) or not (old[name] and new[name])

    named = sorted(filter(is_named, added_ms), key=lambda name: -abs(added_ms[name]))
    return [
        Change(name, old[name], new[name], scale * new[name] / old[name] if old[name] else None, None) for name in named
    ]


def differences(before: RunRecord, after: RunRecord) -> list[Difference]:
    """A key that only one of them has is no change, since versions differ in their keys; but a stage is."""
    old = dict(_facts(before))
    new = dict(_facts(after))
    names = [name for name in old | new if (name in old and name in new) or name[1].startswith("pipeline.")]
    values = {name: (old.get(name, ABSENT), new.get(name, ABSENT)) for name in names}
    return [Difference(*name, _text(a), _text(b)) for name, (a, b) in values.items() if a != b]


def costs_by_function(hotspots: Sequence[Hotspot]) -> Costs:
    """Sum hotspots by their function, since any edit moves its lines."""
    costs = Costs(float)
    for hotspot in hotspots:
        costs[f"{hotspot.function} ({PurePath(hotspot.file).name})"] += hotspot.ms_per_batch
    return costs


def _costs(result: RunRecord) -> Costs:
    return Costs(float, result.summary.stage_ms) or costs_by_function(result.hotspots)


def _facts(result: RunRecord) -> Iterator[tuple[tuple[Area, str], Any]]:
    config = result.config or {}
    host = result.environment
    rank = result.timings.ranks[0]
    yield from ((("config", key), value) for key, value in _flat(config) if key.partition(".")[0] not in NOT_SETTINGS)
    yield ("config", "workers"), result.setup.workers if result.setup else rank.read_ahead.burst
    yield ("config", "ranks in all"), len(result.timings.ranks)
    yield ("data", "loader"), "audiobench's" if result.setup else "your own"
    if result.setup:
        yield from ((("data", name), getattr(result.setup.corpus, name)) for name in _CORPUS_FACTS)
        yield ("data", "page cache"), result.setup.cache
    else:
        yield ("config", "command"), result.command
        yield ("data", "batches in an epoch"), rank.epoch and rank.epoch.batches
    versions = {"python": host.get("python"), **host.get("packages", {})}
    yield from ((("versions", name), version) for name, version in versions.items())
    yield from ((("machine", name), host.get(name)) for name in _MACHINE_FACTS)
    yield ("machine", "device"), rank.device


def _flat(config: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, dict) and value:
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _text(value: object) -> str:
    return "null" if value is None else str(value)
