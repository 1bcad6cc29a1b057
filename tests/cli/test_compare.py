import os
import signal
from pathlib import Path

import pytest
import soundfile
import yaml

import audiobench
from audiobench.cli.main import main
from tests.support.helpers import QUICK, noise

BRIEF = [*QUICK, "compare.repeats=2", "output_dir=out"]


def rows_of(folder="out"):
    return {" ".join(row.overrides): row for row in audiobench.load_result(folder).rows}


@pytest.mark.slow
@pytest.mark.plots
def test_the_default_stages_both_layouts_from_the_same_clips(files, capsys):
    pytest.importorskip("nvidia.dali")
    assert main(["compare", *BRIEF, f"data.path={files}"]) == 0
    rows, shown = rows_of(), capsys.readouterr().out
    assert list(rows) == [
        f"backend={one} data={two}" for one in ("torch", "torch_fast", "dali") for two in ("local", "tarred")
    ]
    assert {(row.status, row.parity.passed, row.baseline, len(row.repeats)) for row in rows.values()} == {
        ("measured", True, 0, 2)
    }
    assert {row.setup.corpus.converted_from_clips for row in rows.values()} == {11}
    result = audiobench.load_result("out")
    best = rows[" ".join(result.recommended)]
    assert best.name in shown.splitlines()[0]
    assert best.training is None or best.training.interval[0] > 1
    assert all(name in "".join(shown.splitlines()[:10]) for name in rows)
    assert main(["report", "out", "output_dir=again"]) == 0
    assert Path("again/report.md").read_text() == Path("out/report.md").read_text()
    assert Path("out/report-speeds.png").exists()


@pytest.mark.slow
def test_dali_is_fed_mp3_and_skipped_for_reverb(tmp_path):
    pytest.importorskip("nvidia.dali")
    (tmp_path / "mp3").mkdir()
    soundfile.write(tmp_path / "mp3/a.mp3", noise(0.5), 16_000)
    assert main(["-m", *BRIEF, "data.path=mp3", "backend=dali,torch"]) == 0
    assert [row.status for row in rows_of().values()] == ["measured", "measured"]
    assert "fed their samples in" in Path("out/report.md").read_text()
    assert (
        main(["-m", *BRIEF, "data.path=mp3", "backend=dali,torch", "+pipeline.reverb.probability=1", "output_dir=wet"])
        == 0
    )
    dali, torch = audiobench.load_result("wet").rows
    assert (dali.status, dali.summary, torch.status, torch.baseline) == ("skipped", None, "measured", 1)
    assert "reverb" in dali.reason


def test_a_wrong_backend_is_not_ranked_and_a_crash_is_a_row(jobs, files):
    words = ["compare", *BRIEF, f"data.path={files}", "backend=torch_device,torch", "backend.pool=thread,process"]
    statuses, outputs = jobs.finish([jobs.python("-m", "tests.cli.planted", *words)])
    assert statuses == [0], outputs[0]
    _, wrong, crashed, sound = rows_of().values()
    assert (wrong.status, wrong.parity.stage, wrong.training, wrong.summary) == ("failed", "mel", None, None)
    assert (crashed.status, sound.status) == ("failed", "measured")
    assert "killed by SIGKILL" in crashed.reason


@pytest.mark.slow
def test_one_rank_against_two(files):
    assert main(["compare", *BRIEF, f"data.path={files}", "ranks=1,2"]) == 0
    one, two = rows_of().values()
    assert (one.summary.world_size, two.summary.world_size, two.baseline) == (1, 2, 0)


def test_under_torchrun_on_two_nodes(jobs, shards):
    words = ["compare", *BRIEF, f"data.path={shards}", "ranks=2,3"]
    statuses, outputs = jobs.finish(jobs.torchrun("-m", "audiobench", *words, nodes=2))
    assert statuses == [0, 0], outputs
    two, three = rows_of().values()
    assert (two.summary.world_size, len(two.repeats), three.status) == (2, 2, "skipped")


def test_ctrl_c_keeps_the_rows_so_far(jobs, files):
    words = ["compare", *BRIEF, f"data.path={files}", "seed=1,2", "compare.repeats=500"]
    run = jobs.python("-m", "audiobench", *words)
    next(line for line in run.stdout if line.startswith("Repeat 3"))
    assert len(rows_of()["seed=2"].repeats) >= 2
    os.killpg(run.pid, signal.SIGINT)  # as a terminal does
    statuses, outputs = jobs.finish([run])
    assert (statuses, "Traceback" in outputs[0]) == ([130], False)
    rounds = len(rows_of()["seed=2"].repeats)  # the third may end before the signal comes
    assert f"stopped after {rounds} of 500 repeats" in Path("out/report.md").read_text()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["compare", "data.path=gone", "seed=1,2"], "gone does not exist"),
        (["compare", "backend=torch", "data=local"], "That is one setup"),
        (["compare", "compare.repeats=2,3"], "cannot be a list"),
        (["loader.workers=1,2"], "use compare"),
        (["check", "-m"], "Leave it out"),
    ],
)
@pytest.mark.slow
def test_bad_input_exits_2(words, message, capsys):
    assert main(words) == 2
    assert capsys.readouterr().err.count(message) == 1
    assert not Path("outputs").exists()


def test_cfg_prints_a_config_for_each_setup(capsys):
    assert main(["compare", "loader.workers=2,4", "--cfg", "job"]) == 0
    assert [config["loader"]["workers"] for config in yaml.safe_load_all(capsys.readouterr().out)] == [2, 4]


@pytest.mark.parametrize("command", [["compare", "seed=1,2", "compare.repeats=2"], ["tune"]], ids=["compare", "tune"])
@pytest.mark.slow
def test_a_working_folder_that_cannot_be_written_is_no_obstacle(files, tmp_path, monkeypatch, command):
    monkeypatch.setattr("audiobench.tuning.search.MAX_TRIALS", 1)
    Path("outputs").write_text("a file in the default folder's place, which stops even root")
    assert main([*command, *QUICK, f"data.path={files}", f"output_dir={tmp_path / 'out'}"]) == 0
    assert sorted(path.name for path in Path().iterdir()) == ["out", "outputs"]
