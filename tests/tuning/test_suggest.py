import copy
import re
import subprocess
import sys

import pytest
import torch
from torch.utils.data import DataLoader, SubsetRandomSampler, get_worker_info

import audiobench
from audiobench.experiments import suggest
from audiobench.loader.feed import Feed
from audiobench.result.timings import ReadAhead
from audiobench.timing.clock import clock_for
from tests.support.simulation import SimulatedClock, Simulation, World


@pytest.fixture
def clock(monkeypatch):
    simulated = SimulatedClock()
    monkeypatch.setattr(suggest, "clock_for", lambda device: simulated)
    return simulated


def test_with_no_arguments_nothing_is_measured():
    program = (
        "import audiobench as a, sys; print(a.suggest_num_workers(), a.suggest_batch_size(), 'torch' in sys.modules)"
    )
    workers, size, has_torch = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert (1 <= int(workers) <= 8, size, has_torch) == (True, "16", "False")


@pytest.mark.slow
def test_the_loader_is_kept_and_left_unchanged():
    sampler = SubsetRandomSampler([2, 4, 6], torch.Generator().manual_seed(1))
    loader, seen = DataLoader(range(10), batch_size=2, sampler=sampler, collate_fn=frozenset), set()
    before, states = copy.copy(vars(loader)), [sampler.generator.get_state(), torch.get_rng_state()]
    audiobench.suggest_num_workers(loader, seen.add, seconds=0.1)
    assert frozenset.union(*seen) == {2, 4, 6}
    assert vars(loader) == before
    assert all(map(torch.equal, states, [sampler.generator.get_state(), torch.get_rng_state()]))


@pytest.mark.parametrize(("step_ms", "wanted"), [(12, 4), (100, 1)])
def test_the_fewest_workers_that_feed_the_step_are_suggested(clock, monkeypatch, step_ms, wanted):
    def simulated(loader):
        simulation = Simulation(World(40, step_ms, loader.num_workers))
        simulation.clock = clock
        for worker in range(loader.num_workers):
            loader.worker_init_fn(worker)
        return Feed(simulation, ReadAhead(loader.num_workers, 2 * loader.num_workers))

    monkeypatch.setattr(suggest, "feed_of", simulated)
    loader = DataLoader(range(10), num_workers=2)
    assert audiobench.suggest_num_workers(loader, lambda batch: clock.sleep(step_ms)) == wanted


@pytest.mark.parametrize(("start", "room", "wanted"), [(4, 10**9, 128), (4, 5000, 48), (512, 5000, 32)])
@pytest.mark.slow
def test_batch_size_is_probed_on_the_longest_clip(clock, start, room, wanted):
    def step(batch):
        if batch.numel() > room:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        clock.sleep(10 + len(batch))

    clips = [[1.0] * (100 if number == 299 else 10) for number in range(300)]
    loader = DataLoader(
        clips, start, collate_fn=lambda some: torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, some)))
    )
    assert audiobench.suggest_batch_size(loader, step, to_device=torch.t) == wanted
    assert loader.batch_size == start


class Forwarding(DataLoader):
    def __init__(self, inner):
        super().__init__(inner.dataset, inner.batch_size)
        self.inner = inner

    def __iter__(self):
        return iter(self.inner)


@pytest.mark.parametrize("function", [audiobench.suggest_num_workers, audiobench.suggest_batch_size])
def test_a_loader_that_ignores_the_setting_is_refused(function):
    with pytest.raises(audiobench.InputError, match="A copy of this Forwarding ignores"):
        function(Forwarding(DataLoader(range(10**6), 2)), str, seconds=0.05)


@pytest.mark.slow
def test_accelerates_loader_really_runs_each_setting(clock, capsys):
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True)
    counting = DataLoader(range(64), 4, collate_fn=lambda _: torch.tensor(get_worker_info().num_workers), num_workers=2)
    seen = set()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(suggest, "clock_for", clock_for)
        audiobench.suggest_num_workers(accelerator.prepare(counting), lambda batch: seen.add(int(batch)), seconds=0.1)
    tried = set(map(int, re.findall(r"trying num_workers=(\d+)", capsys.readouterr().err)))
    assert seen == tried > {2}
    loader = accelerator.prepare(DataLoader(torch.ones(64, 1), 4))
    assert audiobench.suggest_batch_size(loader, lambda batch: clock.sleep(10 + len(batch))) == 128


@pytest.mark.slow
@pytest.mark.parametrize("is_iterable", [False, True])
def test_lhotses_max_duration_is_searched(clock, files, is_iterable):
    lhotse = pytest.importorskip("lhotse")
    cuts = lhotse.CutSet.from_cuts(lhotse.Recording.from_file(file).to_cut() for file in sorted(files.iterdir()))
    parts = lhotse.dataset.UnsupervisedWaveformDataset(), lhotse.dataset.DynamicCutSampler(cuts, max_duration=2)
    given = (
        {"dataset": lhotse.dataset.IterableDatasetWrapper(*parts)}
        if is_iterable
        else {"dataset": parts[0], "sampler": parts[1]}
    )

    def step(batch):
        if batch["audio"].numel() > 13 * 16_000:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        clock.sleep(100)

    assert audiobench.suggest_batch_size(DataLoader(**given, batch_size=None), step) == 12


def test_another_error_is_not_taken_for_a_lack_of_memory():
    with pytest.raises(RuntimeError, match="size"):
        audiobench.suggest_batch_size(DataLoader(torch.ones(8, 3), 2), lambda batch: batch + torch.ones(5))


@pytest.mark.parametrize(
    ("function", "given", "message"),
    [
        ("suggest_num_workers", ([1], str), "DataLoader"),
        ("suggest_batch_size", (DataLoader([1]),), "needs the step"),
        ("suggest_batch_size", (DataLoader([1], batch_sampler=[[0]]), str), "no batch_size"),
        ("suggest_num_workers", (DataLoader([]), str), "no batches"),
    ],
)
def test_bad_arguments(function, given, message):
    with pytest.raises(audiobench.InputError, match=message):
        getattr(audiobench, function)(*given)
