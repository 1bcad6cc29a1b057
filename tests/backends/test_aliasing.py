"""What the new rate cannot hold must not fold into what it can."""

import io

import numpy as np
import pytest
import soundfile

from tests.support.helpers import features_by_id, write_manifest, write_tar

RATES = (24_000, 44_100, 48_000)


def tone_bytes(tone_hz, rate_hz):
    encoded = io.BytesIO()
    soundfile.write(encoded, 0.5 * np.sin(2 * np.pi * tone_hz * np.arange(rate_hz) / rate_hz), rate_hz, format="WAV")
    return encoded.getvalue()


def gain_db(samples):
    return 20 * np.log10(max(samples[0, 500:-500].std() * np.sqrt(2) / 0.5, 1e-9))


def corpus_of(tones, layout, folder):
    """Each of `tones` is a pair of its pitch and its rate."""
    members = {f"{tone_hz}-{rate_hz}.wav": tone_bytes(tone_hz, rate_hz) for tone_hz, rate_hz in tones}
    if layout == "shards":
        return write_tar(folder / "tones.tar", members)
    (folder / "tones").mkdir()
    for name, encoded in members.items():
        (folder / "tones" / name).write_bytes(encoded)
    if layout == "files":
        return folder / "tones"
    rows = [{"audio_filepath": name, "offset": 0.125, "duration": 0.75} for name in members]
    return write_manifest(folder / "tones/manifest.json", rows)


def assert_filters(backend, layout, folder, *words):
    """All the rates are in one batch, beside a clip to be upsampled and one to be left alone."""
    high = [(10_500, rate_hz) for rate_hz in (*RATES, 192_000)]
    low = [(3000, rate_hz) for rate_hz in (8000, 16_000, *RATES, 192_000)]
    clips = features_by_id(backend, corpus_of(high + low, layout, folder), "pipeline=waveform", *words)
    gains_db = {name: gain_db(samples) for name, samples in clips.items()}
    assert [gain < -40 for name, gain in gains_db.items() if "10500-" in name] == [True] * len(high), gains_db
    assert [abs(gain) < 0.2 for name, gain in gains_db.items() if "3000-" in name] == [True] * len(low), gains_db


@pytest.mark.parametrize("layout", ["files", "shards", "segments"])
@pytest.mark.slow
def test_a_high_tone_is_removed_and_a_low_one_kept(any_backend, layout, tmp_path):
    assert_filters(any_backend, layout, tmp_path)


@pytest.mark.parametrize("layout", ["files", "shards", "segments"])
def test_dalis_external_reader_filters_too(layout, tmp_path):
    pytest.importorskip("nvidia.dali")
    assert_filters("dali", layout, tmp_path, "backend.reader=external")


def assert_speed_filters(backend, folder, *words):
    """At 1.5 times the speed, 7 kHz becomes 10.5 kHz."""
    path = corpus_of([(7000, 16_000), (2000, 16_000)], "files", folder)
    clips = features_by_id(backend, path, "pipeline=waveform", "+pipeline.speed.factors=[1.5]", *words)
    low, high = (gain_db(clips[name]) for name in sorted(clips))
    assert low == pytest.approx(0, abs=0.2)
    assert high < -40


def test_speeding_up_filters(any_backend, tmp_path):
    assert_speed_filters(any_backend, tmp_path)


@pytest.mark.gpu
def test_both_filters_work_on_a_gpu(any_backend, tmp_path_factory):
    assert_filters(any_backend, "shards", tmp_path_factory.mktemp("rates"), "device=cuda")
    assert_speed_filters(any_backend, tmp_path_factory.mktemp("speed"), "device=cuda")
