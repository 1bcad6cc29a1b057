"""The step beside the loader, against the step alone, when no two batches are alike."""

import random
from dataclasses import replace

import pytest

from audiobench.analysis.contention import find_contention, own_steps_ms
from audiobench.result.timings import Block, RankTimings, ReadAhead, Timings, Usage
from audiobench.timing.recorder import EMPTY_SERIES


def series_of(periods_ms, waits_ms=None, **fields):
    zeros = [0.0] * len(periods_ms)
    return replace(EMPTY_SERIES, period_ms=periods_ms, wait_ms=waits_ms or zeros, copy_ms=zeros, **fields)


def timings_of(share, *, lags=False, is_held=True, loader_cpu_share=1.0):
    dice = random.Random(0)

    def series(steps, slowness):
        sizes = [dice.randint(1000, 4000) for _ in range(steps + 1)]
        periods_ms = [size / 20 * slowness * dice.uniform(0.97, 1.03) for size in (sizes[:-1] if lags else sizes[1:])]
        wall_ms = sum(periods_ms)
        usage = Usage(wall_ms, thread_cpu_ms=wall_ms, children_cpu_ms=loader_cpu_share * wall_ms)
        return series_of(periods_ms, size_bytes=sizes[1:], usage=usage)

    blocks = [
        Block([], series(4, 1) if is_held else EMPTY_SERIES, EMPTY_SERIES, series(8, 1 / (1 - share)), making_ms=1.0)
        for _ in range(20)
    ]
    return Timings([RankTimings(0, "", "cpu", 2, ReadAhead(2, 4), 0, 0, [], 0, [], False, blocks)], 2, 30, 30)


@pytest.mark.parametrize("share", [0.0, 0.2])
@pytest.mark.parametrize(("lags", "error"), [(False, 0.01), (True, 0.06)])
def test_it_is_found_though_batches_differ_fourfold(share, lags, error):
    found = find_contention(timings_of(share, lags=lags), 0.05)
    assert found.share == pytest.approx(share, abs=error)
    assert found.low <= share <= found.high


def test_a_loader_cannot_take_more_from_the_step_than_its_cpu_time():
    found = find_contention(timings_of(0.2, loader_cpu_share=0.02), 0.05)
    assert found.share - found.unexplained == pytest.approx(0.02)


def test_unmeasured_contention_is_not_taken_for_none():
    found = find_contention(timings_of(0.2, is_held=False), 0.05)
    assert (found.is_measured, found.high >= 0.2) == (False, True)


def test_waiting_inside_the_step_for_another_ranks_batch_is_loading():
    ranks = [series_of([60.0, 60.0], [40.0, 2.0]), series_of([60.0, 60.0], [2.0, 40.0])]
    assert own_steps_ms(ranks) == [20.0, 20.0]
