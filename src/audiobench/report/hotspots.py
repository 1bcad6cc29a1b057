"""The costliest lines of a loader."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from audiobench.findings.units import ms, percent
from audiobench.report.document import Part, Plot, Table
from audiobench.report.escaping import printable
from audiobench.report.plots import plot_hotspots
from audiobench.result.hotspots import Hotspot

IN_TERMINAL, IN_REPORT = 5, 12
LEAST_SHARE = 0.02  # of all the time, for a line in the terminal
MOSTLY = 0.5


def hotspots_table(hotspots: Sequence[Hotspot]) -> list[Part]:
    """For the top of a report, and the terminal."""
    rows = _costliest(hotspots)
    return [Table(["ms a batch", "Function", "Line", "Kind", "Note"], rows, "with header")] if rows else []


def hotspot_lines(hotspots: Sequence[Hotspot]) -> list[str]:
    rows = ["  " + "  ".join(filter(None, row)) for row in _costliest(hotspots)]
    return ["The loader's costliest lines, in ms a batch:", *map(printable, rows)] if rows else []


def _costliest(hotspots: Sequence[Hotspot]) -> list[tuple[str, ...]]:
    least_ms = LEAST_SHARE * sum(one.ms_per_batch for one in hotspots)
    return [
        (ms(one.ms_per_batch), one.function, _place(one), _kind(one), _remark(one))
        for one in hotspots[:IN_TERMINAL]
        if one.ms_per_batch >= least_ms
    ]


def hotspots_section(hotspots: Sequence[Hotspot]) -> list[Part]:
    if not hotspots:
        return []
    shown, total_ms, groups = (
        hotspots[:IN_REPORT],
        sum(one.ms_per_batch for one in hotspots),
        defaultdict[str, float](float),
    )
    for one in hotspots:
        for call in one.calls:
            groups[call.category] += call.ms_per_batch
    lines = [
        (
            f"{one.function} ({_place(one)})",
            one.source,
            *map(ms, (one.ms_per_batch * (1 - one.waiting_share), one.ms_per_batch * one.waiting_share, one.queued_ms)),
            ", ".join(f"{call.function} {ms(call.ms_per_batch)}" for call in one.calls if call.function),
        )
        for one in shown
    ]
    names = [f"{one.function} ({_place(one)})" for one in shown]
    return [
        Plot("The loader's costliest lines", "report-hotspots.png", partial(plot_hotspots, names, shown)),
        Table(["Where", "Line", "CPU", "Waiting", "Queued for a core", "In libraries"], lines),
        Table(
            ["Kind of work", "ms a batch", "Share"],
            [
                (name, ms(cost), percent(cost / total_ms))
                for name, cost in sorted(groups.items(), key=lambda one: -one[1])
            ],
        ),
        "Times are ms that one worker spends on a batch, from sampled stacks. Kinds of work are told from the names "
        "of functions. Threads that the loader starts, and those of native code, are not sampled.",
    ]


def _place(hotspot: Hotspot) -> str:
    lines = "-".join(map(str, hotspot.loop)) if hotspot.loop else hotspot.line
    return (
        f"{Path(hotspot.file).name}:{lines}"
        if hotspot.is_own
        else Path(hotspot.file).parts[-1 if Path(hotspot.file).is_absolute() else 0]
    )


def _kind(hotspot: Hotspot) -> str:
    how = "waiting" if hotspot.waiting_share > MOSTLY else "CPU"
    what = hotspot.category if hotspot.category != "other" else "Python" * (hotspot.python_share > MOSTLY)
    return f"{how}, {what}" if what else how


def _remark(hotspot: Hotspot) -> str:
    call = next((one.function for one in hotspot.calls if one.ms_per_batch > MOSTLY * hotspot.ms_per_batch), "")
    without = "" if hotspot.stall_without is None else f"without it, waits {percent(hotspot.stall_without)} (predicted)"
    return "; ".join(filter(None, [call, without]))
