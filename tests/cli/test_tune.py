from pathlib import Path

import pytest

import audiobench
from audiobench.cli.main import main
from audiobench.experiments.tasks import worst_batches
from audiobench.experiments.tune import Trials
from audiobench.tuning import search
from tests.support.helpers import QUICK


@pytest.fixture(autouse=True)
def few_trials(monkeypatch):
    monkeypatch.setattr(search, "MAX_TRIALS", 2)
    monkeypatch.setattr(search, "RUN_OFF_SETTINGS", 0)


def tune(path, *words):
    assert main(["tune", *words, f"data.path={path}", "output_dir=out"]) == 0
    return audiobench.load_result("out")


@pytest.mark.slow
@pytest.mark.plots
def test_a_trial_that_crashes_is_a_row(files, capsys):
    result = tune(files, *QUICK, "loader.workers=3", "+pipeline.bad._target_=tests.own_code.crash_in_a_third_worker")
    assert [trial.status for trial in result.trials] == ["failed", "measured"]
    assert (result.kind, result.recommended) == ("tune", ["loader.workers=1"])
    assert {"trial_failed", "batch_size_kept"} <= {finding.code for finding in result.findings}
    assert capsys.readouterr().out.startswith("Use loader.workers=1\n")
    assert Path("out/report-scaling.png").exists()
    assert main(["report", "out", "output_dir=again"]) == 0
    assert Path("again/report.md").read_text() == Path("out/report.md").read_text()
    assert main(["report", "out", "what_if.step_ms=5000", "output_dir=what"]) == 0
    assert audiobench.load_result("what").prediction.limit == "model"


@pytest.mark.parametrize(("speed", "confirmed"), [(0.5, False), (2, True)])
@pytest.mark.slow
def test_only_what_fresh_runs_confirm_is_recommended(files, monkeypatch, speed, confirmed):
    """The search favours its last trial. The real confirmation then sees that one run at `speed`."""
    monkeypatch.setattr(search.Search, "best", lambda self, pool=None: list(self.readings)[-1])
    monkeypatch.setattr(Trials, "in_turns", lambda self, pair, judge, usual: judge([lambda: 1, lambda: speed], 10))
    result = tune(files, *QUICK, "loader.workers=3", "model.step_ms=50")
    (confirmation,) = result.confirmations
    assert (confirmation.confirmed, confirmation.gain.value) == (confirmed, pytest.approx(speed))
    assert result.recommended == (confirmation.overrides if confirmed else [])
    assert ("unconfirmed" in [finding.code for finding in result.findings]) != confirmed
    assert Path("out/report.md").read_text().startswith("# Use loader" if confirmed else "# Change nothing")


@pytest.mark.slow
def test_a_confirmation_runs_in_turns_on_all_ranks(shards, monkeypatch):
    pytest.importorskip("nvidia.dali")
    monkeypatch.setattr(search.Search, "best", lambda self, pool=None: list(self.readings)[-1])
    result = tune(shards, *QUICK, "backend=dali", "ranks=2", "loader.workers=3", "model.step_ms=20")
    (confirmation,) = result.confirmations
    assert (result.summary.world_size, result.budget.local_ranks) == (2, 2)
    assert (confirmation.rounds >= 3, confirmation.gain.value > 0) == (True, True)
    assert sum(len(trial.repeats) for trial in result.trials) == 2  # so the rounds were turns, and not whole trials
    assert result.recommended == confirmation.overrides * confirmation.confirmed


@pytest.mark.slow
def test_a_batch_that_does_not_fit_is_halved(files, monkeypatch):
    monkeypatch.setattr(search, "MAX_TRIALS", 1)
    model = ["model=custom", "model._target_=tests.own_code.Net", "+model.most_clips=1"]
    result = tune(files, *model, "device=cpu", "loader.batch_size=2", "measure.seconds=0.2")
    assert [(trial.size, trial.status) for trial in result.batch_trials] == [(2, "out_of_memory"), (1, "measured")]
    assert (result.recommended, result.setup.batch_size) == (["loader.batch_size=1"], 1)
    assert "Batch size changes optimisation" in Path("out/report.md").read_text()


def test_bad_data_exits_2(capsys):
    assert main(["tune", "data.path=gone"]) == 2
    assert "gone does not exist" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "seconds"), [([], [[0.8] * 16]), (["loader.batch_seconds=1.51"], [[0.8], [0.3] * 5])]
)
def test_memory_is_probed_on_the_worst_batches(backend, corpus, words, seconds):
    loader = audiobench.build_loader(f"backend={backend}", f"data.path={corpus}", "device=cpu", *words)
    batches = worst_batches(loader)
    assert (batches[0].seconds, sum(batches[-1].seconds)) == (seconds[0], pytest.approx(sum(seconds[-1])))
