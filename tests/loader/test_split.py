import math
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from audiobench import InputError
from audiobench.corpus.catalog import Catalog, Clip, Clips
from audiobench.corpus.storage.sources import Source
from audiobench.corpus.storage.tars import TarMember, runs
from audiobench.loader.splitting import epoch_order, even_parts, rank_shares, scatter
from tests.support.epochs import bytes_read, read_epoch, write_uneven_shards


def catalog_of(sizes, layout="tarred"):
    clips = [
        Clip(
            f"{shard}/{at}", TarMember(str(shard), 1, position=at) if layout == "tarred" else Source(f"{shard}/{at}", 1)
        )
        for shard, size in enumerate(sizes)
        for at in range(size)
    ]
    return Catalog(layout, Clips.of(clips))


@given(
    sizes=st.lists(st.integers(1, 40), min_size=1, max_size=8),
    layout=st.sampled_from(["local", "tarred"]),
    ranks=st.integers(1, 9),
    batch_size=st.integers(1, 9),
    seed=st.none() | st.integers(0, 99),
)
def test_each_policy_keeps_its_promise(sizes, layout, ranks, batch_size, seed):
    catalog = catalog_of(sizes, layout)
    order, everything = epoch_order(catalog, seed), Counter(catalog.clips)
    for policy in ("exact", "pad", "drop"):
        if policy == "drop" and ranks > sum(sizes):
            with pytest.raises(InputError, match="leaves nothing"):
                rank_shares(order, ranks, batch_size, policy)
            continue
        shares = rank_shares(order, ranks, batch_size, policy)
        delivered = Counter(clip for share in shares for clip in share)
        assert len(shares) == ranks
        assert (delivered - everything).total() <= (ranks - 1 if policy == "pad" else 0)
        assert (everything - delivered).total() <= (ranks - 1 if policy == "drop" else 0)
        assert policy == "exact" or len({math.ceil(len(share) / batch_size) for share in shares}) == 1


@given(clips=st.integers(0, 99), workers=st.integers(1, 9), batch_size=st.integers(1, 9))
def test_workers_add_no_short_batch(clips, workers, batch_size):
    parts = even_parts(range(clips), workers, batch_size)
    batches = [math.ceil(len(part) / batch_size) for part in parts]
    assert [clip for part in parts for clip in part] == list(range(clips))
    assert sum(batches) == math.ceil(clips / batch_size)
    assert max(batches) - min(batches) <= 1


def test_whole_shards_are_used_only_where_they_cost_nothing():
    def sizes_of_shares(sizes):
        return [len(share) for share in rank_shares(catalog_of(sizes).clips, 2, 8, "pad")]

    assert sizes_of_shares([31, 27]) == [31, 27]
    assert sizes_of_shares([40, 18]) == [29, 29]


@pytest.mark.slow
def test_a_measurement_starts_all_over_a_sorted_shard():
    clips = catalog_of([50_000]).clips
    order = scatter(clips, seed=0, unit=1)
    starts = [run[0].position for run in runs(clip.source for clip in order[:5000])]
    assert sorted(order, key=lambda clip: clip.source.position) == list(clips)
    assert min(starts) < 10_000 < 40_000 < max(starts)


@pytest.mark.parametrize(("shards", "ranks", "workers"), [(1, 4, 3), (3, 2, 0), (5, 3, 2), (5, 1, 3)])
@pytest.mark.slow
def test_real_loaders_follow_the_plan(backend, tmp_path, shards, ranks, workers):
    """`scripts/benchmark splitting` runs the whole grid."""
    ids = write_uneven_shards(tmp_path, shards, clips=25, seconds=0.1)
    for policy in ("exact", "pad", "drop"):
        epochs = [read_epoch(tmp_path, backend, rank, ranks, workers, policy, batch_size=2) for rank in range(ranks)]
        delivered = sorted(name for epoch in epochs for batch in epoch for name in batch)
        if policy == "exact" or ranks == 1:
            assert delivered == ids
        else:
            assert len({len(epoch) for epoch in epochs}) == 1
            assert sorted(set(delivered)) == (ids if policy == "pad" else delivered)


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="needs Linux's I/O accounting")
@pytest.mark.slow
def test_no_worker_reads_what_it_throws_away(tmp_path):
    write_uneven_shards(tmp_path, 1, clips=48, seconds=30)
    read_epoch(tmp_path, "torch", 0, 3, 0, "exact", batch_size=2)  # imports, which count as reading
    before = bytes_read()[0]
    for rank in range(3):
        read_epoch(tmp_path, "torch", rank, 3, 2, "exact", batch_size=2)
    assert 0.95 < (bytes_read()[0] - before) / sum(file.stat().st_size for file in tmp_path.glob("*.tar")) < 1.1
