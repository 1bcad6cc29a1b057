"""DALI's GPU graph can be defined, though not built, with no GPU."""

import pytest
import torch

import audiobench
from audiobench.backends.backend import Job
from audiobench.config.compose import compose
from audiobench.config.settings import settings_from
from audiobench.corpus.discover import discover
from audiobench.ranks.devices import rank_device

graph = pytest.importorskip("audiobench.backends.dali.graph")
readers = pytest.importorskip("audiobench.backends.dali.readers")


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
    catalog = discover(str(corpus))
    job = Job(catalog, settings_from(compose([])).pipeline, device, workers=2, batch_size=4, prefetch=2, shuffle=True)
    return graph.define(job, readers.reader_name(catalog), catalog.clips, tmp_path, seed=0, endless=False)


def test_each_stage_is_on_its_device(second_rank):
    assert second_rank.pipeline.device_id == 1
    assert {name: node.device for name, node in second_rank.nodes.items()} == {
        **dict.fromkeys(["read", "decode", "downmix", "resample"], "cpu"),
        **dict.fromkeys(["copy", "preemphasis", "spectrogram", "mel", "log", "normalise", "collate"], "gpu"),
    }
    assert [output.device for output in second_rank.pipeline._graph_out] == ["gpu", "cpu", "cpu", "cpu"]


def test_a_pipeline_on_another_ranks_gpu_is_named(second_rank):
    assert audiobench.check_placement(None, None, "cuda:1", loader=second_rank.pipeline)[-1].status == "ok"
    with pytest.raises(audiobench.PlacementError, match=r"DALI pipeline is on cuda:1, expected cuda:3.*device_id=3"):
        audiobench.check_placement(None, None, "cuda:3", loader=second_rank.pipeline)
