"""The timing logic, on an injected clock."""

import re
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest

from audiobench import InputError
from audiobench.analysis import analysis
from audiobench.analysis.stall import MIN_BLOCKS
from audiobench.distributed.group import RankGroup
from audiobench.loader.feed import Feed
from audiobench.report.results import conclude
from audiobench.result.timings import ReadAhead
from audiobench.timing.loop import Loop
from audiobench.timing.measurement import Measurement
from tests.support.results import SETUP
from tests.support.simulation import ENVIRONMENT, Simulation, World, share_covered


def codes(result):
    return [finding.code for finding in result.findings]


@pytest.mark.parametrize("declared", [True, False])
@pytest.mark.parametrize(("workers", "prefetch"), [(1, 2), (2, 16), (8, 2), (16, 16)])
@pytest.mark.parametrize(("loader_ms", "stall"), [(5, 0), (19, 0), (25, 0.2), (40, 0.5)])
def test_a_queue_neither_hides_nor_invents_a_stall(workers, prefetch, loader_ms, stall, declared):
    world = World(loader_ms * workers, 20, workers, prefetch, declared=declared)
    summary = Simulation(world).measure(30 if declared else 120).summary  # the blocks then cut through rounds
    assert summary.stall_share == pytest.approx(stall, abs=0.001 if declared else 0.015)
    assert (summary.loader_ms, summary.step_ms) == pytest.approx((loader_ms, 20), rel=0.01)
    assert summary.verdict == ("data_bound" if stall else "compute_bound")


def contending(world, slowness, seed=0):
    """A simulation whose step is slower, by `slowness` of its time, for as long as a worker is at work."""
    simulation = Simulation(replace(world, cpu_share=1), seed)
    clock = simulation.clock
    usage = clock.usage
    clock.stepping_ms = 0.0
    clock.usage = lambda: replace(usage(), thread_cpu_ms=clock.stepping_ms)

    def step(batch):
        is_beside_loader = any(start <= clock.time_ms < end for start, end, _ in clock.work)
        clock.sleep(step_ms := world.step_ms * (1 + slowness * is_beside_loader))
        clock.stepping_ms += step_ms

    return simulation, step


@pytest.mark.parametrize(("work_ms", "stall"), [(45, 0.2), (64, 0.375), (160, 0.75)])
def test_the_step_alone_is_timed_on_batches_that_were_pulled_ahead(work_ms, stall):
    simulation, step = contending(World(work_ms, 40, 1, restart_ms=10), 0.25)
    summary = simulation.measure(step=step).summary
    assert (summary.stall_share, summary.step_ms) == pytest.approx((stall, 40), abs=0.005, rel=0.01)
    assert summary.stall_ms["contention"] == pytest.approx(10, abs=0.5)


def test_the_lead_that_a_starved_loader_gains_meanwhile_would_hide_its_stall(monkeypatch):
    def stall():
        simulation, step = contending(World(120, 40, 2, prefetch=4, restart_ms=10), 0.25)
        return analysis.Analysis(simulation.measure(step=step).timings).block_stall.share

    assert stall() == pytest.approx(1 / 3, abs=0.01)
    monkeypatch.setattr(Loop, "_settle", lambda *given: iter(()))
    assert stall() < 0.28


@pytest.mark.parametrize("epoch", [None, 7, 100])
def test_the_step_gets_each_batch_once_and_in_order_though_the_loader_reuses_its_memory(epoch):
    simulation, step = contending(World(45, 40, 1, epoch=epoch, restart_ms=10, step_at=lambda at: 0), 0.25)
    memory, seen = np.zeros(1, int), []

    class Reusing:
        def __iter__(self):
            for memory[0] in simulation:
                yield memory

    feed = Feed(Reusing(), ReadAhead(1, 2))
    timings = Measurement(
        feed, lambda batch: seen.append(batch[0]) or step(batch), 30, lambda: simulation.clock, RankGroup()
    ).run()
    assert any(block.model.period_ms for block in timings.ranks[0].blocks)
    assert seen == [number % (epoch or 10**9) for number in range(len(seen))]


@pytest.mark.parametrize("work_ms", [10, 36, 60])
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "device", [{"run_ahead": 3}, {"run_ahead": 30}, {"sync_every": 10}, {"run_ahead": 8, "sees_device": True}]
)
@pytest.mark.slow
def test_a_host_that_runs_ahead_of_its_device(work_ms, workers, device):
    world = World(work_ms, 20, workers, **device)
    summary = Simulation(world).measure().summary
    assert summary.step_ms == pytest.approx(20, rel=0.04)
    assert summary.stall_share == pytest.approx(Simulation(world).true_stall(), abs=0.015)


@pytest.mark.parametrize("shapes", [20, 60])
@pytest.mark.parametrize(("work_ms", "workers"), [(20, 2), (100, 2), (10, 0)])
def test_a_steps_cost_on_new_shapes_fades_and_hides_no_stall(work_ms, workers, shapes):
    world = World(work_ms, 40, workers, shapes=shapes, new_shape_ms=100, jitter=0.03, restart_ms=10)
    result = Simulation(world).measure()
    assert result.summary.stall_share == pytest.approx(Simulation(world).true_stall(4000), abs=0.025)
    assert result.summary.step_ms == pytest.approx(40, rel=0.03)
    assert re.search("(9[0-9]|10[0-9]) ms longer", result.findings[codes(result).index("new_shapes")].message)


def test_a_few_shapes_that_come_again_among_thousands_show_the_stall_that_is_to_come():
    world = World(80, 25, 2, shapes=10_000, new_shape_ms=60, jitter=0.03, restart_ms=10)
    shares = [Simulation(world, seed).measure().summary.stall_share for seed in range(10)]
    assert sum(share == pytest.approx(0.375, abs=0.04) for share in shares) >= 8  # in some runs, none comes again


def test_shapes_that_never_come_again_are_the_steps_own_time():
    summary = Simulation(World(10, 20, 2, shapes=10**6, new_shape_ms=30)).measure().summary
    assert (summary.step_ms, summary.end_to_end_ms) == pytest.approx((50, 50), abs=0.1)


def test_batches_of_many_lengths_are_no_stall():
    simulation = Simulation(World(1, 0, 2, shapes=1000))
    summary = simulation.measure(step=lambda length: simulation.clock.sleep(5 + length / 10)).summary
    assert summary.stall_share == pytest.approx(0, abs=1e-3)


@pytest.mark.parametrize("workers", [0, 2, 4])
def test_epoch_restarts_are_not_stall(workers):
    world = World(30 * max(1, workers), 20, workers, epoch=15, restart_ms=500)
    result = Simulation(world).measure()
    assert result.summary.stall_share == pytest.approx(1 / 3 if workers else 0.6, abs=0.02)
    assert min(result.timings.ranks[0].restart_ms) >= 500
    assert "epoch_restart" in codes(result)


def test_an_epoch_of_hardly_more_than_a_round_is_mostly_its_restart():
    world = World(30, 20, 4, epoch=6)
    truth = Simulation(world).true_epoch_stall(600)
    assert Simulation(world).measure().summary.epoch_stall_share == pytest.approx(truth, abs=0.01)


@pytest.mark.parametrize(("every", "pause_ms"), [(20, 200), (60, 500), (100, 1000)])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_rare_pause_is_counted(every, pause_ms, workers):
    world = World(3, 20, workers, pause_every=every, pause_ms=pause_ms)
    result = Simulation(world).measure()
    assert result.summary.stall_share == pytest.approx(Simulation(world).true_stall(), abs=0.01)
    assert "pauses" in codes(result)


def test_a_pause_that_no_timed_step_caught_widens_the_interval():
    timings = Simulation(World(3, 20, 2)).measure().timings
    paused = replace(timings, ranks=[replace(timings.ranks[0], pauses_ms=[3000.0], pause_pulls=[1])])
    assert conclude(timings, ENVIRONMENT).summary.verdict == "compute_bound"
    assert conclude(paused, ENVIRONMENT).summary.verdict == "inconclusive"


def test_a_clear_answer_ends_early_and_a_close_one_uses_the_budget():
    clear = Simulation(World(40, 20, jitter=0.01)).measure(seconds=30)
    close = Simulation(World(10, 90, jitter=0.1)).measure(seconds=30)
    assert (clear.timings.look, close.timings.look) == (0, 2)
    assert clear.timings.elapsed_seconds < 12 < 25 < close.timings.elapsed_seconds < 31
    assert (close.summary.verdict, codes(close)[-1]) == ("inconclusive", "undecided")


@pytest.mark.slow
def test_the_interval_holds_the_truth_about_95_times_in_100():
    shares = [share_covered(world, 100) for world in (World(10, 90, jitter=0.15), World(400, 300, 1, jitter=0.1))]
    assert 0.92 <= sum(shares) / 2 <= 0.99


def test_the_copy_to_the_device_counts_as_loading():
    simulation = Simulation(World(10, 20, 2))
    result = simulation.measure(to_device=lambda batch: simulation.clock.sleep(5) or batch)
    assert result.summary.stall_ms == pytest.approx({"waiting": 0, "device": 5, "contention": 0, "unexplained": 0})
    assert (result.summary.verdict, codes(result)) == ("data_bound", ["device_work"])


def test_a_slower_step_is_blamed_on_loading_only_as_far_as_its_cpu_time_goes():
    simulation, step = contending(World(15, 40, 1, restart_ms=10), 1)
    simulation.world = replace(simulation.world, cpu_share=0.5)
    result = simulation.measure(step=step)
    assert result.summary.stall_share == pytest.approx(0.5, abs=0.01)
    assert (result.summary.verdict, codes(result)[0]) == ("inconclusive", "unexplained")


def test_throughput_and_padding_come_from_describe():
    summary = Simulation(World(30, 20)).measure(describe=lambda batch: (["a", "b"], [10, 5])).summary
    assert (summary.audio_seconds_per_second, summary.padding_share) == pytest.approx((15 / 0.05, 0.25))


def test_a_queue_with_no_bottom_is_never_cleared():
    result = Simulation(World(10, 20, 1, 10**5, declared=False)).measure(seconds=5)
    assert result.summary.verdict == "inconclusive"
    assert "queue_depth_unknown" in codes(result)


def test_a_measurement_reads_its_timings_once(monkeypatch):
    timings, calls = Simulation(World(60, 20, 2)).measure().timings, []
    for name in ("counted_steps", "estimate_stall", "load_of", "fit"):
        real = getattr(analysis, name)
        monkeypatch.setattr(analysis, name, lambda *given, real=real: calls.append(real) or real(*given))
    assert conclude(timings, ENVIRONMENT, SETUP).summary.verdict == "data_bound"
    assert len(calls) == len(set(calls)) == 4


def test_a_generator_that_runs_out():
    def measure(batches):
        simulation = Simulation(World(20, 20, jitter=0.5))
        feed = Feed(islice(simulation, batches), ReadAhead(0, 0))
        return Measurement(feed, simulation.step, 30, lambda: simulation.clock, RankGroup()).run()

    assert len(measure(300).ranks[0].blocks) >= MIN_BLOCKS
    with pytest.raises(InputError, match="ended after 30 batches"):
        measure(30)


def test_epochs_that_are_mostly_their_restart_keep_to_the_budget():
    result = Simulation(World(1, 2, 1, epoch=8, restart_ms=1000)).measure(30)
    assert (result.timings.elapsed_seconds < 45, result.summary.verdict) == (True, "data_bound")


@pytest.mark.parametrize(("workers", "prefetch"), [(8, 4), (16, 2)])
def test_the_rounds_of_hidden_workers_that_drift_apart_are_no_pauses(workers, prefetch):
    world = World(30 * workers, 20, workers, prefetch, declared=False, jitter=0.08, handover_ms=1.5, restart_ms=60)
    for seed in range(8):
        result = Simulation(world, seed).measure()
        assert result.summary.stall_share == pytest.approx(0.335, abs=0.025)
        assert not result.timings.ranks[0].pauses_ms
