"""Real training on a simulated clock: each batch once, against a plain loop."""

from dataclasses import replace
from statistics import fmean

import pytest

from audiobench.distributed.group import RankGroup
from audiobench.report.results import conclude
from audiobench.timing.afterwards import Afterwards
from audiobench.timing.board import Board
from audiobench.timing.scripted import ScriptedTraining
from tests.support.simulation import ENVIRONMENT, Simulation, World


@pytest.fixture
def train(tmp_path):
    def train(world, seconds=30, *, lags=False, between_ms=0.0, validation_ms=0.0, copy_ms=0.0, unpinned_bytes=0):
        """The result, and the batches that were stepped on. A loop that `lags` is one batch behind its loader."""
        simulation, stepped, held = Simulation(world), [], []
        clock = simulation.clock
        feed = replace(simulation.feed(), epoch_batches=world.epoch)
        training = ScriptedTraining(
            feed, seconds, clock, RankGroup(), Board(tmp_path / "board"), first_batch_ms=world.restart_ms
        )
        batches = iter(simulation)
        next(batches)
        while not training.is_done:
            try:
                held.append(training.pull(batches.__next__))
            except StopIteration:
                with training.doing("aside"):
                    clock.sleep(validation_ms)
                clock.sleep(between_ms)
                batches = training.start_epoch(simulation.__iter__, between_ms, between_ms)
                continue
            if len(held) > lags:
                simulation.step(held[0])
                stepped.append(held.pop(0))

        training.stream.go_on_with(simulation, batches)
        if copy_ms:
            training.feed = replace(feed, to_device=lambda batch: clock.sleep(copy_ms))
        own = replace(Afterwards(training, None).time(), copies_in_step=bool(copy_ms), unpinned_bytes=unpinned_bytes)
        return conclude(training.timings([own]), ENVIRONMENT), stepped

    return train


def codes(result):
    return [finding.code for finding in result.findings]


WORLDS = {
    "keeps up": World(40, 50, workers=2, jitter=0.2),
    "near the mark": World(120, 50, workers=2, jitter=0.2),
    "starved": World(400, 50, workers=4, jitter=0.2),
    "no workers": World(30, 50, jitter=0.2),
    "a costly hand-over": World(20, 50, workers=2, handover_ms=12),
    "pauses": World(30, 40, workers=1, pause_every=60, pause_ms=700),
    "a GPU that the host runs ahead of": World(130, 50, workers=2, run_ahead=4, sees_device=True),
    "a GPU that hides the host's waits": World(40, 50, run_ahead=2, sees_device=True),
    "short epochs": World(20, 50, workers=1, epoch=20, restart_ms=500),
    "epochs of two batches": World(20, 50, workers=1, epoch=2, restart_ms=200),
}


@pytest.mark.parametrize("lags", [False, True])
@pytest.mark.parametrize("name", WORLDS)
def test_the_stall_is_a_plain_loops(train, name, lags):
    world = replace(WORLDS[name], restart_ms=WORLDS[name].restart_ms if WORLDS[name].epoch else 10)
    truth = Simulation(world, seed=1).true_epoch_stall(6000)
    summary = train(world, lags=lags)[0].summary
    assert summary.epoch_stall_share == pytest.approx(truth, abs=0.04)
    assert summary.verdict == ("data_bound" if truth > 0.1 else "compute_bound")


def test_each_batch_comes_once_and_in_order_and_epochs_end(train):
    _, stepped = train(World(10, 20, workers=2, epoch=100, step_at=lambda position: 20))
    assert len(stepped) > 150
    assert stepped == [position % 100 for position in range(1, len(stepped) + 1)]


def test_work_between_epochs_is_seen_and_counted_and_validation_is_not(train):
    world = World(4, 20, workers=1, epoch=300, restart_ms=10)
    result, _ = train(world, 20, between_ms=3000, validation_ms=5000)
    assert result.summary.epoch_stall_share == pytest.approx(1 / 3, abs=0.01)
    assert codes(result) == ["epoch_restart"]


def test_a_first_epoch_that_fills_a_cache_is_named_and_left_out(train):
    cached = set()

    def cost_at(position):
        is_new = position not in cached
        cached.add(position)
        return 60 if is_new else 1

    result, _ = train(World(0, 20, workers=1, epoch=300, restart_ms=1, cost_at=cost_at), 20)
    assert (result.summary.verdict, codes(result)) == ("compute_bound", ["first_epoch"])


@pytest.mark.parametrize("costs_ms", [(10, 110), (110, 10), (5, 30)])
def test_the_rest_of_a_sorted_epoch_is_timed_with_the_loader_alone(train, costs_ms):
    first_ms, last_ms = costs_ms
    world = World(0, 40, workers=1, epoch=20_000, kind="map", restart_ms=10)
    world = replace(world, cost_at=lambda position: first_ms + (last_ms - first_ms) * position / world.epoch)
    truth = 1 - 40 / fmean(max(40, world.cost_at(position)) for position in range(world.epoch))
    summary = train(world)[0].summary
    assert summary.epoch_stall_interval[0] - 0.01 <= truth <= summary.epoch_stall_interval[1] + 0.01
    assert summary.verdict == ("data_bound" if truth > 0.1 else "compute_bound")


def test_a_deep_queue_that_is_only_emptying_does_not_clear_its_loader(train):
    world = World(
        260, 200, workers=1, prefetch=64, restart_ms=10, step_at=lambda position: 20_000 if position == 1 else 200
    )
    assert train(world)[0].summary.verdict != "compute_bound"


def test_a_quick_loader_under_a_slow_and_uneven_step_is_cleared(train):
    result, _ = train(World(65, 1300, workers=1, jitter=0.4, epoch=5000, kind="map", handover_ms=4.5))
    assert result.summary.verdict == "compute_bound"


def test_steps_that_take_batches_in_bursts_are_cured_by_a_deeper_queue(train):
    world = World(25, 0, workers=1, restart_ms=10, step_at=lambda position: 10 if position % 8 else 170)
    (finding,) = train(world)[0].findings
    assert (finding.code, "as under accumulation" in finding.message) == ("uneven_delivery", True)


@pytest.mark.parametrize("work_ms", [20, 100])
def test_a_clear_case_ends_early(train, work_ms):
    result, _ = train(World(work_ms, 40, workers=1, epoch=50_000, kind="map", restart_ms=50))
    assert result.timings.elapsed_seconds < 13.3  # the hotspots follow


def test_a_scripts_copy_to_the_gpu_is_loading_and_unpinned_batches_are_named(train):
    result, _ = train(World(10, 50, workers=1, restart_ms=10), copy_ms=10, unpinned_bytes=10**8)
    assert (result.summary.step_ms, result.summary.stall_ms["device"]) == pytest.approx((40, 10))
    assert (result.summary.verdict, codes(result)) == ("data_bound", ["device_work", "unpinned"])


def test_a_pinned_copy_may_be_hidden_on_another_stream(train):
    result, _ = train(World(10, 50, workers=1, restart_ms=10), copy_ms=10)
    assert result.summary.stall_interval == pytest.approx((0, 0.2), abs=0.01)
    assert (result.summary.verdict, "unpinned" in codes(result)) == ("inconclusive", False)
