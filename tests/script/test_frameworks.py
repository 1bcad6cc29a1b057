"""Unedited scripts, on real libraries. Each loader sleeps four times as long as its step, in `planted.sleep`."""

from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from tests.support.helpers import wait_for
from tests.support.profiling import SCRIPTS, codes, is_starved, profile

# The script; its ranks under torchrun; the library that it needs; and what the report must say of it.
CASES = {
    "plain": ("plain.py --validate-every 30 --accumulate 2 --start spawn", 1, "torch", "accumulates over 2 batches"),
    "stateful, torchrun": ("plain.py --stateful", 2, "torchdata", "StatefulDataLoader of Clips"),
    "Lightning's launcher": ("with_lightning.py --devices 2", 1, "lightning", "Measured with 2 ranks"),
    "Trainer": ("with_trainer.py", 1, "transformers", "   at with_trainer.py:15"),
    "Accelerate, streaming, torchrun": ("with_accelerate.py --streaming", 2, "accelerate", "Rank 0 loads for all 2"),
    "Lhotse": ("with_lhotse.py", 1, "lhotse", "50% padding"),
    "Lhotse, iterable": ("with_lhotse.py --iterable", 1, "lhotse", "the durations of Lhotse's cuts"),
    "webdataset": ("with_webdataset.py", 1, "webdataset", "the WebLoader of WebDataset"),
    "Hydra": ("with_hydra.py +batch_size=4 hydra.job.chdir=true", 1, "hydra", "   at with_hydra.py:10"),
    "DALI": ("with_dali.py", 1, "nvidia.dali", "DALIGenericIterator"),
}


@pytest.mark.parametrize("case", CASES)
def test_the_planted_line_is_blamed(jobs, case):
    script, ranks, library, said = CASES[case]
    if not find_spec(library):
        pytest.skip(f"needs {library}")
    result, output = profile(jobs, script, ranks=ranks, PLANT_MS=80, STEP_MS=20)
    first = result.hotspots[0]
    assert (result.script.ending, is_starved(result)) == ("answered", True), output
    assert (first.function, Path(first.file), first.source) == (
        "sleep",
        SCRIPTS / "planted.py",
        "time.sleep(CLIP_SECONDS)",
    )
    assert first.waiting_share > 0.9
    assert first.stall_without is not None
    assert said in output
    assert "Traceback" not in output
    assert "script_saves" not in codes(result)
    assert not Path("final.pt").exists()
    assert Path("out/report-hotspots.png").exists()


@pytest.mark.parametrize(
    ("script", "library", "workers"),
    [
        ("plain.py", "torch", 0),
        ("plain.py", "torch", 2),
        ("with_lightning.py", "lightning", 2),
        ("with_trainer.py", "transformers", 0),
        ("with_lhotse.py", "lhotse", 2),
    ],
)
def test_the_losses_are_those_of_a_plain_run(jobs, script, library, workers):
    if not find_spec(library):
        pytest.skip(f"needs {library}")
    variables = {"WORKERS": str(workers), "PLANT": "python_loop", "PLANT_MS": "4", "STEP_MS": "2", "CLIPS": "160"}
    if library == "lightning":  # it validates after 150 batches
        variables["CLIPS"] = "640"
    for name in ("profiled", "plain"):
        Path(name).mkdir()
    profile(jobs, script, LOGS="profiled", **variables)
    losses = Path("out/files/profiled/losses.log").read_text().split()
    plain = jobs.python(str(SCRIPTS / script), variables=variables | {"LOGS": "plain"})
    log = Path("plain/losses.log")
    wait_for(lambda: plain.poll() is not None or (log.exists() and len(log.read_text().split()) > len(losses)))
    assert len(losses) > 10
    assert log.read_text().split()[: len(losses)] == losses


RESUMING = """
import time, torch
from torchdata.stateful_dataloader import StatefulDataLoader

loader = StatefulDataLoader(range(10**6), num_workers=1, collate_fn=lambda rows: sum(range(50_000)) and rows[0])
for batch in loader:
    torch.ones(1, requires_grad=True).sum().backward()
    time.sleep(0.01)
    torch.save((batch, loader.state_dict()), f"{batch}.pt")
"""


def test_a_stateful_loaders_checkpoint_resumes_at_the_next_batch(jobs):
    stateful = pytest.importorskip("torchdata.stateful_dataloader")
    Path("train.py").write_text(RESUMING)
    result, _ = profile(jobs, "train.py")
    saved = sorted(torch.load(file, weights_only=False) for file in Path("out/files").glob("*.pt"))
    assert [batch for batch, _ in saved] == list(range(len(saved)))
    assert len(saved) == len(result.files.moved) > 10
    assert [state["_snapshot"]["_snapshot_step"] for _, state in saved] == list(range(1, len(saved) + 1))
    loader = stateful.StatefulDataLoader(range(10**6), num_workers=1)
    loader.load_state_dict(saved[-1][1])
    assert next(iter(loader)) == len(saved)
