"""The public function, on real loaders. No test here depends on how fast anything is."""

import threading
from itertools import count

import psutil
import pytest
import torch
from torch.utils.data import DataLoader

import audiobench
from audiobench.result.timings import ReadAhead, Workers
from audiobench.timing import copies
from audiobench.timing.workers import workers_between


@pytest.mark.slow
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
    kept = copies.keep({"audio": [buffer[:4]], "name": "a"})
    buffer.zero_()
    assert kept["audio"][0].tolist() == [1] * 4
    assert copies.size_bytes(kept) == 16


def test_a_batch_that_cannot_be_copied_is_kept_as_it_is():
    batch = {"handle": threading.Lock()}
    assert copies.keep(batch) is batch


def test_a_step_may_take_fields_out_of_a_listed_batch():
    seen = set()
    audiobench.measure([{"labels": "two"}], lambda batch: seen.add(batch.pop("labels")), seconds=0.05)
    assert seen == {"two"}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.slow
def test_the_step_gets_the_batches_of_a_plain_loop(workers):
    seen = []
    loader = DataLoader(range(50), batch_size=None, num_workers=workers)
    audiobench.measure(loader, lambda batch: seen.append(batch) or sum(range(10_000)), seconds=0.5)
    assert seen == [number % 50 for number in range(max(50, len(seen)))]


@pytest.mark.slow
def test_a_dali_iterator(files):
    plugin = pytest.importorskip("nvidia.dali.plugin.pytorch")
    from nvidia.dali import fn, pipeline_def

    @pipeline_def(batch_size=1, num_threads=1, device_id=None)
    def graph():
        return fn.decoders.audio(fn.readers.file(files=list(map(str, files.iterdir())) * 20, name="files")[0])[0]

    for auto_reset in (False, True):
        loader = plugin.DALIGenericIterator(graph(), ["audio"], reader_name="files", auto_reset=auto_reset)
        result = audiobench.measure(loader, lambda batch: batch[0]["audio"].sum(), device="cpu", seconds=1)
        assert result.timings.ranks[0].pulls > 220


@pytest.mark.slow
def test_a_web_loader_with_fewer_shards_than_workers(shards):
    webdataset = pytest.importorskip("webdataset")
    dataset = webdataset.WebDataset(str(shards / "part-0.tar"), shardshuffle=False, empty_check=False).repeat()
    loader = webdataset.WebLoader(dataset, batch_size=None, num_workers=2)
    rank = audiobench.measure(loader, len, device="cpu", seconds=0.5).timings.ranks[0]
    assert rank.read_ahead == ReadAhead(2, 4)
    assert rank.blocks[-1].workers.processes == 1


def test_busy_threads_are_counted_in_each_worker():
    before = {(1, 1): (10, 0), (1, 2): (0, 0)}
    after = {(1, 1): (110, 2e6), (1, 2): (90, 1e6), (1, 3): (5, 0), (2, 4): (70, 0), (2, 5): (80, 0), (3, 6): (1, 0)}
    assert workers_between(before, after) == Workers(queued_ms=3, processes=2, threads=2)


def test_an_interrupt_carries_what_was_measured(caplog):
    def progress(share):
        if next(calls) == 3:
            raise KeyboardInterrupt

    calls = count()
    with pytest.raises(KeyboardInterrupt) as interrupt:
        audiobench.measure([1, 2], str, seconds=60, progress=progress)
    result = interrupt.value.result
    assert (result.summary.verdict, result.findings[-1].code) == ("inconclusive", "unfinished")
    assert str(result) in caplog.text
