"""The costliest lines of a loader."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from audiobench.findings.units import ms, percent
from audiobench.findings.whereabouts import MOSTLY, audio_words, library_part, name_of, place_of
from audiobench.report.document import Part, Plot, Table
from audiobench.report.escaping import printable
from audiobench.report.plots import plot_hotspots
from audiobench.result.answer import Summary
from audiobench.result.hotspots import Hotspot

IN_TERMINAL = 5
IN_REPORT = 12
LEAST_SHARE = 0.02  # of all the time, for a line in the terminal
LEAST_CHANGE = 0.02  # of the stall, for a prediction to be worth a note


def hotspots_table(hotspots: Sequence[Hotspot], summary: Summary | None = None) -> list[Part]:
    """Make the table for the top of a report, and the terminal."""
    rows = _costliest(hotspots, summary)
    return [Table(["ms a batch", "Function", "Line", "Kind", "Note"], rows, "with header")] if rows else []


def hotspot_lines(hotspots: Sequence[Hotspot], summary: Summary) -> list[str]:
    rows = ["  " + "  ".join(filter(None, row)) for row in _costliest(hotspots, summary)]
    return ["The loader's costliest lines, in ms a batch:", *map(printable, rows)] if rows else []


def _costliest(hotspots: Sequence[Hotspot], summary: Summary | None) -> list[tuple[str, ...]]:
    least_ms = LEAST_SHARE * sum(hotspot.ms_per_batch for hotspot in hotspots)
    return [
        (ms(hotspot.ms_per_batch), hotspot.function, place_of(hotspot), _kind(hotspot), _remark(hotspot, summary))
        for hotspot in hotspots[:IN_TERMINAL]
        if hotspot.ms_per_batch >= least_ms
    ]


def hotspots_section(hotspots: Sequence[Hotspot]) -> list[Part]:
    if not hotspots:
        return []
    shown = hotspots[:IN_REPORT]
    total_ms = sum(hotspot.ms_per_batch for hotspot in hotspots)
    groups: dict[str, float] = defaultdict(float)
    for hotspot in hotspots:
        for call in hotspot.calls:
            groups[call.category] += call.ms_per_batch
    lines = [
        (
            name_of(hotspot),
            hotspot.source,
            ms(hotspot.ms_per_batch * (1 - hotspot.waiting_share)),
            ms(hotspot.ms_per_batch * hotspot.waiting_share),
            ms(hotspot.queued_ms),
            ", ".join(f"{call.function} {ms(call.ms_per_batch)}" for call in hotspot.calls if call.function),
        )
        for hotspot in shown
    ]
    names = [name_of(hotspot) for hotspot in shown]
    return [
        Plot("The loader's costliest lines", "report-hotspots.png", partial(plot_hotspots, names, shown)),
        Table(["Where", "Line", "CPU", "Waiting", "Queued for a core", "In libraries"], lines),
        Table(
            ["Kind of work", "ms a batch", "Share"],
            [
                (name, ms(cost), percent(cost / total_ms))
                for name, cost in sorted(groups.items(), key=lambda group: -group[1])
            ],
        ),
        "Times are ms that one worker spends on a batch, from sampled stacks. Kinds of work are told from the names "
        "of functions. A wait for the loader's own threads goes to their lines. Those of native code are not sampled.",
    ]


def _kind(hotspot: Hotspot) -> str:
    how = "waiting" if hotspot.waiting_share > MOSTLY else "CPU"
    if hotspot.category != "other":
        return f"{how}, {hotspot.category}"
    return f"{how}, Python" if hotspot.python_share > MOSTLY else how


def _remark(hotspot: Hotspot, summary: Summary | None) -> str:
    used_seconds = None
    without = ""
    if summary and summary.audio_seconds_per_second:
        used_seconds = summary.audio_seconds_per_second * summary.end_to_end_ms / 1e3 / summary.world_size
    if summary and hotspot.stall_without is not None and summary.headline[0] - hotspot.stall_without >= LEAST_CHANGE:
        without = f"without it, waits {percent(hotspot.stall_without)} (predicted)"
    return "; ".join(filter(None, [library_part(hotspot), audio_words(hotspot.audio, used_seconds), without]))
