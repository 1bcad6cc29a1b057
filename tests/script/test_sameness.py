"""What a setting does to a real DataLoader's batches. Each fault is planted, and must be told from the others."""

import random
import threading
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from audiobench.script.turns.digests import digest_of, digests_of
from audiobench.script.turns.inspection import Inspector
from audiobench.script.turns.sameness import check_setting, first_difference
from audiobench.script.turns.twins import setting_of, traits_of

CLIPS = 40


def clip(number):
    return torch.full((8,), float(number))


class Indexed(Dataset):
    def __init__(self, make):
        self.make = make
        self.generator = np.random.default_rng(0)
        self.cursor = 0

    def __len__(self):
        return CLIPS

    def __getitem__(self, index):
        return self.make(self, index)


class Stream(IterableDataset):
    def __init__(self, part, make=clip):
        self.part = part
        self.make = make

    def __iter__(self):
        worker = get_worker_info()
        return map(self.make, self.part(worker.id, worker.num_workers) if worker else self.part(0, 1))


def check(loader, seconds=1.0, **changes):
    inspector = Inspector(loader, iter)
    start = setting_of(loader)
    setting = replace(start, **changes)
    return check_setting(lambda request: [inspector.inspect(request)], start, setting, traits_of(loader), seconds)


def plain(dataset, index):
    return clip(index)


def seeded_by_index(dataset, index):
    random.seed(index)
    return clip(index) + random.random()


def by_cursor(dataset, index):
    dataset.cursor = (dataset.cursor + 1) % 1000
    return clip(dataset.cursor)


def rarely_noisy(dataset, index):
    return clip(index) + (random.random() < 1e-9)


def rarely_noisy_by_itself(dataset, index):
    return clip(index) + (dataset.generator.random() < 1e-9)


def strided(worker, workers):
    return range(worker, CLIPS, workers)


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (plain, "same"),
        (seeded_by_index, "same"),
        (lambda dataset, index: clip(index) + torch.rand(8), "draws"),
        (lambda dataset, index: clip(index) + np.random.default_rng().random(), "draws"),
        (rarely_noisy, "draws"),
        (rarely_noisy_by_itself, "draws"),
        (by_cursor, "repeats"),
        (lambda dataset, index: clip(dataset.generator.integers(10**6)), "repeats"),
        (lambda dataset, index: clip(index) + 0.5 * (index == 30 and get_worker_info() is not None), "other"),
        (lambda dataset, index: clip(index) + 1e-3 * torch.get_num_threads(), "rounding"),
    ],
)
def test_more_workers_for_a_sampler(make, expected, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    assert check(DataLoader(Indexed(make), 2, shuffle=True), num_workers=2).sameness == expected


def noisy(number):
    return {"id": number, "audio": clip(number) + torch.rand(8)}


@pytest.mark.parametrize(
    ("stream", "expected"),
    [
        pytest.param(Stream(strided), "order", id="split"),
        pytest.param(Stream(strided, noisy), "draws", id="split, with noise"),
        pytest.param(Stream(lambda worker, workers: range(CLIPS)), "repeats", id="not split"),
        pytest.param(Stream(lambda worker, workers: range(CLIPS), noisy), "repeats", id="not split, with noise"),
        pytest.param(Stream(lambda worker, workers: range(worker, CLIPS - CLIPS % workers, workers)), "drops"),
        pytest.param(Stream(lambda worker, workers: range(worker * workers, 10**9, workers)), "repeats", id="endless"),
        pytest.param(
            Stream(lambda worker, workers: [at + (at == 7 < 4 * workers) for at in strided(worker, workers)]), "other"
        ),
        pytest.param(Stream(lambda worker, workers: range(worker, 10**9, workers)), "unproven", id="split, endless"),
        pytest.param(Stream(strided, lambda number: torch.rand(8)), "unproven", id="nothing tells its clips apart"),
    ],
)
def test_more_workers_for_a_stream(stream, expected):
    is_endless = len(stream.part(0, 1)) > CLIPS
    assert check(DataLoader(stream, 2), 0.2 if is_endless else 30, num_workers=3).sameness == expected


def test_a_stream_that_makes_its_own_padded_batches_is_compared_clip_by_clip():
    class Batched(Stream):
        def __iter__(self):
            clips = [torch.ones(1 + number) for number in super().__iter__()]
            return (torch.nn.utils.rnn.pad_sequence(clips[at : at + 4], True) for at in range(0, len(clips), 4))

    assert check(DataLoader(Batched(strided, int), batch_size=None), 30, num_workers=3).sameness == "order"


@pytest.mark.parametrize(
    ("change", "is_trusted"),
    [
        (lambda clips: clips.shuffle(9).decode().map(dict).to_tuple("wav").batched(4), True),
        (lambda clips: clips.batched(4, partial=False), False),
        (lambda clips: clips.slice(100), False),
        (lambda clips: clips.with_epoch(100), False),
        (lambda clips: clips.compose(lambda samples: samples), False),
    ],
)
def test_a_long_webdataset_is_trusted_only_if_no_stage_counts_its_clips(change, is_trusted):
    clips = pytest.importorskip("webdataset").WebDataset("{0..9}.tar", shardshuffle=9)
    assert traits_of(DataLoader(change(clips), None)).is_split_by_library == is_trusted


def test_and_so_is_a_stream_of_datasets():
    rows = (
        pytest.importorskip("datasets").Dataset.from_dict({"id": range(8)}).to_iterable_dataset(4).shuffle().map(dict)
    )
    streams = [rows, rows.take(4).map(dict), rows.map(dict, batched=True, drop_last_batch=True)]
    assert [traits_of(DataLoader(stream)).is_split_by_library for stream in streams] == [True, False, False]


def test_a_deeper_queue_keeps_the_draws():
    loader = DataLoader(Indexed(lambda dataset, index: torch.rand(8)), 2, num_workers=1)
    assert check(loader, prefetch_factor=4).sameness == "same"


@pytest.mark.parametrize("shuffle", [False, True])
def test_kept_workers_are_said_to_change_a_later_epoch_if_they_do(shuffle):
    def epochs(**options):
        torch.manual_seed(0)
        loader = DataLoader(Indexed(plain), 2, shuffle, num_workers=1, **options)
        return [[batch.tolist() for batch in loader] for _ in range(2)]

    is_same = epochs() == epochs(persistent_workers=True)
    assert is_same != shuffle
    found = check(DataLoader(Indexed(plain), 2, shuffle, num_workers=1), persistent_workers=True)
    assert found.sameness == ("same" if is_same else "draws")


def test_a_datasets_own_generator_is_named():
    assert check(DataLoader(Indexed(rarely_noisy_by_itself), 2), num_workers=1).own_generators == ["dataset.generator"]


@dataclass
class Holder:
    audio: torch.Tensor
    text: str = ""


@given(st.sampled_from([torch.float32, torch.bfloat16, torch.int16, torch.complex64]), st.integers(0, 23))
def test_one_changed_sample_changes_the_digest_wherever_it_lies(dtype, place):
    audio = torch.zeros(4, 6, dtype=dtype)
    changed = audio.clone()
    changed.view(-1)[place] = 1
    for wrap in (lambda part: part, lambda part: {"a": [Holder(part.T)]}, lambda part: (1, {"b": part})):
        assert digests_of(wrap(audio)) == digests_of(wrap(audio.clone())) != digests_of(wrap(changed))


def test_a_digest_holds_the_shape_and_the_type_but_not_the_layout():
    audio = np.zeros((4, 6), np.float32)
    assert len({digest_of(audio), digest_of(audio.reshape(6, 4)), digest_of(audio.view(np.int32))}) == 3
    assert digest_of(np.asfortranarray(np.eye(3, 2))) == digest_of(np.eye(3, 2))


A, B, C = (digests_of({"audio": clip(number), "id": "x"}) for number in range(3))
UNREADABLE = digests_of({"lock": threading.Lock()})


@pytest.mark.parametrize(
    ("ours", "theirs", "said"),
    [
        ([A, B], [A, B, C], ""),
        ([A, B], [A, C], "batch 2 differs in batch['audio']"),
        ([A, C, B], [A, B, C], "they come in another order, from batch 2"),
        ([A, {}, A], [A, B, {}], "its epoch is shorter, from batch 2"),
        ([A, B, {}, C], [A, B, {}, A], "batch 1 of epoch 2 differs in batch['audio']"),
        ([UNREADABLE], [UNREADABLE], "batch['lock'] cannot be compared, since it cannot be pickled"),
    ],
)
def test_where_two_commands_part(ours, theirs, said):
    assert first_difference(ours, theirs) == said
