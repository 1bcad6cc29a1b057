import numpy as np
import pytest
import soundfile

import audiobench
from audiobench.backends.torch import transforms
from audiobench.checks import parity
from audiobench.corpus.packing.builtin import synthetic_flac
from audiobench.pipeline.stages.audio import Resample
from tests.support.helpers import noise, plant_fault, write_audio, write_tar


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Speech-like, silent, tiny, stereo and resampled clips."""
    folder = tmp_path_factory.mktemp("mixed")
    (folder / "speech.flac").write_bytes(synthetic_flac(8))
    soundfile.write(folder / "silent.wav", np.zeros(8000), 16_000)
    soundfile.write(folder / "tiny.wav", noise(1)[:90], 16_000)
    write_audio(folder / "stereo.wav", 0.5, 44_100, channels=2)
    write_audio(folder / "narrow.ogg", 0.5, 8000)
    return folder


def judge(backend, path, *words):
    loader = audiobench.build_loader(
        *f"backend={backend}".split(),
        f"data.path={path}",
        "device=cpu",
        *words,
    )
    return parity.check_parity(loader)


@pytest.mark.parametrize("pipeline", ["augmented", "whisper", "mfcc"])
@pytest.mark.slow
def test_sound_backends_pass(any_backend, mixed, pipeline):
    found = judge(any_backend, mixed, f"pipeline={pipeline}")
    assert (found.passed, found.clips) == (True, 5), found.detail
    assert found.resample_db >= 40


@pytest.mark.slow
def test_reflection_is_about_each_clips_own_end(any_backend, mixed):
    found = judge(any_backend, mixed, "pipeline.spectrogram.padding=reflect")
    assert found.passed, found.detail


@pytest.mark.parametrize("name", ["speech/manifest.json", "webdataset"])
@pytest.mark.slow
def test_real_recordings_pass(any_backend, corpora, name):
    found = judge(any_backend, corpora / name, "loader.batch_seconds=20")
    assert found.passed, found.detail


@pytest.mark.parametrize(
    ("stage", "change"),
    [("spectrogram", {"window": "hann_periodic"}), ("mel", {"scale": "htk"}), ("log", {"offset": 1e-10})],
)
@pytest.mark.slow
def test_a_planted_fault_is_caught_at_its_stage(any_backend, mixed, monkeypatch, stage, change):
    plant_fault(monkeypatch.setattr, any_backend, stage, change)
    found = judge(any_backend, mixed)
    assert (found.passed, found.stage) == (False, stage)
    assert f"backend={any_backend} diverges from the reference at {stage}" in found.detail


def test_a_crude_resampler_is_caught(mixed, monkeypatch):
    def nearest(preprocessor, rate_hz):
        step = rate_hz / preprocessor._pipeline.find(Resample).rate_hz
        return lambda signal: signal[:, np.arange(0, signal.shape[1], step).astype(int)]

    monkeypatch.setattr(transforms.Preprocessor, "_resampler", nearest)
    assert judge("torch", mixed).stage == "resample"


@pytest.mark.parametrize("rate_hz", [22_050, 48_000])
def test_aliasing_is_caught_though_the_sampled_clips_hold_nothing_that_would_fold(rate_hz, tmp_path, monkeypatch):
    resampling = pytest.importorskip("audiobench.backends.dali.resampling")
    soundfile.write(tmp_path / "hum.wav", 0.3 * np.sin(np.arange(rate_hz) * 0.02), rate_hz)
    path = write_tar(tmp_path / "hum.tar", {"hum.wav": (tmp_path / "hum.wav").read_bytes()})
    assert judge("dali", path, "pipeline=waveform").passed
    monkeypatch.setattr(resampling, "REACH", 0)  # a kernel of one weight
    found = judge("dali", path, "pipeline=waveform")
    assert (found.passed, found.stage) == (False, "resample")
    assert f"it aliases. From {rate_hz} Hz, a tone of 10500 Hz" in found.detail


@pytest.mark.parametrize(
    ("stage", "spoil"),
    [
        ("ids", lambda examples: [*examples, examples[0]]),
        ("decode", lambda examples: [transforms.Example(e.id, e.features[:, :-1], e.seconds) for e in examples]),
    ],
)
def test_other_clips_and_lengths_are_caught(files, monkeypatch, stage, spoil):
    collate = transforms.collate
    monkeypatch.setattr(transforms, "collate", lambda made, own, multiple: collate(spoil(made)))
    assert judge("torch", files).stage == stage
