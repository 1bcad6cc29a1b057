from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

import audiobench
from audiobench.backends.base import Backend
from audiobench.backends.job import Batching, Job
from audiobench.corpus.catalog import Catalog, Clip, Clips
from audiobench.corpus.storage.sources import Source
from audiobench.corpus.storage.tars import TarMember
from audiobench.loader.batching import plan_share
from audiobench.loader.loader import Loader
from tests.support.epochs import padding_of_epoch
from tests.support.helpers import features_by_id, write_audio, write_manifest


def catalog_of(seconds, layout):
    sources = (
        TarMember(str(at // 7), 1, position=at % 7) if layout == "tarred" else Source(str(at), 1)
        for at in range(len(seconds))
    )
    clips = [Clip(str(at), source, seconds=seconds[at]) for at, source in enumerate(sources)]
    return Catalog(layout, Clips.of(clips))


def planned(plans):
    return [plan.clips_of(batch) for plan in plans for batch in plan.batches]


@given(
    seconds=st.lists(st.floats(0.1, 20), min_size=1, max_size=60),
    copies=st.sampled_from([1, 1, 20]),
    layout=st.sampled_from(["local", "tarred"]),
    batching=st.builds(Batching, st.integers(1, 9), st.booleans(), st.none() | st.floats(1, 90), st.integers(1, 12)),
    ranks=st.integers(1, 4),
    workers=st.integers(1, 3),
    uneven=st.sampled_from(["pad", "drop", "exact"]),
)
def test_every_plan_keeps_its_promises(seconds, copies, layout, batching, ranks, workers, uneven):
    catalog = catalog_of(seconds * copies, layout)
    backend = Backend(Job(None, catalog, None, None, batching, workers, 2))
    if uneven == "drop" and len(catalog.clips) < ranks:
        return
    epochs = [planned(Loader(backend, rank, ranks, uneven, seed=3).plan_epoch()) for rank in range(ranks)]
    delivered, everything = Counter(c for one in epochs for batch in one for c in batch), Counter(catalog.clips)
    assert uneven == "exact" or len({len(one) for one in epochs}) == 1
    assert everything <= delivered or (uneven == "drop" and ranks > 1)
    assert delivered <= everything or (uneven == "pad" and ranks > 1)
    for batches in epochs:
        if batching.seconds:
            assert all(len(one) == 1 or len(one) * max(c.seconds for c in one) <= batching.seconds for one in batches)
        else:
            assert sum(len(one) != batching.size for one in batches) <= 1


def test_ranks_of_a_sorted_corpus_need_few_repeats():
    catalog = catalog_of([16 + at / 100 for at in range(1400)], "tarred")
    backend = Backend(Job(None, catalog, None, None, Batching(1, False, 30), 2, 2))
    assert sum(len(Loader(backend, rank, 4, "pad", seed=0)) for rank in range(4)) <= 1404


def test_ranks_draw_from_the_same_bucket_at_each_step():
    clips = catalog_of([1 + 7 * at % 20 for at in range(640)], "local").clips
    longest = [
        [
            max(clip.seconds for clip in batch)
            for batch in planned(plan_share(share, Batching(16, True, None, 20), 1, 0))
        ]
        for share in (clips[:320], clips[320:])
    ]
    assert longest[0] == longest[1] != sorted(longest[0])


def test_a_measurement_samples_all_of_an_unshuffled_sorted_manifest():
    job = Job(None, catalog_of(range(1, 4001), "local"), None, None, Batching(4, shuffle=False), 1, 2)
    first = planned(Loader(Backend(job), 0, 1, "pad", 0).measuring.endless_plan())[:20]
    assert all(batch[-1].seconds - batch[0].seconds == 3 for batch in first)
    assert min(batch[0].seconds for batch in first) < 1000 < 3000 < max(batch[0].seconds for batch in first)


@pytest.mark.parametrize("layout", ["local", "tarred"])
@pytest.mark.slow
def test_buckets_cut_the_built_in_corpus_padding(backend, layout):
    padding, once = padding_of_epoch(f"backend={backend}", f"data={layout}", "loader.buckets=10")
    assert (padding < 0.1, once) == (True, True)


@pytest.mark.parametrize("words", [["loader.buckets=3"], ["loader.batch_seconds=1.7", "loader.buckets=2"]])
@pytest.mark.slow
def test_batching_changes_no_clips_features(backend, corpus, words):
    plain = features_by_id(backend, corpus)
    batched = features_by_id(backend, corpus, "loader.batch_size=3", "loader.workers=2", *words)
    assert batched.keys() == plain.keys()
    assert all((batched[name] == plain[name]).all() for name in plain)


@pytest.mark.slow
def test_batch_seconds_bounds_each_batch_and_len_counts_them(backend, corpus):
    words = [f"backend={backend}", f"data.path={corpus}", "device=cpu", "loader.batch_seconds=1.7", "loader.workers=2"]
    with audiobench.build_loader(*words, "loader.buckets=4") as loader:
        steps, batches = len(loader), [batch.seconds for batch in loader]
    assert len(batches) == steps
    assert len({len(batch) for batch in batches}) > 1
    assert max(len(batch) * max(batch) for batch in batches) <= 1.7


def test_clips_out_of_range_are_left_out(backend, corpus):
    kept = features_by_id(backend, corpus, "loader.min_seconds=0.39", "loader.max_seconds=0.51")
    assert sorted(name[:6] for name in kept) == ["clip02", "clip03", "clip04"]
    with pytest.raises(audiobench.InputError, match=r"leave no clip: they last 0\.30 to 0\.80 s"):
        features_by_id(backend, corpus, "loader.min_seconds=5")


def test_a_segment_is_filtered_by_its_own_length(tmp_path):
    write_audio(tmp_path / "a.wav", 2)
    rows = [{"audio_filepath": "a.wav", **span} for span in ({"duration": 0.5}, {"offset": 0.5}, {"offset": 1.5})]
    kept = features_by_id("torch", write_manifest(tmp_path / "m.json", rows), "loader.max_seconds=1")
    assert sorted(kept) == ["a.wav", "a.wav@1.5"]


def test_dali_runs_a_long_epoch_as_several_graphs(corpus, monkeypatch):
    pytest.importorskip("nvidia.dali")
    monkeypatch.setattr("audiobench.backends.dali.backend.MAX_GRAPH_CLIPS", 4)
    with audiobench.build_loader("backend=dali", f"data.path={corpus}", "device=cpu", "loader.batch_size=2") as loader:
        batches = [batch.ids for batch in loader]
    assert (list(map(len, batches)), len({name for ids in batches for name in ids})) == ([2] * 5 + [1], 11)


@pytest.mark.slow
def test_dali_says_what_its_own_readers_cannot_do(files):
    pytest.importorskip("nvidia.dali")
    words = ["backend=dali", f"data.path={files}", "device=cpu"]
    assert audiobench.build_loader(*words, "loader.buckets=3").backend.reader == "readers.file"
    assert audiobench.build_loader(*words, "loader.batch_seconds=2").backend.reader == "external_source"
    with pytest.raises(audiobench.InputError, match="cannot vary the batch size"):
        audiobench.build_loader(*words, "loader.batch_seconds=2", "backend.reader=native")
