"""Other programs' load is not the loader's."""

from dataclasses import replace

import pytest

from audiobench.analysis.analysis import Analysis
from audiobench.analysis.slowdown import find_slowdown
from audiobench.report.results import conclude
from tests.support.simulation import ENVIRONMENT, Simulation, World

# On idle cores this loader takes 80 ms, and keeps up. With half a core, it does not.
SLOWED = World(work_ms=160, step_ms=100, workers=1, cpu_share=0.5)


def beside_others(world, other_cores, queued_share, **facts):
    """The result of `world`, had the kernel counted so many cores of other programs, and so much queueing."""

    def crowded(series):
        usage = series.usage
        host_cpu_ms = usage.children_cpu_ms + other_cores * usage.wall_ms
        queued_ms = queued_share * usage.children_cpu_ms
        return replace(series, usage=replace(usage, host_cpu_ms=host_cpu_ms, helpers_queued_ms=queued_ms))

    timings = Simulation(world).measure().timings
    (rank,) = timings.ranks
    names = ("model", "loader", "together")
    blocks = [replace(block, **{name: crowded(getattr(block, name)) for name in names}) for block in rank.blocks]
    rank = replace(rank, blocks=blocks, **{"cores": 2, "visible_cores": 2, "neighbours": [0]} | facts)
    return conclude(replace(timings, ranks=[rank]), ENVIRONMENT)


def codes(result):
    return [finding.code for finding in result.findings]


@pytest.mark.parametrize(("other_cores", "is_surely_slower"), [(0, True), (1.5, False)])
def test_diff_does_not_blame_the_loader_for_other_programs(other_cores, is_surely_slower):
    before = beside_others(replace(SLOWED, work_ms=80, cpu_share=1), other_cores=0, queued_share=0)
    after = beside_others(SLOWED, other_cores, queued_share=1)
    analyses = (Analysis(result.timings) for result in (before, after))
    ratio = find_slowdown(*analyses, is_like_host=True, is_same_data=True).ratio
    assert (ratio.value, ratio.interval[0] > 1.1) == (pytest.approx(2, rel=0.1), is_surely_slower)


def test_a_stall_that_other_programs_may_have_caused_gets_no_verdict_and_no_advice():
    result = beside_others(SLOWED, other_cores=1.5, queued_share=1)
    assert (result.summary.verdict, codes(result)[0]) == ("inconclusive", "other_programs")
    assert not any(finding.overrides for finding in result.findings)
    assert result.summary.other_programs_cores == pytest.approx(1.5)
    assert result.summary.epoch_stall_interval[0] <= 0
    assert str(result).startswith("Inconclusive: other programs")
    assert "other programs kept 1.5 of the job's 2 cores busy" in str(result)


@pytest.mark.parametrize(
    ("other_cores", "queued_share", "facts"),
    [
        pytest.param(0, 1, {}, id="its own workers fight for the cores"),
        pytest.param(1.5, 0, {}, id="nothing had to wait for them"),
        pytest.param(20, 1, {"visible_cores": 64}, id="they stay outside its quota"),
        pytest.param(1.5, 1, {"neighbours": []}, id="they may be ranks that did not take part"),
    ],
)
def test_programs_that_held_nothing_up_are_not_named(other_cores, queued_share, facts):
    result = beside_others(SLOWED, other_cores, queued_share, **facts)
    assert (result.summary.verdict, result.summary.other_programs_cores) == ("data_bound", 0)
    assert "other programs" not in str(result)


def test_a_loader_that_is_too_slow_on_any_cores_keeps_its_verdict_and_its_cause():
    result = beside_others(World(work_ms=400, step_ms=100, workers=1, cpu_share=0.1), other_cores=1.9, queued_share=1)
    assert (result.summary.verdict, codes(result)) == ("data_bound", ["waiting_for_io", "other_programs"])
    assert result.summary.epoch_stall_interval[0] < 1 - 100 / 360
    assert "perfect loader" not in str(result)


def test_a_loader_is_not_cleared_by_a_step_that_other_programs_slowed():
    timings = beside_others(World(work_ms=90, step_ms=100, workers=1), other_cores=1.5, queued_share=0).timings

    def on_half_a_core(series):
        half_ms = series.usage.wall_ms / 2
        usage = replace(series.usage, thread_cpu_ms=half_ms, queued_ms=half_ms, host_cpu_ms=4 * half_ms)
        return replace(series, usage=usage)

    (rank,) = timings.ranks
    blocks = [
        replace(block, model=on_half_a_core(block.model), together=on_half_a_core(block.together))
        for block in rank.blocks
    ]
    assert conclude(timings, ENVIRONMENT).summary.verdict == "compute_bound"
    summary = conclude(replace(timings, ranks=[replace(rank, blocks=blocks)]), ENVIRONMENT).summary
    assert summary.verdict == "inconclusive"
    assert summary.epoch_stall_interval[1] >= 1 - 50 / 90
