"""Sections and phrases that several kinds of report share."""

from audiobench.findings.units import count, ms, percent, size
from audiobench.report.document import Code, Part, Table
from audiobench.report.recipe import recipe_section
from audiobench.result.answer import BadClip, CorpusFacts, Setup, Summary
from audiobench.result.checks import Parity, Placement
from audiobench.result.records import Record

LISTED_CLIPS = 200


def describe_corpus(corpus: CorpusFacts) -> str:
    shard = "row group" if corpus.has_row_groups else "shard"
    layout = count(corpus.shards, shard) if corpus.shards else "loose files"
    source = "" if corpus.source in ("", "folder") else f" ({corpus.source})"
    return f"{count(corpus.clips, 'clip')}, {'/'.join(corpus.formats)}, {size(corpus.size_bytes)}, {layout}{source}"


def bad_clips_section(bad: list[BadClip]) -> list[Part]:
    rows = [(clip.id, clip.location, clip.cause) for clip in bad[:LISTED_CLIPS]]
    rest = [f"result.json lists all {len(bad):,}."] if len(bad) > LISTED_CLIPS else []
    return [Table(["Clip", "Where", "Cause"], rows), *rest] if bad else []


def describe_storage(summary: Summary) -> str:
    if not (figures := summary.storage):
        return ""
    return f"{ms(figures['megabytes_per_second'])} MB/s, {ms(figures['opens_per_second'])} opens/s"


def describe_batches(setup: Setup) -> str:
    """Say how much a batch holds."""
    amount = f"up to {setup.batch_seconds:g} s of audio" if setup.batch_seconds else count(setup.batch_size, "clip")
    return f"{amount} a batch, from {setup.buckets} buckets" if setup.buckets > 1 else f"{amount} a batch"


def describe_workers(setup: Setup) -> str:
    """Say how many workers a loader has, and of what kind."""
    return count(setup.workers, "thread" if setup.has_threads else "worker")


def stage_groups(setup: Setup | None) -> dict[tuple[str, ...], float]:
    """Give each stage's ms, with those that could not be told apart taken together."""
    if setup is None:
        return {}
    groups = {name: group for group in setup.traits.merged_stages for name in group}
    names = dict.fromkeys(groups.get(name, (name,)) for name in setup.stage_ms)
    return {group: sum(setup.stage_ms[name] for name in group) for group in names}


def stage_costs(setup: Setup | None) -> dict[str, float]:
    """Give each stage's ms by its name, without the stages that had nothing to do."""
    idle_stages = setup.idle_stages if setup else []
    costs = {}
    for group, cost_ms in stage_groups(setup).items():
        working = [name for name in group if name not in idle_stages]
        if len(working) > 2:
            costs[f"{working[0]} to {working[-1]}"] = cost_ms
        elif working:
            costs[" + ".join(working)] = cost_ms
    return costs


def time_shares_section(summaries: dict[str, Summary]) -> list[Part]:
    kinds = ("useful_audio", "padding", "waiting_for_data", "waiting_for_ranks", "unexplained")
    rows = [
        (name, *(percent(summary.time_shares[kind]) for kind in kinds))
        for name, summary in summaries.items()
        if summary.time_shares
    ]
    header = ["Useful audio", "Padding", "Waiting for data", "Waiting for other ranks", "Unexplained"]
    note = "This split is an estimate. It takes a step's cost to be in proportion to its padded audio."
    return [Table(["The device's time", *header], rows), note] if rows else []


def describe_parity(parity: Parity) -> str:
    if not parity.passed:
        return f"diverges at {parity.stage}"
    mean, most = (max(getattr(error, kind) for error in parity.errors) for kind in ("mean", "max"))
    resampling = f"; resampling error {parity.resample_db:.0f} dB below the signal" if parity.resample_db else ""
    error = f"error: mean {mean:.0e}, largest {most:.0e}{resampling}"
    return f"matches the reference on {count(parity.clips, 'clip')} ({error})"


def placement_section(placement: list[Placement]) -> list[Part]:
    rows = [(row.rank, row.item, row.found, row.expected, row.status, row.note) for row in placement]
    return [Table(["Rank", "What", "Found on", "Expected", "Status", "Note"], rows)] if rows else []


def closing_sections(result: Record, *, tracebacks_in_terminal: bool = True) -> dict[str, list[Part]]:
    facts = result.environment
    rows = [
        ("CPU", f"{facts['cpu']}, {count(facts['cores'], 'usable core')}, {size(facts['memory_bytes'])} of memory"),
        ("GPU", facts["gpu"] or "none used"),
        ("System", f"{facts['system']}, Python {facts['python']}"),
        ("Packages", ", ".join(f"{name} {version}" for name, version in facts["packages"].items())),
        ("Time", facts["time"]),
    ]
    repeating: list[Part] = ["To repeat this run:", Code(result.command, "sh")] if result.command else []
    tracebacks: list[Part] = [Code(text.rstrip(), in_terminal=tracebacks_in_terminal) for text in result.tracebacks]
    return {
        "The recipe": recipe_section(result),
        "Tracebacks": tracebacks,
        "Environment": [Table(["Item", "Value"], rows), *repeating],
    }
