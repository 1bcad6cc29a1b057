"""DALI's GPU graph can be defined, though not built, with no GPU."""

from dataclasses import replace

import pytest
import torch

import audiobench
from audiobench.ranks.devices import rank_device

graph = pytest.importorskip("audiobench.backends.dali.graph", exc_type=ImportError)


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
        return graph.define(replace(loader._job, device=device), loader._epoch_plan()[0], iter(()), tmp_path, seed=0)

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
