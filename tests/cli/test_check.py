from pathlib import Path

import pytest
import torch

import audiobench
from audiobench.cli.main import main
from audiobench.experiments import rig
from audiobench.findings.checks import coverage_findings
from audiobench.loader import loader
from audiobench.result.checks import Coverage, RankCoverage, Split
from tests.support.helpers import plant_fault


def check(path, *words):
    status = main(["check", f"data.path={path}", "device=cpu", "loader.batch_size=4", "output_dir=out", *words])
    return status, audiobench.load_result("out")


@pytest.mark.slow
def test_a_sound_setup_passes(backend, corpus, capsys):
    status, result = check(corpus, f"backend={backend}")
    assert (status, result.kind, result.passed, result.findings) == (0, "check", True, [])
    assert "11 unique, 0 repeated, 0 missing" in capsys.readouterr().out
    assert "| parameters (" in Path("out/report.md").read_text()
    assert main(["report", "out", "output_dir=again"]) == 0
    assert Path("again/report.md").read_text() == Path("out/report.md").read_text()


def test_lost_and_repeated_clips_fail_it(files, monkeypatch):
    monkeypatch.setattr(
        loader, "epoch_order", lambda catalog, seed: catalog.clips.take([*range(2, len(catalog.clips)), -1])
    )
    status, result = check(files)
    assert (status, result.passed) == (1, False)
    assert (result.coverage.missing_ids, result.coverage.repeated_ids) == (
        ["clip00.wav", "clip01.flac"],
        ["clip10.wav"],
    )
    assert [finding.code for finding in result.findings] == ["parity", "clips_missing", "clips_repeated"]


@pytest.mark.slow
def test_idle_workers_are_counted(shards):
    status, result = check(shards, "loader.workers=5")
    assert (status, result.coverage.ranks[0].idle_workers, result.findings[0].code) == (0, 2, "idle_workers")


@pytest.mark.slow
def test_a_misplaced_buffer_fails_check_and_stops_run_before_its_first_step(files, monkeypatch, capsys):
    build = rig.build_trainer

    def faulty(*given):
        trainer = build(*given)
        trainer.model.register_buffer("table", torch.empty(3, device="meta"))
        trainer.model.register_forward_pre_hook(lambda *_: pytest.fail("it stepped"))
        return trainer

    monkeypatch.setattr(rig, "build_trainer", faulty)
    status, result = check(files)
    assert (status, result.findings[0].code) == (1, "misplaced")
    assert main([f"data.path={files}", "device=cpu"]) == 1
    assert "rank 0: model.table is on meta, expected cpu" in capsys.readouterr().err


def test_a_wrong_stage_fails_it(files, monkeypatch):
    plant_fault(monkeypatch.setattr, "torch", "mel", {"scale": "htk"})
    status, result = check(files)
    assert (status, result.parity.stage, result.findings[0].code) == (1, "mel", "parity")


def test_it_never_samples(files, capsys):
    assert main(["check", f"data.path={files}", "data=tarred"]) == 2
    assert "pack" in capsys.readouterr().err


def findings_for(shard_clips, steps, uneven="pad", repeated=0):
    ranks = [RankCoverage(rank, 0, batches, 0, 0) for rank, batches in enumerate(steps)]
    found = coverage_findings(
        Coverage(0, repeated, 0, [], [], 0, ranks), Split("byte ranges", uneven, 2, 4, shard_clips)
    )
    return {finding.code: finding.message for finding in found}


def test_a_plain_split_that_would_hang_is_warned_of():
    warning = findings_for([13, 13, 13, 13, 8], [8, 8])["plain_shard_split"]
    assert all(words in warning for words in ("hang DDP, with 8 to 10 steps", "drop 1 shard", "8 shards of equally"))
    assert findings_for([15] * 4, [8, 8]) == {}


def test_what_a_policy_allows_is_no_failure():
    assert list(findings_for([], [3, 3], "pad", repeated=1)) == ["evened_out"]
    assert list(findings_for([], [3, 3], "pad", repeated=2)) == ["clips_repeated"]
    assert list(findings_for([], [3, 4], "exact")) == ["exact_steps"]
    assert list(findings_for([], [3, 4], "pad")) == ["unequal_steps"]
