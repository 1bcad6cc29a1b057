"""Real jobs: torchrun, gloo and DDP, on loopback."""

import signal
from pathlib import Path

import pytest
import torch

import audiobench
from audiobench.cli.main import main
from tests.support.helpers import QUICK, write_audio
from tests.support.profiling import is_starved

PROGRAMS = str(Path(__file__).with_name("programs.py"))
LONG = [*QUICK, "measure.seconds=100", "timeout_seconds=5"]


@pytest.mark.parametrize(("backend", "corpus"), [("torch", "files"), ("dali", "shards")], indirect=True)
def test_torchrun_gives_one_report(jobs, backend, corpus, files):
    model = "conformer_tiny" if corpus == files else "emulated"  # the layout does not bear on the model
    words = ["device=cpu", "measure.seconds=0.2", "loader.batch_size=2", f"backend={backend}", f"data.path={corpus}"]
    words += [f"model={model}", *["model.step_ms=2"] * (model == "emulated")]
    statuses, outputs = jobs.finish(jobs.torchrun("-m", "audiobench", *words))
    assert statuses == [0], outputs[0]
    (folder,) = Path("outputs").iterdir()
    result, report = audiobench.load_result(folder), (folder / "report.md").read_text()
    assert (result.summary.world_size, result.setup.model) == (2, model)
    assert result.command.startswith("torchrun --nproc-per-node 2 -m audiobench ")
    assert {(row.rank, row.status) for row in result.placement} == {(0, "ok"), (1, "ok")}
    assert any(row.item.startswith("optimizer state") for row in result.placement) == (model != "emulated")
    assert any(row.item == "DALI pipeline" for row in result.placement) == (backend == "dali")
    assert all(words in report for words in ("2 ranks on the CPU, not on a GPU", "## By rank", "## Placement"))
    assert outputs[0].count("Report: ") == 1


def test_two_nodes_split_the_data_by_rank_and_not_by_local_rank(jobs, shards):
    words = ["check", *QUICK, f"data.path={shards}", "loader.uneven=exact", "output_dir=out"]
    statuses, outputs = jobs.finish(jobs.torchrun("-m", "audiobench", *words, nodes=2))
    assert statuses == [0, 0], outputs
    coverage = audiobench.load_result("out").coverage
    assert (coverage.unique, coverage.repeated, coverage.missing, len(coverage.ranks)) == (11, 0, 0, 2)


@pytest.mark.parametrize("group", ["ddp", "none"])
def test_a_slow_loader_on_rank_1_alone(jobs, group):
    statuses, outputs = jobs.finish(jobs.torchrun(PROGRAMS, "slow_loader", group))
    assert statuses == [0], outputs[0]
    result = audiobench.load_result("rank0")
    assert (is_starved(result), result.summary.slowest_rank) == (True, 1)
    assert audiobench.load_result("rank1") == result


def test_a_loader_whose_ranks_meet_gets_a_verdict_and_is_not_run_alone(jobs):
    statuses, outputs = jobs.finish(jobs.torchrun(PROGRAMS, "meeting_loader"))
    assert statuses == [0], outputs[0]
    result = audiobench.load_result("rank0")
    assert is_starved(result)
    assert "not timed alone" in str(result)


@pytest.mark.parametrize(
    ("fault", "culprit", "nodes", "message"),
    [
        ("gone", 1, 2, "audiobench: rank 1: data.path: gone does not exist"),
        ("part", 1, 1, "other clips on rank 1 (1) than on rank 0 (11)"),
        ("raises", 1, 1, "audiobench: rank 1 raised:"),
        ("killed", 1, 2, "audiobench: rank 1 died without a word"),
        ("hangs", 0, 1, "audiobench: rank 0 has kept the others waiting for 5 s"),
    ],
)
def test_a_failing_rank_ends_the_job_and_is_named(jobs, files, fault, culprit, nodes, message):
    Path("part").mkdir()
    Path("part/clip00.wav").symlink_to(files / "clip00.wav")
    words = [fault, str(culprit), *LONG, f"data.path={files}"]
    if fault == "killed":  # its workers hold its connections open for another 5 s
        words.append("timeout_seconds=60")
    statuses, outputs = jobs.finish(jobs.torchrun(PROGRAMS, "faulty", *words, nodes=nodes))
    assert all(statuses)
    log = outputs[0]
    assert log.count(message) == log.count("audiobench: ") - log.count("warning: ") == 1, log
    assert not Path("outputs").exists()


@pytest.mark.parametrize(
    ("sent", "status", "message"),
    [
        (signal.SIGKILL, 1, "rank 1 was killed by SIGKILL"),
        (signal.SIGSTOP, 1, "rank 1 has given no sign of life"),
        (signal.SIGINT, 130, "interrupted"),
    ],
)
def test_local_ranks_end_cleanly(jobs, files, sent, status, message):
    launcher = jobs.python("-m", "audiobench", *LONG, f"data.path={files}", "ranks=2")
    next(line for line in launcher.stdout if line.startswith("Measuring"))
    (second,) = (child for child in launcher.children() if child.environ().get("RANK") == "1")
    (launcher if sent == signal.SIGINT else second).send_signal(sent)
    statuses, outputs = jobs.finish([launcher])
    assert statuses == [status], outputs[0]
    assert message in outputs[0]
    assert outputs[0].count("audiobench: ") - outputs[0].count("warning: ") == 1, outputs[0]


def test_local_ranks_pass_on_bad_input(jobs):
    statuses, outputs = jobs.finish([jobs.python("-m", "audiobench", "ranks=2", "device=cpu", "data.path=gone")])
    assert (statuses, outputs[0].count("gone does not exist")) == ([2], 1), outputs[0]


def test_more_ranks_than_gpus_are_refused(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    assert main(["ranks=3"]) == 2
    assert "2 are visible" in capsys.readouterr().err


def test_under_torchrun_nothing_is_written_inside_the_corpus(jobs, tmp_path):
    write_audio(tmp_path / "clip.wav", 0.2)
    statuses, outputs = jobs.finish(jobs.torchrun("-m", "audiobench", *QUICK, "data.path=."))
    assert (statuses, outputs[0].count("lies inside the corpus")) == ([1], 1), outputs[0]
    assert not Path("outputs").exists()
