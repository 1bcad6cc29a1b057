import pickle
from itertools import count
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import audiobench
from audiobench.cli.main import main
from audiobench.timing.watching import MAX_POINTS, Tally, Watcher


class Timed:
    """An epoch starts in 1 s, and each later batch takes 10 ms."""

    def __init__(self, batches):
        self.batches, self.seconds = batches, 0.0

    def __iter__(self):
        for number in range(self.batches):
            self.seconds += 0.01 if number else 1
            yield number


def trained(batches, epochs):
    loader = Timed(batches)
    watched = Watcher(loader, Tally(lambda: loader.seconds))
    for _ in range(epochs):
        for _ in watched:
            loader.seconds += 0.03
        loader.seconds += 100  # validation
    return watched


def test_waits_are_told_from_steps_and_from_epoch_starts():
    summary = trained(11, 2).summary()
    assert (summary.steps, summary.epochs) == (20, 2)
    figures = (summary.wait_ms, summary.step_ms, summary.wait_share, summary.longest_wait_ms, summary.epoch_start_ms)
    assert figures == pytest.approx((10, 30, 0.25, 10, 1000))


def test_the_history_is_bounded_and_covers_the_run():
    summary = trained(50_000, 1).summary()
    assert MAX_POINTS / 2 <= len(summary.history) < MAX_POINTS
    assert summary.steps - summary.steps_per_point < len(summary.history) * summary.steps_per_point <= summary.steps
    assert [*summary.history[0], *summary.history[-1]] == pytest.approx([10, 30] * 2)


def test_it_changes_nothing():
    batches = [object() for _ in range(5)]
    assert list(audiobench.watch(batches)) == batches
    loader = DataLoader(range(9), batch_size=2, shuffle=True)
    watched, orders = audiobench.watch(loader), []
    for one in (loader, watched, pickle.loads(pickle.dumps(watched))):
        torch.manual_seed(0)
        orders.append([batch.tolist() for batch in one])
    assert orders[0] == orders[1] == orders[2]
    watched.timeout = 7
    assert (len(watched), watched.batch_size, watched.sampler, loader.timeout) == (5, 2, loader.sampler, 7)


def test_an_endless_iterator():
    watched = audiobench.watch(count())
    assert [next(watched) for _ in range(4)] == [0, 1, 2, 3]
    assert (bool(watched), watched.summary().steps) == (True, 2)
    with pytest.raises(TypeError):
        len(watched)


@pytest.mark.parametrize("batches", [0, 11])
def test_the_report_says_what_it_cannot_see(batches, capsys):
    watched = trained(batches, 1)
    assert audiobench.load_result(watched.save("out")).watched == watched.summary()
    assert "gives no verdict" in Path("out/report.md").read_text()
    assert main(["report", "out"]) == 0
    assert ("25.0% of the time" if batches else "No steps") in capsys.readouterr().out
