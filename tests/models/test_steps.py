import pytest
import torch

from audiobench.backends.batch import Batch
from audiobench.config.compose import compose
from audiobench.config.settings import settings_from
from audiobench.models import emulated
from audiobench.models.registry import build_trainer
from audiobench.pipeline.pipeline import pipeline_from

CPU = torch.device("cpu")


def trainer_for(*overrides):
    settings = settings_from(compose(overrides))
    return build_trainer(settings, pipeline_from(settings.pipeline), CPU)


def batch_of(bins, *lengths):
    return Batch(["x"] * len(lengths), torch.randn(len(lengths), bins, max(lengths)), torch.tensor(lengths), [3.0, 1.0])


@pytest.mark.parametrize(
    ("pipeline", "batch"),
    [("logmel", batch_of(80, 200, 77)), ("waveform", batch_of(1, 16_000, 9_001)), ("logmel", batch_of(80, 1))],
)
@pytest.mark.slow
def test_the_conformer_step_trains(pipeline, batch):
    trainer = trainer_for(f"pipeline={pipeline}")
    before = [parameter.clone() for parameter in trainer.model.parameters()]
    assert 0 < trainer.step(batch) < torch.inf
    assert all(parameter.grad is not None for parameter in trainer.model.parameters())
    assert not torch.equal(before[0], next(trainer.model.parameters()))


def test_the_large_model_has_about_120_million_parameters():
    with torch.device("meta"):
        from audiobench.models.conformer import SIZES, ConformerCTC

        model = ConformerCTC(SIZES["conformer_large"], pipeline_from(compose([])["pipeline"]))
    assert sum(parameter.numel() for parameter in model.parameters()) == pytest.approx(120e6, rel=0.1)


def test_the_emulated_step_splits_its_time(monkeypatch):
    class Time:
        cpu_ms, slept_ms = 0, 0

        def thread_time(self):
            self.cpu_ms += 1
            return self.cpu_ms / 1e3

        def sleep(self, seconds):
            self.slept_ms += seconds * 1e3

    monkeypatch.setattr(emulated, "time", clock := Time())
    trainer = trainer_for("model=emulated", "model.step_ms=40", "model.ms_per_audio_second=10", "model.host_share=0.25")
    trainer.step(batch_of(80, 300, 100))  # 6 padded seconds
    assert (clock.cpu_ms, clock.slept_ms, trainer.emulated) == (pytest.approx(25, abs=2), pytest.approx(75), "busy")


def test_matrix_work_scales_with_the_time_asked_for(monkeypatch):
    rows = []
    monkeypatch.setattr(emulated.MatrixWork, "_time_products", lambda self, products: 2.0)
    work = emulated.MatrixWork(CPU, side=8)
    monkeypatch.setattr(torch, "mm", lambda left, right, out: rows.append(len(left)))
    work.enqueue(5.0)
    assert rows == [8, 8, 4]
