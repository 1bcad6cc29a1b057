import ast
import random
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import pytest

import audiobench
from audiobench.findings.labels import labels
from audiobench.report.results import conclude
from audiobench.result.answer import Traits
from audiobench.result.hotspots import Hotspot
from audiobench.result.timings import BatchFacts, Workers
from audiobench.timing.loading import Pace, time_loader
from audiobench.timing.stream import BatchStream
from tests.support.results import CORPUS, SETUP
from tests.support.simulation import ENVIRONMENT, Simulation, World


def result_of(world, cores, cpu_ms, **setup):
    """A simulated run, on a machine of `cores`, whose loader uses `cpu_ms` of CPU time a batch."""
    timings = Simulation(replace(world, cpu_share=cpu_ms / world.work_ms)).measure().timings
    timings = replace(timings, ranks=[replace(timings.ranks[0], cores=cores)])
    return conclude(timings, ENVIRONMENT, replace(SETUP, workers=world.workers, **setup))


@pytest.mark.parametrize(
    ("world", "cores", "cpu_ms", "code", "overrides", "words"),
    [
        (World(200, 50, 2), 16, 200, "too_few_workers", ["loader.workers=4"], "2.0x faster (predicted)"),
        (World(200, 50, 2), 3, 200, "too_few_workers", ["loader.workers=3"], "1.4x faster (predicted)"),
        (World(200, 50, 2), 2, 200, "cpu_limit", [], "about 5.0 cores"),
        (World(200, 50, 2), 2, 10, "waiting_for_io", ["loader.workers=4"], "storage"),
        (World(50, 50), 8, 50, "too_few_workers", ["loader.workers=1"], "training thread"),
        (World(20, 50, 2, handover_ms=15), 8, 20, "hand_over", ["backend.pool=thread"], "spends 15 ms taking"),
        (
            World(20, 50, 2, pause_every=21, pause_ms=500),
            8,
            20,
            "uneven_delivery",
            ["loader.prefetch=8"],
            "keeps up on average",
        ),
    ],
)
def test_advice_follows_the_cause(world, cores, cpu_ms, code, overrides, words):
    stage_ms = {"read": world.work_ms - cpu_ms, "decode": cpu_ms}
    finding = result_of(world, cores, cpu_ms, cache="cold", stage_ms=stage_ms).findings[0]
    assert (finding.code, finding.overrides) == (code, overrides)
    assert words in finding.message


@pytest.mark.parametrize("is_kept", [False, True])
def test_threads_are_not_advised_in_place_of_kept_workers(is_kept):
    finding = result_of(World(20, 50, 2, handover_ms=15), 8, 20, traits=Traits(kept_workers=is_kept)).findings[0]
    assert finding.code == "hand_over"
    assert (finding.overrides == ["backend.pool=thread"]) is ("threads" in finding.message) is (not is_kept)


@pytest.mark.parametrize(
    ("stage", "code"),
    [("decode", "costly_decode"), ("resample", "costly_resample"), ("read", "costly_read"), ("mel", "costly_features")],
)
def test_the_costliest_stage_is_named(stage, code):
    result = result_of(World(200, 50, 2), 2, 200, stage_ms={"collate": 20.0, stage: 180.0})
    assert result.findings[1].code == code
    assert result.findings[1].message.startswith("90% of preprocessing")
    assert result.summary.preprocess_ms == 200


@pytest.mark.parametrize("overrides", [[], ["backend.decoder=soundfile"]])
def test_a_slow_decoder_is_blamed_before_the_codec(overrides):
    finding = result_of(World(200, 50, 2), 2, 200, traits=Traits(quicker_decoder="".join(overrides))).findings[1]
    assert (finding.code, finding.overrides, "FLAC" in finding.message) == ("costly_decode", overrides, not overrides)


@pytest.mark.parametrize(
    ("cpu_ms", "setup", "code"),
    [
        (50, {"pool": "thread"}, "gil"),
        (20, {"traits": Traits(native_threads=True, serial_reader=True), "cache": "remote"}, "serial_reader"),
        (20, {"cache": "cold", "stage_ms": {"read": 40.0, "decode": 20.0}}, "storage_limit"),
        (200, {"corpus": replace(CORPUS, shards=2, gzipped=True)}, "too_few_shards"),
    ],
)
def test_why_more_workers_would_not_help(cpu_ms, setup, code):
    assert result_of(World(200, 10, 4), 16, cpu_ms, **setup).findings[0].code == code


@pytest.mark.parametrize(
    ("seen", "code"),
    [
        (Workers(0, 2, 1), "too_few_shards"),
        (Workers(5000, 4, 8), "nested_threads"),
        (Workers(5000, 4, 1), "cpu_limit"),
        (Workers(50_000, 4, 1), "nested_threads"),
    ],
)
def test_the_schedulers_evidence_explains_a_users_own_loader(seen, code):
    timings = Simulation(World(200, 10, 4, cpu_share=0.5)).measure().timings
    blocks = [replace(block, workers=seen) for block in timings.ranks[0].blocks]
    timings = replace(timings, ranks=[replace(timings.ranks[0], cores=2, blocks=blocks)])
    assert conclude(timings, ENVIRONMENT).findings[0].code == code


@pytest.mark.parametrize(("megabytes", "copying_ms", "is_said"), [(64, 120, True), (64, 20, False), (1, 120, False)])
def test_a_hand_over_that_fills_the_cores_is_named(megabytes, copying_ms, is_said):
    timings = Simulation(World(200, 50, 2, cpu_share=1)).measure().timings
    blocks = [replace(one, batches=[BatchFacts(megabytes * 10**6)]) for one in timings.ranks[0].blocks]
    timings = replace(timings, ranks=[replace(timings.ranks[0], cores=2, blocks=blocks)])
    built_in = conclude(timings, ENVIRONMENT, replace(SETUP, workers=2, stage_ms={"decode": 200.0 - copying_ms}))
    sampled = conclude(
        timings, ENVIRONMENT, hotspots=[Hotspot("_feed", "", 0, "hand-over", copying_ms, 0, 0, 0, False)]
    )
    for result in (built_in, sampled):
        assert (result.findings[0].code, "hand_over" in [one.code for one in result.findings]) == ("cpu_limit", is_said)


def test_torch_fast_is_suggested_only_where_it_has_work_to_save():
    def codes(**setup):
        return [finding.code for finding in result_of(World(200, 50, 2), 2, 200, **setup).findings]

    assert "faster_backend" in codes()
    assert "faster_backend" not in codes(traits=Traits()) + codes(stage_ms={"decode": 190.0, "mel": 10.0})


def test_a_deeper_queue_is_deeper_than_the_one_in_use():
    """DALI's threads share one queue, so its capacity over its threads is not its depth."""
    timings = Simulation(World(10, 50, 1, 10, pause_every=21, pause_ms=700)).measure().timings
    setup = replace(SETUP, workers=8, prefetch=8, traits=Traits(native_threads=True))
    finding = conclude(timings, ENVIRONMENT, setup).findings[0]
    assert (finding.code, finding.overrides) == ("uneven_delivery", ["loader.prefetch=16"])


@pytest.mark.slow
def test_each_code_is_made_in_one_file_and_is_documented():
    root, made = Path(audiobench.__file__).parent, set()
    for file in root.rglob("*.py"):
        for call in ast.walk(ast.parse(file.read_text())):
            if isinstance(call, ast.Call) and getattr(call.func, "id", "") in ("Finding", "Cause"):
                assert file.parent.name == "findings"
                code = call.args[0] if call.args else call.keywords[0].value
                made.update((name, file) for name in re.findall(r"(?<!== )(?<!f)'(\w+)'", ast.unparse(code)))
    documented = (Path(__file__).parents[2] / "docs/results.md").read_text().partition("## Finding codes")[2]
    files = Counter(code for code, _ in made)
    assert (len(files) > 55, set(files.values())) == (True, {1})
    assert [code for code in files if f"`{code}`" not in documented] == []


@pytest.mark.parametrize("seed", range(30))
def test_any_run_gets_its_findings_and_its_words(seed):
    pick = random.Random(seed).choice
    epoch = pick([None, 40, 300])
    world = World(
        work_ms=pick([20, 400, 3000]),
        step_ms=pick([30, 200, 2000]),
        workers=pick([0, 1, 2, 8]),
        cpu_share=pick([0, 1]),
        jitter=pick([0, 0.1, 0.6]),
        epoch=epoch,
        kind=pick(["stream", "sized", "map"]) if epoch else "stream",
        pause_every=pick([0, 0, 7, 100]),
        pause_ms=800,
        slow_every=pick([0, 0, 5, 50]),
        slow_ms=2000,
    )
    timings = Simulation(world, seed).measure(pick([0.2, 30]), distinct_batches=pick([None, 16])).timings
    result = conclude(timings, ENVIRONMENT, replace(SETUP, workers=world.workers))
    assert "The run saw" in str(result)
    assert result.findings or result.summary.verdict == "compute_bound"


def test_a_loader_that_keeps_up_gets_no_advice():
    assert result_of(World(20, 50, 2), 2, 20).findings == []


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"emulated": "sleep"}, "emulated by a sleep"),
        ({"notes": ["The backend has a note."]}, "The backend has a note."),
        ({"clips_read": 101}, "Clips were repeated"),
        ({"corpus": replace(CORPUS, path=None)}, "synthetic"),
        ({"corpus": replace(CORPUS, converted_from_clips=5000)}, "converted sample: 100 of 5,000"),
        ({"corpus": replace(CORPUS, cut_from_segments=True)}, "data=auto"),
        ({"corpus": replace(CORPUS, source_bytes=2**40)}, "larger than memory"),
    ],
)
def test_a_label_appears_only_when_it_holds(change, words):
    def said(**setup):
        result = result_of(World(20, 50, 2), 2, 20, **setup)
        return " ".join(labels(result.timings, result.setup, result.environment))

    assert words in said(**change)
    assert words not in said()


@pytest.mark.parametrize(
    ("device", "busy", "doubted"), [("cuda:0", 1, True), ("cuda:0", 0.2, False), ("cpu", 1, False)]
)
def test_padding_is_doubted_when_a_gpus_host_is_always_busy(device, busy, doubted):
    timings = Simulation(World(10, 100, 1)).measure(describe=lambda batch: (["a", "b"], [10, 2])).timings
    blocks = [
        replace(one, together=replace(one.together, usage=replace(used, thread_cpu_ms=busy * used.wall_ms)))
        for one in timings.ranks[0].blocks
        for used in [one.together.usage]
    ]
    result = conclude(replace(timings, ranks=[replace(timings.ranks[0], device=device, blocks=blocks)]), ENVIRONMENT)
    (finding,) = (one for one in result.findings if one.code == "padding")
    assert ("launching kernels" in finding.message) == doubted


def codes_and_words(result):
    return [finding.code for finding in result.findings], " ".join(finding.message for finding in result.findings)


def test_the_queue_that_is_advised_gains_what_is_predicted():
    late = World(20, 50, 2, pause_every=40, pause_ms=800)
    message = Simulation(late).measure().findings[0].message
    prefetch, gain = int(re.search(r"prefetch of (\d+)", message)[1]), float(re.search(r"([\d.]+)x", message)[1])
    before, after = (Simulation(replace(late, prefetch=depth)).true_stall(8000) for depth in (2, prefetch))
    assert (1 - after) / (1 - before) == pytest.approx(gain, abs=0.06)


def test_a_slow_loader_behind_a_hidden_queue_is_not_said_to_keep_up():
    hidden = World(70, 50, 1, hidden=64, handover_ms=0.1)
    result = Simulation(hidden).measure()
    assert (result.summary.loader_ms, result.findings[0].code) == (pytest.approx(70, rel=0.02), "waiting_for_io")


def test_a_hidden_queue_does_not_flatter_the_loader_alone(monkeypatch):
    def loader_ms():
        simulation = Simulation(World(25, 50, 1, hidden=64, handover_ms=0.1))
        stream = BatchStream(simulation, simulation.clock)
        stream.pull()
        simulation.clock.sleep(5000)
        block, _ = time_loader(simulation.feed(), stream, simulation.clock, Pace(25, 50, 1, 2), 3, 40)
        return fmean(block.loader.timed_ms)

    assert loader_ms() == pytest.approx(25, rel=0.02)
    monkeypatch.setattr("audiobench.timing.loading.READY_SHARE", 0)  # as if the declared queue were all
    assert loader_ms() < 1


@pytest.mark.parametrize(("megabytes", "code"), [(0.1, "loader_slowed"), (64, "hand_over")])
def test_a_wait_in_every_step_is_not_blamed_on_the_queue(megabytes, code):
    timings = Simulation(World(40, 50, 2)).measure().timings

    def waiting(series):
        return replace(series, wait_ms=[20.0] * len(series.wait_ms), period_ms=[70.0] * len(series.wait_ms))

    batches = [BatchFacts(int(megabytes * 1e6))]
    blocks = [
        replace(one, together=waiting(one.together), unbroken=None, batches=batches) for one in timings.ranks[0].blocks
    ]
    result = conclude(replace(timings, ranks=[replace(timings.ranks[0], blocks=blocks)]), ENVIRONMENT)
    assert result.findings[0].code == code


@pytest.mark.parametrize(("prefetch", "is_deep_enough"), [(2, False), (8, True)])
def test_a_sorted_epoch_is_advised_to_shuffle_into_a_queue_that_outlasts_a_costly_batch(prefetch, is_deep_enough):
    """Shuffled into a queue of four 50 ms steps, each batch of 320 ms still stalls, and nothing is gained."""
    world = World(0, 50, 2, prefetch, epoch=2000, cost_at=lambda at: 10 if at < 1500 else 320, kind="map")
    finding = conclude(Simulation(world).measure(seconds=120).timings, ENVIRONMENT, SETUP).findings[0]
    assert finding.code == "uneven_epoch"
    assert finding.overrides == ["loader.shuffle=true", *["loader.prefetch=8"] * (not is_deep_enough)]


@pytest.mark.parametrize(("early_ms", "code", "loader_ms"), [(5, "uneven_epoch", 44), (160, "loader_slowed", 5)])
def test_a_sorted_epoch_that_training_went_through_is_not_blamed_on_the_step(early_ms, code, loader_ms):
    """The workers note `early_ms` a batch in the first three quarters."""
    world = World(0, 50, 2, epoch=400, cost_at=lambda at: 10 if at < 300 else 320, kind="map")
    timings = Simulation(world).measure(seconds=30).timings
    rank = timings.ranks[0]
    assert (rank.epoch.trained, rank.scan) == (400, [])
    blocks = [
        replace(block, making_ms=early_ms if block.position < 300 else 160) if block.together.period_ms else block
        for block in rank.blocks
    ]
    result = conclude(replace(timings, ranks=[replace(rank, blocks=blocks)]), ENVIRONMENT, SETUP)
    assert (result.findings[0].code, result.summary.loader_ms) == (code, pytest.approx(loader_ms, rel=0.1))


def test_more_workers_are_not_advised_and_denied_at_once():
    simulation = Simulation(World(200, 50, 2))
    codes, words = codes_and_words(simulation.measure(to_device=lambda batch: simulation.clock.sleep(10) or batch))
    assert (codes[:2], "will not help" in words) == (["waiting_for_io", "device_work"], False)


def test_a_sleep_is_not_put_down_to_storage():
    own = codes_and_words(Simulation(World(200, 50, 2)).measure())[1]
    built_in = result_of(World(200, 50, 2), 8, 10, stage_ms={"read": 1.0, "decode": 9.0, "collate": 190.0})
    assert ("storage" in own, "in the stage collate" in built_in.findings[0].message) == (False, True)


@pytest.mark.parametrize("buckets", [1, 10])
def test_buckets_are_advised_only_while_they_are_off(buckets):
    timings = Simulation(World(10, 100, 1)).measure(describe=lambda batch: (["a", "b"], [10, 2])).timings
    codes, _ = codes_and_words(conclude(timings, ENVIRONMENT, replace(SETUP, buckets=buckets)))
    assert ("padding" in codes) == (buckets == 1)
