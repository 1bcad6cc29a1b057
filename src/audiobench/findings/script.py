"""What must be said of a profiled script: how it ended, which loader was measured, and advice in its own terms."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from audiobench.analysis.analysis import Analysis
from audiobench.findings.cache import outgrown_cache
from audiobench.findings.cause import Cause
from audiobench.findings.doubts import undecided, unfinished
from audiobench.findings.units import count, ms
from audiobench.result.answer import Finding, Summary
from audiobench.result.hotspots import Hotspot
from audiobench.result.script import FileChanges, LoaderFacts, ScriptFacts

NOTABLE_SHARE = 0.03  # of a step, end to end, that is spent in another loader
ACCUMULATING = 1.5  # batches for each step of the optimizer

OWN_KEYS_PLACE = "before the script's name"

_PICKED_BY = {
    "backward": "since backward passes follow its batches",
    "key": "as profile.loader asks",
    "first": "as the first outside no_grad, since the script has no backward pass",
}


def picked_loader(facts: ScriptFacts) -> LoaderFacts | None:
    return facts.loaders[facts.picked - 1] if facts.picked else None


def with_doubts(
    analysis: Analysis, facts: ScriptFacts, hotspots: Sequence[Hotspot], memory_bytes: int
) -> tuple[Summary, list[Finding]]:
    """Give the summary. A loader is not cleared if some of its cost could not be seen, and a finding then says so."""
    if analysis.verdict != "compute_bound":
        return analysis.summary, []
    if unseen := _unseen_cost(analysis, facts) or outgrown_cache(analysis, facts, hotspots, memory_bytes):
        return replace(analysis.summary, verdict="inconclusive"), [undecided(unseen, [])]
    return analysis.summary, []


def _unseen_cost(analysis: Analysis, facts: ScriptFacts) -> str:
    if facts.is_thread_saturated:
        return (
            "The thread that prefetches batches spent all its time in the loader, so the steps may wait for it in a "
            "way that cannot be seen. For a verdict, give that prefetching loader to audiobench.measure."
        )
    if any(rank.loads_on_device for rank in analysis.timings.ranks):
        return "The loader computes on the GPU, which slows the step unseen. audiobench.measure times that."
    if facts.world_size > len(analysis.ranks) * facts.loads_for_ranks:
        return "This rank hardly waits for its own loader. Its waits for other ranks' look like a longer step."
    return ""


def reads_costlier_loader(analysis: Analysis, facts: ScriptFacts) -> bool:
    """Tell whether most of the waiting is for a loader other than the training loader."""
    return 2 * facts.other_wait_ms > analysis.summary.stall_ms["waiting"]


def other_loaders(facts: ScriptFacts, summary: Summary) -> Iterator[Cause]:
    """Name each other loader that the steps notably wait for."""
    for other in facts.inputs:
        loader = facts.loaders[other.number - 1]
        if other.wait_ms > NOTABLE_SHARE * summary.end_to_end_ms:
            yield Cause(
                "other_loaders",
                f"Each step waits {ms(other.wait_ms)} ms for loader {_listed([loader])}, which it also reads.",
                f"Give it {'workers' if loader.workers == 0 else 'more workers'}, or less work for each batch.",
                lost="other loaders",
                cost_ms=other.wait_ms,
            )


def script_findings(facts: ScriptFacts, *, is_whole: bool) -> Iterator[Finding]:
    """Say how the script ended. If it `is_whole`, the measurement came to its end."""
    loader = picked_loader(facts)
    after = f" after {count(loader.batches, 'batch')}" if loader else ""
    if facts.ending == "failed":
        yield Finding("script_failed", f"The script failed{after}. {facts.cause}".strip())
    elif facts.ending == "saving":
        yield Finding(
            "script_saves", f"{facts.cause} That might not be undone afterwards. Turn it off, or make it rarer."
        )
    elif facts.ending == "stopped":
        yield unfinished(facts.cause)
    elif facts.ending == "interrupted":
        yield unfinished(f"The script was interrupted{after}.")
    elif facts.ending == "finished" and facts.replay and loader and not is_whole:
        yield unfinished(f"The script ended{after}, before its loader was timed alone. Give it more steps or epochs.")
    if not loader:
        overrides = ["profile.loader=1"] if facts.loaders else []
        yield Finding("no_training_loader", _why_no_loader(facts), overrides, where=OWN_KEYS_PLACE)


def failure_finding(sentence: str, output: str) -> Finding:
    """Say that a script failed in its turns, though enough was timed."""
    errors = re.findall(r"^\S*(?:Error|Exception)\b.*", output, re.MULTILINE)
    return Finding(
        "script_failed",
        f"{sentence} {' '.join(errors[-1:])} Turns draw its epochs out or cut them short, which may be the cause. "
        "The report has its output.",
    )


def _why_no_loader(facts: ScriptFacts) -> str:
    if not facts.loaders:
        return (
            "The script iterated no DataLoader, webdataset pipeline or DALI iterator. "
            "For any other loader, call audiobench.measure(loader, step)."
        )
    return f"No loader was seen to be trained on. profile.loader takes a number: {_listed(facts.loaders)}."


def _listed(loaders: list[LoaderFacts]) -> str:
    return "; ".join(f"{loader.number}, the {loader.kind} at {loader.site}" for loader in loaders[:10])


def script_labels(facts: ScriptFacts, summary: Summary | None) -> list[str]:
    if not ((loader := picked_loader(facts)) and facts.picked_by):
        return []
    said = [f"It took loader {_listed([loader])}, {_PICKED_BY[facts.picked_by]}."]
    inputs = {other.number for other in facts.inputs}
    if others := [other for other in facts.loaders if other is not loader and other.number not in inputs]:
        said[0] += f" Not measured: {_listed(others)}. profile.loader chooses another."
    step = "A step is all that the script does between two batches."
    if facts.loads_for_ranks > 1:
        step += f" Rank 0 loads for all {facts.loads_for_ranks} ranks, so a step here is one of its batches."
    elif facts.batches_per_update and facts.batches_per_update >= ACCUMULATING:
        step += f" It accumulates over {facts.batches_per_update:.0f} batches, so a step here is one batch."
    if facts.is_prefetched:
        step = "A thread prefetches its batches, so the waits are those of the training thread, on its queue."
    said.append(step)
    if summary and summary.padding_share is not None and facts.audio_read_from:
        if summary.audio_seconds_per_second is None:
            said.append(f"Padding was read from {facts.audio_read_from}. No sample rate was found, for a throughput.")
        else:
            said.append(f"Throughput and padding were read from {facts.audio_read_from}.")
    return said


def files_label(files: FileChanges) -> list[str]:
    """Say what became of the script's files, if it changed any."""
    fates = (
        (files.restored, "put back"),
        (files.moved, "that it wrote moved to files/ in the report's folder"),
        (files.left, "left in place"),
    )
    said = [f"{count(len(paths), 'file')} {fate}" for paths, fate in fates if paths]
    return [f"The script's files: {'; '.join(said)}. The report lists them."] if said else []
