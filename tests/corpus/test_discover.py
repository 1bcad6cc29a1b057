import json
import tarfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from audiobench import InputError
from audiobench.corpus import audio
from audiobench.corpus.discover import discover
from audiobench.corpus.formats.base import Wanted
from tests.support.helpers import wav_bytes, write_audio, write_manifest, write_tar


def ids(path, *layout):
    return [clip.id for clip in discover(str(path), Wanted(*layout)).clips]


@pytest.mark.parametrize(
    ("name", "clips"),
    [
        ("speech", 6),
        ("speech/manifest.json", 9),
        ("nemo-tarred", 9),
        ("nemo-tarred/tarred_audio_manifest.json", 9),
        ("nemo-tarred/audio__OP_0..2_CL_.tar", 9),
        ("nemo-tarred/sharded_manifests/manifest_{0..1}.json", 6),
        ("lhotse-shar", 6),
        ("lhotse-shar/cuts.*.jsonl.gz", 6),
        ("digits", 60),
        ("webdataset", 60),
        ("common-voice/clips", 1),
    ],
)
def test_real_corpora(corpora, name, clips):
    assert len(set(ids(corpora / name))) == clips


def test_a_folder_is_read_at_any_depth(tmp_path):
    for name in ("b/c/1.WAV", "a.flac", "._a.flac", ".hidden/2.wav"):
        write_audio(tmp_path / name, 0.1)
    (tmp_path / "notes.txt").touch()
    (tmp_path / "b/loop").symlink_to(tmp_path)
    assert ids(tmp_path) == ids(".") == ["a.flac", "b/c/1.WAV"]


@pytest.mark.parametrize(
    ("pattern", "clips"),
    [("part-{0..1}.tar", 10), ("part-_OP_1..2_CL_.tar", 5), ("*.tar", 11), ("**", 11), ("part-2.tar", 1)],
)
def test_shard_patterns(shards, pattern, clips):
    assert len(ids(shards / pattern)) == clips


def test_a_missing_shard_of_a_pattern_is_named(shards):
    with pytest.raises(InputError, match=r"part-3\.tar does not exist"):
        ids(shards / "part-{0..3}.tar")


def test_a_folder_with_both_layouts_needs_a_choice(tmp_path):
    write_audio(tmp_path / "loose.wav", 0.1)
    write_tar(tmp_path / "s.tar", {"packed.wav": wav_bytes()})
    with pytest.raises(InputError, match="both"):
        ids(tmp_path)
    assert (ids(tmp_path, "local"), ids(tmp_path, "tarred")) == (["loose.wav"], ["packed"])


def test_audio_that_cannot_be_decoded_is_not_passed_over(tmp_path):
    write_audio(tmp_path / "a.wav", 0.1)
    (tmp_path / "b.m4a").write_bytes(b"x")
    assert ids(tmp_path) == ["a.wav", "b.m4a"]


@given(
    segments=st.lists(st.tuples(st.integers(0, 999), st.integers(0, 999)), min_size=1, max_size=5),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    ending=st.sampled_from(["\n", "\r\n", "\r", "\n\n", " \n"]),
    number=st.sampled_from([float, str]),
    text=st.text(),
)
@pytest.mark.slow
def test_a_manifest_however_it_was_saved(tmp_path, segments, encoding, ending, number, text):
    write_audio(tmp_path / "é.wav", 0.1)
    rows = [
        {"audio_filepath": "é.wav", "offset": number(a / 8), "duration": number(b / 8), "text": text}
        for a, b in segments
    ]
    (tmp_path / "m.json").write_bytes(ending.join(json.dumps(row, ensure_ascii=False) for row in rows).encode(encoding))
    clips = discover(str(tmp_path / "m.json")).clips
    assert [(clip.offset_seconds, clip.duration_seconds) for clip in clips] == [
        (a / 8, b / 8 or None) for a, b in segments
    ]
    assert [clip.id for clip in clips] == [f"é.wav@{a / 8:g}" if a else "é.wav" for a, _ in segments]


@given(
    st.binary(max_size=60)
    | st.recursive(
        st.none() | st.floats() | st.text(),
        lambda inner: (
            st.lists(inner) | st.dictionaries(st.sampled_from(["audio_filepath", "offset", "duration"]), inner)
        ),
    ).map(lambda row: json.dumps(row).encode())
)
@pytest.mark.slow
def test_any_junk_in_a_manifest_is_an_input_error(tmp_path, junk):
    (tmp_path / "m.json").write_bytes(junk)
    with pytest.raises(InputError, match=r"m\.json"):
        ids(tmp_path / "m.json")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"path": "a.wav"}, "audio_filepath must be a path"),
        ({"audio_filepath": "gone.wav"}, "no such file: gone.wav"),
        ({"audio_filepath": "a.wav", "offset": -1}, "offset must be"),
        ({"audio_filepath": "a.wav", "duration": "1,5"}, "duration must be"),
    ],
)
def test_a_bad_row_is_named_by_its_line(tmp_path, row, message):
    write_audio(tmp_path / "a.wav", 0.1)
    with pytest.raises(InputError, match=f"m.json, line 2: {message}"):
        ids(write_manifest(tmp_path / "m.json", [{"audio_filepath": "a.wav", "offset": None}, row]))


@given(
    names=st.lists(st.text("ab. é", min_size=1, max_size=130).map("x{}".format), unique=True, min_size=1, max_size=4),
    format=st.sampled_from([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]),
)
def test_each_member_of_a_tar_is_found_at_its_real_offset(tmp_path, names, format):
    members = {f"{name}.{kind}": f"{kind} {name}".encode() for name in names for kind in ("txt", "wav")}
    clips = discover(str(write_tar(tmp_path / "s.tar", members, format))).clips
    assert [(clip.id, audio.read(clip)) for clip in clips] == [(name, f"wav {name}".encode()) for name in names]


@given(st.integers(0, 3 * 1024 + 511))
def test_a_shard_cut_anywhere_is_refused(tmp_path, keep):
    shard = write_tar(tmp_path / "s.tar", {f"{number}.wav": b"x" * 512 for number in range(3)}, tarfile.USTAR_FORMAT)
    shard.write_bytes(shard.read_bytes()[:keep])
    with pytest.raises(InputError, match=r"s\.tar is (not a whole|cut short)"):
        ids(shard)


def test_tars_joined_end_to_end_are_refused(shards, tmp_path):
    (tmp_path / "s.tar").write_bytes(b"".join(shard.read_bytes() for shard in shards.iterdir()))
    with pytest.raises(InputError, match="several tars joined"):
        ids(tmp_path)
