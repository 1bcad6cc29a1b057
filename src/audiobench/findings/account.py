"""What a script loses outside its loader: in its step, between steps, at its start, and to memory that grows."""

from collections.abc import Iterator, Sequence

from audiobench.analysis.analysis import Analysis
from audiobench.analysis.memory import ALARMING_HOURS
from audiobench.findings.cause import Cause
from audiobench.findings.units import duration, ms, percent, predicted, size
from audiobench.findings.whereabouts import costliest_function, described
from audiobench.result.account import AccountRow, MemoryUse, Startup
from audiobench.result.answer import Finding
from audiobench.result.hotspots import Hotspot

NOTABLE_SHARE = 0.1  # of the wall time
NOTABLE_PREPARING = 0.05
NOTABLE_STARTUP_SECONDS = 5.0  # in one function
NOTABLE_DEVICE_SHARE = 0.03  # of a step
CHANGING_SIZES = 0.5  # of the timed steps, that met a new size of batch

_SWITCHES = {
    "anomaly_detection": "Autograd's anomaly detection is on, so each operation records its stack and checks its "
    "gradient. Remove set_detect_anomaly or detect_anomaly.",
    "profiler": "torch's profiler was recording in every step. Give it a schedule, or remove it.",
    "tracemalloc": "tracemalloc is on, so each allocation in Python records its stack. Turn it off.",
    "launch_blocking": "CUDA_LAUNCH_BLOCKING=1 makes the host wait for each kernel. Unset it.",
    "cudnn_benchmark": "cudnn.benchmark is on while the batches' lengths change, so cuDNN tunes itself again for each "
    "new one. Turn it off, or pad to a few lengths.",
}


def account_causes(analysis: Analysis, rows: Sequence[AccountRow], switches: Sequence[str]) -> Iterator[Cause]:
    """Name each large row that is neither the loader nor the model."""
    total_ms = sum(analysis.account_ms.values())
    for row in rows:
        cost_ms = row.share * total_ms
        hotspot = costliest_function(row.hotspots)
        where = f" The costliest part is {described(hotspot)}." if hotspot else ""
        share = percent(row.share)
        gain = predicted(1 / max(1e-9, 1 - row.share))
        if row.category == "preparing" and analysis.preparing_ms > NOTABLE_PREPARING * total_ms:
            evidence = f"Each step spends {ms(analysis.preparing_ms)} ms on its batch before the model sees it.{where}"
            gain = predicted(total_ms / (total_ms - analysis.preparing_ms))
            cure = f"Move that into the dataset or collate_fn, where workers do it ahead. If they keep up, {gain}"
            if device_labels(analysis):
                cure = "Move what runs on the CPU into the dataset or collate_fn, and do the GPU's part in fewer calls."
            yield Cause("preparing", evidence, cure, lost="step", cost_ms=analysis.preparing_ms)
        elif row.share < NOTABLE_SHARE:
            continue
        elif row.category == "host" and "anomaly_detection" not in switches:
            when = f", in one step of {row.every_steps:.0f}" if row.every_steps >= 2 else ""
            evidence = f"The model waits {share} of the time for other work on the host{when}.{where}"
            cure = f"Do it less often, or in another process. Without it, {gain}"
            yield Cause("host_work", evidence, cure, lost="step", cost_ms=cost_ms)
        elif row.category == "validation":
            yield _validation(row, where, cost_ms)
        elif row.category == "saving":
            evidence = f"Saving takes {share} of the time{_how_often(row)}.{where}"
            yield Cause("saving", evidence, "Save less often, or in the background.", lost="step", cost_ms=cost_ms)
        elif row.category == "ranks" and analysis.straggler.cause != "clips":
            evidence = f"A rank waits {share} of the time for other ranks, beyond any late batch of theirs.{where}"
            cure = "Give all ranks batches of like length in each step, and keep work off any single rank."
            yield Cause("waiting_for_ranks", evidence, cure, lost="ranks", cost_ms=cost_ms)
    yield from _switches(analysis, rows, switches)


def _how_often(row: AccountRow) -> str:
    return f", every {row.every_steps:,.0f} steps" if row.every_steps >= 2 else ""


def _validation(row: AccountRow, where: str, cost_ms: float) -> Cause:
    evidence = f"Validation takes {percent(row.share)} of the time{_how_often(row)}."
    cure = "Validate less often, or on fewer clips."
    if 2 * row.loading_share > row.share:
        evidence += f" It waits for its own loader for {percent(row.loading_share / row.share)} of that."
        cure = "Give that loader more workers, and keep them with persistent_workers=True."
    return Cause("validation", evidence + where, cure, lost="step", cost_ms=cost_ms)


def _switches(analysis: Analysis, rows: Sequence[AccountRow], switches: Sequence[str]) -> Iterator[Cause]:
    """Only the stacks that anomaly detection records can be told from the model's own time."""
    series = [block.together for block in analysis.timings.ranks[0].blocks]
    new_sizes = sum(len(part.new_sizes) for part in series) / sum(len(part.period_ms) for part in series)
    host_share = sum(row.share for row in rows if row.category == "host")
    for switch in switches:
        if switch in _SWITCHES and (switch != "cudnn_benchmark" or new_sizes > CHANGING_SIZES or analysis.new_shapes):
            cost_ms = host_share * sum(analysis.account_ms.values()) if switch == "anomaly_detection" else 0.0
            yield Cause("costly_setting", _SWITCHES[switch], lost="step", cost_ms=cost_ms)


def startup_findings(startup: Startup | None) -> Iterator[Finding]:
    """Name a function that holds up the first step."""
    if startup and (hotspot := _slowest_start(startup)) and hotspot.ms_per_batch >= 1e3 * NOTABLE_STARTUP_SECONDS:
        cure = "Each launch pays that, so store its result if it does not change."
        yield Finding("slow_startup", f"{startup_sentence(startup)} {cure}")


def startup_sentence(startup: Startup) -> str:
    """Say how long start-up took, and where, if one function took a second of it."""
    took = f"Start-up took {startup.seconds:.0f} s"
    if (hotspot := _slowest_start(startup)) and hotspot.ms_per_batch >= 1e3:
        return f"{took}, of which {hotspot.ms_per_batch / 1e3:.0f} s was in {described(hotspot)}."
    return f"{took}."


def _slowest_start(startup: Startup) -> Hotspot | None:
    """Little can be done about imports."""
    return costliest_function([line for line in startup.hotspots if not line.source.startswith(("import ", "from "))])


def memory_findings(uses: Sequence[MemoryUse]) -> Iterator[Finding]:
    """Name each process whose growth would fill the memory within a usual run."""
    for use in uses:
        if use.hours_left is None or use.hours_left > ALARMING_HOURS:
            continue
        whose = "The training process's"
        cure = "Look for a tensor that is kept from each step, such as a loss that is summed without .item()."
        if use.process == "worker":
            whose = "Each worker's"
            cure = "Look for a cache with no limit, or a large Python list, which each worker slowly copies."
        yield Finding(
            "memory_growth",
            f"{whose} memory grows by {size(use.bytes_per_step)} a step, and showed no sign of levelling off. At that "
            f"rate it would be full in {duration(3600 * use.hours_left)}. {cure}",
        )


def device_labels(analysis: Analysis) -> list[str]:
    """Say what the GPU itself spends on a batch before the model."""
    device_ms = max(rank.device_preparing_ms for rank in analysis.timings.ranks)
    if device_ms < NOTABLE_DEVICE_SHARE * analysis.stall.step_ms:
        return []
    return [f"Before the model sees a batch, the GPU spends about {ms(device_ms)} ms on its copy and its features."]
