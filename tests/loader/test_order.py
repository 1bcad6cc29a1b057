"""Jumping about in the order of real loaders."""

import time
from itertools import islice

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import audiobench
from audiobench.backends.base import Backend
from audiobench.loader import measuring
from audiobench.loader.feed import feed_of
from audiobench.timing.clock import Clock
from audiobench.timing.stream import BatchStream
from tests.support.helpers import write_audio


def stream_of(loader):
    feed = feed_of(loader, whole_epoch=True)
    stream = BatchStream(feed.batches, Clock())
    if twin := feed.make_twin():
        stream.go_on_with(twin[0], iter(()), twin[1])
    return stream


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("size", [None, 3])
def test_a_data_loader_delivers_the_batches_of_the_positions_that_the_stream_names(workers, size):
    loader = DataLoader(torch.arange(3000), batch_size=size, num_workers=workers)
    stream, before = stream_of(loader), dict(vars(loader))
    firsts = [stream.pull().min().item()]
    stream.jump(700)
    firsts += [stream.pull().min().item() for _ in range(20)]
    stream.close()
    assert firsts == [stream.position(pull) * (size or 1) for pull in range(21)]
    assert (stream.position(20) >= 700, vars(loader)) == (True, before)


class Numbers(IterableDataset):
    def __iter__(self):
        return iter(range(1000))

    def __len__(self):
        return 1000


class SlowSampler:
    def __len__(self):
        return 10**6

    def __iter__(self):
        return (sum(range(20_000)) % 10 for _ in range(len(self)))


class Wrapping(DataLoader):
    def __iter__(self):
        return iter(range(1000))


@pytest.mark.parametrize(
    "make",
    [
        lambda: DataLoader(Numbers()),
        lambda: DataLoader(range(100)),
        lambda: DataLoader(range(10), sampler=SlowSampler()),
        lambda: DataLoader(range(1000), sampler=iter(range(1000))),
        lambda: Wrapping(range(1000)),
    ],
    ids=["a stream", "a short epoch", "a slow sampler", "a one-shot sampler", "a subclass that ignores its sampler"],
)
def test_any_other_loader_is_read_from_its_start(make):
    stream = stream_of(make())
    stream.pull()
    assert stream.order is None


def test_measure_reads_both_ends_of_a_data_loaders_epoch():
    (rank,) = audiobench.measure(DataLoader(range(500_000), batch_size=None), str, seconds=0.2).timings.ranks
    positions = [stretch.position for stretch in rank.scan]
    assert (min(positions) < 100_000, max(positions) > 400_000, rank.epoch.drawn) == (True, True, "across")


@pytest.fixture(scope="module")
def sorted_clips(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sorted")
    for number in range(80):
        write_audio(folder / f"{number:02d}.wav", 0.02 + number / 1000)
    return [f"data.path={folder}", "loader.batch_size=1", "pipeline=waveform", "device=cpu", "loader.workers=1"]


def test_an_unshuffled_built_in_loader_jumps_in_its_own_order(backend, sorted_clips):
    with audiobench.build_loader(*sorted_clips, f"backend={backend}", "loader.shuffle=false") as loader:
        stream = stream_of(loader)
        ids = stream.pull().ids
        stream.jump(50)
        assert ids + [stream.pull().ids[0] for _ in range(3)] == ["00.wav", "50.wav", "51.wav", "52.wav"]


@pytest.mark.slow
def test_a_warm_measurement_goes_on_to_clips_that_it_has_not_read(sorted_clips, monkeypatch):
    monkeypatch.setattr(measuring, "MAX_WARM_CLIPS", 40)
    monkeypatch.setattr(measuring, "LONG_BATCHES", 40)
    with audiobench.build_loader(*sorted_clips) as loader:
        stream = stream_of(loader)
        assert (len({stream.pull().ids[0] for _ in range(80)}), stream.epoch_starts) == (80, [0, 40])


@pytest.mark.slow
def test_a_built_in_loaders_restart_is_that_of_its_real_epochs(files, monkeypatch):
    real = Backend.batches

    def slow_to_start(backend, plans, seed, *, endless):
        time.sleep(0 if endless else 0.2)
        return real(backend, plans, seed, endless=endless)

    monkeypatch.setattr(Backend, "batches", slow_to_start)
    with audiobench.build_loader(
        f"data.path={files}", "device=cpu", "loader.batch_size=4", "loader.workers=0"
    ) as loader:
        first = [batch.ids for batch in islice(loader, 2)]
        loader.set_epoch(0)
        (rank,) = audiobench.measure(loader, lambda batch: None, seconds=0.1).timings.ranks
        assert (min(rank.restart_ms) >= 200, rank.epoch.batches) == (True, 3)
        assert [batch.ids for batch in islice(loader, 2)] == first


def test_a_stage_that_is_cheaper_on_a_repeated_clip_is_reported_at_its_first_sight(files, monkeypatch):
    now, seen = [0.0], set()
    monkeypatch.setattr("audiobench.backends.base.time.perf_counter", lambda: now[0])

    class Caching(Backend):
        def preprocess(self, clip, encoded, done):
            now[0] += 0.007 if clip.id in seen else 0.015
            seen.add(clip.id)
            done("resample")
            return torch.zeros(1, 1), 1.0

    job = audiobench.build_loader(f"data.path={files}", "device=cpu").job
    stage_ms, first_sight_ms = Caching(job).stage_ms([[clip] for clip in job.catalog.clips])
    assert (stage_ms["resample"], first_sight_ms) == pytest.approx((15, 8))
