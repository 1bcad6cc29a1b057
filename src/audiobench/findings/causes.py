"""Causes of a stall, in the order of their size, and what to try for each."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import fmean

from audiobench.analysis.analysis import Analysis
from audiobench.analysis.stall import STALL_LIMIT
from audiobench.findings.checks import bad_clip_findings, placement_findings
from audiobench.findings.crowding import NEED_IDLE_CORES, crowding_finding
from audiobench.findings.doubts import find_doubts
from audiobench.findings.limits import costly_hand_over
from audiobench.findings.units import count, ms, percent, predicted, times
from audiobench.findings.waiting import explain_waiting
from audiobench.findings.warnings import find_warnings
from audiobench.result.answer import Finding, Setup
from audiobench.result.checks import Placement
from audiobench.result.hotspots import Hotspot
from audiobench.result.timings import Timings

NOTABLE_SHARE = 0.03  # of the end-to-end time
OTHER_THAN_FEATURES = ("read", "decode", "downmix", "resample", "speed", "reverb", "mix_noise", "collate", "copy")
TUNED_STAGES = (
    "resample",
    "speed",
    "preemphasis",
    "spectrogram",
    "kaldi_spectrogram",
    "mel",
    "log",
    "normalise",
    "dynamic_range",
)
COMPRESSED_FORMATS = {"flac", "mp3", "ogg", "oga", "opus", "m4a", "aac", "webm", "wma"}
TUNABLE_SHARE = 0.3  # of preprocessing: with less in the tuned stages, another backend is not worth the change
_NO_WORKERS = " More workers will not help."
_CHEAPER_COPIES = "Copy from pinned memory with non_blocking=True, and move fewer bytes."


def run_findings(
    analysis: Analysis,
    placement: Sequence[Placement] = (),
    hotspots: Sequence[Hotspot] = (),
    terms: Mapping[str, str] | None = None,
) -> list[Finding]:
    """All findings of one measurement: the causes of its stall, and then its warnings.

    Our keys mean nothing to a loader of the user's own. Its overrides are those that `terms` has the user's name for.
    """
    summary, setup = analysis.summary, analysis.setup
    findings = _straggler(analysis)
    if analysis.has_loader_alone and summary.verdict != "compute_bound" and summary.stall_interval[0] > 0:
        is_open = summary.verdict == "inconclusive" and summary.headline[1] > STALL_LIMIT
        causes = [
            _EXPLANATIONS[cause](cost_ms, analysis)
            for cause, cost_ms in sorted(summary.stall_ms.items(), key=lambda part: -part[1])
            # However small, an unexplained part may be all that keeps the verdict open.
            if cost_ms >= NOTABLE_SHARE * summary.end_to_end_ms or (cause == "unexplained" and is_open)
        ]
        if analysis.crowding:
            causes = [cause for cause in causes if _holds_beside_other_programs(cause, analysis)]
        if any(one.code in ("too_few_workers", "waiting_for_io", "near_balance") for one in causes):
            causes = [_beside_more_workers(one) for one in causes]
        findings += causes
        if any(one.code == "cpu_limit" for one in causes):
            findings += costly_hand_over(analysis.model, setup, hotspots)
        if setup and setup.stage_ms and summary.verdict == "data_bound" and summary.stall_share > STALL_LIMIT:
            findings += _costliest_work(setup, analysis.timings) + _faster_backend(setup)
    restarts = list(_restarts(analysis))
    is_first = analysis.epoch.share > 2 * summary.stall_share
    findings = restarts + findings if is_first else findings + restarts
    if analysis.crowding:
        findings.insert(len(findings) if summary.verdict == "data_bound" else 0, crowding_finding(analysis.crowding))
    findings += find_warnings(analysis) + find_doubts(analysis) + placement_findings(placement)
    if summary.time_shares.get("padding", 0.0) > analysis.epoch.share and not (setup and setup.step_is_fixed):
        findings.sort(key=lambda finding: finding.code not in ("padding", "other_programs"))  # it is the larger loss
    if not setup:
        return [_in_terms(one, terms or {}) for one in findings]
    return findings + bad_clip_findings(setup.corpus.bad, allowed=True)


def _holds_beside_other_programs(cause: Finding, analysis: Analysis) -> bool:
    """A cause holds if training would wait on idle cores too, and if busy cores are not its evidence."""
    counts_on_free_cores = cause.code == "too_few_workers" and analysis.load.workers > 0
    return analysis.verdict == "data_bound" and cause.code not in NEED_IDLE_CORES and not counts_on_free_cores


def _in_terms(finding: Finding, terms: Mapping[str, str]) -> Finding:
    pairs = (word.split("=", 1) for word in finding.overrides)
    return replace(finding, overrides=[f"{terms[key]}={value}" for key, value in pairs if key in terms])


def _beside_more_workers(finding: Finding) -> Finding:
    """Another cause of a stall that more workers would mostly cure. Their predicted gain allows for it."""
    if _NO_WORKERS not in finding.message:
        return finding
    overrides = [word for word in finding.overrides if not word.startswith("loader.workers")]
    return replace(
        finding,
        message=finding.message.replace(_NO_WORKERS, " That part would remain with more workers."),
        overrides=overrides,
    )


def _restarts(analysis: Analysis) -> Iterator[Finding]:
    stall, epoch, setup = analysis.stall, analysis.epoch, analysis.setup
    rank = max(analysis.timings.ranks, key=lambda one: fmean(one.restart_ms or [0.0]))
    if not (rank.epoch and (batches := rank.epoch.cut_at or rank.epoch.batches)):
        return
    if not (rank.restart_ms or rank.epoch.cut_at) or epoch.share - stall.share < NOTABLE_SHARE:
        return
    restart_ms, lost_ms = fmean(rank.restart_ms or [rank.first_batch_ms]), epoch.end_to_end_ms - stall.end_to_end_ms
    # Workers that live on still have their first batches to make.
    saved_ms = min(lost_ms, (restart_ms - rank.read_ahead.burst * analysis.loader_ms) / batches)
    gain = epoch.end_to_end_ms / (epoch.end_to_end_ms - saved_ms)
    cure = "If this is only a sample of your data, go by that last figure, since longer epochs restart less often."
    overrides = []
    if rank.epoch.keeps_workers is False and gain > 1 + NOTABLE_SHARE:
        cure = f"With persistent_workers=True, {predicted(gain)}"
        overrides = [] if setup else ["loader.persistent_workers=True"]
    to_threads = bool(setup and setup.gains_from_threads)
    yield Finding(
        "epoch_restart",
        f"Starting an epoch of {count(batches, 'batch')} takes {ms(restart_ms)} ms, which is "
        f"{percent(lost_ms / epoch.end_to_end_ms)} of its time; between restarts, training waits "
        f"{percent(stall.share)}. {cure}{' Threads start sooner than processes.' * to_threads}",
        ["backend.pool=thread"] if to_threads else overrides,
    )


def _device(cost_ms: float, analysis: Analysis) -> Finding:
    in_workers = analysis.setup and analysis.setup.traits.features_in_workers
    work, cure = (
        ("Computing features on the training device", "With cores to spare, workers could compute them instead.")
        if in_workers
        else ("Copying batches to the device and preprocessing them there", _CHEAPER_COPIES)
    )
    message = f"{work} costs {ms(cost_ms)} ms a step.{_NO_WORKERS} {cure}"
    return Finding("device_work", message, [in_workers] if in_workers else [])


def _contention(cost_ms: float, analysis: Analysis) -> Finding:
    summary, setup = analysis.summary, analysis.setup
    fewer = setup and setup.workers > 1 and summary.loader_ms * setup.workers / (setup.workers - 1) < summary.step_ms
    return Finding(
        "contention",
        f"The step itself is {ms(cost_ms)} ms slower while the loader runs: they compete for cores or for the GIL."
        f"{_NO_WORKERS} It takes more cores, or less work per batch.",
        [f"loader.workers={setup.workers - 1}"] if setup and fewer else [],
    )


def _unexplained(cost_ms: float, analysis: Analysis) -> Finding:
    return Finding(
        "unexplained",
        f"The step is {ms(cost_ms)} ms slower end to end than alone, and nothing ties that to loading, so it does not "
        "count towards the verdict. Look for other jobs on this machine, or a step whose cost varies by itself.",
    )


_EXPLANATIONS = {"waiting": explain_waiting, "device": _device, "contention": _contention, "unexplained": _unexplained}


def _costliest_work(setup: Setup, timings: Timings) -> list[Finding]:
    costs = {name: cost for name, cost in setup.stage_ms.items() if name in OTHER_THAN_FEATURES}
    costs["features"] = sum(cost for name, cost in setup.stage_ms.items() if name not in OTHER_THAN_FEATURES)
    name = max(costs, key=costs.__getitem__)
    lead = f"{percent(costs[name] / sum(costs.values()))} of preprocessing is"
    codecs = sorted(COMPRESSED_FORMATS.intersection(setup.corpus.formats))
    if name == "decode" and ((quicker := setup.traits.quicker_decoder) or codecs):
        names = " and ".join(codecs).upper()
        what = f"decoding, and some clips are {names}" if "wav" in setup.corpus.formats else f"decoding {names}"
        advice = "16-bit WAV, as from audiobench pack pack.format=wav, costs far less to decode, and takes more space."
        if quicker:
            what, advice = "decoding", "soundfile is often quicker than torchcodec, most of all on WAV."
        return [Finding("costly_decode", f"{lead} {what}. {advice}", [quicker] if quicker else [])]
    if name == "resample":
        advice = "Store the audio at the rate that you train on, as audiobench pack does with pack.rate_hz."
        return [Finding("costly_resample", f"{lead} resampling. {advice}")]
    if name == "read" and setup.corpus.layout == "local":
        return [Finding("costly_read", f"{lead} reading files. Shards need far fewer opens.", ["data=tarred"])]
    if name == "features" and setup.features_on == "cpu":
        has_gpu = timings.ranks[0].device != "cpu"
        advice = (
            "The GPU can do that." if has_gpu else "With a GPU, torch_fast's backend.features=device does that there."
        )
        to_gpu = setup.traits.features_on_gpu.split() if has_gpu and setup.traits.features_on_gpu else []
        return [Finding("costly_features", f"{lead} computing features. {advice}", to_gpu)]
    return []


def _faster_backend(setup: Setup) -> list[Finding]:
    tunable_ms = sum(setup.stage_ms.get(name, 0.0) for name in TUNED_STAGES)
    share = tunable_ms / max(1e-9, sum(setup.stage_ms.values()))
    if not setup.traits.tuned_stages or setup.features_on != "cpu" or share < TUNABLE_SHARE:
        return []
    where = "stages for which torch_fast has tuned forms of the same features"
    message = f"{percent(share)} of preprocessing is in {where}."
    return [Finding("faster_backend", message, [setup.traits.tuned_stages])]


def _straggler(analysis: Analysis) -> list[Finding]:
    straggler, setup = analysis.straggler, analysis.setup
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
