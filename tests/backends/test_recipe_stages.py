"""Kaldi's filter bank, noise and rooms from recordings, and the rest of what recipes add, in each backend."""

from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

import audiobench
from audiobench import InputError
from audiobench.backends.torch import masks
from audiobench.checks.parity import check_parity
from audiobench.pipeline.padded import Padded
from audiobench.pipeline.stages.acoustic import Reverb
from audiobench.pipeline.stages.spec_augment import SpecAugment
from tests.support.codecs import by_libsndfile, pitch, put, tones
from tests.support.helpers import features_by_id, noise, write_audio, write_tar

CLIPS = 40


def built(backend, path, *words):
    workers = f"loader.workers={int(backend == 'dali')}"
    return audiobench.build_loader(*f"backend={backend}".split(), f"data.path={path}", "device=cpu", workers, *words)


def clips_of(backend, path, *words):
    with built(backend, path, *words, "loader.shuffle=false") as loader:
        return [
            one[:, :length].numpy()
            for batch in loader
            for one, length in zip(batch.features, batch.lengths, strict=True)
        ]


@pytest.fixture(scope="module")
def copies(tmp_path_factory):
    """Of one clip, which is 2 s long."""
    folder = tmp_path_factory.mktemp("copies")
    for number in range(CLIPS):
        soundfile.write(folder / f"{number:02d}.wav", noise(2), 16_000, "FLOAT")
    return folder


@pytest.mark.slow
def test_fbank_is_lhotses_and_kaldis(any_backend, corpora):
    lhotse, native = pytest.importorskip("lhotse"), pytest.importorskip("kaldi_native_fbank")
    options = native.FbankOptions()
    options.frame_opts.dither, options.frame_opts.snip_edges = 0, False
    options.mel_opts.num_bins, options.mel_opts.high_freq = 80, -400
    for name, ours in features_by_id(any_backend, corpora / "speech", "pipeline=fbank").items():
        samples, rate = soundfile.read(corpora / "speech" / name, dtype="float32")
        if rate == 16_000:
            (online := native.OnlineFbank(options)).accept_waveform(rate, samples)
            online.input_finished()
            kaldis = np.array([online.get_frame(at) for at in range(online.num_frames_ready)])
            for theirs in (lhotse.Fbank().extract(samples, rate), kaldis):
                assert np.abs(ours.T - theirs).mean() < 1e-3


@pytest.mark.slow
def test_the_new_stages_pass_the_parity_gate_at_any_length(any_backend, tmp_path):
    for samples in (1, 79, 130, 401, 2000, 8081):
        write_audio(tmp_path / f"{samples}.wav", samples / 16_000, seed=samples)
    reverb = ["+pipeline.reverb.probability=0.5"] * (any_backend != "dali")
    with built(any_backend, tmp_path, "pipeline=icefall", "+pipeline.pad_to=16", *reverb) as loader:
        parity, (batch,) = check_parity(loader), loader
    assert parity.passed, parity.detail
    assert {"mix_noise", "kaldi_spectrogram", *["reverb"] * len(reverb)} <= {error.stage for error in parity.errors}
    assert batch.features.shape[2] in (48, 64)


@pytest.mark.slow
def test_the_gate_sees_a_reverb_that_does_nothing(files, monkeypatch):
    monkeypatch.setattr(Reverb, "torch_form", lambda *given: lambda signal: signal)
    assert check_parity(built("torch", files, "pipeline=waveform", "+pipeline.reverb.path=null")).stage == "reverb"


def test_noise_comes_from_its_corpus_at_the_ratio_and_as_often_as_asked(any_backend, copies):
    write_tar("hum.tar", {"short.wav": by_libsndfile("WAV", samples=tones(0.7, 8000), rate=8000)})
    words = ["pipeline=waveform", "+pipeline.mix_noise.path=hum.tar", "+pipeline.mix_noise.min_db=5"]
    added = [clip[0] - noise(2)[:, 0] for clip in clips_of(any_backend, copies, *words)]
    added = [one for one in added if one.std() > 1e-6]
    ratios = [20 * np.log10(noise(2).std() / one.std()) for one in added]
    assert 12 <= len(added) <= 28
    assert 4.9 < min(ratios) < 9 < 16 < max(ratios) < 20.1
    assert {pitch(one[-8000:]) for one in added} == {300}


def test_a_bad_noise_file_is_named_and_never_skipped(backend, copies):
    words = ["+pipeline.mix_noise.path=" + put("bad.wav", "junk"), "data.on_error=skip"]
    with pytest.raises(InputError, match=r"pipeline\.mix_noise cannot read .*bad\.wav"):
        clips_of(backend, copies, *words)


@pytest.mark.slow
def test_reverb_is_lhotses_and_comes_before_the_noise(copies):
    lhotse = pytest.importorskip("lhotse")
    soundfile.write("room.wav", np.r_[np.zeros(50), 0.9, noise(0.2)[:, 0] / 9], 16_000)
    words = ["pipeline=waveform", "+pipeline.reverb.path=room.wav", "+pipeline.reverb.probability=1"]
    theirs = lhotse.Recording.from_file(copies / "00.wav").reverb_rir(lhotse.Recording.from_file("room.wav"))
    np.testing.assert_allclose(clips_of("torch_fast", copies / "00.wav", *words)[0], theirs.load_audio(), atol=1e-5)
    stages = built("torch", copies, "pipeline=icefall", *words[1:]).job.pipeline.stages
    assert [stage.name for stage in stages[3:6]] == ["speed", "reverb", "mix_noise"]
    with pytest.raises(InputError, match="DALI has no operator that convolves"):
        built("dali", copies, *words)


@pytest.mark.slow
def test_spec_augment_as_icefall_has_it(any_backend, copies):
    words = ["pipeline=icefall", "~pipeline.speed", "~pipeline.mix_noise"]
    (plain,) = clips_of(any_backend, copies / "00.wav", *words, "~pipeline.spec_augment")
    masked = clips_of(any_backend, copies, *words, "pipeline.spec_augment.time_warp=0")
    frames = [np.isclose(clip, plain.mean(), atol=1e-4).all(0).sum() for clip in masked]
    assert 22 < max(frames) <= 0.15 * 200
    assert 1 <= sum(np.allclose(clip, plain, atol=1e-4) for clip in masked) <= 10


def test_a_warp_moves_frames_by_no_more_than_it_may(any_backend):
    for number in range(CLIPS):
        put(f"in/{number}.wav", by_libsndfile("WAV", samples=tones(2)[: 32_000 - 160 * (number % 2)]))
    none = [f"pipeline.spec_augment.{key}" for key in ("frequency_masks=0", "time_masks=0", "time_warp=20")]
    clips = clips_of(any_backend, Path("in"), "pipeline=icefall", "~pipeline.speed", "~pipeline.mix_noise", *none)
    changes = [int((clip.argmax(0) == clip[:, 20].argmax()).sum()) for clip in clips]  # the first tone lasts 100 frames
    assert 79 <= min(changes) < 93 < 107 < max(changes) <= 121


def test_both_torch_warps_are_bicubic_on_each_side():
    values = torch.randn(1, 5, 60, generator=torch.Generator().manual_seed(0))
    stage = SpecAugment(frequency_masks=0, frequency_bins=0, time_masks=0, time_warp=9)
    first, second = torch.rand(2, generator=torch.Generator().manual_seed(3)).tolist()
    new = (old := 10 + int(first * 41)) + int(second * 19) - 9
    sides = ((values[None, ..., :old], new), (values[None, ..., old:], 60 - new))
    right = torch.cat([torch.nn.functional.interpolate(side, (5, size), mode="bicubic") for side, size in sides], 3)[0]
    batch = Padded(values, torch.tensor([60]), torch.Generator().manual_seed(3))
    torch.testing.assert_close(stage.warped_batch(batch), right, atol=1e-4, rtol=0)
    masks._warp(values[0].numpy(), old, new)
    torch.testing.assert_close(values, right, atol=1e-4, rtol=0)
    assert old != new


@pytest.mark.parametrize("stage", ["speed", "gain", "noise"])
@pytest.mark.slow
def test_a_stage_changes_only_its_share_of_the_clips(any_backend, copies, stage):
    keys = "factors:[1.1]" if stage == "speed" else "min_db:3,max_db:6"
    clips = clips_of(any_backend, copies, "pipeline=waveform", f"+pipeline.{stage}={{{keys},probability:0.25}}")
    changed = sum(clip.shape[1] != 32_000 or abs(clip.std() / noise(2).std() - 1) > 0.09 for clip in clips)
    assert 3 <= changed <= 18
