"""The top of a report: the same words in the terminal and in markdown."""

from statistics import fmean

from audiobench.analysis.stall import STALL_LIMIT
from audiobench.analysis.units import count, ms, percent, times
from audiobench.report.sections import describe_storage
from audiobench.result.answer import Summary
from audiobench.result.saved import Result

NAMED_STAGES = 4


def describe_stall(summary: Summary) -> str:
    low, high = summary.stall_interval
    return f"{percent(summary.stall_share)} of the time ({percent(low)[:-1]}-{percent(high)})"


def verdict_lines(result: Result) -> tuple[str, str]:
    summary = result.summary
    low, high = summary.stall_interval
    amount = describe_stall(summary)
    starves = f"This loader starves any step under {ms(summary.starves_under_ms)} ms."
    copy_ms = fmean(ms for block in result.timings.ranks[0].blocks for ms in block.together.copy_ms)
    if copy_ms > 0.1 * summary.loader_ms:
        starves = f"{starves[:-1]}, and adds {ms(copy_ms)} ms of work on the device to any step."
    if not any(rank.read_ahead.capacity for rank in result.timings.ranks):
        starves = f"This loader does not work ahead, so it adds {ms(summary.loader_ms)} ms to any step."
    if summary.verdict == "data_bound":
        gain = (summary.end_to_end_ms - summary.stall_ms["unexplained"]) / summary.step_ms
        return (
            f"Data loading is the bottleneck: training waits {amount}.",
            f"A perfect loader would train {times(gain)} faster. {starves}",
        )
    if summary.verdict == "compute_bound":
        return (
            f"Data loading is not the bottleneck: training waits {amount}.",
            f"A perfect loader would train at most {times(1 / (1 - max(0.0, high)))} faster. {starves}",
        )
    why = f"That range holds the {percent(STALL_LIMIT)} mark, so it cannot be called."
    return (
        f"Inconclusive: training loses {amount}.",
        f"{why if low <= STALL_LIMIT <= high else 'See why below.'} {starves}",
    )


def experiment_rows(result: Result) -> list[tuple[str, str, str]]:
    """Name, time and detail of each of the three experiments."""
    summary, setup = result.summary, result.setup
    work = model = throughput = ""
    if setup and summary.preprocess_ms is not None:
        workers = count(setup.workers, "thread" if setup.has_threads else "worker")
        who = f"{workers}; on one," if setup.workers else "no workers;"
        work = f"{who} a batch takes {ms(summary.preprocess_ms)} ms: {_largest_stages(summary.stage_ms)}"
        model = setup.model
    if summary.audio_seconds_per_second is not None and summary.padding_share is not None:
        throughput = f"{ms(summary.audio_seconds_per_second)} audio-s/s, {percent(summary.padding_share)} padding"
    if setup and setup.cache != "warm":
        throughput += f", {describe_storage(summary)}"
    return [
        ("loader alone", f"{ms(summary.loader_ms)} ms/batch", work),
        ("model alone", f"{ms(summary.step_ms)} ms/step", model),
        ("together", f"{ms(summary.end_to_end_ms)} ms/step", throughput),
    ]


def _largest_stages(stage_ms: dict[str, float]) -> str:
    ordered = sorted(stage_ms.items(), key=lambda stage: -stage[1])
    named, rest_ms = ordered[:NAMED_STAGES], sum(cost for _, cost in ordered[NAMED_STAGES:])
    return ", ".join(f"{name} {ms(cost)}" for name, cost in [*named, ("other", rest_ms)] if cost >= 0.05)
