from dataclasses import astuple

import pytest

from audiobench.timing.storage_probe import Probe, Request, storage_of


def probe(latency_ms=20, megabytes_per_second=25, is_shared=True):
    """A client that takes 2 ms for a request and 4 for a megabyte, and 100 clips of half a megabyte."""
    transfer_ms = 500 / megabytes_per_second
    lone = Request(0.5, latency_ms + transfer_ms + 4, 4)
    crowded = Request(0.5, latency_ms + 32 * transfer_ms, 0) if is_shared else lone
    wall_ms = latency_ms + 2 + 100 * transfer_ms / (1 if is_shared else 32)
    return Probe([Request(1e-6, latency_ms + 2, 2)] * 5, [lone] * 5, [crowded] * 100, wall_ms, 0.1 * wall_ms)


def test_a_links_own_figures_are_found():
    assert astuple(storage_of([probe()] * 3)) == pytest.approx((20, 25, True, 2, 4))


def test_one_slow_moment_changes_nothing():
    assert storage_of([probe(), probe(60, 8), probe()]) == storage_of([probe()] * 3)


def test_where_only_each_connection_is_slow_that_counts_as_latency():
    storage = storage_of([probe(is_shared=False)] * 3)
    assert (storage.is_saturated, storage.latency_ms) == (False, pytest.approx(40))
