"""The search of a script's settings, on loaders whose pace is a formula."""

import random

import pytest

from audiobench.analysis.races import Epochs, speed_ratio
from audiobench.result.races import LoaderSetting, Turn
from audiobench.result.tuning import Budget
from audiobench.tuning.script_search import SettingSearch

KEYWORDS = ("num_workers", "prefetch_factor", "persistent_workers", "worker_init_fn")


def search(workers, cpu_ms=0.0, latency_ms=0.0, cores=8, restart_ms=0.0, threads=1, late_ms=0.0, **limits):
    def take_turn(setting):
        count = setting.num_workers
        pool = 1 if setting.worker_init_fn else threads
        work_ms = cpu_ms * pool**0.5
        period_ms = 20 + work_ms + latency_ms
        if count:
            period_ms = max(20, (work_ms + latency_ms) / count, work_ms / cores) + late_ms * (
                setting.prefetch_factor < 8
            )
        restart = 0.0 if setting.persistent_workers or not count else restart_ms
        return Turn(10, period_ms, period_ms - 20, restart, work_ms, work_ms / period_ms, pool, 100 * bool(count), 10)

    budget = Budget(1, cores, cores, limits.get("memory_bytes", 10**9), limits.get("shared_bytes", 10**9))
    return SettingSearch(LoaderSetting(workers), limits.get("keywords", KEYWORDS), budget, Epochs(50), take_turn)


@pytest.mark.parametrize(
    ("world", "expected"),
    [
        ({"workers": 0, "cpu_ms": 15}, LoaderSetting(1)),
        ({"workers": 0, "cpu_ms": 110}, LoaderSetting(6)),
        ({"workers": 1, "cpu_ms": 400, "cores": 4}, LoaderSetting(4)),
        ({"workers": 2, "latency_ms": 450, "cores": 2}, LoaderSetting(24)),
        ({"workers": 2, "cpu_ms": 10, "restart_ms": 500}, LoaderSetting(2, persistent_workers=True)),
        ({"workers": 2, "cpu_ms": 100, "cores": 2, "threads": 4}, LoaderSetting(2, worker_init_fn=True)),
        ({"workers": 2, "cpu_ms": 10, "late_ms": 8}, LoaderSetting(2, prefetch_factor=8)),
        ({"workers": 2, "cpu_ms": 10, "late_ms": 8, "keywords": ["num_workers"]}, LoaderSetting(2)),
        ({"workers": 2, "cpu_ms": 400, "cores": 2}, LoaderSetting(2)),
    ],
)
def test_it_finds_the_cheapest_of_the_best(world, expected):
    found = search(**world)
    best = found.run()
    assert best.num_workers <= expected.num_workers
    assert expected.changes_to(best).keys() <= {"num_workers"}
    assert Epochs(50).pace_ms(found.turns[best]) == pytest.approx(
        Epochs(50).pace_ms([found._take_turn(expected)]), rel=0.03
    )
    assert len(found.turns) <= 12


def test_a_loader_that_keeps_up_gets_one_turn():
    found = search(workers=4, cpu_ms=10)
    assert (found.run(), list(map(len, found.turns.values()))) == (LoaderSetting(4), [1])


@pytest.mark.parametrize(("limit", "name"), [({"memory_bytes": 600}, "memory"), ({"shared_bytes": 130}, "/dev/shm")])
def test_no_setting_is_tried_that_would_not_fit(limit, name):
    found = search(workers=1, latency_ms=450, **limit)
    assert (found.run().num_workers, found.short_of) == (4, name)
    assert max(setting.num_workers for setting in found.turns) == 4


def test_a_setting_that_is_refused_gives_way_to_the_next_best():
    found = search(workers=0, cpu_ms=110)
    found.run()
    found.is_allowed = lambda setting: setting.num_workers <= 1
    assert found.run() == LoaderSetting(1)


def test_a_ratios_interval_holds_the_truth_under_drift():
    dice = random.Random(0)
    held = 0
    for _ in range(200):
        drift = [dice.uniform(0.7, 1.3) for _ in range(8)]
        ours, theirs = ([ms * speed * dice.gauss(1, 0.1) for speed in drift] for ms in (10, 25))
        low, high = speed_ratio(ours, theirs, 0.0).interval
        held += low < 2.5 < high
    assert 180 <= held < 200


def test_a_restart_and_the_work_between_epochs_are_shared_among_an_epochs_steps():
    turns = [Turn(5, 10.0, 2.0, restart_ms=100.0), Turn(5, 12.0, 4.0)]
    assert Epochs(50, between_ms=50.0).paces_ms(turns) == [13.0, 15.0]
    assert Epochs(None).paces_ms(turns) == [10.0, 12.0]
