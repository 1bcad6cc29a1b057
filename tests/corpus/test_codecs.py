"""A clip is whole or it is bad, in every container, and DALI gets only what it decodes rightly."""

import struct
from pathlib import Path

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

import audiobench
from audiobench import InputError
from audiobench.backends.dali import decodable
from audiobench.cli.main import main
from audiobench.corpus import audio
from audiobench.corpus.catalog import BadClipError, Clip
from audiobench.corpus.decoding import containers
from audiobench.corpus.decoding.plain import decode_plain_clip
from audiobench.corpus.discover import discover
from audiobench.corpus.storage.sources import Source
from tests.support.codecs import RATE, by_ffmpeg, by_libsndfile, pitch, shortened_sphere, tones, verbatim_flac
from tests.support.helpers import features_by_id, wav_bytes, write_manifest, write_tar

EXACT = ["wav", "rf64", "aiff", "au", "w64", "caf", "sph", "flac", "mp3", "ogg", "opus", "oga", "fast.m4a", "m4a"]
SIZED = [*EXACT, "webm", "gsm.wav", "g722.wav", "wv", "shortened.sph"]
PIPED = [f"piped.{name}" for name in ("mp3", "flac", "webm", "wav")]
UNSIZED = [*PIPED, "aac", "zero.wav", "first-block.wav", "zeros.mp3", "gap.opus", "lap.opus"]
JOINED = ["wav", "flac", "mp3", "piped.mp3", "ogg", "opus", "aac", "aiff", "au", "m4a"]


@pytest.fixture(scope="session")
def encoded(tmp_path_factory):
    """Three seconds of `tones` in each."""
    path, at_48 = tmp_path_factory.mktemp("codecs") / "file", {"rate": 48_000}
    names = {"wav": "WAV", "rf64": "RF64", "aiff": "AIFF", "au": "AU", "w64": "W64", "caf": "CAF", "sph": "NIST"}
    files = {name: by_libsndfile(kind) for name, kind in (names | {"flac": "FLAC", "mp3": "MP3", "ogg": "OGG"}).items()}
    wav, variable = files["wav"], {"flags": "+qscale", "global_quality": "400"}
    return (
        files
        | {
            "opus": by_libsndfile("OGG", "OPUS"),
            "gsm.wav": by_libsndfile("WAV", "GSM610"),
            "shortened.sph": shortened_sphere((tones(3.008)[:, 0] * 2**15).astype(int)),
            "oga": by_ffmpeg(path, "ogg", "flac"),
            "m4a": by_ffmpeg(path, "ipod", "aac"),
            "fast.m4a": by_ffmpeg(path, "ipod", "aac", options={"movflags": "+faststart"}),
            "aac": by_ffmpeg(path, "adts", "aac"),
            "g722.wav": (g722 := by_ffmpeg(path, "wav", "g722"))[:28]
            + struct.pack("<I", RATE)
            + g722[32:],  # as FFmpeg 5
            "wv": by_ffmpeg(path, "wv", "wavpack"),
            "webm": by_ffmpeg(path, "webm", "libopus", **at_48),
            "piped.webm": by_ffmpeg(path, "webm", "libopus", piped=True, **at_48),
            "piped.mp3": by_ffmpeg(path, "mp3", "libmp3lame", piped=True, coding=variable),
            "piped.flac": files["flac"][:22] + bytes(4) + files["flac"][26:],
            "piped.wav": by_ffmpeg(path, "wav", "pcm_s16le", piped=True),
            "gap.opus": by_ffmpeg(path, "ogg", "libopus", shift=2400, **at_48),
            "lap.opus": by_ffmpeg(path, "ogg", "libopus", shift=-480, **at_48),
            "zero.wav": wav[:4] + bytes(4) + wav[8:40] + bytes(4) + wav[44:],
            "first-block.wav": wav[:4] + struct.pack("<I", 2084) + wav[8:40] + struct.pack("<I", 2048) + wav[44:],
            "zeros.mp3": bytes(400) + files["mp3"],
        }
    )


def both_ways(data, is_exact=True, **segment):
    """As a file, and as bytes that were read. They must agree with each other, and with the header."""
    Path("a.wav").write_bytes(data)
    clip = Clip("a", Source(str(Path("a.wav").absolute())), **segment)
    samples, rate = audio.decode(clip, None)
    again = audio.decode(clip, data)[0]
    assert np.array_equal(samples, again) if is_exact else samples.shape == again.shape
    header = audio.header(clip, None)
    assert header.frames / header.rate_hz == pytest.approx(len(samples) / rate, abs=0.06)
    assert (plain := decode_plain_clip(clip, data)) is None or len(plain[0]) == len(samples)
    assert plain is None or plain[0].dtype == np.int16 or np.allclose(plain[0], samples, atol=1e-5)
    return samples, rate


@pytest.mark.parametrize("name", SIZED + UNSIZED)
def test_all_its_audio_comes_and_a_segment_is_that_part_of_it(encoded, name):
    whole, rate = both_ways(encoded[name])
    assert len(whole) / rate == pytest.approx(3, abs=0 if name in EXACT else 0.14)
    # Where time stamps overlap, libsndfile now and then refuses a seek, and FFmpeg then lands a little elsewhere.
    part, part_rate = both_ways(encoded[name], name != "lap.opus", offset_seconds=2.25, duration_seconds=0.5)
    assert (len(part), pitch(part, part_rate)) == (part_rate // 2, 700)
    if not name.endswith(("gap.opus", "lap.opus", "piped.mp3")):
        assert np.abs(part - whole[int(2.25 * rate) :][: rate // 2]).mean() < 0.01  # one sample off would give 0.02


@pytest.mark.parametrize("name", JOINED)
def test_joined_files_give_all_their_audio(encoded, name):
    samples, rate = both_ways(encoded[name] * 2)
    assert len(samples) / rate == pytest.approx(6, abs=0.25)
    assert pitch(*both_ways(encoded[name] * 2, offset_seconds=4.3, duration_seconds=0.5)) == 500


def test_a_chain_keeps_the_rate_and_channels_of_its_first_stream(encoded):
    samples, rate = both_ways(encoded["ogg"] + by_libsndfile("OGG", None, tones(1, 8000, 2), 8000))
    assert (samples.shape, rate, pitch(samples[-RATE:])) == ((4 * RATE, 1), RATE, 300)


@pytest.mark.parametrize("name", SIZED)
@pytest.mark.parametrize("share", [0.61, 0.97])
def test_a_file_that_ends_before_its_container_says_is_bad(encoded, name, share):
    data = encoded[name][: int(share * len(encoded[name]))]
    Path("a").write_bytes(data)
    for clip in (Clip("a", Source("a")), Clip("a", Source("a"), duration_seconds=3)):
        assert decode_plain_clip(clip, data) is None
        for read in (None, data):
            with pytest.raises(BadClipError, match="cut short"):
                audio.decode(clip, read)


@pytest.mark.parametrize("name", ["ogg", "opus", "oga", "piped.flac"])
def test_damage_in_the_middle_is_bad(encoded, name):
    data = bytearray(encoded[name])
    data[len(data) // 2] ^= 0xFF
    with pytest.raises(BadClipError, match="damaged"):
        audio.decode(Clip("a", Source("a")), bytes(data))


@pytest.mark.parametrize("name", ["mp3", "webm"])
def test_a_download_whose_second_half_is_zeros_is_bad(encoded, name):
    half = len(encoded[name]) // 2
    with pytest.raises(BadClipError, match="cut short"):
        audio.decode(Clip("a", Source("a")), encoded[name][:half] + bytes(len(encoded[name]) - half))


def test_a_segment_before_the_cut_is_whole(encoded):
    assert len(both_ways(encoded["wav"][:64_000], duration_seconds=1)[0]) == RATE


@pytest.mark.parametrize("tail", [b"LIST\4\0\0\0INFO", b"TAG" + bytes(125), bytes(9000), b"\n"])
@pytest.mark.parametrize("name", ["wav", "flac", "mp3", "ogg"])
def test_a_tag_or_padding_after_the_audio_is_not_audio(encoded, name, tail):
    assert len(both_ways(encoded[name] + tail)[0]) == 3 * RATE


@pytest.mark.parametrize("width", [12, 20])
def test_flac_of_an_odd_width_is_exact(width):
    values = (tones(0.05)[:, 0] * 2 ** (width - 1)).astype(int)
    np.testing.assert_array_equal(both_ways(verbatim_flac(values, width))[0][:, 0] * 2 ** (width - 1), values)


def test_shortened_sphere_is_exact(encoded):
    np.testing.assert_array_equal(both_ways(encoded["shortened.sph"])[0] * 2**15, (tones(3.008) * 2**15).astype(int))


@pytest.mark.parametrize(("codec", "channels"), [("alac", 2), ("flac", 2), ("pcm_f32le", 8)])
def test_channels_keep_their_order(tmp_path, codec, channels):
    samples = tones(0.3, channels=channels) * np.linspace(0.2, 1, channels, dtype=np.float32)
    np.testing.assert_allclose(both_ways(by_ffmpeg(tmp_path / "a", "matroska", codec, samples))[0], samples, atol=1e-4)


@pytest.mark.parametrize(
    "text", ["ffconcat version 1.0\nfile b.wav\n", "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nb.wav\n"]
)
def test_a_playlist_opens_no_other_file(text):
    Path("b.wav").write_bytes(wav_bytes())
    with pytest.raises(BadClipError, match="no audio format"):
        both_ways(text.encode())


@given(
    name=st.sampled_from(SIZED + UNSIZED), at=st.integers(0, 80), junk=st.binary(max_size=8), keep=st.integers(0, 3000)
)
def test_any_header_gives_samples_or_a_bad_clip(encoded, name, at, junk, keep):
    data = (encoded[name][:at] + junk + encoded[name][at + len(junk) :])[:keep]
    assert containers.is_one_stream(data) in (True, False)
    try:
        assert len(audio.decode(Clip("a", Source("a")), data)[0])
    except BadClipError as error:
        assert error.cause


def test_audio_is_known_by_its_content(encoded, tmp_path):
    for name, kind in (("a.bin", "m4a"), ("b", "flac"), ("c.mp4", "m4a"), ("d.wav", "webm")):
        (tmp_path / name).write_bytes(encoded[kind])
    by_ffmpeg(tmp_path / "e.flv", "flv", "aac")
    (tmp_path / "e.bin").write_bytes(b"weights" * 99)
    catalog = discover(str(tmp_path))
    assert [clip.id for clip in catalog.clips] == ["a.bin", "b", "c.mp4", "d.wav", "e.flv"]
    assert [(one.what, one.count) for one in catalog.reading.left_out] == [("other file", 1)]


@pytest.fixture
def odd(encoded):
    """One of each that has no ordinary name to give it away."""
    files = {name: encoded[name] for name in SIZED + UNSIZED[:-2]} | {f"2{name}": encoded[name] * 2 for name in JOINED}
    Path("odd").mkdir()
    for name, data in files.items():
        Path(f"odd/{name}.wav").write_bytes(data)
    return files


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["files", "tar", "segments"])
def test_dali_gives_the_samples_of_torch_and_says_what_was_decoded_for_it(odd, layout):
    path = write_tar("odd.tar", {f"{name}.wav": data for name, data in odd.items()}) if layout == "tar" else "odd"
    if layout == "segments":
        rows = [{"audio_filepath": f"odd/{name}.wav", "offset": at, "duration": 2.5} for name in odd for at in (0, 2)]
        path = write_manifest(Path("m.json"), rows)
    ours, fast, theirs = (features_by_id(one, path, "pipeline=waveform") for one in ("torch", "torch_fast", "dali"))
    assert len(ours) == len(odd) * (2 if layout == "segments" else 1)
    for name, samples in ours.items():
        assert samples.shape == theirs[name].shape == fast[name].shape, name
        assert max(np.abs(samples - other[name]).mean() for other in (theirs, fast)) < 0.01, name
    with audiobench.build_loader("backend=dali", f"data.path={path}", "device=cpu") as loader:
        assert "its speed is not DALI's" in loader.backend.notes[-1]
    with pytest.raises(InputError, match="DALI's own decoder cannot read"):
        features_by_id("dali", path, "backend.reader=native")


@pytest.mark.parametrize("reader", ["native", "external"])
@pytest.mark.parametrize("name", ["gap.opus", "lap.opus"])
def test_dali_refuses_uneven_time_stamps_by_name(encoded, name, reader):
    Path(name).write_bytes(encoded[name])
    with pytest.raises(InputError, match=f"DALI cannot decode .*{name}"):
        features_by_id("dali", name, f"backend.reader={reader}")


def test_ordinary_files_are_left_to_dalis_own_decoder(encoded):
    decoded = {name for name, data in encoded.items() if decodable.dali_decodes(data)}
    assert decoded == {"wav", "rf64", "piped.wav", "aiff", "sph", "flac", "ogg", "opus", "gap.opus", "lap.opus"}


def test_a_capture_that_starts_in_the_middle_of_a_frame_is_read(encoded):
    assert len(both_ways(encoded["piped.mp3"][1001:])[0]) > 2 * RATE


def test_an_odd_file_outside_the_first_sample_still_never_reaches_dalis_reader(encoded, monkeypatch):
    monkeypatch.setattr("audiobench.backends.dali.backend.SAMPLE_CLIPS", 1)
    for name, data in (("a", encoded["wav"]), ("b", encoded["opus"] * 2)):
        Path(f"{name}.wav").write_bytes(data)
    with audiobench.build_loader("backend=dali", "data.path=.", "device=cpu") as loader:
        assert (loader.backend.reader, sorted(next(iter(loader)).seconds)) == ("readers.file", [3, 6])
        assert "b.wav" in loader.backend.notes[-1]
    monkeypatch.setattr(decodable, "dali_decodes", lambda data: True)  # without that look, half is lost
    assert features_by_id("dali", ".", "pipeline=waveform")["b.wav"].shape == (1, 3 * RATE)


@pytest.mark.parametrize("words", [["backend=dali"], ["backend=torch_fast"], ["backend.decoder=torchcodec"]])
def test_every_backend_names_a_wav_that_is_cut_short(encoded, words):
    if "backend.decoder=torchcodec" in words:
        pytest.importorskip("torchcodec.decoders", exc_type=(ImportError, OSError, RuntimeError))
    Path("a.wav").write_bytes(encoded["wav"][:40_000])
    with pytest.raises(BadClipError, match=r"a\.wav: it is cut short"):
        features_by_id("torch", "a.wav", *words)


@pytest.mark.slow
def test_check_describes_them_and_pack_keeps_their_samples(odd):
    assert main(["check", "device=cpu", "model=emulated", "data.path=odd", "output_dir=out"]) == 0
    codecs = {one.codec for one in audiobench.load_result("out").contents.encodings}
    assert {"M4A AAC", "WEBM OPUS", "SPH SHORTEN", "OGG FLAC", "WAV GSM610"} <= codecs
    assert main(["pack", "data.path=odd", "pack.to=packed"]) == 0
    before, after = (
        sorted(audio.decode(clip, audio.read(clip))[0].tobytes() for clip in discover(path).clips)
        for path in ("odd", "packed")
    )
    assert before == after


def test_dalis_reader_does_not_seek_in_vorbis(encoded):
    Path("a.ogg").write_bytes(encoded["ogg"])
    manifest = write_manifest(Path("m.json"), [{"audio_filepath": "a.ogg", "offset": 2.25, "duration": 0.5}])
    (part,) = features_by_id("dali", manifest, "pipeline=waveform").values()
    np.testing.assert_allclose(part.T, both_ways(encoded["ogg"])[0][36_000:44_000], atol=1e-5)


def test_no_file_is_left_open(encoded):
    before = psutil.Process().num_fds()
    for name in ("wav", "m4a", "piped.mp3", "piped.flac"):
        both_ways(encoded[name])
    assert psutil.Process().num_fds() == before
