"""The report of `run` and of `measure`."""

from collections.abc import Sequence
from functools import partial
from statistics import fmean

from audiobench.analysis.account import step_parts_ms
from audiobench.analysis.analysis import Analysis
from audiobench.analysis.stall import STALL_LIMIT
from audiobench.findings.labels import ONLY_FLATTERING, labels, rough_loader_label, what_was_seen
from audiobench.findings.units import count, ms, percent, percent_range, times
from audiobench.report import shared
from audiobench.report.document import Document, Findings, Labels, Part, Plot, Table
from audiobench.report.hotspots import hotspots_section, hotspots_table
from audiobench.report.plots import plot_ranks, plot_stages, plot_waiting
from audiobench.report.prediction import needs_line
from audiobench.result.answer import Summary
from audiobench.result.records import RunRecord

NAMED_STAGES = 4
LEAST_NAMED_SHARE = 0.02  # of all stages' time
NOTABLE_PREPARING_SHARE = 0.03  # of a step
NOTABLE_HOST_SHARE = 0.1  # of a step
NOTABLE_COPY_SHARE = 0.1  # of the loader's time
NOTABLE_RESTART_SHARE = 0.01  # of an epoch's time
_CAUSES = {
    "waiting": "Waiting for a batch",
    "device": "Copying and preprocessing on the device",
    "contention": "Contention for the host",
    "unexplained": "Unexplained",
}
BETWEEN_RESTARTS = (
    "The plots and tables of this section are of the time between epoch restarts. The verdict adds those."
)
_COLOURS = {"data_bound": "red", "compute_bound": "green", "inconclusive": "yellow"}


def run_document(result: RunRecord, more_labels: Sequence[str] = ()) -> Document:
    analysis = Analysis(result.timings, result.setup)
    setup = result.setup
    caveats = [*labels(result.timings, setup, result.environment), *rough_loader_label(result.timings), *more_labels]
    is_bound = result.summary.verdict == "data_bound"
    harmless = [caveat for caveat in caveats if is_bound and caveat.endswith(ONLY_FLATTERING)]
    summary: list[Part] = [
        Findings(result.findings),
        Table(["Experiment", "Time", "Detail"], _experiment_rows(result, analysis), "rows"),
        needs_line(result.summary),
        *hotspots_table(result.hotspots, result.summary),
        Labels([caveat for caveat in caveats if caveat not in harmless]),
    ]
    sections: dict[str, Sequence[Part]] = {
        "Where the time goes": _time(result, analysis),
        "Hotspots": hotspots_section(result.hotspots),
        "Storage": _storage(result),
        "By rank": _ranks(analysis),
        "Bad clips": shared.bad_clips_section(setup.corpus.bad if setup else []),
        "Placement": shared.placement_section(result.placement),
        "What was measured": [*_measurement(analysis), " ".join(harmless)],
        **shared.closing_sections(result),
    }
    return Document(*verdict_lines(result), summary, sections, _COLOURS[result.summary.verdict])


def describe_stall(summary: Summary) -> str:
    share, low, high = summary.headline
    return f"{percent(share)} of the time ({percent_range(low, high)})"


def verdict_lines(result: RunRecord) -> tuple[str, str]:
    """Give the verdict, and the sentences that go under it."""
    summary = result.summary
    share, low, high = summary.headline
    amount = describe_stall(summary)
    seen = what_was_seen(result.timings, is_own_loader=result.setup is None)
    if summary.verdict == "data_bound":
        title = f"Data loading is the bottleneck: training waits {amount}."
        gain = 1 / max(1e-9, 1 - share) - summary.stall_ms["unexplained"] / summary.step_ms
        meaning = f"A perfect loader would train {times(gain)} faster."
        if 2 * summary.preparing_ms > share * summary.end_to_end_ms:
            meaning = (
                f"Most of that is the loop's own work on batches. With them ready, it would be {times(gain)} faster."
            )
    elif summary.verdict == "compute_bound":
        title = f"Data loading is not the bottleneck: training waits {amount}."
        meaning = f"A perfect loader would train at most {times(1 / (1 - max(0.0, high)))} faster."
    else:
        title = f"Inconclusive: training loses {amount}."
        meaning = "See why below."
        if low <= STALL_LIMIT <= high:
            meaning = f"That range holds the {percent(STALL_LIMIT)} mark, so it cannot be called."
    if not _has_loader_alone(result):
        seen = f"The loader was not timed alone, so no cause is given. {seen}"
    elif not summary.other_programs_cores:
        seen = f"{_starving_line(result)} {seen}"
    if not summary.other_programs_cores:
        return title, f"{meaning} {seen}"
    if summary.verdict == "inconclusive":
        title = "Inconclusive: other programs were using this job's cores."
    return title, f"On idle cores, training would wait {percent_range(low, high)} of the time. {seen}"


def _has_loader_alone(result: RunRecord) -> bool:
    return any(block.loader.timed_ms for block in result.timings.ranks[0].blocks)


def _starving_line(result: RunRecord) -> str:
    summary = result.summary
    ranks = result.timings.ranks
    if not any(rank.read_ahead.capacity for rank in ranks):
        return f"This loader does not work ahead, so it adds {ms(summary.loader_ms)} ms to any step."
    starves = f"Any step under {ms(summary.starves_under_ms)} ms would wait for this loader"
    copy_ms = fmean(ms for block in ranks[0].blocks for ms in block.together.copy_ms)
    if copy_ms > NOTABLE_COPY_SHARE * summary.loader_ms:
        return f"{starves}, which also adds {ms(copy_ms)} ms of work in the training process to any step."
    return f"{starves}."


def _experiment_rows(result: RunRecord, analysis: Analysis) -> list[tuple[str, str, str]]:
    """Name, time and detail of each of the three experiments."""
    summary = result.summary
    setup = result.setup
    work = throughput = ""
    if setup and summary.preprocess_ms is not None:
        workers = shared.describe_workers(setup) if setup.workers else "no workers"
        source = "remote" if setup.cache == "remote" else f"{setup.cache} cache"
        work = f"{workers}, {source}; its work is {_largest_stages(shared.stage_costs(setup))}"
    model = setup.model if setup else ""
    if step_parts_ms(analysis.counted).get("host", 0.0) > NOTABLE_HOST_SHARE * summary.step_ms:
        model = "with the host's other work in the step"
    if summary.audio_seconds_per_second is not None and summary.padding_share is not None:
        throughput = f"{ms(summary.audio_seconds_per_second)} audio-s/s, {percent(summary.padding_share)} padding"
    elif summary.padding_share is not None:
        throughput = f"{percent(summary.padding_share)} padding"
    if setup and setup.cache != "warm" and summary.storage:
        throughput += f", {shared.describe_storage(summary)}"
    rows = [
        ("loader alone", f"{ms(summary.loader_ms)} ms/batch", work),
        ("model alone", f"{ms(summary.step_ms - summary.preparing_ms)} ms/step", model),
        ("together", f"{ms(summary.end_to_end_ms)} ms/step", throughput),
    ]
    if summary.preparing_ms >= NOTABLE_PREPARING_SHARE * summary.end_to_end_ms:
        rows.insert(1, ("preparing", f"{ms(summary.preparing_ms)} ms/step", "in the training thread"))
    if not _has_loader_alone(result):
        del rows[0]
    if _has_costly_restarts(summary):
        rows.append(("with restarts", f"{ms(_whole_ms(summary))} ms/step", "over a whole epoch"))
    return rows


def _has_costly_restarts(summary: Summary) -> bool:
    return 1 - summary.step_ms / _whole_ms(summary) - summary.stall_share >= NOTABLE_RESTART_SHARE


def _whole_ms(summary: Summary) -> float:
    """Give a step's time with its share of restarts."""
    return max(1e-9, summary.step_ms - summary.preparing_ms) / max(1e-9, 1 - summary.headline[0])


def _largest_stages(stage_ms: dict[str, float]) -> str:
    """Give shares, since the stages' ms come from a separate pass and need not sum to the loader's time."""
    total_ms = max(1e-9, sum(stage_ms.values()))
    largest = sorted(stage_ms, key=stage_ms.__getitem__, reverse=True)[:NAMED_STAGES]
    shares = {name: stage_ms[name] / total_ms for name in largest}
    shares["other"] = 1 - sum(shares.values())
    return ", ".join(f"{name} {percent(share)}" for name, share in shares.items() if share >= LEAST_NAMED_SHARE)


def _time(result: RunRecord, analysis: Analysis) -> list[Part]:
    summary = result.summary
    setup = result.setup
    costs = shared.stage_costs(result.setup)
    parts: list[Part] = [
        Plot("Preprocessing by stage against the step", "report-stages.png", partial(plot_stages, summary, costs))
    ]
    if total_ms := sum(costs.values()):
        rows = [(name, ms(cost), percent(cost / total_ms)) for name, cost in costs.items()]
        parts.append(Table(["Stage", "ms per batch, one worker", "Share"], rows))
        note = setup.traits.stage_note if setup else ""
        how = (
            "Stages are timed one after another, apart, on a sample of clips. Their sum is not the "
            "loader's time, since its workers and reading threads overlap, and it also hands each batch over."
        )
        parts.append(f"{how} {note}".rstrip())
    stalls = [
        (label, ms(summary.stall_ms[cause]), percent(summary.stall_ms[cause] / summary.end_to_end_ms))
        for cause, label in _CAUSES.items()
    ]
    return [
        *parts,
        Plot("Waiting over time", "report-waiting.png", partial(plot_waiting, analysis)),
        Table(["Stall", "ms per step", "Share of the time"], stalls),
        *([BETWEEN_RESTARTS] if _has_costly_restarts(summary) else []),
        *shared.time_shares_section({"This run": summary}),
    ]


def _storage(result: RunRecord) -> list[Part]:
    setup = result.setup
    figures = result.summary.storage
    if not (setup and figures):
        return []
    slowest = [(clip.id, ms(clip.ms), f"{clip.seconds:.1f}") for clip in setup.slowest_clips]
    return [
        f"Training read {shared.describe_storage(result.summary)} ({setup.cache}). Of each step's wait for its batch, "
        f"about {ms(figures['storage_stall_ms'])} ms is storage and {ms(figures['preprocessing_stall_ms'])} ms the "
        "rest.",
        Table(["Slowest clips, of a sample and the largest", "ms to read and decode", "Seconds"], slowest),
    ]


def _ranks(analysis: Analysis) -> list[Part]:
    if len(analysis.ranks) == 1:
        return []
    rows = [
        (
            record.rank,
            record.host,
            record.device,
            *map(ms, (figures.loader_ms, figures.step_ms, figures.end_to_end_ms, figures.loading_ms)),
            ms(figures.padded_seconds) if figures.padded_seconds else "",
        )
        for figures, record in zip(analysis.ranks, analysis.timings.ranks, strict=True)
    ]
    header = ["Rank", "Host", "Device", "Loader alone", "Model alone", "Together", "Of that, loading", "Padded seconds"]
    return [
        Table(header, rows),
        "Times are ms per batch. Ranks meet at every step, so a rank's wait for another shows inside its step.",
        Plot("Each rank's step", "report-ranks.png", partial(plot_ranks, analysis.ranks)),
    ]


def _measurement(analysis: Analysis) -> list[Part]:
    timings = analysis.timings
    setup = analysis.setup
    blocks = analysis.steps[0]
    ahead = timings.ranks[0].read_ahead
    rows = []
    if setup:
        corpus = setup.corpus
        rows += [
            ("Data", corpus.path or "built-in, synthetic"),
            ("Timed on", shared.describe_corpus(corpus)),
            ("Backend", f"{setup.backend}, reading with {setup.reader}, features on {setup.features_on}"),
            ("Pipeline", f"{setup.pipeline}, {shared.describe_batches(setup)}"),
        ]
    steps = sum(len(block.indices) for block in blocks)
    restarts_ms = [restart for rank in timings.ranks for restart in rank.restart_ms]
    rows += [
        ("Sample", f"{steps:,} end-to-end steps in {len(blocks)} windows, over {timings.elapsed_seconds:.0f} s"),
        ("Loader's queue", f"{count(ahead.capacity, 'batch')} ({ahead.source})"),
        ("First batch (not stall)", f"{ms(max(rank.first_batch_ms for rank in timings.ranks))} ms"),
        ("Epoch restart", f"{ms(fmean(restarts_ms))} ms" if restarts_ms else "not timed"),
    ]
    if first_step_ms := max(rank.first_step_ms for rank in timings.ranks):
        rows.append(("First step (not stall)", f"{ms(first_step_ms)} ms"))
    if analysis.device_step:
        rows.append(("The step's device", "is not the clock's, so its time is that of steps in a row with no loading"))
    elif not analysis.is_replayed:
        how = "with the loader idle" if analysis.contention.is_measured else "bounded by the scheduler's figures"
        rows.append(
            ("Contention", f"{percent_range(analysis.contention.low, analysis.contention.high)} of a step, {how}")
        )
    if analysis.crowding:
        rows.append(("Other programs", f"kept {analysis.crowding.other_cores:.1f} cores busy"))
    if loop := analysis.unbroken_share:
        rows.append(
            (
                "Stall in unbroken training",
                f"{percent(loop[0])}, against {percent(analysis.block_stall.share)} in windows",
            )
        )
    if scanned := sum(len(stretch.wait_ms) for stretch in timings.ranks[0].scan):
        rows.append(("Rest of the epoch, from the loader alone", count(scanned, "batch")))
    meaning = (
        "The stall is 1 - model alone / together, over a whole epoch, with its 95% interval in brackets. "
        "Loading is the bottleneck when the whole interval lies above 10%."
    )
    return [Table(["Item", "Value"], rows), meaning]
