"""The ways in which a prediction reaches past what was measured."""

from collections.abc import Iterator
from dataclasses import replace

from audiobench.analysis.analysis import Analysis
from audiobench.analysis.predict import Machine, measured_host, way_of
from audiobench.analysis.stall import MIN_BLOCKS
from audiobench.findings.crowding import describe_crowding
from audiobench.findings.units import count, ms
from audiobench.result.plans import Prediction

STEP_REACH = 4  # a step within this factor of the measured one uses its host much alike
STORAGE_MODEL = (
    "The storage is taken to be one link that all ranks share, with a wait for each file or each 8 MB of a shard, "
    "and no limit on one connection or on requests a second."
)
STORAGE_MARGIN = 1.1  # a rate this much above the measured one is more than noise


def with_caveats(prediction: Prediction, analysis: Analysis, machine: Machine) -> Prediction:
    return replace(prediction, beyond_measured=list(_caveats(prediction, analysis, machine)))


def _caveats(prediction: Prediction, analysis: Analysis, machine: Machine) -> Iterator[str]:
    model = analysis.model
    setup = analysis.setup
    summary = analysis.summary
    timings = analysis.timings
    workers = prediction.workers
    ranks = prediction.ranks
    _, cores = measured_host(analysis)
    if analysis.crowding:
        yield f"While it was measured, {describe_crowding(analysis.crowding)}. Measure again on idle cores."
    if min(len(rank.blocks) for rank in timings.ranks) < MIN_BLOCKS:
        yield (
            f"It rests on short trials, {timings.elapsed_seconds:.1f} s in all, and shares their noise. For a surer "
            "figure, run that setting and predict from the result."
        )
    if not model.step_ms / STEP_REACH <= prediction.step_ms <= STEP_REACH * model.step_ms:
        yield f"The measured step took {ms(model.step_ms)} ms. Its use of the host is taken to scale with it."
    if workers > model.load.workers or (workers == 0) != (model.load.workers == 0):
        yield (
            f"It was measured with {count(model.load.workers, 'worker')}, which cannot show a limit of the storage, "
            "the GIL or the hand-over that only others would meet."
        )
    if machine.rank_cores > model.load.cores or prediction.cores != cores:
        yield (
            f"It was measured on {count(round(cores, 1), 'core')}. Each is taken to be as fast as those, so count "
            "physical cores, and not hardware threads."
        )
    shard = setup and setup.corpus.sequential_shards
    if setup and shard and max(1, workers) * ranks > setup.corpus.shards and model.limit != "shards":
        yield (
            f"There would be more readers than the {count(setup.corpus.shards, shard)}, which cannot be "
            "split. Expect it to be slower than this."
        )
    if ranks != summary.world_size:
        yield f"It was measured with {count(summary.world_size, 'rank')}. The step is taken to last as long."
    if machine.given.hours and prediction.epoch_hours is None:
        yield "The audio in a batch is not known, so neither is the length of an epoch."
    if machine.caches(way_of(analysis)):
        yield "The corpus fits in memory, so this is for the epochs after the first, which do not touch the storage."
    elif machine.has_storage:
        yield STORAGE_MODEL
        if setup and setup.cache != "warm" and None in (machine.latency_ms, machine.megabytes_per_second):
            yield "Only one figure of the storage was given, so the measured wait for storage is counted too."
    elif setup and ranks / prediction.end_to_end_ms > STORAGE_MARGIN * summary.world_size / summary.starves_under_ms:
        rate = setup.batch_bytes * ranks / prediction.end_to_end_ms / 1e3
        yield f"The storage would have to deliver {ms(rate)} MB/s, which is more than it was seen to."
