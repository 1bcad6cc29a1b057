from dataclasses import replace

import pytest

from audiobench.analysis.analysis import Analysis
from tests.support.simulation import Simulation, World


@pytest.mark.parametrize(("ready_ms", "limit"), [([119.0, 2.5], "latency"), ([75.0, 77.0], "hand_over")])
def test_one_pause_of_the_training_thread_is_not_taken_for_the_hand_over(ready_ms, limit):
    timings = Simulation(World(80, 20, 1)).measure().timings
    (rank,) = timings.ranks
    alone = next(block for block in rank.blocks if block.loader.period_ms)
    waits_ms = [*ready_ms, *alone.loader.wait_ms[2:]]
    paused = replace(alone, loader=replace(alone.loader, wait_ms=waits_ms))
    blocks = [block for block in rank.blocks if not block.loader.period_ms]
    model = Analysis(replace(timings, ranks=[replace(rank, blocks=[*blocks, paused])])).model
    assert (model.load.handover_ms, model.limit) == (min(ready_ms), limit)
