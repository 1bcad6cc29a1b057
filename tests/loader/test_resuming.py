"""Looking at a batch, and resuming in the middle of an epoch."""

import json
from itertools import islice
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import audiobench
from audiobench import InputError
from audiobench.backends.worker_plan import WorkerPlan
from audiobench.corpus.catalog import Clip, Clips
from audiobench.corpus.storage.sources import Source
from tests.support.codecs import by_libsndfile, put
from tests.support.helpers import write_audio

RANDOM = ["pipeline=augmented", "loader.batch_size=2"]


def built(path, *words, **place):
    return audiobench.build_loader(f"data.path={path}", "device=cpu", "loader.workers=0", *words, **place)


def ids(batches):
    return [name for batch in batches for name in batch.ids]


def assert_same(ours, theirs):
    assert [batch.ids for batch in ours] == [batch.ids for batch in theirs]
    assert all(torch.equal(one.features, other.features) for one, other in zip(ours, theirs, strict=True))


def test_one_ranks_look_leaves_the_split_whole(files):
    first, second = (built(files, "loader.batch_size=1", "loader.uneven=exact", rank=at, world_size=2) for at in (0, 1))
    held = iter(first)
    assert next(held).ids == next(iter(first)).ids
    epochs = [ids(first) + ids(second) for _ in range(2)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == sorted(file.name for file in files.iterdir())
    assert epochs[0] != epochs[1]


def test_a_look_in_the_middle_of_an_epoch_moves_nothing(files):
    loader = built(files, "loader.batch_size=1")
    for step, _ in enumerate(loader, 1):
        next(iter(loader)) if step > 2 else None
        assert (loader.state_dict()["epoch"], loader.state_dict()["batches"]) == (0, step)
    assert loader.state_dict()["epoch"] == 1


def test_a_look_that_has_ended_is_not_in_the_state(files):
    loader = built(files, "loader.batch_size=1")
    for _ in range(2):
        before = loader.state_dict()
        next(iter(loader))
        assert loader.state_dict() == before
        ids(islice(loader, 3))


def test_a_loop_that_breaks_early_still_gets_a_new_epoch(files):
    loader = built(files, "loader.batch_size=1")
    assert ids(islice(loader, 3)) != ids(islice(loader, 3))


def test_len_is_that_of_the_running_epoch(files):
    loader, lengths = built(files, "pipeline=waveform", "loader.batch_seconds=1.5"), set()
    for _ in range(8):
        before, during = len(loader), [len(loader) for _ in loader]
        assert set(during) == {before} == {len(during)}
        lengths.add(before)
    assert len(lengths) > 1


@pytest.mark.slow
def test_a_resumed_epoch_has_the_same_clips_and_augmentation(any_backend, corpus, monkeypatch):
    if any_backend == "dali":
        monkeypatch.setattr("audiobench.backends.dali.backend.MAX_GRAPH_CLIPS", 4)
    words = [*RANDOM, *f"backend={any_backend}".split(), "loader.workers=2"]
    with built(corpus, *words) as loader, built(corpus, *words) as again:
        loader.set_epoch(3)
        batches, states = zip(*((batch, json.dumps(loader.state_dict())) for batch in loader), strict=True)
        again.load_state_dict(json.loads(states[2]))
        assert again.state_dict() == json.loads(states[2])
        next(iter(again))
        again.set_epoch(3)
        assert_same(list(again), batches[3:])
        assert again.state_dict() == loader.state_dict()
        assert_same(list(again), list(loader))


@pytest.mark.slow
def test_a_state_from_after_the_last_batch_starts_the_next_epoch(files):
    loader, again = built(files, *RANDOM), built(files, *RANDOM)
    *_, state = (loader.state_dict() for _ in loader)
    again.load_state_dict(state)
    assert_same(list(again), list(loader))
    again.load_state_dict(state)
    again.set_epoch(0)
    assert not list(again)


def test_resuming_makes_no_earlier_batch_again(tmp_path):
    for number in range(8):
        write_audio(tmp_path / f"{number}.wav", 0.1)
    loader, again = built(tmp_path, *RANDOM), built(tmp_path, *RANDOM)
    for name in ids(islice(loader, 3)):
        Path(name).unlink()
    again.load_state_dict(loader.state_dict())
    assert len(ids(again)) == 2


@pytest.mark.parametrize("epoch", [0, 1])
@pytest.mark.slow
def test_resuming_among_bad_clips(tmp_path, epoch):
    for number in range(9):
        write_audio(tmp_path / f"{number}.wav", 0.1, seed=number)
    flac = by_libsndfile("FLAC")
    put("hole.flac", flac[:9000] + bytes(9000) + flac[18_000:])
    loader, again = (built(tmp_path, *RANDOM, "data.on_error=skip") for _ in range(2))
    for _ in range(epoch):
        list(loader)
    batches, states = zip(*((batch, loader.state_dict()) for batch in loader), strict=True)
    for at, state in enumerate(states[:-1]):
        again.load_state_dict(state)
        assert_same(list(again), batches[at + 1 :])


def test_a_state_that_does_not_fit_is_refused_by_name(files):
    next(batches := iter(loader := built(files, *RANDOM)))
    with pytest.raises(InputError, match=r"seed was 0 and is 1; loader\.batch_size was 2 and is 3"):
        built(files, "seed=1", "loader.batch_size=3").load_state_dict(loader.state_dict())
    with pytest.raises(InputError, match="state"):
        loader.load_state_dict({"epoch": "x"})
    list(batches)
    built(files, "seed=1").load_state_dict(loader.state_dict())


@given(counts=st.lists(st.integers(0, 5), min_size=1, max_size=4), delivered=st.integers(0, 20))
def test_the_rest_of_any_plan_comes_in_the_same_order(counts, delivered):
    def in_turns(plans):
        return [plan.clips_of(plan.batches[at]) for at in range(5) for plan in plans if at < len(plan.batches)]

    clips = Clips.of(Clip(str(number), Source("a")) for number in range(20))
    plans = [WorkerPlan(clips, [[5 * worker + at] for at in range(count)]) for worker, count in enumerate(counts)]
    assert in_turns(WorkerPlan.after(plans, delivered)) == in_turns(plans)[delivered:]
