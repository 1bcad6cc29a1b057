"""Loaders and steps that are not the same throughout, on an injected clock, against plain epochs."""

import math
import re
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from audiobench.analysis.delivery import queue_wait_ms
from audiobench.distributed.group import RankGroup
from audiobench.loader.feed import Feed
from audiobench.report.results import conclude
from audiobench.report.terminal import as_text
from audiobench.result.timings import ReadAhead
from audiobench.timing.measurement import Listener, Measurement
from tests.support.results import SETUP
from tests.support.simulation import ENVIRONMENT, Simulation, World


def world(work_ms=0, step_ms=50, workers=2, **more):
    return World(work_ms, step_ms, workers, **{"jitter": 0.02, "handover_ms": 0.4, "restart_ms": 60} | more)


def truth_of(one):
    return Simulation(replace(one, epoch=None) if one.epoch == LONG else one, -1).true_epoch_stall(12_000)


def finding(result, code):
    return next(one for one in result.findings if one.code == code)


LONG = 10**6
RISING = world(epoch=2000, cost_at=lambda at: 20 + 280 * at / 2000, kind="map")
COSTLY_FIRST = world(epoch=2000, cost_at=lambda at: 10 + 190 * math.exp(-at / 400), kind="map")
LOGGING = world(120, 30, slow_every=50, slow_ms=970)
DECISIVE = {
    "rising": RISING,
    "costly first": COSTLY_FIRST,
    "cache runs out": world(epoch=1500, cost_at=lambda at: 20 if at < 600 else 200, kind="map"),
    "slow restart": world(40, epoch=300, restart_ms=5000, kind="map"),
    "short epochs": world(40, epoch=40, restart_ms=2000, kind="sized"),
    "short epochs, no len": world(40, epoch=40, restart_ms=2000),
    "short epochs, starved": world(160, epoch=40, restart_ms=2000, kind="sized"),
    "logging": LOGGING,
    "accumulation": world(160, 40, slow_every=4, slow_ms=120),
    "hidden queue": world(70, workers=1, hidden=64),
}
HARD = {
    "both follow the length": replace(RISING, step_at=lambda at: 30 + 30 * at / 2000),
    "saving": world(72, 30, slow_every=100, slow_ms=3970),
    "rare pause": world(workers=1, cost_at=lambda at: 20 + 8000 * (at % 400 == 0)),
    "refill": world(cost_at=lambda at: 20 + 15_000 * (at % 500 < 2)),
    "refill beyond reach": world(cost_at=lambda at: 80 + 15_000 * (at % 1500 < 2)),
    "tail": world(100, workers=8, tail_share=0.004, pause_ms=5000, epoch=LONG, kind="map"),
    "rising stream": replace(RISING, kind="stream"),
    "slowly rising": world(epoch=20_000, cost_at=lambda at: 20 + 280 * at / 20_000, kind="sized"),
    "falling stream": replace(COSTLY_FIRST, kind="sized"),
    "cache of a stream": world(epoch=1500, cost_at=lambda at: 20 if at < 600 else 200),
    "logging, deep queue": replace(LOGGING, prefetch=8),
    "long clips last": world(epoch=5000, cost_at=lambda at: 20 + 1500 * (at / 5000) ** 30, kind="map"),
}


@pytest.mark.parametrize("name", DECISIVE)
def test_the_verdict_is_that_of_a_whole_epoch(name):
    truth = truth_of(DECISIVE[name])
    for seed in range(3):
        summary = Simulation(DECISIVE[name], seed).measure().summary
        assert summary.epoch_stall_share == pytest.approx(truth, abs=0.03)
        assert summary.verdict == ("data_bound" if truth > 0.1 else "compute_bound")


@pytest.mark.parametrize("name", HARD)
def test_what_cannot_be_decided_is_left_open_with_a_budget(name):
    truth = truth_of(HARD[name])
    for seed in range(3):
        result = Simulation(HARD[name], seed).measure()
        low, high = result.summary.epoch_stall_interval
        assert low - 0.01 <= truth <= high + 0.01
        assert result.summary.verdict in ("inconclusive", "data_bound" if truth > 0.1 else "compute_bound")
        assert result.summary.verdict != "inconclusive" or "seconds=" in finding(result, "undecided").message


@pytest.mark.parametrize("name", ["rare pause", "refill", "refill beyond reach", "rising stream"])
def test_the_budget_that_is_named_settles_it(name):
    seconds = 30
    for _ in range(2):  # the first may only show that a long first wait is a pause
        if (result := Simulation(HARD[name]).measure(seconds)).summary.verdict == "inconclusive":
            seconds = int(re.search(r"seconds=(\d+)", finding(result, "undecided").message)[1])
    assert Simulation(HARD[name]).measure(seconds).summary.verdict == "data_bound"


@pytest.mark.slow
def test_pauses_at_random_are_not_taken_for_regular_ones():
    truth, intervals = truth_of(HARD["tail"]), []
    for seed in range(40):
        intervals.append(Simulation(HARD["tail"], seed).measure().summary.epoch_stall_interval)
    assert sum(low <= truth <= high for low, high in intervals) >= 36


@pytest.mark.parametrize(
    ("epoch", "every", "seconds"), [(64_000, 250, 30), (64_000, 400, 30), (20_000, 500, 90), (100_000, 500, 90)]
)
def test_a_scan_does_not_fall_in_step_with_regular_pauses(epoch, every, seconds):
    pausing = world(epoch=epoch, cost_at=lambda at: 30 + 14 * every * (at % every == every // 2), kind="map")
    assert Simulation(pausing).true_epoch_stall(2000) > 0.15
    assert Simulation(pausing).measure(seconds).summary.verdict != "compute_bound"


def test_two_pauses_that_are_met_again_are_no_cycle():
    twice = world(workers=8, epoch=250, cost_at=lambda at: 100 + 5000 * (at in (28, 50)), kind="sized")
    low, high = Simulation(twice).measure().summary.epoch_stall_interval
    assert low < truth_of(twice) < high


def test_a_brief_and_very_costly_part_is_found_by_the_scan():
    island = world(epoch=5000, cost_at=lambda at: 900 if 2200 < at < 2500 else 20, kind="map")
    summary = Simulation(island).measure().summary
    assert (truth_of(island) > 0.3, summary.verdict) == (True, "data_bound")


@pytest.mark.parametrize(
    ("one", "mechanism", "fault"),
    [
        (RISING, "audiobench.analysis.epochs.with_rest_of_epoch", lambda stall, rank: stall),
        (DECISIVE["slow restart"], "audiobench.analysis.corrections.with_restarts", lambda stall, timings: stall),
        (HARD["refill"], "audiobench.analysis.corrections.with_pauses", lambda stall, *_: stall),
    ],
    ids=["the rest", "restarts", "pauses"],
)
def test_each_mechanism_is_needed(one, mechanism, fault, monkeypatch):
    monkeypatch.setattr(mechanism, fault)
    assert Simulation(one).measure().summary.epoch_stall_share != pytest.approx(truth_of(one), abs=0.05)


def test_a_queue_that_stays_full_behind_a_slow_copy_is_not_waited_out():
    simulation = Simulation(world(60))
    result = simulation.measure(8, to_device=lambda batch: simulation.clock.sleep(100) or batch)
    assert result.timings.elapsed_seconds < 20
    assert result.summary.stall_share == pytest.approx(2 / 3, abs=0.02)


def test_stall_share_leaves_restarts_out():
    result = Simulation(DECISIVE["short epochs"]).measure(keeps_workers=False)
    assert result.summary.stall_share < 0.03 < 0.45 < result.summary.epoch_stall_share
    assert "training waits 5" in str(result)
    assert result.findings[0].code == "epoch_restart"
    assert "persistent_workers=True, training should be up to 2.0x" in result.findings[0].message


@pytest.mark.parametrize(
    ("one", "words"),
    [
        (RISING, r"The run saw \d+ of 2,000 batches \(.*\), from across the epoch"),
        (world(160), r"The run saw the first \d+ batches \(.*\) of a stream, in \d+ s, and would miss a later pause"),
        (DECISIVE["short epochs"], "The run saw a whole epoch, of 40 batches"),
    ],
)
def test_the_verdict_says_what_was_seen(one, words):
    assert re.search(words, str(Simulation(one).measure()).splitlines()[1])


def test_a_slow_step_behind_many_workers_is_timed_briefly_and_says_so_first():
    simulation, said = Simulation(world(800, 2000, 8, jitter=0)), []
    feed, clock = Feed(simulation, ReadAhead(8, 16)), simulation.clock
    listener = Listener(announce=lambda seconds: said.append((clock.time_ms, seconds)))
    elapsed_s = Measurement(feed, simulation.step, 10, lambda: clock, RankGroup()).run(listener).elapsed_seconds
    assert (said[-1][0] < 15_000, said[-1][1]) == (True, pytest.approx(elapsed_s, rel=0.3))
    assert elapsed_s < 35


@pytest.mark.parametrize(("seconds", "is_rough"), [(6, True), (30, False)])
def test_the_loader_alone_gets_enough_batches_or_the_report_says_so(seconds, is_rough):
    result = Simulation(world(300, 400, 1)).measure(seconds, distinct_batches=16)
    assert ("The loader alone was timed on only" in as_text(result.document())) is is_rough


@pytest.mark.parametrize(("repeats", "verdict"), [(True, "inconclusive"), (False, "compute_bound")])
def test_a_loader_that_repeated_clips_may_have_flattered_is_not_cleared(repeats, verdict):
    setup = replace(SETUP, first_sight_ms=60, repeats_clips=repeats)
    result = conclude(Simulation(world(80)).measure().timings, ENVIRONMENT, setup)
    assert (result.summary.verdict, "repeated_clips" in [one.code for one in result.findings]) == (verdict, repeats)


@given(st.lists(st.floats(0, 500), min_size=1, max_size=60), st.floats(1, 200), st.integers(0, 20))
def test_a_deeper_queue_never_waits_longer(making_ms, step_ms, capacity):
    deeper, shallower = (queue_wait_ms(making_ms, step_ms, depth) for depth in (capacity + 1, capacity))
    assert deeper <= shallower + 1e-9
    assert queue_wait_ms(making_ms, step_ms, 0) == pytest.approx(sum(making_ms) / len(making_ms))


def test_a_wait_that_the_loaders_pace_does_not_explain_goes_on_in_the_rest_of_an_uneven_epoch():
    timings = Simulation(world(epoch=5000, cost_at=lambda at: 2 + at / 500, kind="map")).measure().timings
    (rank,) = timings.ranks

    def for_second_loader(series):
        return replace(series, wait_ms=[50.0] * len(series.wait_ms), period_ms=[100.0] * len(series.wait_ms))

    blocks = [replace(block, together=for_second_loader(block.together)) for block in rank.blocks]
    summary = conclude(replace(timings, ranks=[replace(rank, blocks=blocks)]), ENVIRONMENT).summary
    assert summary.stall_share == pytest.approx(0.5, abs=0.01)


def test_a_pace_that_rose_while_the_queue_hid_it_keeps_a_stream_from_being_cleared():
    timings = Simulation(world(60)).measure().timings
    (rank,) = timings.ranks
    blocks = [replace(block, making_ms=8 + block.position / 2 if block.batches else None) for block in rank.blocks]
    assert conclude(timings, ENVIRONMENT).summary.verdict == "compute_bound"
    result = conclude(replace(timings, ranks=[replace(rank, blocks=blocks)]), ENVIRONMENT)
    assert (result.summary.verdict, bool(finding(result, "drift"))) == ("inconclusive", True)


def test_a_slow_spell_is_not_taken_for_a_costly_start():
    simulation = Simulation(world(epoch=LONG, kind="map"))
    simulation.world = replace(simulation.world, cost_at=lambda at: 200 if simulation.clock.time_ms < 9000 else 20)
    summary = simulation.measure().summary
    assert (summary.verdict, summary.stall_interval[1] > 0.45) == ("inconclusive", True)


def test_a_cost_that_rises_is_not_doubted_for_its_cheap_start():
    rising = world(epoch=1000, kind="map", workers=0, cost_at=lambda at: 0.01 + at / 50)
    summary = Simulation(rising).measure().summary
    assert summary.verdict == "data_bound"
    assert summary.stall_interval[0] < 1 / 6 < summary.stall_interval[1]
