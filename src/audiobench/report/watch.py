"""The report of `watch`."""

from pathlib import Path

from audiobench.analysis.units import ms
from audiobench.report.sections import environment_section
from audiobench.report.text import table
from audiobench.result.saved import WatchResult

UNSEEN = [
    "This is passive watching, which gives no verdict. For one, use audiobench.measure.",
    "A GPU may work through queued steps while the host waits, so the wait can overstate the stall.",
    "Workers that take CPU time from the step, and copies to the device, show as a longer step.",
    "So does waiting for another rank's loader. Compare the reports of all ranks.",
]


def watch_parts(result: WatchResult, folder: Path) -> list[str]:
    from audiobench.report.plots import plot_watched

    watched = result.watched
    parts = [f"# {str(watched).partition(': ')[0].rstrip('.')}.", "\n".join(f"- {limit}" for limit in UNSEEN)]
    if watched.history:
        plot_watched(watched, folder / "report-waiting.png")
        parts.append("![Waiting over time](report-waiting.png)")
    rows = [
        ("Rank", watched.rank),
        ("Steps and epochs", f"{watched.steps:,} and {watched.epochs:,}"),
        ("Wait for a batch", f"{ms(watched.wait_ms)} ms, and at most {ms(watched.longest_wait_ms)} ms"),
        ("The rest of a step", f"{ms(watched.step_ms)} ms"),
        ("First batch of an epoch (not counted above)", f"{ms(watched.epoch_start_ms)} ms"),
    ]
    return [*parts, table(["Item", "Value"], rows), *environment_section(result.environment, None)]
