"""The CUDA paths. `pytest -m gpu` runs them; otherwise they skip."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import audiobench
from audiobench.checks.parity import check_parity
from audiobench.cli.main import main
from audiobench.distributed.group import _TorchGroup
from audiobench.host.gpus import view_gpus
from audiobench.models.emulated import MatrixWork
from audiobench.timing import copies
from audiobench.timing.clock import CudaClock
from tests.support.helpers import assert_same_features, features_by_id
from tests.support.profiling import codes, profile

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda:0")


def test_marks_do_not_wait_for_the_gpu_and_gaps_do():
    clock, work = CudaClock("cuda:0"), MatrixWork(GPU)
    work.enqueue(5)  # loading a kernel for the first time does wait
    marks = [clock.mark()]
    torch.cuda._sleep(10**9)
    work.enqueue(5)
    marks += [clock.mark(), clock.mark()]
    assert not marks[1].query()
    busy_ms, idle_ms = clock.gaps_ms(marks)
    assert marks[2].query()
    assert busy_ms > 10 * idle_ms >= 0


def test_a_step_that_only_queues_work_is_timed_on_the_gpu():
    work = MatrixWork(GPU)
    result = audiobench.measure([torch.zeros(1)], lambda batch: work.enqueue(20), seconds=3)
    assert (result.timings.ranks[0].device, result.summary.verdict) == ("cuda:0", "compute_bound")
    assert result.summary.step_ms > 5  # the host's part is microseconds


def test_batches_that_are_pulled_ahead_stay_where_they_were():
    kept = copies.keep([torch.zeros(2).pin_memory(), torch.zeros(2, device=GPU)])
    assert (kept[0].is_pinned(), kept[1].device) == (True, GPU)


@pytest.mark.parametrize("pipeline", ["logmel", "waveform", "whisper", "mfcc", "fbank"])
@pytest.mark.parametrize("words", [[], ["loader.batch_seconds=2"]])
def test_gpu_features_match_the_cpu(any_backend, corpus, pipeline, words):
    on_cpu = features_by_id("torch", corpus, f"pipeline={pipeline}")
    on_gpu = features_by_id(any_backend, corpus, f"pipeline={pipeline}", "device=cuda", "loader.batch_size=4", *words)
    assert on_cpu.keys() == on_gpu.keys()
    for name in on_cpu:
        assert_same_features(on_gpu[name], on_cpu[name])


def test_random_stages_run_on_the_gpu(any_backend, files):
    clips = features_by_id(any_backend, files, "pipeline=augmented", "device=cuda")
    assert any((clip == 0).all(1).any() for clip in clips.values())


def test_icefalls_stages_run_on_the_gpu(any_backend, files):
    words = ["pipeline=icefall", "pipeline.spec_augment.time_warp=5", "+pipeline.pad_to=16", "device=cuda"]
    with audiobench.build_loader(*f"backend={any_backend}".split(), f"data.path={files}", *words) as loader:
        (batch,), parity = loader, check_parity(loader)
    assert (batch.features.device, batch.features.shape[2] % 16, parity.passed) == (GPU, 0, True)
    assert batch.features.isfinite().all()


def test_a_recipes_features_are_timed_on_the_gpu(files):
    recipe = Path(__file__).parents[1] / "examples/recipes/conformer.yaml"
    assert (
        main([f"recipe={recipe}", f"data.path={files}", "model=conformer_tiny", "measure.seconds=2", "output_dir=out"])
        == 0
    )
    setup = audiobench.load_result("out").setup
    assert (setup.features_on, setup.left_to_gpu, "mel" in setup.stage_ms) == ("cuda", [], True)


def test_the_default_comparison(files):
    assert (
        main(
            [
                "compare",
                f"data.path={files}",
                "model=conformer_tiny",
                "measure.seconds=1",
                "compare.repeats=2",
                "output_dir=out",
            ]
        )
        == 0
    )
    rows = audiobench.load_result("out").rows
    assert len(rows) == 12
    assert all(row.status == "measured" or "needs NVIDIA DALI" in row.reason for row in rows)


def test_features_are_on_the_gpu_and_outlive_the_next_batch(backend, corpus):
    with audiobench.build_loader(*f"backend={backend}".split(), f"data.path={corpus}", "loader.batch_size=1") as loader:
        pairs = [(batch, batch.features.cpu()) for batch in loader]
    for batch, features_then in pairs:
        assert (batch.features.device, batch.lengths.device.type) == (GPU, "cpu")
        assert torch.equal(batch.features.cpu(), features_then)


def test_placement_on_a_real_gpu():
    model = torch.nn.Linear(2, 2).to(GPU)
    optimizer, batch = torch.optim.Adam(model.parameters()), torch.ones(1, 2, device=GPU)
    model(batch).sum().backward()
    optimizer.step()
    assert {row.status for row in audiobench.check_placement(model, batch, optimizer=optimizer)} <= {"ok", "unchecked"}
    assert view_gpus(GPU).uuid.startswith(("GPU-", "MIG-"))
    with pytest.raises(audiobench.PlacementError, match="batch is on cpu, expected cuda:0"):
        audiobench.check_placement(model, batch.cpu())


@pytest.mark.parametrize("model", ["conformer_tiny", "emulated"])
def test_a_whole_run(backend, files, model):
    assert (
        main(
            [
                *f"backend={backend}".split(),
                f"data.path={files}",
                f"model={model}",
                "measure.seconds=2",
                "output_dir=out",
            ]
        )
        == 0
    )
    result = audiobench.load_result("out")
    assert result.environment["gpu"] == torch.cuda.get_device_name()
    assert result.setup.features_on == ("cuda" if backend == "dali" else "cpu")


def test_ddp_over_nccl_beside_the_gloo_side_group(files):
    """One rank, so that a machine with one GPU runs it too."""
    from audiobench.distributed.watchdog import _collectives_entered

    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert _TorchGroup(dist.new_group(backend="gloo")).gather("a") == ["a"]
        before = _collectives_entered()
        assert main(["check", f"data.path={files}", "model=conformer_tiny"]) == 0
        assert _collectives_entered() > before
    finally:
        dist.destroy_process_group()


def test_two_gpus_over_nccl(backend, shards):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    words = ["ranks=2", *f"backend={backend}".split(), f"data.path={shards}", "measure.seconds=2", "output_dir=out"]
    subprocess.run([sys.executable, "-m", "audiobench", *words], check=True, timeout=300)
    assert [rank.device for rank in audiobench.load_result("out").timings.ranks] == ["cuda:0", "cuda:1"]


def test_tune_probes_the_gpus_memory(files):
    words = [f"data.path={files}", "model=conformer_tiny", "measure.seconds=2", "output_dir=out"]
    assert main(["tune", *words]) == 0
    assert all(0 < trial.memory_share < 1 for trial in audiobench.load_result("out").batch_trials if trial.rate)


def test_suggest_batch_size_survives_a_real_out_of_memory_error():
    third = torch.cuda.mem_get_info(GPU)[1] // 3
    loader = torch.utils.data.DataLoader(torch.zeros(64, 1), batch_size=8)

    def step(batch):
        torch.empty(len(batch) * third, dtype=torch.uint8, device=GPU)
        torch.cuda._sleep(10**7)

    assert audiobench.suggest_batch_size(loader, step, device=GPU, seconds=0.2) == 2


def test_watch_does_not_wait_for_the_gpu():
    done = torch.cuda.Event()
    for _ in (watched := audiobench.watch(range(3))):
        torch.cuda._sleep(10**9)
        done.record()
    assert watched.summary().steps == 2
    assert not done.query()


def test_a_plan_measures_the_gpus_backends(files):
    words = [f"data.path={files}", "loader.batch_size=4", "measure.seconds=1", "what_if.step_ms=50", "output_dir=out"]
    assert main(["plan", *words]) == 0
    costs = audiobench.load_result("out").evidence.costs
    features_on = {cost.backend: cost.setup.features_on for cost in costs if cost.laps and not cost.is_packed}
    assert features_on["torch_fast backend.features=device"] == "cuda"


@pytest.mark.parametrize("features", ["host", "device"])
def test_shared_buffers_are_pinned_and_no_copy_waits_or_is_overwritten(files, features):
    words = [
        "backend=torch_fast",
        f"data.path={files}",
        "loader.batch_size=1",
        "loader.workers=1",
        "loader.shuffle=false",
    ]
    with audiobench.build_loader(*words, "device=cpu") as loader:
        expected = [batch.features for batch in loader]
    with audiobench.build_loader(*words, "device=cuda", f"backend.features={features}") as loader:
        list(loader)  # which loads the kernels, and pins the buffers
        torch.cuda._sleep(10**9)
        torch.cuda.set_sync_debug_mode("error")
        try:
            kept = [batch.features for batch in loader]
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert next(iter(loader.timing_feed().batches)).features.is_pinned()
    for ours, theirs in zip(kept, expected, strict=True):
        assert_same_features(ours.cpu().numpy(), theirs.numpy())


def test_a_scripts_copy_is_timed_and_its_unpinned_batches_are_named(jobs):
    Path("train.py").write_text(
        "import torch\n"
        "weight = torch.ones(1, device='cuda', requires_grad=True)\n"
        "for batch in torch.utils.data.DataLoader([torch.zeros(2**22)] * 10**5, batch_size=None):\n"
        "    (batch.cuda() * weight).sum().backward()\n"
    )
    result, output = profile(jobs, "train.py")
    assert (result.summary.stall_ms["device"] > 0, "unpinned" in codes(result)) == (True, True), output


def test_a_scripts_features_on_the_gpu_are_shown_apart_and_its_wait_for_the_gpu_is_the_models(jobs):
    Path("train.py").write_text(
        "import torch\n"
        "model = torch.nn.Linear(4096, 4096).cuda()\n"
        "square = torch.ones(4096, 4096, device='cuda')\n"
        "def features(batch):\n"
        "    return square @ square * batch\n"
        "def log_loss(loss):\n"
        "    return loss.item()\n"
        "for batch in torch.utils.data.DataLoader([1.0] * 10**5, batch_size=None):\n"
        "    loss = model(features(batch)).sum()\n"
        "    loss.backward()\n"
        "    log_loss(loss)\n"
    )
    result, output = profile(jobs, "train.py")
    assert result.timings.ranks[0].device_preparing_ms > 0, output
    assert (result.account[0].category, "host_work" in codes(result)) == ("model", False), output
