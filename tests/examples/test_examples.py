import csv
import re
from pathlib import Path

import pytest

import audiobench
from audiobench.cli.main import main
from audiobench.config.compose import compose
from audiobench.config.settings import settings_from

EXAMPLES = Path(__file__).parents[2] / "examples"


def output_of(jobs, started):
    statuses, outputs = jobs.finish(started)
    assert statuses == [0], outputs[0]
    return outputs[0]


@pytest.mark.parametrize(("backend", "ranks"), [("torch", 2), ("dali", 1)], indirect=["backend"])
def test_a_model_learns_the_spoken_digits(backend, corpora, jobs, ranks):
    words = [str(EXAMPLES / "plain_loop.py"), f"backend={backend}", f"data.path={corpora / 'webdataset'}", "device=cpu"]
    words += ["loader.batch_size=6", "backend.pool=thread"][: 1 + (backend == "torch")]
    output = output_of(jobs, [jobs.python(*words)] if ranks == 1 else jobs.torchrun(*words))
    losses = list(map(float, re.findall(r"loss (\d+\.\d+)", output)))
    assert losses[-1] < min(losses[0], 2.3) / 2  # 2.3 is a guess among ten digits
    assert "The loop waited for its loader" in output


def test_a_torchrun_job_is_told_that_its_ranks_share_clips(jobs):
    output_of(jobs, jobs.torchrun(str(EXAMPLES / "torchrun_job.py"), "out"))
    result = audiobench.load_result("out")
    assert (result.summary.world_size, result.summary.padding_share) == (2, 0)
    assert "ranks_share_clips" in [finding.code for finding in result.findings]


def test_lightning_logs_through_its_logger(jobs):
    pytest.importorskip("lightning")
    output_of(jobs, [jobs.python(str(EXAMPLES / "lightning_callback.py"), "out")])
    watched = audiobench.load_result("out").watched
    assert (watched.epochs, watched.steps) == (2, 36)
    with next(Path("out").rglob("metrics.csv")).open() as file:
        shares = [float(row["audiobench/wait_share"]) for row in csv.DictReader(file)]
    assert len(shares) == 4
    assert all(0 < share < 1 for share in shares)


def test_a_lhotse_loader(jobs, files):
    pytest.importorskip("lhotse")
    output_of(jobs, [jobs.python(str(EXAMPLES / "lhotse_loader.py"), str(files), "out")])
    assert 0.1 < audiobench.load_result("out").summary.padding_share < 0.5


@pytest.mark.slow
def test_a_whole_config_with_a_model_and_a_stage(files):
    words = ["--config-dir", str(EXAMPLES / "conf"), "--config-name", "mine", "device=cpu", "output_dir=out"]
    assert main([*words, f"data.path={files}", "measure.seconds=0.2"]) == 0
    setup = audiobench.load_result("out").setup
    assert (setup.model, setup.backend, "clip" in setup.stage_ms) == ("examples.parts.Encoder", "torch_fast", True)
    assert settings_from(compose(["--config-name=mine", "model=emulated"], EXAMPLES / "conf")).model.target is None
