"""Opus, and stored features: our own and Lhotse's."""

import json
from pathlib import Path

import numpy as np
import pytest

import audiobench
from audiobench import InputError
from audiobench.cli.main import main
from audiobench.corpus.discover import discover
from tests.support.codecs import by_libsndfile, heard, put, tones
from tests.support.helpers import QUICK, features_by_id

HERE = ["loader.workers=0"]


def test_opus_keeps_the_audio_at_any_rate():
    put("in/a.wav", by_libsndfile("WAV", samples=tones(1, 22_050), rate=22_050))
    assert main(["pack", "data.path=in", "pack.to=out", "pack.format=opus"]) == 0
    assert (heard("out"), discover("out").clips[0].format) == ([(1, 300, None)], "opus")
    assert json.loads(Path("out/pack.json").read_text())["format_version"] == 1


@pytest.fixture(scope="module")
def packed(files, tmp_path_factory):
    folder = tmp_path_factory.mktemp("features") / "out"
    assert main(["pack", f"data.path={files}", f"pack.to={folder}", "pack.format=features", "pipeline=icefall"]) == 0
    return folder


@pytest.mark.parametrize("backend", ["torch", "torch_fast", "torch_device"])
@pytest.mark.parametrize("entry", ["", "manifest.jsonl", "*.tar"])
@pytest.mark.slow
def test_stored_features_are_those_of_the_audio(files, packed, backend, entry):
    stored, fresh = (features_by_id(backend, path, "pipeline=fbank", *HERE) for path in (packed / entry, files))
    assert len(stored) == 11
    for name, features in fresh.items():
        np.testing.assert_allclose(stored[name.partition(".")[0]], features, atol=0.01)


def test_they_rule_out_augmenting_the_waveform_but_not_the_features(packed):
    with pytest.warns(UserWarning, match="speed and mix_noise did not run"):
        masked = features_by_id("torch_fast", packed, "pipeline=icefall", *HERE)
    plain = features_by_id("torch_fast", packed, "pipeline=fbank", *HERE)
    assert [one.shape for one in masked.values()] == [one.shape for one in plain.values()]
    assert sum(not np.array_equal(masked[name], plain[name]) for name in plain) > 5


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["pipeline=fbank", "pipeline.mel.n_mels=40"], "it had mel.n_mels=80, and pipeline=fbank has mel.n_mels=40"),
        (["pipeline=logmel"], "it had kaldi_spectrogram"),
        (["pipeline=fbank", "backend=dali"], "does not read stored features"),
        (["pipeline=fbank", "data.store=wav"], "only times a sample"),
    ],
)
def test_another_pipeline_is_refused(packed, words, message):
    with pytest.raises(InputError, match=message):
        features_by_id("torch", packed, *words)


def test_a_waveform_is_not_stored_as_features(files, capsys):
    assert main(["pack", f"data.path={files}", "pack.to=out", "pack.format=features", "pipeline=waveform"]) == 2
    assert "no log features" in capsys.readouterr().err


@pytest.mark.parametrize("writer", ["NumpyFilesWriter", "LilcomFilesWriter", "LilcomChunkyWriter"])
@pytest.mark.slow
def test_lhotses_stored_features(writer):
    lhotse = pytest.importorskip("lhotse")
    whole = lhotse.Recording.from_file(put("a.wav", by_libsndfile("WAV", samples=tones(11)))).to_cut()
    with getattr(lhotse, writer)("stored") as storage:
        whole = whole.compute_and_store_features(lhotse.Fbank(), storage)
    cuts = lhotse.CutSet([whole, whole.truncate(offset=5.237, duration=5.111)])
    cuts.to_file("both.jsonl")
    cuts.drop_recordings().to_file("alone.jsonl")
    for path, pipeline in (("both.jsonl", "fbank"), ("alone.jsonl", "logmel")):
        ours = features_by_id("torch_fast", path, f"pipeline={pipeline}", *HERE)
        for cut in cuts:
            np.testing.assert_array_equal(ours[cut.id].T, cut.load_features().astype(np.float32))
    with pytest.warns(UserWarning, match="not known to be those of whisper"):
        (batch,) = audiobench.build_loader(
            "data.path=alone.jsonl", "pipeline=whisper", "device=cpu", "loader.workers=0"
        )
    assert sorted(batch.lengths.tolist()) == [511, 1100]
    other = audiobench.build_loader("data.path=both.jsonl", "pipeline=fbank", "pipeline.mel.min_hz=300", "device=cpu")
    assert other.job.catalog.features is None
    catalog = discover("both.jsonl")
    assert (catalog.features, "their audio is read" in catalog.reading.notes[0]) == (None, True)


def test_a_pickle_among_features_is_never_loaded():
    np.save("a.npy", np.array([{"a": 1}]), allow_pickle=True)
    put("pack.json", json.dumps({"format_version": 2, "shards": 0, "features": {"bins": 80, "frame_rate_hz": 100}}))
    with pytest.raises(InputError, match="not whole NumPy"):
        features_by_id("torch", ".", *HERE)


@pytest.mark.slow
def test_check_and_run_take_a_pack_of_features(packed):
    for command in ("check", "run"):
        assert main([command, *QUICK, f"data.path={packed}", "pipeline=fbank", f"output_dir={command}"]) == 0


@pytest.mark.slow
def test_compare_prices_each_store_and_ranks_only_equal_work(files):
    words = [*QUICK, f"data.path={files}", "data.store=wav,opus,features", "pipeline=icefall", "backend=torch_fast"]
    assert main(["compare", *words, "compare.repeats=2", "output_dir=out"]) == 0
    wav, opus, features = rows = audiobench.load_result("out").rows
    assert [row.baseline for row in rows] == [0, 0, 2]
    assert wav.setup.feature_error == 0 < features.setup.feature_error < 0.001 < 0.01 < opus.setup.feature_error
    report = Path("out/report.md").read_text()
    assert all(part in report for part in ("GB per 1,000 hours", "| 115 |", "rule out augmenting")), report
