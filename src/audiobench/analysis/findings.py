"""Causes of a stall, in the order of their size, and what to try for each."""

import math

from audiobench.analysis.cautions import find_cautions
from audiobench.analysis.stall import STALL_LIMIT
from audiobench.analysis.straggler import find_straggler
from audiobench.analysis.units import count, ms, percent, times
from audiobench.result.answer import Finding, Setup, Summary
from audiobench.result.timings import Series, Timings

NOTABLE_SHARE = 0.03  # of the end-to-end time
OTHER_THAN_FEATURES = ("read", "decode", "downmix", "resample", "speed", "collate", "copy")
COMPRESSED_FORMATS = {"flac", "mp3", "ogg", "opus"}


def find_causes(summary: Summary, timings: Timings, setup: Setup | None) -> list[Finding]:
    findings = _straggler(timings, setup)
    if summary.verdict != "compute_bound" and summary.stall_interval[0] > 0:
        for cause, cost_ms in sorted(summary.stall_ms.items(), key=lambda part: -part[1]):
            # However small, an unexplained part may be all that keeps the verdict open.
            is_decisive = summary.verdict == "inconclusive" and summary.stall_interval[0] > STALL_LIMIT
            if cost_ms >= NOTABLE_SHARE * summary.end_to_end_ms or (cause == "unexplained" and is_decisive):
                findings.append(_EXPLANATIONS[cause](cost_ms, summary, timings, setup))
        if setup and summary.verdict == "data_bound":
            findings += _costliest_work(setup, timings)
    return findings + find_cautions(summary, timings, setup)


def _waiting(cost_ms: float, summary: Summary, timings: Timings, setup: Setup | None) -> Finding:
    rank = timings.ranks[summary.slowest_rank]
    cores = rank.cores
    workers = setup.workers if setup else rank.read_ahead.burst
    lead = f"Each step waits {ms(cost_ms)} ms for its batch."
    if workers and summary.loader_ms < (1 - STALL_LIMIT) * summary.step_ms:
        return Finding(
            "uneven_delivery",
            f"{lead} The loader keeps up on average ({ms(summary.loader_ms)} ms a batch), so the wait is the hand-over "
            "of each batch, or batches that come late. A deeper queue cures late batches; smaller batches of data, or "
            "pinned memory on a GPU, shorten the hand-over.",
            [f"loader.prefetch={2 * max(2, rank.read_ahead.capacity // workers)}"] if setup else [],
        )

    loading = [block.loader for block in rank.blocks]
    undisturbed = [one for one in loading if not one.restarts]  # starting workers takes CPU time that is no batch's
    cpu_ms = _cpu_ms_per_iteration(undisturbed or loading)
    if setup and not undisturbed:
        cpu_ms = min(cpu_ms, sum(cost for name, cost in setup.stage_ms.items() if name != "read"))
    loading = undisturbed or loading
    step_cpu_ms = _cpu_ms_per_iteration([block.model for block in rank.blocks])
    # No number of workers beats the cores that there are, the model, or the training thread's own part of loading.
    thread_ms = sum(one.usage.thread_cpu_ms for one in loading) / sum(len(one.period_ms) for one in loading)
    floor_ms = max((cpu_ms + step_cpu_ms) / cores, summary.step_ms + (thread_ms if workers else 0.0))
    serial_ms = max(1, workers) * summary.loader_ms
    is_cpu_work = cpu_ms > 0.6 * serial_ms or cpu_ms > 0.75 * cores * summary.loader_ms
    if setup and not is_cpu_work and setup.pool == "thread" and workers > 1 and _reads_little(setup):
        busy = cpu_ms / summary.loader_ms
        message = f"{lead} Its {workers} threads keep only {busy:.1f} cores busy, most likely for the GIL."
        return Finding("gil", message, ["backend.pool=process"])
    is_cpu_work |= bool(setup and _reads_little(setup))  # its workers then waited for a core that another job held
    most = max(1, math.floor(cores)) if is_cpu_work else 4 * max(2, workers)
    wanted = min(most, math.ceil(serial_ms / floor_ms))
    gain = (summary.loader_ms if workers else summary.end_to_end_ms) / max(floor_ms, serial_ms / wanted)
    if wanted <= workers or gain < 1.1:
        if not is_cpu_work:
            return Finding("hand_over", f"{lead} Most of that is the training thread's own work of taking it over.")
        needed = math.ceil((cpu_ms + step_cpu_ms) / summary.step_ms)
        if needed <= cores:
            return Finding(
                "hand_over",
                f"{lead} The loader only just keeps up, so the wait is the hand-over of each batch, and late batches.",
                [f"loader.workers={workers + 1}"] if setup and workers + 1 <= cores else [],
            )
        return Finding(
            "cpu_limit",
            f"{lead} The limit is the CPU: a batch costs {ms(cpu_ms)} ms of it, and more workers will not help on "
            f"{count(round(cores, 1), 'core')} per rank. Keeping up would take about {count(needed, 'core')} "
            "(predicted), or less work per batch.",
        )
    cause = (
        "The workers are busy on the CPU, and cores are free."
        if is_cpu_work
        else f"Loading uses only {ms(cpu_ms)} ms of CPU a batch: it mostly waits, most likely for storage."
    )
    return Finding(
        "too_few_workers" if is_cpu_work else "waiting_for_io",
        f"{lead} {cause if workers else 'Loading runs in the training thread, between steps.'} "
        f"With {count(wanted, 'worker')}, training should be up to {times(gain)} faster (predicted).",
        [f"loader.workers={wanted}"] if setup else [],
    )


def _reads_little(setup: Setup) -> bool:
    return setup.cache == "warm" and setup.stage_ms.get("read", 0.0) < 0.2 * sum(setup.stage_ms.values())


def _device(cost_ms: float, summary: Summary, timings: Timings, setup: Setup | None) -> Finding:
    if setup and setup.backend == "torch_device":
        return Finding(
            "device_work",
            f"Computing features on the training device costs {ms(cost_ms)} ms a step. More workers will not help. "
            "With cores to spare, workers could compute them instead.",
            ["backend=torch"],
        )
    return Finding(
        "device_work",
        f"Copying batches to the device and preprocessing them there costs {ms(cost_ms)} ms a step. More workers will "
        "not help. Copy from pinned memory with non_blocking=True, and move fewer bytes.",
    )


def _contention(cost_ms: float, summary: Summary, timings: Timings, setup: Setup | None) -> Finding:
    fewer = setup and setup.workers > 1 and summary.loader_ms * setup.workers / (setup.workers - 1) < summary.step_ms
    return Finding(
        "contention",
        f"The step itself is {ms(cost_ms)} ms slower while the loader runs: they compete for cores or for the GIL. "
        "More workers will not help. It takes more cores, or less work per batch.",
        [f"loader.workers={setup.workers - 1}"] if setup and fewer else [],
    )


def _unexplained(cost_ms: float, summary: Summary, timings: Timings, setup: Setup | None) -> Finding:
    return Finding(
        "unexplained",
        f"The step is {ms(cost_ms)} ms slower end to end than alone, and nothing ties that to loading, so it does not "
        "count towards the verdict. Look for other jobs on this machine, or a step whose cost varies by itself.",
    )


_EXPLANATIONS = {"waiting": _waiting, "device": _device, "contention": _contention, "unexplained": _unexplained}


def _costliest_work(setup: Setup, timings: Timings) -> list[Finding]:
    costs = {name: cost for name, cost in setup.stage_ms.items() if name in OTHER_THAN_FEATURES}
    costs["features"] = sum(cost for name, cost in setup.stage_ms.items() if name not in OTHER_THAN_FEATURES)
    name = max(costs, key=costs.__getitem__)
    lead = f"{percent(costs[name] / sum(costs.values()))} of preprocessing is"
    codecs = sorted(COMPRESSED_FORMATS.intersection(setup.corpus.formats))
    if name == "decode" and codecs:
        advice = "16-bit WAV costs far less to decode, and takes more space."
        return [Finding("costly_decode", f"{lead} decoding {' and '.join(codecs).upper()}. {advice}")]
    if name == "resample":
        return [Finding("costly_resample", f"{lead} resampling. Store the audio at the rate that you train on.")]
    if name == "read" and setup.corpus.layout == "local":
        return [Finding("costly_read", f"{lead} reading files. Shards need far fewer opens.", ["data=tarred"])]
    if name == "features" and setup.features_on == "cpu":
        has_gpu = timings.ranks[0].device != "cpu"
        advice = "The GPU can do that." if has_gpu else "On a machine with a GPU, DALI or torch_device does that there."
        to_gpu = ["backend=dali" if setup.is_dali else "backend=torch_device"] if has_gpu else []
        return [Finding("costly_features", f"{lead} computing features. {advice}", to_gpu)]
    return []


def _straggler(timings: Timings, setup: Setup | None) -> list[Finding]:
    straggler = find_straggler(timings)
    if straggler.cause == "loader":
        message = (
            f"The other ranks wait for rank {straggler.rank}, whose loader is the cause: it spends "
            f"{ms(straggler.excess)} ms more of each step on loading than they do. On them this looks like a slow "
            "model. Check that rank's cores and storage."
        )
        return [Finding("slow_rank_loader", message)]
    if straggler.cause == "clips" and not (setup and setup.step_is_fixed):
        message = (
            f"The other ranks wait for rank {straggler.rank}, whose longer clips are the cause: its batches are "
            f"{times(straggler.excess)} the size of theirs. Mix long and short clips across ranks and shards."
        )
        return [Finding("slow_rank_clips", message)]
    return []


def _cpu_ms_per_iteration(series: list[Series]) -> float:
    used_ms = sum(one.usage.thread_cpu_ms + one.usage.background_cpu_ms + one.usage.children_cpu_ms for one in series)
    return used_ms / sum(len(one.period_ms) for one in series)
