"""The tuned kernels, against the stock ones."""

import io
import re

import numpy as np
import pytest
import soundfile
import torch
import torchaudio
from hypothesis import given
from hypothesis import strategies as st

import audiobench
from audiobench.backends.torch import fast, kernels
from audiobench.backends.torch.lanes import LANES
from audiobench.backends.torch.spectra import FilterBank, Logarithm
from audiobench.corpus.audio import decode
from audiobench.corpus.catalog import BadClipError, Clip
from audiobench.corpus.decoding import mp3, opus
from audiobench.corpus.decoding.plain import decode_plain, decode_plain_clip
from audiobench.corpus.storage.sources import Source
from tests.support.codecs import by_libsndfile
from tests.support.helpers import assert_same_features, features_by_id, noise, write_audio


def plainly(encoded):
    return decode_plain(io.BytesIO(encoded))


@given(
    st.sampled_from([1000, 8000, 11025, 14400, 17600, 22050, 44100, 48000, 192000]),
    st.lists(st.integers(1, 9000), min_size=1, max_size=3),
)
@pytest.mark.slow
def test_the_resampler_is_torchaudios(rate_hz, lengths):
    ours, stock = kernels.Resampler(rate_hz, 16_000), torchaudio.transforms.Resample(rate_hz, 16_000)
    for length in lengths:
        signal = torch.randn(1, length, generator=torch.Generator().manual_seed(length))
        torch.testing.assert_close(ours(signal), stock(signal), atol=1e-5, rtol=0)


@given(st.integers(1, 300), st.floats(0, 1), st.integers(1, 700), st.integers(0, 5000), st.integers(1, 12))
def test_the_compiled_fft_is_numpys(points, window_share, hop, length, vectors):
    rng, frames = np.random.default_rng(0), vectors * LANES
    window = rng.random(max(1, round(2 * points * window_share)), np.float32)
    samples, filters = rng.standard_normal(length, np.float32), rng.random((5, points + 1), np.float32).round()
    fenced = np.full((7, frames), np.nan, np.float32)
    FilterBank(window, 2 * points, hop, filters)(samples, fenced[1:-1])
    padded = np.pad(samples, (0, frames * hop + len(window)))
    windows = np.lib.stride_tricks.sliding_window_view(padded, len(window))[::hop][:frames]
    expected = filters @ np.abs(np.fft.rfft(windows * window.astype(float), 2 * points)).T ** 2
    np.testing.assert_allclose(fenced[1:-1], expected, rtol=1e-4, atol=1e-5 * expected.max())
    assert np.isnan(fenced[[0, -1]]).all()


@given(st.integers(1, 3), st.dictionaries(st.integers(0, 43), st.integers(0, 255), max_size=2), st.integers(-60, 4))
def test_a_wav_is_viewed_as_libsndfile_reads_it_or_not_at_all(channels, damage, more_bytes):
    soundfile.write(file := io.BytesIO(), noise(0.001).reshape(-1, 1).repeat(channels, 1), 16_000, format="WAV")
    sound = file.getvalue()
    assert plainly(sound)
    encoded = bytes(damage.get(at, byte) for at, byte in enumerate(sound))
    for one in (encoded, (encoded + bytes(4))[: len(sound) + more_bytes]):
        if view := plainly(one):
            samples, rate_hz = soundfile.read(io.BytesIO(one), dtype="int16", always_2d=True)
            assert (view[0].tolist(), view[1]) == (samples.tolist(), rate_hz)


@given(
    st.integers(1, 8),
    st.sampled_from([1, 15, 4096, 9001]),
    st.sampled_from([0, 1e-3, 1, 9]),
    st.sampled_from([0, 0.6, 1]),
)
def test_a_plain_flac_is_decoded_to_the_bit(channels, frames, gain, level):
    rng = np.random.default_rng(frames)
    tone = np.sin(np.arange(frames) / 9)[:, None] + rng.normal(0, 0.05, (frames, channels))
    samples = (32767 * (gain * tone).clip(-1, 1)).astype(np.int16)
    soundfile.write(file := io.BytesIO(), samples, 22_050, format="FLAC", compression_level=level)
    decoded, rate_hz = plainly(file.getvalue())
    assert (decoded.tolist(), rate_hz) == (samples.tolist(), 22_050)


@pytest.mark.parametrize("name", ["a.wav", "a.flac"])
@pytest.mark.parametrize(
    ("offset", "duration", "is_quick"),
    [(0, 1, True), (0, 0.9973, True), (0, 7, True), (0, 0.5, False), (0.1, 1, False)],
)
def test_a_duration_that_covers_most_of_a_file_keeps_the_quick_way(tmp_path, name, offset, duration, is_quick):
    path = write_audio(tmp_path / name, 1, 44_100, channels=2)
    clip = Clip(name, Source(str(path)), offset_seconds=offset, duration_seconds=duration)
    for encoded in (None, path.read_bytes()):
        decoded = decode_plain_clip(clip, encoded)
        assert bool(decoded) == is_quick
        if decoded:
            np.testing.assert_array_equal(decoded[0], decode(clip, encoded, "int16")[0])


def test_a_damaged_flac_is_never_decoded_to_other_samples():
    soundfile.write(file := io.BytesIO(), noise(0.6, channels=2) / 50, 16_000, format="FLAC")
    sound = file.getvalue()
    samples, _ = plainly(sound)
    for at in [*range(26, 200), *range(200, len(sound), 61)]:  # before 26 lie the stated rate and length
        for damaged in (sound[:at], sound[:at] + bytes([sound[at] ^ 1 << at % 8]) + sound[at + 1 :]):
            assert (decoded := plainly(damaged)) is None or np.array_equal(decoded[0], samples)


def test_a_damaged_flac_fares_the_same_when_decoded_quickly():
    def outcome(encoded, dtype, scale):
        try:
            return (decode(Clip("a", Source("a.flac")), encoded, dtype)[0] / scale).tolist()
        except BadClipError:
            return None

    soundfile.write(file := io.BytesIO(), noise(1), 16_000, format="FLAC")
    sound = file.getvalue()
    frame_starts = [found.start() for found in re.finditer(b"\xff\xf8", sound)]
    for at in [*range(0, len(sound), 499), *frame_starts, len(sound)]:
        for damaged in (sound[:at], sound[:at] + bytes(8) + sound[at + 8 :]):
            assert outcome(damaged, "quick", 2**15) == outcome(damaged, "float32", 1)


@pytest.mark.parametrize("pipeline", ["logmel", "whisper", "mfcc", "waveform"])
@pytest.mark.slow
def test_clips_of_every_kind_in_one_batch(tmp_path, pipeline):
    write_audio(tmp_path / "several blocks.flac", 9, 48_000, channels=2)
    write_audio(tmp_path / "tiny.wav", 0.004)
    for subtype in ("PCM_U8", "PCM_16", "PCM_24", "FLOAT"):
        soundfile.write(tmp_path / f"{subtype}.wav", noise(0.3), 16_000, subtype)
    stock, tuned = (features_by_id(backend, tmp_path, f"pipeline={pipeline}") for backend in ("torch", "torch_fast"))
    assert stock.keys() == tuned.keys()
    for name in stock:
        assert_same_features(tuned[name], stock[name])


@pytest.mark.parametrize("words", [["loader.workers=0"], ["loader.workers=1"], ["backend.pool=thread"]])
def test_a_batch_shares_no_memory_with_the_next(files, words):
    with audiobench.build_loader("backend=torch_fast", f"data.path={files}", "loader.batch_size=3", *words) as loader:
        pairs = [(batch, batch.features.clone()) for batch in loader]
    for batch, then in pairs:
        assert torch.equal(batch.features, then)
        assert not any(row[:, length:].any() for row, length in zip(batch.features, batch.lengths, strict=True))


def test_nothing_is_cached(tmp_path):
    write_audio(tmp_path / "a.wav", 0.5)
    with audiobench.build_loader("backend=torch_fast", f"data.path={tmp_path}", "loader.workers=0") as loader:
        (first,) = loader
        write_audio(tmp_path / "a.wav", 0.5, seed=1)
        (second,) = loader
    assert not np.allclose(first.features.cpu(), second.features.cpu())


@given(
    st.lists(st.floats(0, 1e15), min_size=1, max_size=3 * LANES),
    st.sampled_from([(0, 2**-24, 1), (1e-10, 0, 0.4343)]),
)
def test_the_compiled_logarithm_is_numpys(samples, log):
    samples, out = np.array(samples, np.float32), np.empty((1, 3 * LANES), np.float32)
    FilterBank(np.ones(1), 2, 1, np.eye(1, 2), None, Logarithm(*log))(samples, out)
    power = np.pad(samples.astype(float) ** 2, (0, out.size - len(samples)))
    np.testing.assert_allclose(out[0], log[2] * np.log(power.clip(min=log[0]) + log[1]), rtol=3e-7, atol=3e-7)


@pytest.mark.parametrize("fixed", [0, 150, 900, 16_000])
@pytest.mark.parametrize("padding", ["zero", "reflect"])
@pytest.mark.slow
def test_a_fixed_length_in_the_kernel_is_padded_at_its_own_end(tmp_path, fixed, padding):
    for samples in (1, 199, 800, 899, 2000):
        write_audio(tmp_path / f"{samples}.wav", samples / 16_000)
    words = ["pipeline=whisper", f"pipeline.spectrogram.padding={padding}", "loader.workers=0"]
    words += [f"pipeline.fix_length.samples={fixed}" if fixed else "~pipeline.fix_length"]
    stock, tuned = (features_by_id(backend, tmp_path, *words) for backend in ("torch", "torch_fast"))
    for name in stock:
        assert_same_features(tuned[name], stock[name])


@pytest.mark.parametrize("seconds", [0.013, 1, 2.337])
@pytest.mark.parametrize(("rate_hz", "channels"), [(8000, 1), (16_000, 1), (24_000, 2), (48_000, 2)])
@pytest.mark.parametrize("codec", ["opus", "mp3"])
def test_the_systems_decoders_give_libsndfiles_samples(codec, rate_hz, channels, seconds):
    encoded = lossy(codec, seconds, rate_hz, channels)
    (samples, own_hz), expected = plainly(encoded), decode(Clip("a", Source("a")), encoded)
    assert (samples.shape, own_hz) == (expected[0].shape, expected[1])
    np.testing.assert_allclose(samples, expected[0], atol=1e-5)


def lossy(codec, seconds, rate_hz=16_000, channels=1):
    if not {"opus": opus, "mp3": mp3}[codec].library():
        pytest.skip(f"the system has no library for {codec}")
    kind = ("OGG", "OPUS") if codec == "opus" else ("MP3", None)
    return by_libsndfile(*kind, noise(seconds, rate_hz, channels), rate_hz)


@pytest.mark.parametrize("codec", ["opus", "mp3"])
def test_a_damaged_lossy_file_is_decoded_as_by_libsndfile_or_left_to_it(codec):
    sound = lossy(codec, 2.1)
    for at in [*range(0, 120, 3), *range(120, len(sound), 211)]:
        for damaged in (sound[:at], sound[:at] + bytes([sound[at] ^ 1 << at % 8]) + sound[at + 1 :]):
            if decoded := plainly(damaged):
                np.testing.assert_allclose(decoded[0], decode(Clip("a", Source("a")), damaged)[0], atol=1e-4, rtol=1e-4)


def test_a_missing_library_is_named_and_soundfile_serves(tmp_path, monkeypatch):
    (tmp_path / "a.opus").write_bytes(lossy("opus", 1))
    with_library = features_by_id("torch_fast", tmp_path, "loader.workers=0")
    monkeypatch.setattr(opus, "library", lambda: None)
    monkeypatch.setitem(fast.QUICKER_DECODERS, "opus", (opus.library, "libopus0"))
    assert (
        "apt install libopus0"
        in audiobench.build_loader("backend=torch_fast", f"data.path={tmp_path}").backend.notes[0]
    )
    assert_same_features(features_by_id("torch_fast", tmp_path, "loader.workers=0")["a.opus"], with_library["a.opus"])


@pytest.mark.parametrize(("subtype", "dtype"), [("PCM_16", torch.int16), ("PCM_24", torch.float32)])
@pytest.mark.slow
def test_workers_pack_int16_only_where_that_loses_nothing(tmp_path, subtype, dtype):
    write_audio(tmp_path / "a.flac", 0.5, 48_000)
    write_audio(tmp_path / "b.wav", 0.3, 44_100)
    soundfile.write(tmp_path / "c.wav", noise(0.25), 16_000, subtype)
    on_device = "torch_fast backend.features=device"
    with audiobench.build_loader(*f"backend={on_device}".split(), f"data.path={tmp_path}", "device=cpu") as loader:
        (packed,) = loader.backend.batches(loader.plan_epoch(), 0, endless=False)
    assert (packed.features.dtype, packed.features.shape) == (dtype, (24_000 + 13_230 + 4000,))
    stock, ours = (features_by_id(backend, tmp_path, "pipeline=waveform") for backend in ("torch", on_device))
    for name in ("a.flac", "b.wav", "c.wav"):
        np.testing.assert_allclose(ours[name], stock[name], atol=1e-5)


def test_torch_device_does_no_work_on_waveforms_and_is_not_blamed_for_features(files):
    words = ["backend=torch_device", f"data.path={files}", "device=cpu", "loader.workers=0"]
    with audiobench.build_loader(*words, "pipeline=waveform") as loader, audiobench.build_loader(*words) as usual:
        batch = next(iter(loader))
        assert loader.backend.to_device(batch) is batch
        assert [one.backend.traits.features_in_workers for one in (loader, usual)] == [None, "backend=torch"]
