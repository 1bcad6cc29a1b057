"""A script's account, its memory and its page cache, from recorded figures."""

import math
import random
from dataclasses import replace

import pytest

from audiobench.analysis.account import waiting_for_ranks_ms
from audiobench.analysis.memory import growth_per_step, memory_use
from audiobench.report.results import conclude_profile
from audiobench.report.terminal import as_text
from audiobench.result.account import MemoryTrace, Spending, Startup, Vitals
from audiobench.result.hotspots import Hotspot
from audiobench.result.script import LoaderFacts, ScriptFacts
from tests.support.profiling import codes
from tests.support.simulation import ENVIRONMENT, Simulation, World

FACTS = ScriptFacts(True, "answered", "", [LoaderFacts(1, "DataLoader", "train.py:9", 2, 100)], 1, "backward")
LINE = Hotspot("read", "/train.py", 3, "decoding", 9.0, 0.0, 0.0, 0.0, True)


@pytest.fixture(scope="module")
def fed():
    return Simulation(World(10, 100, workers=2, epoch=10**5)).measure().timings


def concluded(timings, facts=FACTS, startup=None, hotspots=(LINE,), **fields):
    timings = replace(timings, ranks=[replace(timings.ranks[0], **fields)])
    return conclude_profile(facts, timings, None, list(hotspots), startup, ENVIRONMENT)


def test_preparing_counts_towards_the_stall_and_validation_does_not(fed):
    spending = [
        Spending("preparing", "step", 60, 2, hotspots=[LINE]),
        Spending("model", "step", 30, 2),
        Spending("host", "step", 10, 1),
        Spending("validation", "aside", 25, 1, loading_ms=20, every_steps=100),
    ]
    result = concluded(fed, spending=spending)
    assert (result.summary.verdict, result.summary.headline[0]) == ("data_bound", pytest.approx(0.6, abs=0.01))
    shares = {row.category: row.share for row in result.account if row.share > 0.01}
    assert shares == pytest.approx({"preparing": 0.48, "model": 0.24, "validation": 0.2, "host": 0.08}, abs=0.01)
    assert list(shares) == ["preparing", "model", "validation", "host"]
    assert codes(result) == ["preparing", "validation"]
    assert "waits for its own loader for 80%" in result.findings[1].message


def test_preparing_that_was_seen_too_seldom_gives_no_verdict(fed):
    spending = [Spending("preparing", "step", 30, 42), Spending("model", "step", 70, 2)]
    assert concluded(fed, spending=spending).summary.verdict == "inconclusive"


@pytest.mark.parametrize(("late_ms", "expected_ms"), [(0, 15), (30, 0)])
def test_ranks_wait_for_whichever_is_slow_unless_its_batch_was_late(fed, late_ms, expected_ms):
    def rank(number):
        block = fed.ranks[0].blocks[0]
        is_slow = [(step + number) % 2 for step in range(10)]
        waits_ms, backward_ms = [late_ms * slow for slow in is_slow], [5 if slow else 35 for slow in is_slow]
        together = replace(block.together, wait_ms=waits_ms, backward_ms=backward_ms)
        return replace(fed.ranks[0], blocks=[replace(block, together=together)])

    assert waiting_for_ranks_ms(replace(fed, ranks=[rank(0), rank(1)])) == expected_ms


SHAPES = {
    "a leak": (lambda step: 1e6 * step, 1e6),
    "a leak that the allocator takes in pieces": (lambda step: 16e6 * (step // 16), 1e6),
    "flat": (lambda step: 0, 0),
    "a cache that fills": (lambda step: 1e6 * min(step, 330), 0),
    "an allocator that levels off": (lambda step: 3e8 * math.log1p(step), 0),
    "ever longer batches": (lambda step: 2e8 * sum(step > at for at in (3, 20, 170, 290, 460)), 0),
    "a sawtooth": (lambda step: 1e6 * (step % 90), 0),
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("seed", range(5))
def test_only_steady_growth_is_a_leak(shape, seed):
    size_at, expected = SHAPES[shape]
    noise = random.Random(seed)
    readings = [(step, round(5e8 + size_at(step) + noise.gauss(0, 1e6))) for step in range(seed, 500, 7)]
    assert growth_per_step(MemoryTrace("training", 1, readings)) == pytest.approx(expected, rel=0.1)


def test_workers_growth_fills_the_host_unless_an_epochs_end_frees_it(fed):
    trace = MemoryTrace("worker", 4, [(step, 10**6 * step) for step in range(100)])

    def hours_left(**epoch):
        rank = replace(fed.ranks[0], vitals=Vitals([trace], 288 * 10**9), epoch=replace(fed.ranks[0].epoch, **epoch))
        return memory_use(rank, ranks_on_host=2, step_ms=100)[0].hours_left

    assert hours_left(batches=10**5, keeps_workers=False) == pytest.approx(1)
    assert hours_left(batches=1000, keeps_workers=True) == pytest.approx(1)
    assert hours_left(batches=1000, keeps_workers=False) is None


@pytest.mark.parametrize(
    ("batch_bytes", "disk_bytes", "repeats_files", "verdict", "is_said"),
    [
        (1e6, 0, False, "inconclusive", True),
        (1e6, 0, True, "compute_bound", True),
        (1e5, 0, False, "compute_bound", True),  # the epoch fits in memory
        (1e6, 1e6, False, "compute_bound", False),
    ],
)
def test_warm_files_do_not_clear_a_corpus_that_is_larger_than_memory(
    fed, batch_bytes, disk_bytes, repeats_files, verdict, is_said
):
    facts = replace(FACTS, opens_files=True, repeats_files=repeats_files)
    epoch = replace(fed.ranks[0].epoch, batches=10**5)
    result = concluded(fed, facts, epoch=epoch, vitals=Vitals([], 10**9, batch_bytes, disk_bytes))
    assert (result.summary.verdict, "page cache" in result.document().lead) == (verdict, is_said)


def test_the_training_processs_own_reading_is_not_its_loaders(fed):
    assert "page cache" not in concluded(fed, vitals=Vitals([], 10**9, 1e6, 0)).document().lead


def test_a_slow_start_is_named_with_its_caller_and_imports_are_not(fed):
    scan = replace(LINE, ms_per_batch=11e3, callers=["Trainer", "LengthGroupedSampler"])
    imports = replace(LINE, function="<module>", ms_per_batch=20e3, source="import torch")
    assert "slow_startup" not in codes(concluded(fed, startup=Startup(22, [imports])))
    said = as_text(concluded(fed, startup=Startup(33, [imports, scan])).document())
    assert "33 s, of which 11 s was in read (train.py:3), by way of Trainer > LengthGroupedSampler" in said


def test_a_costly_setting_is_named(fed):
    result = concluded(fed, replace(FACTS, switches=["anomaly_detection", "cudnn_benchmark"]))
    assert [finding.message[:28] for finding in result.findings] == ["Autograd's anomaly detection"]
