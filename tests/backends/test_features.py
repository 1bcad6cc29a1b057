import numpy as np
import pytest
import soundfile
import torch

import audiobench
from audiobench.backends.torch.decoders import find_decoder
from tests.support.helpers import assert_same_features, features_by_id, noise, write_audio, write_manifest

REFERENCE_CLIP = "ES2011a.Headset-0-40s-46s.wav"


def skip_unless_installed(words):
    if words[0].startswith("dali"):
        pytest.importorskip("nvidia.dali")
    if "backend.decoder=torchcodec" in words:
        try:
            find_decoder("torchcodec")
        except audiobench.InputError as error:
            pytest.skip(str(error))


@pytest.mark.parametrize("path", ["speech", "speech/manifest.json"])
@pytest.mark.parametrize(("pipeline", "source"), [("logmel", "nemo"), ("whisper", "whisper")])
@pytest.mark.slow
def test_features_match_the_originals(any_backend, corpora, path, pipeline, source):
    ours = features_by_id(any_backend, corpora / path, f"pipeline={pipeline}")[REFERENCE_CLIP]
    assert_same_features(ours, np.load(corpora / f"reference/ES2011a.{source}.npy"))


@pytest.mark.parametrize(
    "words",
    [
        ["dali_cpu"],
        ["dali", "backend.reader=external"],
        ["torch", "backend.pool=thread"],
        ["torch_fast"],
        ["torch_fast", "backend.pool=thread"],
        ["torch", "backend.decoder=torchcodec"],
    ],
)
@pytest.mark.slow
def test_each_way_of_reading_gives_the_same_features(corpus, words):
    skip_unless_installed(words)
    ours, plain = (
        features_by_id(words[0], corpus, *words[1:], "loader.workers=2", "loader.batch_size=2"),
        features_by_id("torch", corpus),
    )
    assert ours.keys() == plain.keys()
    for name in plain:
        assert_same_features(ours[name], plain[name])


def test_whisper_cuts_a_long_clip_and_counts_what_it_kept(any_backend, tmp_path):
    write_audio(tmp_path / "long.wav", 31)
    with audiobench.build_loader(
        *f"backend={any_backend}".split(), f"data.path={tmp_path}", "pipeline=whisper"
    ) as loader:
        (batch,) = loader
    assert (batch.features.shape, batch.lengths.tolist(), batch.seconds) == ((1, 80, 3000), [3000], [30])


@pytest.mark.parametrize("fault", ["spectrogram.window=hann_periodic", "mel.scale=htk", "preemphasis.coefficient=0.9"])
def test_the_match_with_nemo_can_fail(backend, corpora, fault):
    ours = features_by_id(backend, corpora / "speech" / REFERENCE_CLIP, f"pipeline.{fault}")[REFERENCE_CLIP]
    with pytest.raises(AssertionError):
        assert_same_features(ours, np.load(corpora / "reference/ES2011a.nemo.npy"))


@pytest.mark.parametrize(
    ("overrides", "bins"),
    [
        ([], 80),
        (["pipeline.mel.n_mels=128"], 128),
        (["pipeline.mel.scale=htk", "pipeline.mel.min_hz=60", "pipeline.mel.max_hz=7000", "~pipeline.normalise"], 80),
        (
            [
                "pipeline.spectrogram.win_length=321",
                "pipeline.spectrogram.n_fft=400",
                "pipeline.spectrogram.hop_length=99",
            ],
            80,
        ),
        (["~pipeline.mel", "~pipeline.preemphasis"], 257),
        (["pipeline=waveform"], 1),
        (["pipeline=waveform", "+pipeline.normalise.epsilon=1e-7"], 1),
    ],
)
@pytest.mark.slow
def test_one_config_changes_all_backends_alike(files, overrides, bins):
    pytest.importorskip("nvidia.dali")
    torch, dali, fast = (features_by_id(backend, files, *overrides) for backend in ("torch", "dali", "torch_fast"))
    assert torch.keys() == dali.keys()
    for name in torch:
        assert len(torch[name]) == bins
        assert_same_features(torch[name], dali[name])
        assert_same_features(torch[name], fast[name])


@pytest.mark.slow
def test_features_do_not_depend_on_batch_mates_or_layout(backend, files, shards):
    alone = features_by_id(backend, files, "loader.batch_size=1")
    together, tarred = features_by_id(backend, files), features_by_id(backend, shards)
    assert len(alone) == 11
    for name, features in alone.items():
        np.testing.assert_array_equal(features, together[name])
        np.testing.assert_array_equal(features, tarred[name.partition(".")[0]])


def test_rates_and_channel_counts_mix_in_one_batch(backend, tmp_path):
    def tone(rate):
        return 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate)

    for rate, gains in {8000: [1], 16000: [1.5, 0.5], 22050: [1], 48000: [0, 1.5, 1.5]}.items():
        soundfile.write(tmp_path / f"{rate}.wav", np.outer(tone(rate), gains), rate)
    clips = features_by_id(backend, tmp_path, "pipeline=waveform")
    assert [waveform.shape for waveform in clips.values()] == [(1, 16000)] * 4
    for waveform in clips.values():
        np.testing.assert_allclose(waveform[0, 200:-200], tone(16000)[200:-200], atol=5e-3)


@pytest.mark.parametrize(
    "words",
    [["torch"], ["torch_fast"], ["dali"], ["dali", "backend.reader=external"], ["torch", "backend.decoder=torchcodec"]],
)
def test_segments_are_exact(tmp_path, words):
    skip_unless_installed(words)
    whole = soundfile.read(write_audio(tmp_path / "é 1.flac", 2), dtype="float32")[0]
    spans = {
        (0, 1.5): (0, 24000),
        (1.00003, 0.50004): (16000, 24000),
        (1.001, 0): (16015, 32000),
        (1.5, 9): (24000, 32000),
    }
    rows = [{"audio_filepath": "é 1.flac", "offset": offset, "duration": duration} for offset, duration in spans]
    clips = features_by_id(
        words[0], write_manifest(tmp_path / "m.json", rows), *words[1:], "pipeline=waveform", "loader.shuffle=false"
    )
    assert list(clips) == ["é 1.flac", "é 1.flac@1.00003", "é 1.flac@1.001", "é 1.flac@1.5"]
    for waveform, (start, end) in zip(clips.values(), spans.values(), strict=True):
        np.testing.assert_array_equal(waveform[0], whole[start:end])


def test_tiny_and_silent_clips_give_finite_features(any_backend, tmp_path):
    for name, samples in {"one": noise(1)[:1], "frame": noise(1)[:200], "silent": np.zeros(8000)}.items():
        soundfile.write(tmp_path / f"{name}.wav", samples, 16_000)
    clips = features_by_id(any_backend, tmp_path)
    assert {name: clip.shape[1] for name, clip in clips.items()} == {"one.wav": 1, "frame.wav": 1, "silent.wav": 50}
    assert all(np.isfinite(clip).all() for clip in clips.values())


def test_a_length_that_torchaudio_rounds_down(any_backend, tmp_path):
    write_audio(tmp_path / "a.wav", 441_102 / 44_100, 44_100)
    assert features_by_id(any_backend, tmp_path, "pipeline=waveform")["a.wav"].shape == (1, 160_038)


def test_the_callers_autocast_changes_nothing(files):
    plain = features_by_id("torch", files, "loader.workers=0")
    with torch.autocast("cpu"):
        inside = features_by_id("torch", files, "loader.workers=0")
    for name in plain:
        np.testing.assert_array_equal(inside[name], plain[name])
