"""The words for what was predicted, and not measured."""

from collections.abc import Sequence

from audiobench.findings.units import amount, count, ms, percent, percent_range
from audiobench.report.document import Document, Labels, Part, Table
from audiobench.result.answer import Summary
from audiobench.result.plans import Option, Prediction

LIMITS = {
    "model": "the model",
    "workers": "the number of workers",
    "latency": "workers that wait",
    "cpu": "the CPU",
    "nested_threads": "nested thread pools",
    "gil": "the GIL",
    "hand_over": "the hand-over",
    "storage": "saturated storage",
    "shards": "too few shards",
    "reader": "DALI's one reading thread",
}
_SHORT_LIMITS = {"cpu": "cores", "gil": "GIL", "hand_over": "hand-over", "storage": "bandwidth", "reader": "one reader"}
NOTABLE_ADDED_SHARE = 0.03
LEAST_SHOWN = 0.01  # hours, terabytes or money: less decides nothing
REACH = "Where this reaches past what was measured"


def with_what_if(measured: Document, prediction: Prediction | None, options: Sequence[Option]) -> Document:
    """The prediction takes the title, and what was measured follows it."""
    if prediction is None:
        return measured
    best = f" {prediction.name} does best, and" if isinstance(prediction, Option) else ""
    title = (
        f"Predicted: with a {ms(prediction.step_ms)} ms step, {count(prediction.ranks, 'rank')} and "
        f"{count(round(prediction.cores, 1), 'core')} a host,{best} training waits {describe_waiting(prediction)}."
    )
    rate = prediction.audio_seconds_per_second
    lead = (
        f"Predicted, not measured: with {count(prediction.workers, 'worker')} a rank, a step takes "
        f"{ms(prediction.end_to_end_ms)} ms{f' ({ms(rate)} audio-s/s)' if rate else ''}. The limit is "
        f"{describe_limit(prediction)}. {describe_epoch(prediction)}"
    )
    summary: list[Part] = [options_table(options)] if options else []
    reach: list[Part] = [Labels(prediction.beyond_measured, REACH)] if prediction.beyond_measured else []
    return Document(title, lead.strip(), summary, {REACH: reach}, measured=measured)


def describe_waiting(prediction: Prediction) -> str:
    return f"{percent(prediction.stall_share)} of the time{_interval(prediction)}"


def describe_limit(prediction: Prediction) -> str:
    if prediction.limit == "model" and prediction.stall_share >= NOTABLE_ADDED_SHARE:
        return "what loading adds to the step: the hand-over, the copy and contention"
    return LIMITS[prediction.limit]


def describe_epoch(prediction: Prediction) -> str:
    if prediction.epoch_hours is None or prediction.gpu_hours_lost is None or prediction.epoch_hours < LEAST_SHOWN:
        return ""
    money = "" if prediction.money_lost is None else f", which cost {amount(prediction.money_lost)} at your price"
    return (
        f"An epoch takes {amount(prediction.epoch_hours)} hours, and loses "
        f"{amount(prediction.gpu_hours_lost)} GPU-hours{money}."
    )


def options_table(options: Sequence[Option], chosen: Option | None = None) -> Table:
    """A column is left out if no option has a figure worth reading in it. Beside one that is, a tiny figure is 0."""

    def figures(name: str) -> list[str]:
        values = [getattr(option, name) for option in options]
        if all((value or 0.0) < LEAST_SHOWN for value in values):
            return []
        return ["" if value is None else amount(round(value, 3)) for value in values]

    has_cores = len({option.cores for option in options}) > 1
    columns = {
        "Option": [f"{option.name} (recommended)" if option == chosen else option.name for option in options],
        "Cores": [f"{option.cores:g}" if has_cores else "" for option in options],
        "Workers": [str(option.workers) for option in options],
        "GPUs wait": [percent(option.stall_share) + _interval(option) for option in options],
        "Limit": [_SHORT_LIMITS.get(option.limit, option.limit) for option in options],
        "ms a step": [ms(option.end_to_end_ms) for option in options],
        "Timed here": [ms(option.timed_ms) if option.timed_ms else "" for option in options],
        "Hours an epoch": figures("epoch_hours"),
        "GPU-hours lost": figures("gpu_hours_lost"),
        "Money lost": figures("money_lost"),
        "TB": figures("terabytes"),
        "Core-hours to convert": figures("convert_core_hours"),
    }
    kept = {name: cells for name, cells in columns.items() if any(cells)}
    return Table(list(kept), list(zip(*kept.values(), strict=True)), "with header")


def _interval(prediction: Prediction) -> str:
    if prediction.stall_interval is None:
        return ""
    low, high = prediction.stall_interval
    return f" ({percent_range(low, high)})"


def needs_line(summary: Summary) -> str:
    needs = summary.needs
    if not needs or summary.other_programs_cores:
        return ""
    storage = f" and {ms(needs['megabytes_per_second'])} MB/s" if "megabytes_per_second" in needs else ""
    workers = count(needs["workers"], "worker") if "workers" in needs else "another loader (more workers will not do)"
    return (
        f"To feed this step, each GPU is predicted to need {workers}, the CPU time of {ms(needs['cores'])} cores (the "
        f"training process's included){storage}. The break-even step is {ms(summary.starves_under_ms)} ms."
    )
