"""A recipe means what it means to NeMo and to Hydra, or it is refused."""

import json
from collections import Counter
from pathlib import Path

import pytest

import audiobench
from audiobench import InputError
from audiobench.cli.main import main
from audiobench.config.compose import compose
from tests.support.codecs import put
from tests.support.helpers import QUICK, wav_bytes, write_manifest, write_tar

pytestmark = pytest.mark.filterwarnings("ignore:Of the recipe")
SPEED = {"speed": {"prob": 0.3, "min_speed_rate": 0.8}}
MEL = {"preprocessor": {"features": 80}}


def loose(name, clips, seconds=0.2):
    audio = put(f"{name}.wav", wav_bytes(seconds))
    rows = [{"audio_filepath": audio, "duration": seconds, "text": name, "answer": "said"}] * clips
    return str(write_manifest(Path(f"{name}.json"), rows))


def tarred(name, shards=1):
    rows = [{"audio_filepath": f"{shard}-{at}.wav", "shard_id": shard} for shard in range(shards) for at in range(16)]
    write_manifest(Path(put(f"{name}/m.json", "")), rows)
    for shard in range(shards):
        write_tar(f"{name}/audio_{shard}.tar", {f"{shard}-{at}.wav": wav_bytes() for at in range(16)})
    return {"manifest_filepath": f"{name}/m.json", "tarred_audio_filepaths": f"{name}/audio_(0..{shards - 1}).tar"}


def recipe(model=None, **train_ds):
    train_ds = {"manifest_filepath": "a.json", "batch_size": 4, "shuffle": True} | train_ds
    return "recipe=" + put("r.yaml", json.dumps({"model": {"train_ds": train_ds} | (model or {})}))


def epoch(*words):
    with audiobench.build_loader(*words, "device=cpu") as loader:
        return list(loader)


def texts(*words):
    return Counter(text for batch in epoch(*words) for text in batch.texts)


def test_augmentors_run_in_the_workers_and_the_features_do_not():
    words = [recipe(MEL, manifest_filepath=loose("a", 2), augmentor={"gain": {"prob": 1}, "white_noise": {"prob": 1}})]
    with audiobench.build_loader(*words) as loader:
        assert [stage.name for stage in loader.backend._in_workers.stages][-2:] == ["gain", "noise"]


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        ("~model.train_ds.augmentor.speed", None),
        ("~model.train_ds.augmentor", None),
        ("model.train_ds.augmentor.speed.prob=0", None),
        ("model.train_ds.augmentor.speed={prob:0.6}", (0.6, 1.25)),
        ("~model.train_ds.augmentor.speed.min_speed_rate", (0.3, 1.11)),
    ],
)
def test_overrides_are_hydras(word, expected):
    speed = compose([recipe(augmentor=SPEED), word])["pipeline"].get("speed")
    assert (speed and (speed["probability"], speed["factors"][0])) == expected


@pytest.mark.parametrize("word", ["~model.train_ds.shuffle=false", "~model.train_ds.x", "+model.train_ds.shuffle=true"])
def test_what_hydra_refuses_is_refused(word):
    with pytest.raises(InputError, match="Could not"):
        compose([recipe(), word])


@pytest.mark.parametrize("weights", [("3", "1"), ("0.75", ".25"), ("3e2", "100.")])
def test_weights_on_the_command_line(weights):
    listed = f"[[{loose('a', 2)},{weights[0]}],[{loose('b', 2)},{weights[1]}]]"
    assert texts(recipe(use_lhotse=True), f"model.train_ds.manifest_filepath={listed}") == {"a": 6, "b": 2}


def test_a_recipe_is_composed_with_its_defaults_and_its_inputs_are_resolved(monkeypatch):
    monkeypatch.setenv("CORPUS", loose("a", 3))
    put("inputs.yaml", "- {type: nemo, manifest_filepath: '${oc.env:CORPUS}'}")
    put("conf/base.yaml", "model: {train_ds: {use_lhotse: true, input_cfg: inputs.yaml, batch_size: 9}}")
    put("conf/r.yaml", "{defaults: [base, _self_], model: {train_ds: {batch_size: 2}}}")
    assert [len(batch.ids) for batch in epoch("recipe=conf/r.yaml")] == [2, 1]


@pytest.mark.parametrize(
    ("keys", "weights", "expected"),
    [
        ({}, (None, None), {"a": 9, "b": 9}),
        ({"force_finite": True}, (None, None), {"a": 9, "b": 1}),
        ({"reweight_temperature": 0.5}, (9, 1), {"a": 9, "b": 3}),
    ],
)
def test_the_shares_of_inputs(keys, weights, expected):
    manifests = (loose("a", 9), loose("b", 1))
    inputs = [{"type": "nemo", "manifest_filepath": m, "weight": w} for m, w in zip(manifests, weights, strict=True)]
    assert texts(recipe(use_lhotse=True, input_cfg=inputs, **keys)) == expected


@pytest.mark.parametrize(("key", "lengths"), [("truncate_duration", [1.0]), ("cut_into_windows_duration", [1.0] * 3)])
def test_clips_are_cut_before_they_are_filtered(key, lengths):
    words = recipe(use_lhotse=True, manifest_filepath=loose("a", 1, 3.0), max_duration=2, **{key: 1.0})
    assert [seconds for batch in epoch(words) for seconds in batch.seconds] == lengths


def test_text_field_chooses_the_transcript():
    assert texts(recipe(use_lhotse=True, manifest_filepath=loose("a", 2), text_field="answer")) == {"said": 2}


def test_bucket_sizes_count_the_repeated_buckets():
    sets = {key: [[tarred("s")[key]], [tarred("l")[key]]] for key in tarred("s")}
    words = recipe(is_tarred=True, batch_size=1, bucketing_batch_size=4, bucketing_weights=[1, 3], **sets)
    assert compose([words])["loader"]["bucket_sizes"] == [16, 12]


def test_a_tars_clips_come_in_their_order():
    ids = [name for batch in epoch(recipe(is_tarred=True, shuffle_n=2048, **tarred("t"))) for name in batch.ids]
    assert [set(ids[at : at + 4]) for at in (0, 4)] == [{f"0-{at + n}.wav" for n in range(4)} for at in (0, 4)]


def test_dali_has_four_threads_and_no_augmentor():
    config = compose([recipe(use_dali=True, num_workers=1, augmentor=SPEED)])
    assert ("speed" in config["pipeline"], config["loader"]["workers"]) == (False, 4)


def test_filterbank_features_has_its_own_names_and_defaults():
    model = {"preprocessor": {"_target_": "nemo.features.FilterbankFeatures", "nfilt": 40, "sample_rate": 8000}}
    pipeline = compose([recipe(model)])["pipeline"]
    assert (pipeline["mel"]["n_mels"], pipeline["spectrogram"]["win_length"]) == (40, 320)


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"dataloader_params": {"num_workers": 12}}, "dataloader_params"),
        ({"use_lhotse": True, "compression_enabled": True}, "compression_enabled"),
        ({"augmentor": {"time_stretch": {"prob": 0.5}}}, "augmentor.time_stretch"),
        ({"use_lhotse": True, "cut_into_windows_duration": 2, "cut_into_windows_hop": 1}, "cut_into_windows_hop"),
    ],
)
def test_another_workload_is_refused_and_the_remedy_works(keys, named):
    with pytest.raises(InputError, match=f"(?s){named}.*audiobench profile") as refusal:
        compose([recipe(**keys)])
    assert compose([recipe(**keys), str(refusal.value).split("'")[-2]])["loader"]["batch_size"] == 4


@pytest.mark.slow
def test_a_report_names_idle_workers_and_what_nemo_would_add(capsys):
    words = recipe(MEL, is_tarred=True, num_workers=3, augmentor=SPEED, trim_silence=True, **tarred("t"))
    assert main([words, *QUICK, "loader.workers=3", "output_dir=out"]) == 0
    result = audiobench.load_result("out")
    assert (result.setup.workers, result.setup.idle_workers) == (1, 2)
    assert "a rank has 1 tar, so 2 of its 3 workers get none" in capsys.readouterr().out
    assert all(name in result.document().lead for name in ("librosa", "trim_silence"))
