"""Whether every rank has a loader follows from what each says, and not from how long it takes to say it."""

import pytest
import torch.distributed as dist

from audiobench.script import ranks
from audiobench.script.ranks import LOADS, Ranks


@pytest.mark.parametrize(("second_rank_says", "all_load"), [([b"1", LOADS], True), ([b"1", b"2"], False)])
def test_a_rank_that_is_an_hour_behind_is_waited_for(monkeypatch, second_rank_says, all_load):
    store, first, hours = dist.HashStore(), Ranks(), []

    def an_hour_passes(seconds):
        store.set("rank 1", second_rank_says[len(hours)])
        hours.append(1)

    first.size, first._store = 2, store
    monkeypatch.setattr(ranks.time, "sleep", an_hour_passes)
    monkeypatch.setattr(ranks.time, "monotonic", lambda: 3600 * len(hours))
    assert first.all_load(backward_passes=2) == all_load
    assert len(hours) == 2
