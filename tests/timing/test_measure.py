"""The public function, on real loaders. No test here depends on how fast anything is."""

import threading

import psutil
import pytest
import torch
from torch.utils.data import DataLoader

import audiobench
from audiobench.result.timings import ReadAhead
from audiobench.timing import replay


def test_a_data_loader_is_read_and_its_workers_are_stopped():
    before = set(psutil.Process().children())
    loader = DataLoader(torch.zeros(4000, 2), batch_size=2, num_workers=2, prefetch_factor=3)
    shares = []
    result = audiobench.measure(loader, torch.sum, device="cpu", seconds=0.2, progress=shares.append)
    summary = result.summary
    assert result.timings.ranks[0].read_ahead == ReadAhead(2, 6)
    assert summary.stall_share == pytest.approx(1 - summary.step_ms / summary.end_to_end_ms)
    assert summary.stall_interval[0] <= summary.stall_share <= summary.stall_interval[1]
    assert (summary.world_size, summary.slowest_rank, summary.preprocess_ms) == (1, 0, None)
    assert shares and all(0 <= share <= 1 for share in shares)
    assert set(psutil.Process().children()) <= before


def test_the_step_gets_what_to_device_made():
    seen = set()
    audiobench.measure([1, 2], seen.add, to_device=lambda batch: -batch, seconds=0.05)
    assert seen == {-1, -2}


def test_a_generator_can_be_measured_twice():
    batches = (0 for _ in iter(int, 1))
    results = [audiobench.measure(batches, str, seconds=0.05, workers=3, prefetch=4) for _ in range(2)]
    assert [result.timings.ranks[0].read_ahead for result in results] == [ReadAhead(3, 12)] * 2


@pytest.mark.parametrize(
    ("loader", "step", "options", "message"),
    [
        ([], str, {}, "no batches"),
        (5, str, {}, "iterable"),
        ([1], None, {}, "callable"),
        ([1], str, {"seconds": 0}, "positive"),
        ([1], str, {"prefetch": 2}, "workers"),
        ([1], str, {"device": "tpu"}, "not a device"),
        ([1], str, {"describe": lambda batch: 3}, "pair"),
    ],
)
def test_bad_arguments(loader, step, options, message):
    with pytest.raises(audiobench.InputError, match=message):
        audiobench.measure(loader, step, **options)


def test_a_kept_batch_survives_the_reuse_of_its_buffer():
    buffer = torch.ones(8)
    kept = replay.keep({"audio": [buffer[:4]], "name": "a"})
    buffer.zero_()
    assert kept["audio"][0].tolist() == [1] * 4
    assert replay.size_bytes(kept) == 16


def test_a_batch_that_cannot_be_copied_is_replayed_as_it_is():
    batch = {"handle": threading.Lock()}
    assert replay.keep(batch) is batch
