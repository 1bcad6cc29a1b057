"""A key is obeyed or refused, and a guess that is in doubt is refused with the key that settles it."""

import gzip
import json
from pathlib import Path

import numpy as np
import pytest

import audiobench
from audiobench import InputError
from audiobench.corpus import audio
from audiobench.corpus.discover import discover
from audiobench.corpus.formats.base import Wanted
from tests.support.codecs import by_libsndfile, put, tones
from tests.support.helpers import features_by_id, wav_bytes, write_manifest, write_tar

SAID = ["amber kite", "brisk otter", "calm heron"]


def texts(path, **wanted):
    return [clip.text for clip in discover(str(path), Wanted(**wanted)).clips]


def shard(fields):
    return write_tar(
        "0.tar", {f"u{at}.{name}": data for at, text in enumerate(SAID) for name, data in fields(text).items()}
    )


@pytest.mark.parametrize("column", ["norm", "Norm", "clean", "clean.txt", "cls"])
def test_text_column_names_a_field_or_a_json_key(column):
    own = "clean.txt" if "clean" in column else "cls"
    path = shard(
        lambda text: {
            "wav": wav_bytes(),
            "txt": b"raw",
            "json": json.dumps({"norm": text}).encode(),
            own: text.encode(),
        }
    )
    assert texts(path, text_column=column) == SAID
    with pytest.raises(InputError, match=r"data\.text_column=other"):
        texts(path, text_column="other")


@pytest.mark.parametrize("fields", [("clean.wav", "noisy.wav"), ("wav", "flac"), ("s1.wav", "s2.wav")])
def test_two_audio_fields_are_one_sample(fields):
    path = shard(lambda text: {fields[0]: wav_bytes(0.1), fields[1]: wav_bytes(0.2), "txt": text.encode()})
    with pytest.raises(InputError, match=r"data\.audio_column"):
        texts(path)
    clips = discover(path, Wanted(audio_column=fields[1].removesuffix(".wav"))).clips
    assert [(clip.text, clip.source.size_bytes) for clip in clips] == [(text, len(wav_bytes(0.2))) for text in SAID]


def test_gzipped_fields_are_read(any_backend):
    path = shard(lambda text: {"wav.gz": gzip.compress(wav_bytes()), "txt.gz": gzip.compress(text.encode())})
    assert texts(path) == SAID
    assert [clip.shape for clip in features_by_id(any_backend, path, "pipeline=waveform").values()] == [(1, 1600)] * 3


@pytest.mark.parametrize("key", ["text_column", "audio_column"])
@pytest.mark.parametrize("path", ["clips", "kaldi/wav.scp"])
def test_a_layout_with_no_columns_refuses_their_keys(path, key):
    put("kaldi/wav.scp", f"a {put('clips/a.wav', wav_bytes())}\n")
    with pytest.raises(InputError, match=f"data.{key} is set"):
        texts(path, **{key: "norm"})


def headless(*columns):
    for number in range(3):
        put(f"wavs/u{number}.wav", wav_bytes())
    return put(
        "metadata.csv", "".join("|".join([f"u{at}", *row]) + "\n" for at, row in enumerate(zip(*columns, strict=True)))
    )


@pytest.mark.parametrize(
    "columns",
    [
        (["Reader One"] * 3, SAID),
        (SAID, ["reader one"] * 3),
        (["Ann Lee", "José Díaz", "Speaker 3"], SAID),
        (SAID, [text.upper() for text in SAID]),
        (SAID, ["a", "b", "c"]),
    ],
)
def test_a_speakers_name_is_not_the_transcript(columns):
    assert texts(headless(*columns)) == SAID


@pytest.mark.parametrize("columns", [(["x y", "zz w", "q q"], SAID), (["Reader One"] * 3, ["yes", "no", "up"])])
def test_two_fields_that_could_be_the_transcript_are_settled_by_number(columns):
    with pytest.raises(InputError, match=r"fields 2 and 3 .* data\.text_column"):
        texts(headless(*columns))
    with audiobench.build_loader("data.path=metadata.csv", "data.text_column=3", "loader.workers=0") as loader:
        assert sorted(next(iter(loader)).texts) == sorted(columns[1])


@pytest.mark.parametrize("header", ["path\tsentence\tsegment\n", ""])
def test_a_quoted_tab_is_text_and_a_lone_quote_is_too(header):
    put("a.wav", wav_bytes())
    assert texts(put("m.tsv", header + 'a.wav\t"amber\tkite"\t\na.wav\t"brisk otter\t\n')) == [
        "amber\tkite",
        '"brisk otter',
    ]


def test_a_clip_far_shorter_than_its_manifest_says_is_bad(any_backend):
    whole = by_libsndfile("OGG", samples=tones(12) + 0.05 * np.random.default_rng(0).standard_normal(tones(12).shape))
    for name, data in (("a.ogg", whole[: whole.index(b"OggS", len(whole) // 2)]), ("a.wav", wav_bytes(6))):
        manifest = write_manifest(Path("m.json"), [{"audio_filepath": put(name, data), "duration": 12}])
        with pytest.raises(InputError, match=f"{name}: it lasts .* and is listed with 12.00 s"):
            features_by_id(any_backend, manifest, "pipeline=waveform")
    manifest = write_manifest(Path("m.json"), [{"audio_filepath": "a.wav", "duration": 7}])
    assert len(features_by_id(any_backend, manifest, "pipeline=waveform")) == 1


@pytest.mark.parametrize("line", ["bad a 0.5 0.2", "bad gone 0 0.2", "bad a", "bad a 5 6"])
def test_kaldis_bad_segments_follow_on_error(line):
    put("wav.scp", f"a {put('a.wav', wav_bytes(1))}\n")
    put("segments", f"good a 0 0.5\n{line}\n")
    with pytest.raises(InputError, match=r"data\.on_error=skip"):
        features_by_id("torch", "wav.scp")
    with audiobench.build_loader("data.path=wav.scp", "data.on_error=skip", "loader.workers=0") as loader:
        assert ([batch.ids for batch in loader], [clip.id for clip in loader.skipped]) == ([["good"]], ["bad"])


def test_common_voices_durations_spare_opening_its_clips(monkeypatch):
    put("clips/a.mp3", wav_bytes(1))
    put("clips/b.mp3", wav_bytes(2))
    put("clip_durations.tsv", "clip\tduration[ms]\na.mp3\t1000\nb.mp3\t2000\n")
    put("train.tsv", "client_id\tpath\tsentence\nc\ta.mp3\tx\nc\tb.mp3\ty\n")
    monkeypatch.setattr(audio, "header", lambda *given: pytest.fail("a clip was opened"))
    with audiobench.build_loader("data.path=train.tsv", "loader.max_seconds=1.5", "loader.workers=0") as loader:
        assert [batch.ids for batch in loader] == [["a.mp3"]]


@pytest.fixture
def cut():
    return pytest.importorskip("lhotse").Recording.from_file(put("a.wav", wav_bytes(1))).to_cut()


def test_a_shar_cuts_own_bounds_apply_wherever_its_cuts_lie(cut):
    from lhotse import CutSet

    Path("shar").mkdir()
    fields = CutSet([cut]).to_shar("shar", {"recording": "flac"}, shard_size=9)
    row = json.loads(gzip.decompress(Path(fields["cuts"][0]).read_bytes())) | {"start": 0.25, "duration": 0.5}
    fields["cuts"] = [str(write_manifest(Path("trimmed.jsonl"), [row]))]
    put("r.yaml", json.dumps({"train_ds": {"use_lhotse": True, "shar_path": fields, "batch_size": 1}}))
    with audiobench.build_loader("recipe=r.yaml") as loader:
        (batch,) = loader
    assert np.allclose(batch.features[0], CutSet.from_shar(fields)[0].load_audio())


@pytest.mark.parametrize(
    "change",
    [
        lambda cut: cut.pad(duration=2),
        lambda cut: cut.mix(cut.with_id("b"), 0.5, snr=10),
        lambda cut: cut.reverb_rir(),
    ],
)
def test_the_remedy_for_cuts_that_lhotse_computes_works(cut, change):
    from lhotse import CutSet

    cuts = CutSet([change(cut)])
    cuts.to_file("cuts.jsonl")
    with pytest.raises(InputError, match=r"with cuts\.save_audios\(\)\.$"):
        discover("cuts.jsonl")
    cuts.save_audios("saved", progress_bar=False).to_file("cuts.jsonl")
    (samples,) = features_by_id("torch", "cuts.jsonl", "pipeline=waveform").values()
    assert samples.shape[1] == cuts[0].num_samples
