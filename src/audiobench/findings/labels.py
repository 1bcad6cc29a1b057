"""What a reader must know before trusting the verdict for their own training."""

from collections.abc import Sequence
from typing import Any

from audiobench.findings.units import count, size
from audiobench.result.answer import LeftOut, Reading, Setup
from audiobench.result.timings import Timings

LAYOUT_NAMES = {"local": "loose files", "tarred": "shards", "parquet": "Parquet files", "arrow": "Arrow files"}
NAMED_LISTS = 3
FEW_BATCHES = 8  # if batches differ by a fifth, the mean of fewer may well be off by 15%
_CACHE_STATES = {
    "warm": "The page cache was warm, so storage speed is untested.",
    "cold": "The page cache was cold: clips were evicted before they were read. A storage server's own cache was not.",
    "cold, unconfirmed": "Eviction could not be confirmed, so reads may have come from memory, as they do on tmpfs.",
    "remote": "Every read went to the server, whose own cache is unknown.",
}
_SLEEPING_STEP = "The step is emulated by a sleep, so unlike a real one it never competes with loading for the CPU."
_ONE_GPU = "Measured on one GPU. With more, ranks share the host's cores and storage."
# What these speak of can only hide a stall, so they cannot change the answer where one was found.
ONLY_FLATTERING = (_SLEEPING_STEP, _ONE_GPU, _CACHE_STATES["warm"], _CACHE_STATES["cold"])


def labels(timings: Timings, setup: Setup | None, environment: dict[str, Any]) -> list[str]:
    ranks = timings.ranks
    gpus = {rank.gpu for rank in ranks}
    if ranks[0].device == "cpu":
        where = f"Measured with {count(len(ranks), 'rank')} on the CPU, not on a GPU."
    elif len(ranks) == 1:
        where = _ONE_GPU
    elif all(gpus) and len(gpus) < len(ranks):
        where = (
            f"Measured with {len(ranks)} ranks that share {count(len(gpus), 'GPU')}, so each step waits for the "
            "others'. With a GPU each, steps are shorter and the stall is larger."
        )
    else:
        where = f"Measured on {len(ranks)} GPUs, on {count(len({rank.host for rank in ranks}), 'host')}."
    if setup and setup.split_by == "byte ranges":
        shards, parts = ("row groups", "parts") if setup.corpus.has_row_groups else ("shards", "byte ranges")
        where += f" Whole {shards} would not divide evenly, so ranks read {parts} of them."
    said = [where, *environment.get("warnings", [])]
    return said + (_setup_labels(setup, environment["memory_bytes"]) if setup else [])


def what_was_seen(timings: Timings, *, is_own_loader: bool = False) -> str:
    """Describe the part of an epoch that the verdict rests on."""
    rank = timings.ranks[0]
    if (epoch := rank.epoch) is None:
        return "This is the steady state of the batches that were timed, without epoch restarts."
    restarts = ""
    if not (epoch.counts_restarts or is_own_loader):  # behind a script's own thread, they are among the waits
        restarts = " Epoch restarts are left out, since this corpus stands for a large one."
    if epoch.seen == epoch.batches:
        return f"The run saw a whole epoch, of {count(epoch.batches, 'batch')}.{restarts}"
    seen = f"{epoch.seen:,} of {count(epoch.batches, 'batch')}" if epoch.batches else count(epoch.seen, "batch")
    if epoch.trained and epoch.trained < epoch.seen:
        seen += f" ({epoch.trained:,} in training, and the rest from the loader alone)"
    if epoch.drawn != "start":
        where = "the epoch" if epoch.drawn == "across" or epoch.trained else "the corpus"
        return f"The run saw {seen}, from across {where}, and would miss a pause in the others.{restarts}"
    seen = f"the first {seen}{'' if epoch.batches else ' of a stream'}, in {timings.elapsed_seconds:.0f} s"
    return f"The run saw {seen}, and would miss a later pause or change of pace."


def rough_loader_label(timings: Timings) -> list[str]:
    """The stall has an interval, and the loader's own time has none."""
    timed = sum(len(block.loader.timed_ms) for block in timings.ranks[0].blocks)
    if timed == 0 or timed >= FEW_BATCHES:
        return []
    return [
        f"The loader alone was timed on only {count(timed, 'batch')}, so its time is rough, as is what is predicted "
        "from it. A larger measure.seconds times more."
    ]


def reading_labels(reading: Reading) -> list[str]:
    """Say which lists were used, what was chosen in them, and what was passed over."""
    more = f" and {len(reading.lists) - NAMED_LISTS:,} more" if len(reading.lists) > NAMED_LISTS else ""
    used = [f"The clips are those of {', '.join(reading.lists[:NAMED_LISTS])}{more}."] if reading.lists else []
    return [*used, *reading.notes, *([left_out_label(reading.left_out)] if reading.left_out else [])]


def ruled_out_label(stages: Sequence[str]) -> str:
    return f"Stored features rule out augmenting the waveform, so {' and '.join(stages)} did not run."


def left_out_label(left_out: list[LeftOut]) -> str:
    said = []
    for kind in left_out:
        example = f"such as {kind.example}" if kind.count > 1 else kind.example
        said.append(f"{count(kind.count, kind.what)}, {example} ({kind.why})")
    return f"Left out: {'; '.join(said)}."


def _setup_labels(setup: Setup, memory_bytes: int) -> list[str]:
    corpus = setup.corpus
    said = []
    if setup.emulated == "sleep":
        said.append(_SLEEPING_STEP)
    elif setup.emulated == "busy":
        said.append("The step is emulated.")
    elif "." not in setup.model:  # the user's own goes by its _target_
        said.append(f"The step is audiobench's {setup.model}. For yours: model=emulated model.step_ms=<its time>.")
    said += setup.notes + reading_labels(corpus.reading)
    if setup.ruled_out:
        said.append(ruled_out_label(setup.ruled_out))
    if setup.left_to_gpu:
        said.append(
            f"There is no GPU here, so the work that the recipe gives one is left out: {', '.join(setup.left_to_gpu)}."
        )
    if corpus.out_of_range:
        said.append(f"loader.min_seconds and max_seconds left out {count(corpus.out_of_range, 'clip')}.")
    if corpus.path is None:
        said.append("The corpus is the built-in, synthetic one. For yours: data.path=<folder, manifest or shards>.")
    if corpus.converted_from_clips:
        layout = LAYOUT_NAMES[corpus.layout]
        said.append(
            f"This is a converted sample: {corpus.clips:,} of {count(corpus.converted_from_clips, 'clip')}, as "
            f"{layout} on the cache folder's storage."
        )
    if corpus.cut_from_segments:
        said.append(
            "Your clips have offsets or durations, and the sample's are whole files, which can be quicker to read. "
            "To time them as they are: data=auto."
        )
    if corpus.unread_shards:
        groups = f"about {count(corpus.unread_shards, 'row group')}"
        unread = groups if corpus.has_row_groups else f"{corpus.unread_shards:,}"
        said.append(f"To start at once, it looked into only some shards, and left {unread} unread.")
    repeats = f"Clips were repeated ({setup.clips_read:,} reads of {count(setup.distinct_clips_read, 'clip')}). "
    said.append((repeats if setup.clips_read > setup.distinct_clips_read else "") + _CACHE_STATES[setup.cache])
    if corpus.source_bytes > memory_bytes and setup.cache == "warm":
        said.append(
            f"The corpus ({size(corpus.source_bytes)}) is larger than memory, so training reads it from storage. "
            "This warm sample flatters it: use data.cache=cold."
        )
    return said
