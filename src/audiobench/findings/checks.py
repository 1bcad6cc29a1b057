"""Placement, coverage and parity to findings."""

import math
from collections.abc import Sequence

from audiobench.findings.units import count
from audiobench.result.answer import BadClip, Finding
from audiobench.result.checks import Contents, Coverage, Parity, Placement, Split

NAMED_CLIPS = 3
FAILURES = frozenset({"misplaced", "clips_missing", "clips_repeated", "unequal_steps", "parity", "bad_clips"})


def placement_findings(placement: Sequence[Placement]) -> list[Finding]:
    codes = {"fault": "misplaced", "warning": "placement_warning"}
    return [Finding(codes[row.status], str(row)) for row in placement if row.status in codes]


def bad_clip_findings(bad: list[BadClip], *, allowed: bool) -> list[Finding]:
    if not bad:
        return []
    named = "; ".join(f"{clip.location} ({clip.cause})" for clip in bad[:NAMED_CLIPS])
    rest = f"; and {len(bad) - NAMED_CLIPS:,} more, which the report lists" if len(bad) > NAMED_CLIPS else ""
    if allowed:
        return [Finding("skipped_clips", f"Skipped {count(len(bad), 'bad clip')}: {named}{rest}.")]
    return [Finding("bad_clips", f"{count(len(bad), 'clip')} cannot be read: {named}{rest}.", ["data.on_error=skip"])]


def contents_findings(contents: Contents) -> list[Finding]:
    message = (
        f"The manifest says that {count(contents.overstated, 'clip')} last beyond the end of their audio. They are "
        "read to that end, but buckets, batch_seconds and max_seconds go by the manifest. Is it in seconds?"
    )
    return [Finding("overstated_durations", message)] if contents.overstated else []


def parity_findings(parity: Parity) -> list[Finding]:
    return [] if parity.passed else [Finding("parity", parity.detail)]


def coverage_findings(coverage: Coverage, split: Split) -> list[Finding]:
    findings = []
    ranks = len(coverage.ranks)
    steps = [rank.batches for rank in coverage.ranks]
    # Evening out takes at most one clip a rank when batches have one size, and one rank always gets every clip once.
    for number, ids, policy, code, verb in (
        (coverage.missing, coverage.missing_ids, "drop", "clips_missing", "left out"),
        (coverage.repeated, coverage.repeated_ids, "pad", "clips_repeated", "repeated"),
    ):
        if number and split.uneven == policy and (number < ranks or (split.batch_seconds and ranks > 1)):
            message = f"loader.uneven={policy} {verb} {count(number, 'clip')}, so that all ranks take equal steps."
            findings.append(Finding("evened_out", message))
        elif number:
            findings.append(Finding(code, f"An epoch {verb} {count(number, 'clip')}, such as {', '.join(ids)}."))
    if len(set(steps)) > 1:
        message = f"Ranks take from {min(steps)} to {max(steps)} steps an epoch. DDP would hang unless it uses join()."
        findings.append(
            Finding("exact_steps" if split.uneven == "exact" else "unequal_steps", message, ["loader.uneven=pad"])
        )
    if idle := sum(rank.idle_workers for rank in coverage.ranks):
        message = f"{count(idle, 'worker')} had nothing to do: a rank's epoch has fewer batches than it has workers."
        findings.append(Finding("idle_workers", message, [f"loader.workers={max(1, min(steps))}"]))
    if coverage.shared_ids:
        message = (
            f"{count(coverage.shared_ids, 'clip')} of the corpus share an id with another. Is some data in it twice?"
        )
        findings.append(Finding("shared_ids", message))
    return findings + _plain_split(split, ranks)


def plain_split_steps(shard_clips: list[int], ranks: int, workers: int, batch_size: int) -> list[int]:
    """Give each rank's steps under webdataset's split_by_node and split_by_worker, which deal out whole shards."""
    return [
        sum(math.ceil(sum(shard_clips[rank::ranks][worker::workers]) / batch_size) for worker in range(workers))
        for rank in range(ranks)
    ]


def _plain_split(split: Split, ranks: int) -> list[Finding]:
    sizes = split.shard_clips
    workers = max(1, split.workers)
    if not sizes or split.batch_seconds:
        return []
    troubles = []
    steps = plain_split_steps(sizes, ranks, workers, split.batch_size)
    if len(set(steps)) > 1:
        troubles.append(f"hang DDP, with {min(steps)} to {max(steps)} steps a rank")
    if left_over := len(sizes) % ranks:
        troubles.append(f"drop {count(left_over, 'shard')} if it gave each rank equally many")
    if idle := sum(max(0, workers - len(sizes[rank::ranks])) for rank in range(ranks)):
        troubles.append(f"leave {count(idle, 'worker')} idle")
    if not troubles:
        return []
    readers = ranks * workers
    suitable = math.ceil(len(sizes) / readers) * readers
    return [
        Finding(
            "plain_shard_split",
            f"A loader that deals these {count(len(sizes), 'shard')} out whole, as most do, would "
            f"{'; or '.join(troubles)}. audiobench's loaders do not. For {count(ranks, 'rank')} with "
            f"{count(workers, 'worker')} each, {suitable} shards of equally many clips would suit, or any multiple of "
            f"{readers}.",
        )
    ]
