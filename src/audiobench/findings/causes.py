"""All the findings of one measurement: its causes by their cost, cheaper ways to work, and its caveats."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from statistics import fmean

from audiobench.analysis.analysis import Analysis
from audiobench.analysis.load import SATURATED
from audiobench.analysis.stall import STALL_LIMIT
from audiobench.findings.account import account_causes
from audiobench.findings.cause import Cause, Lost, ranked_findings
from audiobench.findings.checks import bad_clip_findings, placement_findings
from audiobench.findings.crowding import crowding_finding
from audiobench.findings.doubts import find_doubts, interruption
from audiobench.findings.edits import in_scripts_terms
from audiobench.findings.limits import costly_hand_over, idle_workers_finding
from audiobench.findings.script import other_loaders, reads_costlier_loader
from audiobench.findings.units import count, ms, percent, predicted, times
from audiobench.findings.waiting import explain_waiting
from audiobench.findings.warnings import find_warnings
from audiobench.findings.work import cheaper_work
from audiobench.result.account import AccountRow
from audiobench.result.answer import Finding
from audiobench.result.checks import Placement
from audiobench.result.hotspots import Hotspot
from audiobench.result.script import ScriptFacts

NOTABLE_SHARE = 0.03  # of the end-to-end time
NOTABLE_PADDING = 0.1  # of the device's time
SUGGESTED_BUCKETS = 10


def run_findings(
    analysis: Analysis,
    placement: Sequence[Placement] = (),
    hotspots: Sequence[Hotspot] = (),
    script: ScriptFacts | None = None,
    account: Sequence[AccountRow] = (),
) -> list[Finding]:
    """List the findings. A loader of the user's own gets only the overrides that its `script` has names for."""
    summary = analysis.summary
    setup = analysis.setup
    is_explained = analysis.has_loader_alone and summary.verdict != "compute_bound" and summary.stall_interval[0] > 0
    causes = [*_slow_rank(analysis), *_restarts(analysis, script)]
    if is_explained:
        causes += _causes_of_stall(analysis, script)
    if script:
        causes += other_loaders(script, summary)
        causes += account_causes(analysis, account, script.switches)
    padding = list(_padding(analysis))
    is_padding_free = bool(setup and setup.step_is_fixed)
    total_ms = sum(analysis.account_ms.values()) if account else analysis.epoch.end_to_end_ms
    findings = ranked_findings(causes if is_padding_free else causes + padding, total_ms)

    if any(cause.code == "cpu_limit" for cause in causes):
        findings += costly_hand_over(analysis.model, setup, hotspots)
    waits_between_restarts = summary.verdict == "data_bound" and summary.stall_share > STALL_LIMIT
    if is_explained and waits_between_restarts and setup and setup.stage_ms:
        findings += cheaper_work(setup, analysis.timings)
    if analysis.crowding:
        findings.insert(len(findings) if summary.verdict == "data_bound" else 0, crowding_finding(analysis.crowding))
    if setup and setup.idle_workers and not any(cause.code == "too_few_shards" for cause in causes):
        findings.append(idle_workers_finding(setup))
    findings += find_warnings(analysis)
    if is_padding_free:
        findings += [Finding(cause.code, cause.message, cause.overrides) for cause in padding]
    if not script:  # a script's own findings say how it ended
        findings += interruption(analysis)
    findings += find_doubts(analysis) + placement_findings(placement)
    if setup:
        return findings + bad_clip_findings(setup.corpus.bad, allowed=True)
    return [in_scripts_terms(finding, script) if script else replace(finding, overrides=[]) for finding in findings]


def _causes_of_stall(analysis: Analysis, script: ScriptFacts | None) -> Iterator[Cause]:
    summary = analysis.summary
    is_open = summary.verdict == "inconclusive" and summary.headline[1] > STALL_LIMIT
    for lost, explain in _EXPLANATIONS.items():
        cost_ms = summary.stall_ms[lost]
        # However small, an unexplained part may be all that keeps the verdict open.
        if cost_ms < NOTABLE_SHARE * summary.end_to_end_ms and not (lost == "unexplained" and is_open):
            continue
        if lost == "waiting" and script and reads_costlier_loader(analysis, script):
            continue
        cause = explain(cost_ms, analysis)
        # Beside other programs, it holds if training would wait on idle cores too, and busy cores are not its evidence.
        if not analysis.crowding or (analysis.verdict == "data_bound" and not cause.needs_idle_cores):
            yield replace(cause, lost=lost, cost_ms=cost_ms)


def _device(cost_ms: float, analysis: Analysis) -> Cause:
    if in_workers := analysis.setup and analysis.setup.traits.features_in_workers:
        return Cause(
            "device_work",
            f"Computing features on the training device costs {ms(cost_ms)} ms a step.",
            "With cores to spare, workers could compute them instead.",
            [in_workers],
        )
    return Cause(
        "device_work",
        f"Copying batches to the device and preprocessing them there costs {ms(cost_ms)} ms a step.",
        "Copy from pinned memory with non_blocking=True, and move fewer bytes.",
    )


def _contention(cost_ms: float, analysis: Analysis) -> Cause:
    workers = analysis.setup.workers if analysis.setup else 0
    has_one_to_spare = workers > 1 and analysis.summary.loader_ms * workers / (workers - 1) < analysis.summary.step_ms
    return Cause(
        "contention",
        f"The step itself is {ms(cost_ms)} ms slower while the loader runs: they compete for cores or for the GIL.",
        "It takes more cores, or less work per batch.",
        [f"loader.workers={workers - 1}"] if has_one_to_spare else [],
        needs_idle_cores=True,
    )


def _unexplained(cost_ms: float, analysis: Analysis) -> Cause:
    return Cause(
        "unexplained",
        f"The step is {ms(cost_ms)} ms slower end to end than alone, and nothing ties that to loading, so it does not "
        "count towards the verdict.",
        "Look for other jobs on this machine, or a step whose cost varies by itself.",
        needs_idle_cores=True,
    )


_EXPLANATIONS: dict[Lost, Callable[[float, Analysis], Cause]] = {
    "waiting": explain_waiting,
    "device": _device,
    "contention": _contention,
    "unexplained": _unexplained,
}


def _restarts(analysis: Analysis, script: ScriptFacts | None) -> Iterator[Cause]:
    stall = analysis.stall
    epoch = analysis.restarted
    rank = max(analysis.timings.ranks, key=lambda rank: fmean(rank.restart_ms or [0.0]))
    if not (rank.epoch and (batches := rank.epoch.cut_at or rank.epoch.batches)):
        return
    if not (rank.restart_ms or rank.epoch.cut_at) or epoch.share - stall.share < NOTABLE_SHARE:
        return
    restart_ms = fmean(rank.restart_ms or [rank.first_batch_ms])
    lost_ms = epoch.end_to_end_ms - stall.end_to_end_ms
    evidence = (
        f"Starting an epoch of {count(batches, 'batch')} takes {ms(restart_ms)} ms, which is "
        f"{percent(lost_ms / epoch.end_to_end_ms)} of its time; between restarts, training waits "
        f"{percent(stall.share)}."
    )
    # Workers that live on still have their first batches to make.
    saved_ms = min(lost_ms, (restart_ms - rank.read_ahead.burst * analysis.loader_ms) / batches)
    gain = epoch.end_to_end_ms / (epoch.end_to_end_ms - saved_ms)
    cure = "If this is only a sample of your data, go by that last figure, since longer epochs restart less often."
    overrides = []
    if rank.epoch.keeps_workers is False and gain > 1 + NOTABLE_SHARE:
        cure = f"With persistent_workers=True, {predicted(gain)}"
        overrides = [] if analysis.setup else ["loader.persistent_workers=True"]
    if analysis.setup and analysis.setup.gains_from_threads:
        cure += " Threads start sooner than processes."
        overrides = ["backend.pool=thread"]
    if script and script.between_epochs_at:
        cure += (
            f" Of a restart, {ms(script.between_epochs_ms)} ms is the script's own work, most of it in "
            f"{script.between_epochs_at}. Do that once, or in the background during the epoch before."
        )
    yield Cause("epoch_restart", evidence, cure, overrides, lost="restarts", cost_ms=lost_ms)


def _slow_rank(analysis: Analysis) -> Iterator[Cause]:
    straggler = analysis.straggler
    summary = analysis.summary
    if straggler.cause == "loader":
        yield Cause(
            "slow_rank_loader",
            f"The other ranks wait for rank {straggler.rank}, whose loader is the cause: it spends "
            f"{ms(straggler.excess)} ms more of each step on loading than they do. On them this looks like a slow "
            "model.",
            "Check that rank's cores and storage.",
            lost="ranks",
            cost_ms=max(straggler.excess, summary.stall_ms["waiting"]),  # the job's wait is that rank's
        )
    elif straggler.cause == "clips" and not (analysis.setup and analysis.setup.step_is_fixed):
        yield Cause(
            "slow_rank_clips",
            f"The other ranks wait for rank {straggler.rank}, whose longer clips are the cause: its batches are "
            f"{times(straggler.excess)} the size of theirs.",
            "Mix long and short clips across ranks and shards.",
            lost="ranks",
            cost_ms=summary.step_ms * (1 - 1 / straggler.excess),
        )


def _padding(analysis: Analysis) -> Iterator[Cause]:
    shares = analysis.summary.time_shares
    setup = analysis.setup
    if analysis.padding is None or shares["padding"] < max(NOTABLE_PADDING, shares["waiting_for_data"]):
        return
    if setup and setup.buckets > 1 and not setup.fixed_seconds:  # they are batched by length already
        return
    overrides = [f"loader.buckets={SUGGESTED_BUCKETS}"] if setup else []
    cure = "Batching clips of like length recovers most of it."
    if setup and setup.step_is_fixed:
        cure = f"(The emulated step ignores it, unless you set model.ms_per_audio_second.) {cure}"
    is_on_gpu = analysis.timings.ranks[0].device != "cpu"
    if is_on_gpu and analysis.has_loader_alone and analysis.load.step_cpu_share >= SATURATED:
        cure += (  # waiting for a GPU keeps a host busy too, so this is only a doubt
            " But the host is busy throughout the step: if launching kernels sets its pace, padding costs little. "
            "Compare before you change it."
        )
    if setup and setup.fixed_seconds:
        cure = f"The pipeline pads each clip to {setup.fixed_seconds:g} s: join short clips."
        overrides = []
    evidence = (
        f"{percent(analysis.padding)} of each batch is padding, which a model computes on like audio: a larger loss "
        "than waiting for data."
    )
    yield Cause(
        "padding", evidence, cure, overrides, lost="padding", cost_ms=shares["padding"] * analysis.stall.end_to_end_ms
    )
