"""Comparisons, on an injected clock."""

import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import audiobench
from audiobench.distributed.group import RankGroup
from audiobench.experiments.compare_own import time_rounds
from audiobench.loader.feed import Feed
from audiobench.report.compare import recommendation_lines, table_rows
from audiobench.report.results import conclude, conclude_comparison
from audiobench.result.checks import Parity, StageError
from audiobench.result.rows import Ratio, Row
from audiobench.result.timings import ReadAhead
from audiobench.timing.turns import Guess, TurnTaker, time_trial
from tests.support.results import SETUP
from tests.support.simulation import ENVIRONMENT, Simulation, World

PARITY = Parity(True, None, "", 12, [StageError("mel", 1e-7, 1e-6)], None)


def one_repeat(world, seed, weights=(90, 100)):
    simulation = Simulation(world, seed)
    feed = Feed(simulation, ReadAhead(world.workers, world.workers * world.prefetch), weigh=lambda batch: weights)
    return time_trial(feed, simulation.step, 5, lambda: simulation.clock, RankGroup())


def row(name, world, seed=0, weights=(90, 100), **fields):
    repeats = [one_repeat(world, f"{name}/{seed}/{number}", weights) for number in range(6)]
    return Row([name], "measured", parity=PARITY, setup=SETUP, repeats=repeats, **fields)


def compared(*rows):
    return conclude_comparison(rows, 6, ENVIRONMENT)


@pytest.mark.slow
def test_a_setup_equals_itself_and_15_percent_is_found():
    world, equal, found = World(100, 30, workers=1, jitter=0.1), 0, 0
    for seed in range(60):
        _, same, slower = compared(
            *(row(n, replace(world, work_ms=ms), seed) for n, ms in zip("abc", (100, 100, 115), strict=True))
        ).rows
        equal += not (same.training.differs or same.preprocessing.differs)
        found += slower.training.interval[1] < 1
    assert min(equal, found) >= 54


def test_a_hand_over_does_not_let_clip_lengths_into_a_fixed_steps_ratio():
    def fixed(step_ms):
        world, rng = World(10, step_ms, 1, handover_ms=6), random.Random(step_ms)
        repeats = [one_repeat(world, seed, (rng.uniform(50, 100), 100)) for seed in range(4)]
        return Row([str(step_ms)], "measured", parity=PARITY, setup=replace(SETUP, step_is_fixed=True), repeats=repeats)

    assert compared(fixed(40), fixed(46)).rows[1].training.interval == pytest.approx([46 / 52] * 2, rel=0.011)


def test_a_large_model_hides_faster_preprocessing():
    result = compared(row("slow", World(400, 500, 1, jitter=0.01)), row("fast", World(100, 500, 1, jitter=0.01)))
    assert result.rows[1].preprocessing.value == pytest.approx(4, rel=0.02)
    assert (result.rows[1].training.differs, result.recommended) == (False, ["slow"])
    advice, consequence = recommendation_lines(result)
    assert advice.startswith("Keep slow")
    assert consequence.startswith("fast preprocesses 4.0x as fast, which pays for steps under ")


@pytest.mark.slow
def test_a_small_model_shows_it(tmp_path):
    result = compared(
        row("slow", World(400, 200, 1)), row("<b>fast", World(100, 200, 1)), Row(["x"], "skipped", "Why.")
    )
    assert recommendation_lines(result)[0] == "Use <b>fast: it trains 2.0x as fast as slow."
    assert (result.recommended, table_rows(result)[2][1:3]) == (["<b>fast"], ("skipped", "not ranked"))
    assert audiobench.load_result(result.save(tmp_path)) == result
    report = Path(tmp_path, "report.md").read_text()
    assert "Skipped x: Why." in report
    assert "<b>" not in report


def test_ratios_are_of_audio_and_not_of_batches():
    rows = compared(row("a", World(50, 100, 1)), row("b", World(100, 200, 1), weights=(180, 200))).rows
    assert (rows[1].preprocessing.value, rows[1].training.value) == pytest.approx((1, 1))


def test_each_swept_model_has_its_own_baseline():
    worlds = [(loader_ms, step_ms) for loader_ms in (400, 100) for step_ms in (20, 500)]
    result = compared(*(row(f"{one}/{two}", World(one, two, 1), model=str(two)) for one, two in worlds))
    assert [one.baseline for one in result.rows] == [0, 1, 0, 1]
    assert result.findings[0].message.endswith("100/20; 400/500.")


def test_of_setups_that_tie_the_least_change_is_recommended():
    def setup(words, work_ms):
        return replace(row(words, World(work_ms, 20, 1, jitter=0.1)), overrides=words.split())

    result = compared(setup("torch local", 200), setup("dali tarred", 99), setup("dali local", 101))
    assert result.rows[1].training.value > result.rows[2].training.value
    assert result.recommended == ["dali", "local"]


def test_other_work_is_not_ranked():
    result = compared(row("a", World(400, 20, 1), work="logmel"), row("b", World(100, 20, 1), work="waveform"))
    assert (result.recommended, result.rows[1].training, result.findings[0].code) == ([], None, "different_work")


def test_the_devices_time_is_split_four_ways():
    full, half = (one_repeat(World(125, 100, 1), 0, weights) for weights in ((75, 100), (37.5, 50)))
    shares = conclude(replace(full, ranks=full.ranks + half.ranks), ENVIRONMENT).summary.time_shares
    assert shares == pytest.approx(
        {"useful_audio": 0.45, "padding": 0.15, "waiting_for_data": 0.2, "waiting_for_ranks": 0.2, "unexplained": 0}
    )


@pytest.mark.parametrize(("work_ms", "suggested"), [(50, True), (200, False)])
def test_buckets_are_suggested_when_padding_is_the_larger_loss(work_ms, suggested):
    findings = compared(row("a", World(work_ms, 100, 1), weights=(70, 100))).rows[0].findings
    assert any(finding.overrides == ["loader.buckets=10"] for finding in findings) == suggested


@pytest.mark.parametrize(("work_ms", "is_said"), [(600, True), (200, False)])
def test_more_workers_that_load_more_slowly_are_explained(work_ms, is_said):
    def with_workers(workers, work_ms):
        setup = replace(SETUP, workers=workers, corpus=replace(SETUP.corpus, layout="parquet", shards=1))
        return replace(row(f"loader.workers={workers}", World(work_ms, 20, workers)), setup=setup)

    said = {one.code: one.message for one in compared(with_workers(1, 100), with_workers(2, work_ms)).findings}
    assert ("Its 2 workers share 1 row group" in said.get("more_workers_slower", "")) == is_said


@pytest.mark.parametrize(
    ("interval", "words"),
    [
        ((0.97, 1.04), "no difference"),
        ((0.54, 2.44), "cannot tell"),
        ((0.85, 1.02), "cannot tell"),
        ((1.02, 1.9), "1.00x"),
    ],
)
def test_only_a_narrow_interval_is_no_difference(interval, words):
    result = compared(row("a", World(100, 20, 1)), row("b", World(100, 20, 1)))
    rows = [result.rows[0], replace(result.rows[1], training=Ratio(1.0, interval))]
    assert words in table_rows(replace(result, rows=rows))[1][2]


@pytest.mark.parametrize("world", [World(100, 20, 1), World(100, 20, 4), World(80, 400, 1), World(60, 30, 0)], ids=str)
def test_brief_turns_measure_what_a_plain_loop_does(world):
    simulation = Simulation(world)
    feed = Feed(iter(simulation), ReadAhead(world.workers, 2 * world.workers))
    taker = TurnTaker(feed, simulation.step, 0.15, lambda: simulation.clock, RankGroup())
    taker.prepare()
    for _ in range(6):
        taker.take_turn()
        simulation.clock.sleep(700)  # the turns of others
    summary = conclude(taker.finish(), ENVIRONMENT).summary
    assert summary.loader_ms == pytest.approx(world.work_ms / max(1, world.workers))
    assert summary.stall_share == pytest.approx(Simulation(world).true_stall(2000), abs=0.005)


def in_turns(works_ms, seed, start_spread):
    """On a machine whose speed changes by a third every second or so. Each start of a loader has a bias of its own."""
    rng, step = random.Random(seed), Simulation(World(0, 1))
    speeds = [rng.choice((1, 1.35)) for _ in range(200)]

    def feed(work_ms):
        own_ms = work_ms * rng.lognormvariate(0, start_spread)
        world = World(0, 1, 1, restart_ms=50, cost_at=lambda _: own_ms * speeds[int(step.clock.time_ms / 1300)])
        loader = Simulation(replace(world, jitter=0.05), rng.random())
        loader.clock = step.clock
        return Feed(iter(loader), ReadAhead(1, 2))

    feeds = {str(at): lambda ms=ms: feed(ms) for at, ms in enumerate(works_ms)}
    repeats = time_rounds(feeds, step.step, 150, lambda: step.clock, RankGroup())
    return compared(*(Row([name], "measured", repeats=timings) for name, timings in repeats.items())).rows


@pytest.mark.slow
def test_turns_find_15_percent_through_drift_and_take_no_lucky_start_for_a_difference():
    assert sum(in_turns([80, 92], seed, 0.01)[1].training.interval[1] < 1 for seed in range(10)) >= 9
    assert sum(in_turns([80, 80], seed, 0.06)[1].preprocessing.differs for seed in range(10)) <= 1


@pytest.mark.slow
def test_own_loaders_are_compared_without_parity(tmp_path):
    loaders = {"short": [np.zeros(100)] * 9, "<long>": [np.zeros(900)] * 9}
    result = audiobench.compare(loaders, len, seconds=0.2)
    assert [(row.name, row.status, row.parity) for row in result.rows] == [(name, "measured", None) for name in loaders]
    assert all(words in str(result) for words in ("no parity check", "of batches per second", "give describe"))
    assert audiobench.load_result(result.save(tmp_path)) == result
    counted = audiobench.compare(loaders, len, seconds=0.2, describe=lambda batch: (["a"], [len(batch)]))
    assert ("of audio per second" in str(counted), "give describe" in str(counted)) == (True, False)


@pytest.mark.parametrize("loaders", [[[1], [2]], {"a": [1]}, {"a": [1], "b": 2}])
def test_compare_refuses_what_is_not_two_named_loaders(loaders):
    with pytest.raises(audiobench.InputError, match=r"two loaders or more|must be iterable"):
        audiobench.compare(loaders, len)


def test_a_baseline_that_may_be_waiting_is_not_kept_on_noise():
    result = compared(*(row(name, World(20, 100, 1)) for name in "ab"))
    first, second = result.rows
    assert recommendation_lines(result)[0].startswith("Keep a")
    unsure = replace(first, summary=replace(first.summary, stall_interval=(-0.1, 0.23)))
    result = replace(result, rows=[unsure, replace(second, training=Ratio(1.3, (0.15, 11)))])
    assert recommendation_lines(result)[0].startswith("Too noisy to choose: a may wait for data")
    assert [cells[-1] for cells in table_rows(result)] == ["0-23%", "0%"]


@pytest.mark.parametrize("epoch", range(8, 16))
def test_a_restart_within_a_turn_does_not_flatter_the_loader(epoch):
    simulation = Simulation(World(100, 1, epoch=epoch))
    taker = TurnTaker(simulation.feed(), simulation.step, 0.2, lambda: simulation.clock, RankGroup())
    taker.prepare(Guess(100, 1))
    assert [taker.train_for_a_turn()[1].period_ms for _ in range(4)] == [pytest.approx([101, 101])] * 4
