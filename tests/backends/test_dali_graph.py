"""DALI's GPU graph can be defined, though not built, with no GPU."""

from dataclasses import replace

import pytest
import torch

import audiobench
from audiobench.backends.registry import open_backend
from audiobench.config.compose import group_options
from audiobench.distributed.devices import rank_device
from audiobench.host.drivers import Card

graph = pytest.importorskip("audiobench.backends.dali.graph", exc_type=ImportError)
requirements = pytest.importorskip("audiobench.backends.dali.requirements")


@pytest.fixture
def second_rank(corpus, tmp_path, monkeypatch):
    """The graph of rank 5, which is local rank 1 on a node with four GPUs."""
    with monkeypatch.context() as patch:
        patch.setenv("RANK", "5")
        patch.setenv("LOCAL_RANK", "1")
        patch.setattr(torch.cuda, "is_available", lambda: True)
        patch.setattr(torch.cuda, "device_count", lambda: 4)
        patch.setattr(torch.cuda, "current_device", lambda: 0)
        device = rank_device("auto")

    def define(*words):
        loader = audiobench.build_loader("backend=dali", f"data.path={corpus}", "device=cpu", *words)
        return graph.define(replace(loader.job, device=device), loader.plan_epoch()[0], iter(()), tmp_path, seed=0)

    return define


@pytest.mark.parametrize(
    "words", [[], ["pipeline=whisper"], ["pipeline=mfcc"], ["pipeline=augmented", "backend.reader=external"]]
)
def test_each_stage_is_on_its_device(second_rank, words):
    defined = second_rank(*words)
    devices = {name: node.device for name, node in defined.nodes.items()}
    assert defined.pipeline.device_id == 1
    assert [name for name in devices if devices[name] == "cpu"] == ["read", "decode", "downmix", "resample"]
    assert {"copy", "spectrogram", "mel", "log", "collate"} <= {name for name in devices if devices[name] == "gpu"}
    features, *facts = (output.device for output in defined.pipeline._graph_out)
    assert (features, set(facts)) == ("gpu", {"cpu"})


def test_dali_cpu_only_copies_to_the_gpu(second_rank):
    defined = second_rank("backend=dali_cpu")
    assert [name for name, node in defined.nodes.items() if node.device == "gpu"] == ["copy"]
    assert defined.pipeline._graph_out[0].device == "gpu"


def test_a_pipeline_on_another_ranks_gpu_is_named(second_rank):
    pipeline = second_rank().pipeline
    assert audiobench.check_placement(None, None, "cuda:1", loader=pipeline)[-1].status == "ok"
    with pytest.raises(audiobench.PlacementError, match=r"DALI pipeline is on cuda:1, expected cuda:3.*device_id=3"):
        audiobench.check_placement(None, None, "cuda:3", loader=pipeline)


# The operators whose GPU forms are known to load no library but cuFFT. Read a new one's source before you add it.
GPU_OPERATORS = {"Spectrogram", "MelFilterBank", "MFCC", "PreemphasisFilter", "AudioResample", "Pad", "Slice", "Erase",
                 "Transpose", "Max", "Mean", "StdDev", "RMS", "Normal", "ArithmeticGenericOp", "TensorSubscript",
                 "SubscriptDimCheck", "Shape", "Reshape", "ExpandDims", "Constant", "Cat", "Resize",
                 "Filter", "Split", "Merge"}  # fmt: skip


@pytest.mark.slow
def test_dali_finds_every_library_that_our_gpu_graphs_load(second_rank):
    used = set()
    for name in group_options()["pipeline"]:
        pipeline = second_rank(f"pipeline={name}").pipeline
        pipeline._build_graph()
        used |= {op._op.schema.Name().rpartition("_")[2] for op in pipeline._ops if op._op.device == "gpu"}
    assert "Spectrogram" in used
    assert used <= GPU_OPERATORS
    assert requirements.has_cufft()


def gpu_job(files, *words):
    job = audiobench.build_loader("backend=dali", f"data.path={files}", "device=cpu", *words).job
    return replace(job, device=torch.device("cuda:0"))


def test_a_missing_library_is_named_before_a_graph_is_built(files, monkeypatch):
    monkeypatch.setattr(requirements.dali.backend, "GetCufftVersion", lambda: -1)
    with pytest.raises(audiobench.InputError, match=r"needs cuFFT.*\n  pip install '?nvidia-cufft"):
        open_backend(gpu_job(files))
    assert open_backend(gpu_job(files, "pipeline=waveform")).features_on == "cuda"
    assert open_backend(gpu_job(files, "backend=dali_cpu")).features_on == "cpu"


@pytest.mark.parametrize("card", [Card("H100", 570, (9, 0)), Card("V100", 580, (7, 0))])
def test_a_dali_for_cuda_13_is_refused_on_an_older_host(files, monkeypatch, card):
    monkeypatch.setattr(requirements, "CUDA", 13)
    monkeypatch.setattr(requirements, "find_cards", lambda: (card,))
    with pytest.raises(audiobench.InputError, match="pip uninstall nvidia-dali-cuda130 && pip install"):
        open_backend(gpu_job(files))
