import gzip
import json
from pathlib import Path

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

import audiobench
from audiobench import InputError
from audiobench.corpus.discover import discover
from audiobench.corpus.formats import locate, text
from tests.support.helpers import features_by_id, wav_bytes, write_audio, write_manifest, write_tar


def found(path):
    return [(clip.id, clip.text) for clip in discover(path if isinstance(path, list) else str(path)).clips]


def cut(name="c", channels=(0,), source="a.wav", **fields):
    sources = [{"type": "file", "channels": list(channels), "source": source}]
    recording = {"id": "r", "sources": sources, "sampling_rate": 16_000, "duration": 2}
    return {"id": name, "start": 0, "duration": 2, "channel": 0, "recording": recording, "type": "MonoCut"} | fields


@pytest.mark.slow
def test_the_tarred_set_gives_the_manifests_segments(backend, corpora):
    tarred, loose = (features_by_id(backend, corpora / name) for name in ("nemo-tarred", "speech/manifest.json"))
    assert len(tarred) == 9
    assert sorted(clip.tobytes() for clip in tarred.values()) == sorted(clip.tobytes() for clip in loose.values())


def test_a_nemo_tarred_set(tmp_path):
    write_tar(tmp_path / "audio_0.tar", {"a.flac": wav_bytes(1), "unlisted.wav": wav_bytes()})
    write_tar(tmp_path / "audio_1.tar", {"b.wav": wav_bytes(1)})
    names = [("b.wav", 1, 0), ("a.wav", 0, 0), ("a-sub1.wav", 0, 0.5)]
    rows = [{"audio_filepath": name, "shard_id": shard, "offset": at, "text": "t"} for name, shard, at in names]
    manifest = write_manifest(tmp_path / "tarred_audio_manifest.json", rows)
    assert found(tmp_path) == [("a.wav", "t"), ("a-sub1.wav@0.5", "t"), ("b.wav", "t")]
    assert (sorted(found(manifest)), found(tmp_path / "audio_1.tar")) == (sorted(found(tmp_path)), [("b.wav", "t")])
    (tmp_path / "audio_1.tar").unlink()
    with pytest.raises(InputError, match=r"line 1: no tar of this set holds b\.wav"):
        found(tmp_path)


def test_several_manifests_gzipped_or_not(tmp_path):
    for name in "ab":
        write_audio(tmp_path / f"{name}.wav", 0.1)
        write_manifest(tmp_path / f"{name}.json", [{"audio_filepath": f"{name}.wav", "text": name}])
    Path("b.json.gz").write_bytes(gzip.compress(Path("b.json").read_bytes()))
    assert (
        found(["a.json", "b.json.gz"]) == found("a.json,b.json") == found("*.json") == [("a.wav", "a"), ("b.wav", "b")]
    )
    assert len(features_by_id("torch", "[a.json,b.json.gz]")) == 2
    Path("b.json.gz").write_bytes(Path("b.json.gz").read_bytes()[:-9])
    with pytest.raises(InputError, match="gzip stream is cut short"):
        found("b.json.gz")


def test_lhotse_cuts_pick_their_span_and_channel(backend, tmp_path):
    whole = soundfile.read(write_audio(tmp_path / "a.wav", 2, channels=2), dtype="float32")[0]
    cuts = [
        cut("right", (0, 1), start=1.001, duration=0.5, channel=1, supervisions=[{"text": "x"}, {"text": "y"}]),
        cut("both", (0, 1), channel=[0, 1], type="MultiCut"),
    ]
    manifest = write_manifest(tmp_path / "cuts.jsonl", cuts)
    clips = features_by_id(backend, manifest, "pipeline=waveform")
    np.testing.assert_array_equal(clips["right"][0], whole[16_016:24_016, 1])
    np.testing.assert_allclose(clips["both"][0], whole.mean(1), atol=1e-6)
    assert found(manifest) == [("right", "x y"), ("both", None)]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"id": "m", "tracks": [], "type": "MixedCut"}, "MixedCut is not supported"),
        (cut(recording=cut()["recording"] | {"transforms": [{}]}), "transforms"),
        (cut(recording=cut()["recording"] | {"sources": [{"type": "command", "channels": [0]}]}), "never run"),
        (cut(recording=None), "not a Lhotse cut"),
    ],
)
def test_what_lhotse_computes_is_refused_by_name(tmp_path, row, message):
    with pytest.raises(InputError, match=f"line 1: .*{message}"):
        found(write_manifest(tmp_path / "cuts.jsonl", [row]))


def test_a_shar_set_must_be_whole(tmp_path):
    write_tar(tmp_path / "recording.000000.tar", {"a.b.wav": wav_bytes(), "a.b.json": b"{}"})
    write_manifest(tmp_path / "cuts.000000.jsonl", [cut("a.b", supervisions=[{"text": "hi"}])])
    assert found(tmp_path) == [("a.b", "hi")]
    write_manifest(tmp_path / "cuts.000001.jsonl", [cut()])
    with pytest.raises(InputError, match=r"no recording\.000001\.tar"):
        found(tmp_path)


def test_kaldi(backend, tmp_path):
    write_audio(tmp_path / "wav/a b.wav", 2)
    (data := tmp_path / "data/train").mkdir(parents=True)
    (data / "wav.scp").write_text("\ufeffrec\twav/a b.wav \r\n\r\n")
    assert found(data) == [("rec", None)]
    (data / "segments").write_text("u1 rec 0.25 1.0\nu2 rec 1.5 -1\n")
    (data / "text").write_text("u1 hello  there\nu2\n")
    assert found(data) == found(data / "wav.scp") == [("u1", "hello  there"), ("u2", "")]
    lengths = {name: clip.shape[1] for name, clip in features_by_id(backend, data, "pipeline=waveform").items()}
    assert lengths == {"u1": 12_000, "u2": 8000}


def test_kaldis_files_may_be_gzipped(tmp_path):
    write_audio(tmp_path / "a.wav", 2)
    for name, lines in {"wav.scp": "rec a.wav\n", "segments": "u1 rec 0.25 1.0\n", "text": "u1 hello\n"}.items():
        (tmp_path / f"{name}.gz").write_bytes(gzip.compress(lines.encode()))
    assert found(tmp_path / "wav.scp.gz") == [("u1", "hello")]


def test_the_tours_format_describes_a_folder_that_holds_its_audio(tmp_path, monkeypatch):
    tour = (Path(__file__).parents[2] / "docs/code.md").read_text()
    module = {}
    exec(tour.partition("```python\n")[2].partition("```")[0], module)
    monkeypatch.setattr("audiobench.corpus.discover._FORMATS", module["FORMATS"])
    write_audio(tmp_path / "a.wav", 2)
    (tmp_path / "talk.cue").write_text("0.5 a.wav\n1.5 a.wav\n")
    assert [clip.offset_seconds for clip in discover(str(tmp_path)).clips] == [0.5, 1.5]


def test_a_kaldi_command_is_never_run(tmp_path):
    (tmp_path / "wav.scp").write_text("rec touch ran |\n")
    with pytest.raises(InputError, match=r"wav\.scp, line 1: .*never run"):
        found(tmp_path)
    assert not Path("ran").exists()


def test_common_voice_keeps_its_unpaired_quotes(tmp_path):
    for name in "ab":
        write_audio(tmp_path / f"clips/{name}.mp3", 0.2)
    (tmp_path / "train.tsv").write_text('client_id\tpath\tsentence\n1\ta.mp3\t"He said\n2\tb.mp3\tno" more\n')
    assert found(tmp_path) == found(tmp_path / "train.tsv") == [("a.mp3", '"He said'), ("b.mp3", 'no" more')]
    (tmp_path / "dev.tsv").write_text("path\na.mp3\n")
    with pytest.raises(InputError, match="2 lists here"):
        found(tmp_path)


@given(
    separator=st.sampled_from(",;\t"),
    ending=st.sampled_from(["\n", "\r\n", "\n\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    case=st.sampled_from([str.lower, str.upper, str.title]),
    words=st.text('aé,;"\t <', min_size=1).map("x{}x".format),
)
def test_audiofolder_metadata_however_it_was_saved(tmp_path, separator, ending, encoding, case, words):
    write_audio(tmp_path / "train/é.wav", 0.1)
    rows = [[case("file_name"), case("transcription")], ["é.wav", words]]
    lines = (separator.join('"{}"'.format(field.replace('"', '""')) for field in row) for row in rows)
    (tmp_path / "train/metadata.csv").write_bytes(ending.join(lines).encode(encoding))
    assert found(tmp_path) == [("é.wav", words)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"file_name,text\na.wav,one, two\n", "line 2: it has 3 fields"),
        (b'file_name,text\na.wav,"open\n', "line 2: its quotes do not pair up"),
        (b"file_name,text\na.wav,caf\xe9\n", "line 2: it is not UTF-8"),
        (b"file_name,text\na.wav," + b"x" * 200, "line 2: it is longer than the limit"),
    ],
)
def test_an_ambiguous_table_is_refused_by_line(tmp_path, monkeypatch, content, message):
    monkeypatch.setattr(text, "MAX_LINE_CHARACTERS", 100)
    write_audio(tmp_path / "a.wav", 0.1)
    (tmp_path / "metadata.csv").write_bytes(content)
    with pytest.raises(InputError, match=message):
        found(tmp_path)


@pytest.mark.slow
def test_transcripts_reach_the_batch(backend, tmp_path):
    write_audio(tmp_path / "libri/1/2/1-2-0.flac", 0.1)
    (tmp_path / "libri/1/2/1-2.trans.txt").write_text("1-2-0 HELLO\n")
    members = {
        "a.txt": b"one",
        "b.wav": wav_bytes(),
        "a.wav": wav_bytes(),
        "b.json": json.dumps({"text": "two"}).encode(),
    }
    for path, texts in (
        ("libri", {"1/2/1-2-0.flac": "HELLO"}),
        (write_tar("s.tar", members), {"a": "one", "b": "two"}),
    ):
        with audiobench.build_loader(f"backend={backend}", f"data.path={path}", "device=cpu") as loader:
            (batch,) = loader
        assert dict(zip(batch.ids, batch.texts, strict=True)) == texts


def test_a_missing_file_far_down_a_manifest_is_named_when_it_is_read(backend, tmp_path, monkeypatch):
    monkeypatch.setattr(locate, "CHECKED_FILES", 1)
    write_audio(tmp_path / "a.wav", 0.1)
    manifest = write_manifest(tmp_path / "m.json", [{"audio_filepath": name} for name in ("a.wav", "gone.wav")])
    with pytest.raises(InputError, match=r"gone\.wav"):
        features_by_id(backend, manifest)


@pytest.mark.parametrize(("name", "message"), [("a.parquet", "Parquet"), ("a.zip", "zip"), ("s.tar", "pickles")])
def test_other_containers_are_refused_by_name(tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        found(write_tar(tmp_path / name, {"cut.data": b"x"}))


def test_no_entry_of_a_list_is_lost_or_read_twice(tmp_path, shards):
    for name in ("a/train/1.wav", "a/test/2.wav", "b/3.wav"):
        write_audio(tmp_path / name, 0.1)
    Path("a/train/metadata.csv").write_text("file_name\n1.wav\n")
    write_manifest(tmp_path / "m.txt", [{"audio_filepath": "b/3.wav"}])
    assert (len(found("a")), len(found(["m.txt", "a/train", "a/test"])), len(found(["a", "a/test/../test/2.wav"]))) == (
        2,
        3,
        2,
    )
    with pytest.raises(InputError, match="mixes loose files with shards"):
        found(["m.txt", str(shards)])


def test_members_of_one_stem_are_told_apart(tmp_path):
    write_tar(tmp_path / "train_0.tar", {"a.wav": b"1", "a.flac": b"22"})
    rows = [{"audio_filepath": name, "shard_id": 0} for name in ("a.wav", "a-sub1.flac")]
    write_manifest(tmp_path / "tarred_audio_manifest.json", rows)
    assert [clip.source.size_bytes for clip in discover(str(tmp_path)).clips] == [1, 2]


def test_a_file_name_that_is_not_utf8(backend, tmp_path):
    (tmp_path / "caf\udce9.wav").write_bytes(wav_bytes())
    assert list(features_by_id(backend, tmp_path)) == ["caf\\xe9.wav"]
