"""The searches, on an injected clock."""

import random
from dataclasses import replace
from statistics import fmean

import pytest

from audiobench.analysis.analysis import Analysis
from audiobench.distributed.group import RankGroup
from audiobench.loader.feed import Feed
from audiobench.result.answer import Traits
from audiobench.result.timings import ReadAhead
from audiobench.result.tuning import BatchTrial, Budget, Setting
from audiobench.timing.turns import TurnTaker, rate_of_a_turn, time_trial
from audiobench.tuning.batch_size import knee, search_sizes
from audiobench.tuning.confirm import confirm, run_off
from audiobench.tuning.search import Search, Space
from tests.support.results import SETUP
from tests.support.simulation import SimulatedClock, Simulation, World

BUDGET = Budget(1, 8, 8, 10**12, 10**12)


def search(world_of, start=1, budget=BUDGET, worker_bytes=0, in_turns=None, setup=None):
    def attempt(setting):
        if (world := world_of(setting)) is None:
            return None
        simulation = Simulation(replace(world, workers=setting.workers, prefetch=setting.prefetch))
        feed = Feed(simulation, ReadAhead(setting.workers, setting.workers * setting.prefetch))
        timings = time_trial(feed, simulation.step, 10, lambda: simulation.clock, RankGroup())
        return replace(timings, ranks=[replace(timings.ranks[0], cores=budget.cores, worker_bytes=worker_bytes)])

    searching = Search(Setting(start, "process", 2), Space(budget), attempt, setup, in_turns)
    return searching.run(), searching


@pytest.mark.parametrize("start", [0, 1, 3, 16])
@pytest.mark.parametrize(("step_ms", "workers"), [(12, 4), (100, 1), (2000, 0), (2.1, 19)])
def test_the_fewest_workers_that_keep_the_model_fed(start, step_ms, workers):
    best, searching = search(lambda setting: World(40, step_ms), start)
    assert best == Setting(workers, "process", 2)
    assert len(searching.repeats) <= 8


@pytest.mark.parametrize("start", [1, 3, 8])
@pytest.mark.parametrize("handover_ms", [0.6, 1.2, 2])
@pytest.mark.slow
def test_a_hand_over_does_not_hide_a_loader_that_is_slower_than_the_step(start, handover_ms):
    assert search(lambda setting: World(40, 12, handover_ms=handover_ms), start)[0].workers == 4


@pytest.mark.parametrize("start", [1, 32])
def test_busy_workers_stop_at_the_cores(start):
    def world_of(setting):
        crowding = max(1, setting.workers / 8)
        return World(200 * crowding, 2, cpu_share=1 / crowding)

    assert search(world_of, start)[0].workers == 8


@pytest.mark.parametrize(("work_ms", "step_ms"), [(4, 1), (0.1, 4)], ids=["starved", "fed"])
def test_a_turn_that_draws_long_clips_is_no_slower_for_that(work_ms, step_ms):
    def seconds_at(position):
        return 2 + position * 7 % 29

    world = World(0, 0, 1, cost_at=lambda at: work_ms * seconds_at(at), step_at=lambda at: step_ms * seconds_at(at))
    simulation = Simulation(world)
    feed = simulation.feed(weigh=lambda at: (seconds_at(at), seconds_at(at)))
    earlier = time_trial(feed, simulation.step, 10, lambda: simulation.clock, RankGroup())
    taker = TurnTaker(feed, simulation.step, 0.25, lambda: simulation.clock, RankGroup())
    taker.prepare(earlier)
    rates = [rate_of_a_turn(taker, Analysis(earlier), 16) for _ in range(8)]
    assert rates == pytest.approx([1 / 64] * 8, rel=0.03)


@pytest.mark.parametrize(("backend", "goes_further"), [("dali", False), ("torch", True)])
def test_idle_cores_earn_dali_no_more_threads_and_no_deeper_queue(backend, goes_further):
    def world_of(setting):
        crowding = max(1, setting.workers / 2)
        return World(250 * crowding, 2, cpu_share=0.82 / crowding)

    _, searching = search(
        world_of,
        budget=Budget(1, 2, 2, 10**12, 10**12),
        setup=replace(SETUP, traits=Traits(native_threads=backend == "dali")),
    )
    assert any(one.workers > 2 for one in searching.repeats) == goes_further
    assert any(one.prefetch > 2 for one in searching.repeats) == goes_further


def test_threads_win_when_the_hand_over_is_the_limit():
    best, _ = search(lambda setting: World(20, 10, handover_ms=15 * (setting.pool == "process"), cpu_share=1))
    assert (best.pool, best.workers) == ("thread", 2)


def test_a_deeper_queue_rides_out_late_batches():
    best, _ = search(lambda setting: World(5, 20, pause_every=20, pause_ms=150), budget=replace(BUDGET, cores=1))
    assert best.workers * best.prefetch >= 8


def test_memory_bounds_the_workers():
    _, searching = search(
        lambda setting: World(400, 2), budget=replace(BUDGET, memory_bytes=10**10), worker_bytes=10**9
    )
    assert max(setting.workers for setting in searching.repeats) == 8


def test_a_trial_that_fails_is_passed_over():
    best, searching = search(lambda setting: World(40, 5) if setting.workers < 6 else None, start=8)
    assert (best.workers, searching.repeats[Setting(8, "process", 2)]) == (5, [])
    assert search(lambda setting: None)[0] is None


@pytest.mark.parametrize(
    ("gain", "is_cheaper", "fewest", "most"), [(1, False, 0, 25), (1.3, False, 490, 500), (0.9, True, 0, 10)]
)
@pytest.mark.parametrize("rounds", [0, 10])
def test_only_a_real_gain_is_confirmed(gain, is_cheaper, fewest, most, rounds):
    pair, words = noisy(1, gain), {"overrides": [], "predicted_gain": 2, "is_cheaper": is_cheaper}
    assert fewest <= sum(confirm(pair, rounds, **words).confirmed for _ in range(500)) <= most


def noisy(*speeds):
    rng = random.Random(0)
    return [lambda speed=speed: speed * rng.lognormvariate(0, 0.05) for speed in speeds]


def test_a_failed_run_settles_nothing():
    pair = [lambda: 1, lambda: None]
    assert not confirm(pair, 10, overrides=[], predicted_gain=2, is_cheaper=True).confirmed
    assert run_off(pair, 10) == []


def test_a_run_off_drops_the_slow_and_ranks_the_rest():
    turns = []
    speeds = run_off([*noisy(0.93, 1), lambda: turns.append(0) or 0.5], 10)
    assert (speeds, len(turns)) == (pytest.approx([0.93, 1, 0.5], rel=0.05), 3)


def test_a_lucky_trial_loses_the_run_off():
    def world_of(setting, luck=1.0):
        workers, work_ms = max(1, setting.workers), 110 if setting.pool == "thread" else 100
        return World(luck * work_ms * workers, 20, cpu_share=1 / workers)

    def lucky(setting):
        return world_of(setting, 0.8 if setting.pool == "thread" else 1)

    def in_turns(settings, judge):
        return judge([lambda one=one: one.workers / world_of(one).work_ms for one in settings], 10)

    budget = replace(BUDGET, cores=1, physical_cores=1)
    assert search(lucky, budget=budget)[0].pool == "thread"
    best, searching = search(lucky, budget=budget, in_turns=in_turns)
    assert best.pool == "process"
    assert 88.5 < searching.readings[best].pace_ms <= 100  # and not the lucky trial's 88


def test_a_setting_that_sat_out_the_run_off_cannot_win(monkeypatch):
    """The run-off takes the luck out of the best trial, which leaves the slowest within 3% of it."""
    paces_ms, judged = {5: 100, 4: 104, 3: 104.5, 2: 105, 1: 105.5}, []
    monkeypatch.setattr(Search, "_workers_and_pools", lambda _: (Setting(one, "process", 2) for one in paces_ms))
    monkeypatch.setattr(Search, "_queues", lambda _: ())

    def in_turns(settings, judge):
        judged.extend(one.workers for one in settings)
        return judge([lambda: 1 for _ in settings], 10)

    best, _ = search(lambda one: World(paces_ms[one.workers] * one.workers, 2), in_turns=in_turns)
    assert (judged, best.workers) == ([5, 4, 3, 2], 2)


@pytest.mark.parametrize(("best", "fills"), [((2, "process"), True), ((8, "process"), False), ((2, "thread"), False)])
def test_idle_cores_are_filled_only_by_adding_processes(monkeypatch, best, fills):
    monkeypatch.setattr(Search, "_workers_and_pools", lambda _: [Setting(*best, 2)])

    def world_of(setting):
        crowding = setting.workers / 2
        return World(250 * crowding, 2, cpu_share=0.9 / crowding)

    _, searching = search(world_of, budget=Budget(1, 2, 2, 10**12, 10**12))
    assert any(one.workers == 4 for one in searching.repeats) == fills


@pytest.mark.parametrize("step_ms", [2, 15, 50])
def test_brief_turns_see_each_loaders_steady_state(step_ms):
    """A full queue, left from the wait for its turn, would hide the slow loaders."""
    worlds = [World(80, step_ms, workers, prefetch) for workers, prefetch in ((0, 2), (2, 2), (4, 16), (8, 2))]
    simulations, clock = [Simulation(world) for world in worlds], SimulatedClock()
    takers = []
    for simulation in simulations:
        simulation.clock = clock
        takers.append(TurnTaker(simulation.feed(), simulations[0].step, 0.25, lambda: clock, RankGroup()))
        takers[-1].prepare()
    turn_seconds = fmean(taker.training_turn_ms() for taker in takers) / 1e3
    start_ms = clock.now_ms()
    measured = [fmean(taker.train_for_a_turn()[1].period_ms) for taker in takers * 2]
    assert (clock.now_ms() - start_ms) / 8e3 == pytest.approx(turn_seconds, rel=0.2)
    assert measured == pytest.approx([80 + step_ms, *(max(step_ms, ms) for ms in (40, 20, 10))] * 2, rel=0.01)


@pytest.mark.parametrize(
    ("start", "most", "wanted"), [(4, 10**6, 128), (1024, 10**6, 256), (4, 60, 48), (256, 60, 32), (2, 0.5, None)]
)
def test_the_knee_within_memory(start, most, wanted):
    def probe(size):
        if size > most:
            return BatchTrial(size, "out_of_memory")
        return BatchTrial(size, "measured", None, size / (10 + size), size / most)

    assert knee(search_sizes(start, probe, on_host=False)) == wanted


def test_a_hosts_memory_is_never_overrun():
    trials = search_sizes(4, lambda size: BatchTrial(size, "measured", None, size, size / 15), on_host=True)
    assert [trial.size for trial in trials] == [4, 8, 12]


def test_threads_are_tried_when_no_process_runs():
    assert search(lambda setting: World(40, 12) if setting.pool == "thread" else None)[0] == Setting(4, "thread", 1)
