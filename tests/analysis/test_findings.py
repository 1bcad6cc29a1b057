from dataclasses import replace

import pytest

from audiobench.analysis.conclude import conclude
from audiobench.analysis.labels import labels
from benchmarks.simulation import ENVIRONMENT, Simulation, World
from tests.results import CORPUS, SETUP


def result_of(world, cores, cpu_ms, **setup):
    """A simulated run, on a machine of `cores`, whose loader uses `cpu_ms` of CPU time a batch."""
    simulation = Simulation(world)

    def to_device(batch):
        simulation.clock.loader_cpu_ms += cpu_ms
        return batch

    timings = simulation.measure(to_device=to_device).timings
    timings = replace(timings, ranks=[replace(timings.ranks[0], cores=cores)])
    return conclude(timings, ENVIRONMENT, replace(SETUP, workers=world.workers, **setup))


@pytest.mark.parametrize(
    ("world", "cores", "cpu_ms", "code", "overrides", "words"),
    [
        (World(200, 50, 2), 16, 200, "too_few_workers", ["loader.workers=4"], "2.0x faster (predicted)"),
        (World(200, 50, 2), 3, 200, "too_few_workers", ["loader.workers=3"], "1.5x faster (predicted)"),
        (World(200, 50, 2), 2, 200, "cpu_limit", [], "about 4 cores"),
        (World(200, 50, 2), 2, 10, "waiting_for_io", ["loader.workers=4"], "storage"),
        (World(50, 50), 8, 50, "too_few_workers", ["loader.workers=1"], "training thread"),
        (World(20, 50, 2, handover_ms=15), 8, 20, "uneven_delivery", ["loader.prefetch=4"], "keeps up on average"),
    ],
)
def test_advice_follows_the_cause(world, cores, cpu_ms, code, overrides, words):
    finding = result_of(world, cores, cpu_ms, cache="cold").findings[0]
    assert (finding.code, finding.overrides) == (code, overrides)
    assert words in finding.message


@pytest.mark.parametrize(
    ("stage", "code"),
    [("decode", "costly_decode"), ("resample", "costly_resample"), ("read", "costly_read"), ("mel", "costly_features")],
)
def test_the_costliest_stage_is_named(stage, code):
    result = result_of(World(200, 50, 2), 2, 200, stage_ms={"collate": 20.0, stage: 180.0})
    assert result.findings[1].code == code
    assert result.findings[1].message.startswith("90% of preprocessing")
    assert result.summary.preprocess_ms == 200


def test_a_loader_that_keeps_up_gets_no_advice():
    assert result_of(World(20, 50, 2), 2, 20).findings == []


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"emulated": "sleep"}, "emulated by a sleep"),
        ({"backend": "dali"}, "DALI computed the features on the CPU"),
        ({"clips_read": 101}, "Clips were repeated"),
        ({"corpus": replace(CORPUS, path=None)}, "synthetic"),
        ({"corpus": replace(CORPUS, converted_from_clips=5000)}, "converted sample: 100 of 5,000"),
        ({"corpus": replace(CORPUS, source_bytes=2**40)}, "larger than memory"),
    ],
)
def test_a_label_appears_only_when_it_holds(change, words):
    def said(**setup):
        result = result_of(World(20, 50, 2), 2, 20, **setup)
        return " ".join(labels(result.timings, result.setup, result.environment))

    assert words in said(**change)
    assert words not in said()
