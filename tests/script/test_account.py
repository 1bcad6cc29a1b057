"""The account of a script's time. Its looks are taken by hand here, so that no test rests on a timer."""

import sys
import time
from pathlib import Path

import pytest
import torch
from torch import nn

from audiobench.script.account.categories import category_between_epochs, category_in_step
from audiobench.script.account.landmarks import Landmarks
from audiobench.script.account.ledger import Ledger, Moment
from audiobench.script.account.looks import DEFAULT_SWITCH_SECONDS, Look, StackWatch, trail_of
from audiobench.script.account.trace import EntryTrace
from audiobench.timing.clock import Clock
from tests.support.profiling import codes, is_starved, profile
from tests.support.simulation import SimulatedClock


class Loop:
    """Stands where the profiler does. `here` takes a look, and says which row it should go to."""

    def __init__(self, clock=None):
        self.landmarks = Landmarks()
        self.trace = EntryTrace(self.landmarks, clock or Clock(), lambda: False)
        self.seen = []

    def batches(self, count=5):
        for _ in range(count):
            self.trace.pause()
            self.landmarks.pull = trail_of(sys._getframe())
            self.trace.on_batch()
            yield torch.ones(2, 4)
        self.trace.pause()

    def backward(self, loss):
        self.trace.pause()
        self.landmarks.on_backward()
        loss.backward()
        self.trace.begin()

    def here(self, expected):
        self.seen.append((expected, trail_of(sys._getframe(1))))

    def check(self):
        assert self.seen
        for expected, trail in self.seen:
            assert category_in_step(self.landmarks.aligned(trail), self.landmarks) == expected, trail[-1].frame


class Stage(nn.Module):
    def __init__(self, loop, expected, *, has_parameters):
        super().__init__()
        self.loop, self.expected = loop, expected
        self.weight = nn.Parameter(torch.ones(())) if has_parameters else 1.0

    @torch.autocast("cpu", enabled=False)  # as SpeechBrain's features have it
    def forward(self, waves):
        self.loop.here(self.expected)
        return waves * self.weight


def test_each_line_of_a_loop_goes_to_its_row():
    loop = Loop()
    here = sleep = loop.here
    features, model = Stage(loop, "preparing", has_parameters=False), Stage(loop, "model", has_parameters=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def passing(expected, value=None):
        here(expected)
        return value

    def wrapped(batches):
        for batch in batches:
            here("preparing")
            yield batch
            here("preparing")

    def log_inputs(waves):
        here("host")
        return waves

    def log_mel(waves):
        here("preparing")
        return waves

    def add_noise(waves):
        here("preparing")

    def word_error_rate_metric(output):
        here("host")

    def evaluate():
        passing("validation")

    def save_state():
        here("saving")

    def gpu():
        sleep("model")

    for batch in wrapped(loop.batches()):
        optimizer.zero_grad()
        passing("host")  # nothing comes of it
        sleep("model")
        waves = log_mel(log_inputs(batch))
        add_noise(waves)
        output = model(passing("preparing", features(waves)))
        word_error_rate_metric(output)
        loss = passing("model", output.sum())
        loop.backward(loss)
        passing("model", optimizer)
        gpu()
        passing("host")
        evaluate()
        save_state()
    loop.check()


@pytest.mark.parametrize("kind", ["operators", pytest.param("compiled", marks=pytest.mark.slow), "frozen"])
def test_a_model_that_is_no_trainable_module_is_not_taken_for_preparing(kind):
    loop = Loop()
    weight = torch.ones(4, 4, requires_grad=True)
    first = {
        "operators": lambda waves: waves @ weight,
        "compiled": torch.compile(lambda waves: waves.sin(), backend="eager") if kind == "compiled" else None,
        "frozen": nn.Linear(4, 4).requires_grad_(False),
    }[kind]

    def passing(expected, value):
        loop.here(expected)
        return value

    for batch in loop.batches():
        waves = passing("preparing", batch)
        hidden = first(waves)
        hidden = passing("model", hidden)
        loop.backward((hidden @ weight).sum())
    loop.check()
    assert sys.getprofile() is None


def test_a_loop_that_is_called_from_a_second_place_keeps_its_rows():
    loop = Loop()
    model = nn.Linear(4, 4)

    def prepared(batch):
        loop.here("preparing")
        return batch

    def epoch(batches):
        for batch in batches:
            loop.backward(model(prepared(batch)).sum())

    epoch(loop.batches())
    loop.landmarks.on_backward = lambda: None
    epoch([torch.ones(4)])
    loop.check()


def test_the_models_work_is_not_preparing_in_a_branch_that_no_trace_saw():
    loop = Loop()
    model = nn.Linear(4, 4)

    def passing(expected, value):
        loop.here(expected)
        return value

    for step, batch in enumerate(loop.batches(9)):
        waves = passing("preparing", batch)
        if step > 6:  # noqa: SIM108
            output = passing("model", model(waves))
        else:
            output = model(waves)
        loop.backward(output.sum())
    loop.check()


@pytest.mark.parametrize("order", ["a sum in the tail", "the next batch before the backward pass", "accumulation"])
def test_the_model_is_found_whatever_the_order_of_the_loop(order):
    class Listed(nn.Linear):
        def parameters(self):
            return [self.weight]

    loop = Loop()
    model, batches, total = Listed(4, 4), loop.batches(99), 0.0

    def passing(expected, value):
        loop.here(expected)
        return value

    def log_stft_loss(output):
        return passing("model", output.sum())

    for _ in range(4):
        for batch in [next(batches) for _ in range(4 if order == "accumulation" else 1)]:
            loss = log_stft_loss(model(passing("preparing", batch)))
            if order == "the next batch before the backward pass":
                next(batches)
            loop.backward(loss / 2)
            total = total + loss
    loop.trace.pause()
    loop.check()


def test_a_profiler_of_the_scripts_own_is_left_alone():
    loop = Loop()
    own = lambda *event: None  # noqa: E731
    sys.setprofile(own)
    try:
        for batch in loop.batches():
            loop.backward(nn.Linear(4, 4)(batch).sum())
        assert sys.getprofile() is own
    finally:
        sys.setprofile(None)


def test_a_devices_time_before_the_model_leaves_out_its_idling():
    clock = SimulatedClock(sees_device=True)
    clock.device = "cuda:0"
    clock.is_busy = lambda: clock.device_free_ms > clock.time_ms
    loop = Loop(clock)
    for batch in loop.batches():
        clock.sleep(30)  # on the host
        clock.device_free_ms = clock.time_ms + 8
        loop.backward(nn.Linear(4, 4)(batch).sum())
        clock.sleep(50)
    assert loop.trace.device_ms() == pytest.approx(8)


def ledger_of(steps, costs, *, is_device_busy=False):
    """`costs` gives a step's ms before and after its model, which takes 20. There is a look for each ms."""
    loop, trails = Loop(), {}
    model = Stage(loop, "model", has_parameters=True)

    def passing(row, value=None):
        loop.here(row)
        return value

    for batch in loop.batches():
        waves = passing("preparing", batch)
        loop.backward(model(waves).sum())
        passing("host")
    trails = dict(loop.seen)
    looks = [
        Look(trails[row], 1.0, 1.0, Moment(step, 0.0, "step", is_device_busy and at < 4))
        for step in range(1, steps + 1)
        for row, ms in zip(("preparing", "model", "host"), (costs(step)[0], 20, costs(step)[1]), strict=True)
        for at in range(ms)
    ]
    return {part.category: part for part in Ledger(looks, loop.landmarks, lambda: 0.0).spending(1, 1, steps)}


@pytest.mark.parametrize("steps", [100, 149, 151, 199])
def test_a_cost_in_every_fiftieth_step_is_the_same_wherever_the_run_ends(steps):
    spent = ledger_of(steps, lambda step: (5, 500 * (step % 50 == 0)))
    assert {row: part.ms for row, part in spent.items()} == pytest.approx({"preparing": 5, "model": 20, "host": 10})
    assert spent["host"].every_steps == 50


def test_a_cost_that_came_once_and_early_is_not_taken_for_a_cycle():
    host = ledger_of(201, lambda step: (0, 1000 * (step == 5)))["host"]
    assert host.ms == pytest.approx(5)
    assert host.margin_ms > host.ms
    assert host.every_steps == 1


def test_a_line_is_charged_only_while_the_device_is_idle():
    spent = ledger_of(20, lambda step: (10, 4), is_device_busy=True)
    assert {row: part.ms for row, part in spent.items()} == pytest.approx({"preparing": 6, "model": 28})


def test_work_between_epochs_is_on_data_if_a_new_loader_or_its_name_says_so():
    loop = Loop()

    def tidy():
        loop.here("tidy")

    def reshuffle():
        loop.here("reshuffle")

    def evaluate():
        loop.here("evaluate")

    for batch in loop.batches():
        loop.backward(nn.Linear(4, 4)(batch).sum())
    tidy()
    reshuffle()
    evaluate()
    rows = {
        is_new: [category_between_epochs(trail, loop.landmarks, has_new_loader=is_new) for _, trail in loop.seen]
        for is_new in (False, True)
    }
    assert rows == {False: ["host", "preparing", "validation"], True: ["preparing", "preparing", "validation"]}


def test_looks_leave_pythons_switching_as_it_was():
    watch = StackWatch(1, lambda: True, is_exact=True)
    earlier = len(watch.looks)  # these may have found this thread still waiting for the watch's to start
    while len(watch.looks) < earlier + 3:
        time.sleep(0.002)
    watch.close()
    time.sleep(0.01)
    assert sys.getswitchinterval() == DEFAULT_SWITCH_SECONDS
    assert "test_looks_leave_pythons_switching_as_it_was" in [look.trail[-1].frame.function for look in watch.looks]


@pytest.mark.plots
def test_a_script_gets_a_row_and_a_line_for_each_planted_cost(jobs):
    costs = "--wrapper=5 --before=30 --after=20 --held-out=100 --writing=100 --cycle=5 --start=300 --leak-mb=2"
    result, output = profile(jobs, f"accounted.py {costs}", "measure.seconds=6")
    rows = {row.category: row for row in result.account}
    assert sum(row.share for row in result.account) == pytest.approx(1)
    assert {"preparing", "model", "host", "validation", "saving"} <= rows.keys()
    assert {"preparing", "host_work", "validation", "saving", "memory_growth"} <= set(codes(result))
    shares = [finding.share for finding in result.findings if finding.share]
    assert shares == sorted(shares, reverse=True)
    assert is_starved(result)
    assert (rows["validation"].every_steps, rows["validation"].loading_share > 0) == (5, True)
    assert result.memory[0].bytes_per_step == pytest.approx(2e6, rel=0.25)
    assert "work" in [hotspot.function for hotspot in result.startup.hotspots]
    assert output.index("Of the time") < output.index("- Each step spends")
    assert all(Path("out", name).exists() for name in ("report-account.png", "report-memory.png"))


def test_a_rank_that_is_slow_in_turn_is_waited_for(jobs):
    result, _ = profile(jobs, "accounted.py --skew=60", ranks=2)
    assert "waiting_for_ranks" in codes(result)
