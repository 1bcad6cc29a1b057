"""Worker processes: their reused buffers, their life across epochs, and their failures."""

import gc
import os
import shutil
import signal
import threading
import time
from contextlib import closing
from itertools import islice
from types import SimpleNamespace

import psutil
import pytest
import torch

import audiobench
from audiobench import InputError
from audiobench.backends import buffers, threads
from audiobench.errors import WorkerError
from tests.support.helpers import wait_for

ON_DEVICE = "backend.features=device"


def build(corpus, *words, backend="torch_fast"):
    usual = ["device=cpu", "loader.batch_size=1", "loader.workers=2"]
    return audiobench.build_loader(f"backend={backend}", f"data.path={corpus}", *usual, *words)


def children():
    return {one.pid for one in psutil.Process().children()}


def contents(batches):
    return [(batch.ids, batch.features.tolist()) for batch in batches]


@pytest.mark.parametrize("words", [[], ["backend.pool=thread"], ["loader.workers=0"], [ON_DEVICE]])
def test_whole_epochs_can_be_kept_even_as_views(corpus, words):
    with build(corpus, "pipeline=waveform", "loader.prefetch=1", *words) as loader:
        kept = [(one.features[0, :, 5:].numpy(), one.features[0, :, 5:].tolist()) for _ in range(3) for one in loader]
    assert len(kept) == 33
    assert all(view.tolist() == then for view, then in kept)


def test_keeping_batches_would_show_a_buffer_that_is_reused_too_soon(files, monkeypatch):
    as_tensor = buffers._as_tensor
    monkeypatch.setattr(buffers, "_as_tensor", lambda lease, *rest: as_tensor(lease.base[: len(lease)], *rest))
    with build(files, "pipeline=waveform") as loader:
        kept = [(one.features, one.features.clone()) for _ in range(2) for one in loader]
    assert not all(torch.equal(*pair) for pair in kept)


@pytest.mark.parametrize("words", [[], ["loader.workers=0"]])
def test_dropped_batches_leave_their_buffers_to_later_ones(files, words):
    with build(files, "pipeline=whisper", *words) as loader:
        assert len({batch.features.data_ptr() for batch in loader}) <= 8


def test_a_forked_process_that_drops_a_batch_frees_no_buffer(files):
    with build(files, "pipeline=whisper", "loader.workers=1") as loader:
        batches = iter(loader)
        held = [next(batches).features]
        then = held[0].clone()
        if not (child := os.fork()):
            held.clear()
            os._exit(0)
        os.waitpid(child, 0)
        assert len(list(batches)) == 10
        assert torch.equal(held[0], then)


@pytest.mark.slow
def test_kept_workers_give_the_epochs_that_new_ones_would(corpus):
    before, words = children(), ["pipeline=augmented", "loader.batch_size=2"]
    with build(corpus, *words) as loader:
        next(iter(loader))  # which leaves batches unreceived
        workers, epochs = children() - before, [contents(loader) for _ in range(3)]
        assert len(workers) == 2 and children() - before == workers
    assert children() <= before
    for number, epoch in enumerate(epochs):
        with build(corpus, *words) as fresh:
            fresh.set_epoch(number)
            assert contents(fresh) == epoch


@pytest.mark.slow
def test_two_epochs_can_run_at_once_and_a_dropped_loader_stops_its_workers(files):
    before, loader = children(), build(files, "loader.shuffle=false")
    expected = contents(loader)
    first, second = zip(*zip(loader, loader, strict=True), strict=True)
    assert contents(first) == contents(second) == expected
    assert len(children() - before) == 2
    del loader
    gc.collect()
    assert children() <= before


def test_the_users_own_code_gets_new_workers_each_epoch(files):
    before = children()
    with build(files, "loader.collate._target_=builtins.len") as loader:
        assert [batch.collated for batch in loader] == [1] * 11
        assert children() <= before


@pytest.mark.parametrize("backend", ["torch", "torch_fast"])
def test_too_little_shared_memory_is_named(files, monkeypatch, backend):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(total=10**6, free=10**3))
    with build(files, backend=backend) as loader, pytest.raises(InputError, match=r"/dev/shm, which is too small"):
        list(loader)


@pytest.mark.parametrize("backend", ["torch", "torch_fast"])
@pytest.mark.parametrize(
    ("number", "said"),
    [
        (signal.SIGKILL, "was killed by SIGKILL.\nThat is how the system ends a process when memory runs out"),
        pytest.param(signal.SIGSTOP, "has done nothing for 3 s.\nA signal or a debugger", marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_a_lost_worker_is_named_with_the_likely_cause(files, backend, number, said):
    before = children()
    with build(files, "timeout_seconds=3", backend=backend) as loader:
        batches = iter(loader)
        next(batches)
        worker = max(children() - before)
        if backend == "torch":  # with a batch on the queue, whose memory has yet to be fetched from it
            wait_for(lambda: psutil.Process(worker).num_threads() > 2)
            time.sleep(0.2)
        os.kill(worker, number)
        with pytest.raises(WorkerError, match=rf"worker \d \(process {worker}\) {said}"):
            list(batches)
        assert children() <= before
        assert len(list(loader)) == 11


@pytest.mark.slow
def test_an_idle_worker_that_has_died_is_replaced(files):
    before = children()
    with build(files) as loader:
        assert len(list(loader)) == 11
        os.kill(worker := max(children() - before), signal.SIGKILL)
        os.waitid(os.P_PID, worker, os.WEXITED | os.WNOWAIT)
        assert len(list(loader)) == 11


def test_a_look_in_the_middle_of_an_epoch_leaves_the_devices_draws_alone(files):
    def epoch(looks):
        with build(files, "pipeline=augmented", "loader.workers=0", ON_DEVICE) as loader:
            return contents(batch for at, batch in enumerate(loader) if at != 5 or not looks or next(iter(loader)))

    assert epoch(looks=True) == epoch(looks=False)


STUCK_READ = """
import sys, threading
from audiobench.cli.main import main
from audiobench.corpus import audio

read = audio.read

def stuck(clip):
    if threading.current_thread().name == "audiobench-loader":
        threading.Event().wait()
    return read(clip)

audio.read = stuck
sys.exit(main(sys.argv[1:]))
"""


@pytest.mark.parametrize("words", [["backend.pool=thread"], ["backend=dali", "backend.reader=external"]])
def test_a_thread_that_waits_for_ever_is_named_and_the_command_ends(files, jobs, words):
    if "backend=dali" in words:
        pytest.importorskip("nvidia.dali")
    words = [*words, f"data.path={files}", "model=emulated", "loader.workers=1", "timeout_seconds=3"]
    (status,), (output,) = jobs.finish([jobs.python("-c", STUCK_READ, *words)])
    assert (status, "Traceback" in output) == (1, False), output
    assert "thread 0 has done nothing for 3 s.\nIt is waiting for storage" in output


@pytest.mark.slow
def test_a_thread_that_is_only_slow_has_all_the_time_it_needs(monkeypatch):
    monkeypatch.setattr(threads, "POLL_SECONDS", 0.05)

    def busy():
        start = time.monotonic()
        while time.monotonic() < start + 0.9:
            time.sleep(0.001)
        yield "late"

    assert list(threads.in_threads([busy()], 1, timeout_s=0.5)) == ["late"]


def test_threads_take_turns_work_only_so_far_ahead_and_end_with_their_generator():
    made, before = [], threading.active_count()
    sources = [(made.append(item) or item for item in items) for items in ("a", "bcdefghij")]
    with closing(threads.in_threads(sources, 2, timeout_s=60)) as items:
        assert list(islice(items, 4)) == list("abcd")
        wait_for(lambda: "f" in made)
    assert (sorted(made), threading.active_count()) == (list("abcdef"), before)


def test_only_kept_workers_say_that_they_are(files):
    with build(files) as kept, build(files, "loader.collate._target_=builtins.len") as own:
        assert (kept.backend.traits.kept_workers, own.backend.traits.kept_workers) == (True, False)
