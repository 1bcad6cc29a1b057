"""The report's figures, as PNG files."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from importlib import import_module
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np

from audiobench.analysis.analysis import Analysis, pooled
from audiobench.analysis.plan import Plan
from audiobench.analysis.stall import STALL_LIMIT
from audiobench.analysis.straggler import RankFigures
from audiobench.findings.units import ms, percent
from audiobench.report.escaping import printable
from audiobench.result.account import MemoryTrace, TimeCategory
from audiobench.result.answer import Summary
from audiobench.result.hotspots import Hotspot
from audiobench.result.records import TuneRecord
from audiobench.result.rows import Row
from audiobench.result.watched import Watched

# These are safe for colour-blind readers.
LOADER = "#0072B2"
MODEL = "#009E73"
TOGETHER = "#555555"
WAITING = "#D55E00"
_STAGE_COLOURS = ("#999999", "#E69F00", "#8C564B", "#CC79A7", "#F0E442", "#56B4E9", "#7B5EA7", "#B5CF6B", "#D55E00",
                  "#17BECF", "#393B79", "#FFBB78", "#637939", "#E7969C", "#000000", "#AD494A")  # fmt: skip
_LINE_COLOURS = (LOADER, WAITING, MODEL, "#CC79A7", "#E69F00", "#56B4E9", "#8C564B", "#7B5EA7", "#B5CF6B", "#000000")
_ACCOUNT_COLOURS: dict[TimeCategory, str] = {
    "loader": WAITING,
    "preparing": "#B8860B",
    "model": MODEL,
    "host": "#7B5EA7",
    "validation": LOADER,
    "saving": "#8C564B",
    "ranks": "#CC79A7",
    "unexplained": "#777777",
}
LABELLED_SHARE = 0.04  # of a bar, that has room for its figure
WIDEST_LINE = 7.0
THINNEST_LINE = 1.3
MAX_POINTS = 600
MAX_NAME_CHARACTERS = 56


def plot_stages(summary: Summary, stage_ms: dict[str, float], path: Path) -> None:
    """Plot one worker's time by stage, above the three experiments, on one scale."""
    figure, axes = _figure(3.0 + len(stage_ms) / 25 if stage_ms else 2.2)
    if summary.preprocess_ms is not None:
        row = "preprocessing,\none worker"
        left = 0.0
        for number, (name, cost) in enumerate(stage_ms.items()):
            label = _plain(f"{name} {ms(cost)}")
            bars = axes.barh(row, cost, left=left, label=label, color=_STAGE_COLOURS[number % len(_STAGE_COLOURS)])
            left += cost
        axes.bar_label(bars, [ms(left)], padding=4)
        _legend(figure, 5 if max(map(len, stage_ms)) < 16 else 3)
    experiments = {"loader alone": summary.loader_ms, "model alone": summary.step_ms, "together": summary.end_to_end_ms}
    bars = axes.barh(list(experiments), list(experiments.values()), color=[LOADER, MODEL, TOGETHER])
    axes.bar_label(bars, [ms(value) for value in experiments.values()], padding=4)
    axes.axvline(summary.step_ms, color=MODEL, linestyle="--", linewidth=1)
    axes.set_xlim(0, 1.1 * max(summary.preprocess_ms or 0, *experiments.values()))
    axes.invert_yaxis()
    axes.set_xlabel("ms per batch (dashed: the model's step)")
    figure.savefig(path)


def plot_waiting(analysis: Analysis, path: Path) -> None:
    """Plot every timed end-to-end step of the slowest rank, in order: of the epoch, if blocks lie across it."""
    blocks = sorted(
        analysis.steps[analysis.straggler.rank], key=lambda counted: (analysis.span and counted.block.position) or 0
    )
    steps = sum(len(block.indices) for block in blocks)
    group = math.ceil(steps / MAX_POINTS)
    edges = np.append(np.arange(0, steps, group), steps)

    def means(series: str) -> list[float]:
        values = [value for block in blocks for value in getattr(block, series)]
        return list(np.add.reduceat(values, edges[:-1]) / np.diff(edges))

    figure, axes = _figure(3.2)
    axes.stairs(means("wait_ms"), edges, fill=True, color=WAITING, alpha=0.7, label="waiting for the batch")
    axes.stairs(means("together_ms"), edges, baseline=None, color=TOGETHER, label="whole step, end to end")
    axes.stairs(
        means("alone_ms"),
        edges,
        baseline=None,
        color=MODEL,
        linewidth=1.5,
        label="the step, less loading and contention",
    )
    for edge in np.cumsum([len(block.indices) for block in blocks[:-1]]):
        axes.axvline(edge, color="#dddddd", linewidth=0.8, zorder=0)
    axes.set(xlim=(0, steps), ylim=(0, 1.08 * axes.get_ylim()[1]), ylabel="ms")
    whose = f" of rank {analysis.straggler.rank}" if len(analysis.ranks) > 1 else ""
    whose += ", in the epoch's order" if analysis.span else ""
    axes.set_xlabel(f"timed steps{whose} (grey lines part the windows" + (f"; means of {group})" if group > 1 else ")"))
    _legend(figure, 3)
    figure.savefig(path)


def plot_ranks(ranks: list[RankFigures], path: Path) -> None:
    """Plot each rank's end-to-end step, in three parts."""
    names = [f"rank {rank}" for rank in range(len(ranks))]
    loading = np.array([rank.loading_ms for rank in ranks])
    in_step = np.array([rank.end_to_end_ms for rank in ranks]) - loading
    model = np.minimum(in_step, [rank.step_ms for rank in ranks])
    figure, axes = _figure(min(16.0, 1.3 + 0.35 * len(ranks)))
    axes.barh(names, loading, color=WAITING, label="its own loading")
    axes.barh(names, model, left=loading, color=MODEL, label="the step, as alone")
    axes.barh(names, in_step - model, left=loading + model, color="#BBBBBB", label="waiting for other ranks, or slowed")
    axes.invert_yaxis()
    axes.set_xlabel("ms per step, end to end")
    _legend(figure, 3)
    figure.savefig(path)


def plot_hotspots(names: Sequence[str], hotspots: Sequence[Hotspot], path: Path) -> None:
    """Plot a bar for each line, in three parts."""
    figure, axes = _figure(1.3 + 0.32 * len(hotspots))
    rows = range(len(hotspots))
    totals = np.array([hotspot.ms_per_batch for hotspot in hotspots])
    waiting = totals * [hotspot.waiting_share for hotspot in hotspots]
    queued = [hotspot.queued_ms for hotspot in hotspots]
    axes.barh(rows, totals - waiting, color=LOADER, label="on the CPU")
    axes.barh(rows, waiting, left=totals - waiting, color=WAITING, label="waiting")
    bars = axes.barh(rows, queued, left=totals, color="#BBBBBB", label="queued for a core")
    axes.bar_label(bars, list(map(ms, totals)), padding=4)
    axes.set_yticks(rows, [_plain(name[-MAX_NAME_CHARACTERS:]) for name in names], fontsize=9)
    axes.set_xlim(0, 1.1 * max(totals + queued))
    axes.invert_yaxis()
    axes.set_xlabel("ms per batch, one worker (the figures leave queueing out)")
    _legend(figure, 3)
    figure.savefig(path)


def plot_account(shares: dict[str, tuple[TimeCategory, float]], path: Path) -> None:
    """Plot a script's wall time as one bar. Each row is given by its name."""
    figure, axes = _figure(1.9)
    left = 0.0
    for name, (category, share) in shares.items():
        bars = axes.barh(0, 100 * share, left=left, label=name, color=_ACCOUNT_COLOURS[category])
        axes.bar_label(bars, [percent(share) if share >= LABELLED_SHARE else ""], label_type="center", color="white")
        left += 100 * share
    axes.set(xlim=(0, 100), yticks=[], xlabel="% of the wall time of training")
    axes.spines["left"].set_visible(False)
    _legend(figure, 3)
    figure.savefig(path)


def plot_memory(traces: Sequence[MemoryTrace], path: Path) -> None:
    """Plot each process's own memory against the step."""
    figure, axes = _figure(2.8)
    for trace, colour in zip(traces, (MODEL, LOADER), strict=False):
        steps, sizes = np.array(trace.readings).T
        name = "the training process" if trace.process == "training" else "one worker"
        axes.plot(steps, sizes / 1e6, ".-", color=colour, label=name)
    axes.set(ylim=(0, 1.1 * axes.get_ylim()[1]), xlabel="step", ylabel="MB")
    _legend(figure, 2)
    figure.savefig(path)


def plot_speeds(rows: dict[str, Row], path: Path) -> None:
    """Plot the stall against step time: a predicted line and a measured dot for each setup."""
    summaries = {name: row.summary for name, row in rows.items() if row.summary}
    marks_ms = [ms for summary in summaries.values() for ms in (summary.starves_under_ms, summary.step_ms)]
    steps_ms = np.geomspace(max(1e-4, min(marks_ms) / 4), 3 * max(1e-4, *marks_ms), 200)
    lines = {}
    for name in summaries:
        model = Analysis(pooled(rows[name].repeats), rows[name].setup).model
        # What else slowed this step may be noise, and says nothing of another one.
        model = replace(model, contention=0.0, added_ms=model.load.handover_ms + model.load.copy_ms)
        lines[name] = [1 - ms / model.end_to_end_ms(model.load.workers, ms) for ms in steps_ms]
    figure, axes = _stall_lines(steps_ms, lines, "the model's step, ms (lines: predicted; dots: measured)")
    for summary, colour in zip(summaries.values(), cycle(_LINE_COLOURS)):
        axes.plot(summary.step_ms, 100 * max(0.0, summary.stall_share), "o", color=colour, mec="white", clip_on=False)
    figure.savefig(path)


def plot_cores(plan: Plan, path: Path) -> None:
    """Plot the stall against a host's cores, with the best workers for each: a line for each option."""
    shown = {option.name for option in plan.options}
    cores = plan.machine.cores
    across = np.geomspace(cores / 8, max(4 * cores, 1.2 * plan.options[-1].cores), 40)
    lines = {
        choice.name: [plan.on_cores(choice.way, at).stall_share for at in across]
        for choice in plan.choices
        if choice.name in shown
    }
    figure, axes = _stall_lines(across, lines, f"cores of a host (predicted, with the best workers; dashed: {cores:g})")
    axes.axvline(cores, color=TOGETHER, linestyle="--", linewidth=1, zorder=0)
    figure.savefig(path)


def _stall_lines(across: Any, lines: dict[str, list[float]], label: str) -> list[Any]:
    """Each line is thinner than those beneath it, so that lines which coincide all show."""
    figure, axes = _figure(4.0 + len(lines) / 10)
    widths: Iterable[float] = np.geomspace(min(WIDEST_LINE, 2.0 * len(lines)), THINNEST_LINE, len(lines))
    for (name, stalls), colour, width in zip(lines.items(), cycle(_LINE_COLOURS), widths, strict=False):
        axes.plot(across, 100 * np.array(stalls), color=colour, lw=width, label=_plain(name[-MAX_NAME_CHARACTERS:]))
    axes.axhline(100 * STALL_LIMIT, color="#999999", linestyle=":", linewidth=1, zorder=0)
    axes.set(
        xscale="log", xlim=(across[0], across[-1]), ylim=(-3, 100), xlabel=label, ylabel="training waits, % of the time"
    )
    axes.locator_params("x", subs=(1, 2, 5))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter("")
    _legend(figure, 2 if max(map(len, lines)) > 24 else 4)
    return [figure, axes]


def plot_scaling(result: TuneRecord, path: Path) -> None:
    """Plot speed and memory against workers, a line for each pool and prefetch; and speed against batch size."""
    sizes = sorted((trial for trial in result.batch_trials if trial.rate), key=lambda tried: tried.size)
    figure, speed, memory, *batch = _figure(3.2, 3 if sizes else 2)
    trials = sorted((trial for trial in result.trials if trial.pace_ms), key=lambda tried: tried.setting.workers)
    kinds = dict.fromkeys((trial.setting.pool, trial.setting.prefetch) for trial in trials)
    for kind, colour in zip(kinds, cycle(_LINE_COLOURS)):
        alike = [trial for trial in trials if (trial.setting.pool, trial.setting.prefetch) == kind]
        workers = [tried.setting.workers for tried in alike]
        label = f"{kind[0]}, prefetch {kind[1]}"
        speed.plot(workers, [1e3 / (tried.pace_ms or 1) for tried in alike], "o-", color=colour, label=label)
        memory.plot(workers, [(tried.memory_bytes or 0) / 1e6 for tried in alike], "o-", color=colour)
    if (chosen := result.chosen) and chosen.pace_ms:
        speed.plot(chosen.setting.workers, 1e3 / chosen.pace_ms, "ko", markersize=13, fillstyle="none", label="chosen")
    speed.set(xlabel="workers", ylabel="steps a second")
    memory.set(xlabel="workers", ylabel="MB, workers and queue")
    for axes in batch:
        axes.plot([size.size for size in sizes], [size.rate for size in sizes], "o-", color=MODEL)
        axes.set(xlabel="batch size", ylabel="model alone, audio-s/s")
    for axes in (speed, memory, *batch):
        axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
        axes.locator_params("x", nbins=5, integer=True, min_n_ticks=1)
    _legend(figure, 4)
    figure.savefig(path)


def plot_paces(paces: Sequence[tuple[str, float, float | None]], path: Path) -> None:
    """Plot a bar for each name's step, with the share of it that is a wait, if that is known."""
    figure, axes = _figure(1.2 + 0.35 * len(paces))
    rows = range(len(paces))
    waits_ms = [pace_ms * (share or 0.0) for _, pace_ms, share in paces]
    steps_ms = [pace_ms * (1 - (share or 0.0)) for _, pace_ms, share in paces]
    axes.barh(rows, steps_ms, color=MODEL, label="the step")
    axes.barh(rows, waits_ms, left=steps_ms, color=WAITING, label="waiting for the loader")
    axes.set_yticks(rows, [_plain(name[-MAX_NAME_CHARACTERS:]) for name, _, _ in paces], fontsize=9)
    axes.invert_yaxis()
    axes.set(xlabel="ms a step")
    _legend(figure, 2)
    figure.savefig(path)


def plot_watched(watched: Watched, path: Path) -> None:
    """Plot the whole run, in stretches of equally many steps."""
    edges = np.arange(len(watched.history) + 1) * watched.steps_per_point
    waits, steps = np.array(watched.history).T
    figure, axes = _figure(3.2)
    axes.stairs(waits, edges, fill=True, color=WAITING, alpha=0.7, label="waiting for the batch")
    axes.stairs(waits + steps, edges, baseline=None, color=TOGETHER, label="whole step")
    axes.set(xlim=(0, edges[-1]), ylim=(0, 1.08 * axes.get_ylim()[1]), xlabel="steps", ylabel="ms, on the host")
    _legend(figure, 2)
    figure.savefig(path)


def _legend(figure: Any, columns: int) -> None:
    figure.legend(loc="outside upper center", ncols=columns, frameon=False, fontsize=9)


def _plain(text: str) -> str:
    return printable(text).replace("$", r"\$")


def preload() -> None:
    """Import what plots need. A caller that has only to wait then gets its report sooner."""
    for name in ("matplotlib.figure", "matplotlib.backends.backend_agg"):
        import_module(name)


def _figure(height_inches: float, panels: int = 1) -> list[Any]:
    """Give a figure, and then the axes of each of its panels."""
    from matplotlib.figure import Figure  # only now, since it takes half a second; and no pyplot, which wants a display

    figure = Figure(figsize=(8, height_inches), dpi=120, layout="constrained")
    for axes in figure.subplots(1, panels, squeeze=False)[0]:
        axes.spines[["top", "right"]].set_visible(False)
    return [figure, *figure.axes]
