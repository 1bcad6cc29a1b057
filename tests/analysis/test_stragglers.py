"""Several ranks in simulated time: a thread each, whose clocks meet wherever real ranks would."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from audiobench.distributed.group import RankGroup
from tests.support.simulation import Simulation, World


class SimulatedGroup(RankGroup):
    def __init__(self, rank, slots, barrier, clock):
        self.rank, self.size, self._slots, self._barrier, self._clock = rank, len(slots), slots, barrier, clock

    def gather(self, value):
        self._slots[self.rank] = (self._clock.time_ms, value)
        self._barrier.wait(30)
        times, values = zip(*self._slots, strict=True)
        self._barrier.wait(30)
        self._clock.time_ms = max(times)
        return list(values)


def measure_job(worlds, seconds_of_rank=lambda rank: 10, synchronised=True):
    slots, barrier = [None] * len(worlds), threading.Barrier(len(worlds))

    def one(rank):
        simulation = Simulation(worlds[rank], seed=rank)
        group = SimulatedGroup(rank, slots, barrier, simulation.clock)

        def step(batch):
            simulation.step(batch)
            if synchronised:
                group.gather(None)

        return simulation.measure(10, step, group, describe=lambda batch: (["a"], [seconds_of_rank(rank)]))

    with ThreadPoolExecutor(len(worlds)) as pool:
        results = list(pool.map(one, range(len(worlds))))
    assert all(result == results[0] for result in results)
    return results[0]


def rank_findings(result):
    return [finding.code for finding in result.findings if finding.code.startswith("slow_rank")]


@pytest.mark.parametrize("synchronised", [True, False])
@pytest.mark.plots
def test_one_starved_rank_is_not_a_slow_model(synchronised, tmp_path):
    result = measure_job([World(10, 20, 2), World(100, 20, 2), World(10, 20, 2)], synchronised=synchronised)
    summary = result.summary
    assert (summary.verdict, summary.slowest_rank, summary.world_size) == ("data_bound", 1, 3)
    assert (summary.step_ms, summary.stall_ms["waiting"]) == pytest.approx((20, 30))
    assert summary.audio_seconds_per_second == pytest.approx(3 * 10 / 0.05)
    assert rank_findings(result) == ["slow_rank_loader"]
    report = result.save(tmp_path).with_name("report.md").read_text()
    assert "| cpu | 50 | 20 | 50 | 30 | 10" in report
    assert (tmp_path / "report-ranks.png").exists()


def test_a_rank_with_longer_clips():
    result = measure_job([World(10, 20, 2), World(10, 20, 2), World(20, 40, 2)], lambda rank: 20 if rank == 2 else 10)
    assert (result.summary.verdict, result.summary.slowest_rank) == ("compute_bound", 2)
    assert rank_findings(result) == ["slow_rank_clips"]


def test_ranks_that_all_starve_have_no_culprit():
    result = measure_job([World(100, 20, 2, jitter=0.1), World(102, 20, 2, jitter=0.1)])
    assert (result.summary.verdict, rank_findings(result)) == ("data_bound", [])


def test_one_ranks_epoch_restart_is_no_stall_on_the_others():
    result = measure_job([World(10, 20, 2, epoch=17), World(10, 20, 2, epoch=23)])
    assert result.summary.stall_share == pytest.approx(0, abs=1e-6)


def test_ranks_with_unequal_queues_take_equally_many_steps():
    result = measure_job([World(120, 20, 4), World(90, 20, 3, prefetch=4)])
    assert result.summary.stall_share == pytest.approx(1 / 3, abs=0.03)
