"""NeMo's configs, as they are."""

from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import yaml
from omegaconf import OmegaConf

import audiobench
from audiobench import InputError
from audiobench.cli.main import main
from audiobench.config.compose import compose
from audiobench.config.settings import settings_from
from audiobench.experiments.rig import work_of_a_missing_gpu
from audiobench.findings.recipe import _answer
from audiobench.result.rows import Ratio
from tests.support.codecs import put
from tests.support.helpers import assert_same_features, wav_bytes, write_manifest, write_tar

RECIPES = Path(__file__).parents[2] / "examples/recipes"
SECONDS = {"short": [0.05, 0.2, 0.25, 0.3, 0.35, 0.4], "long": [0.7, 0.8, 0.9, 1.0, 1.1]}
pytestmark = pytest.mark.filterwarnings("ignore:Of the recipe")


@pytest.fixture
def data():
    """Two buckets, each as files and as a tarred set."""
    for name, lengths in SECONDS.items():
        members = {f"{name}{seconds}.wav": wav_bytes(seconds) for seconds in lengths}
        rows = [
            {"audio_filepath": put(one, members[one]), "duration": at} for one, at in zip(members, lengths, strict=True)
        ]
        write_manifest(Path(f"{name}.json"), rows)
        write_manifest(Path(put(f"{name}/m.json", "")), [row | {"shard_id": 0} for row in rows])
        write_tar(f"{name}/audio_0.tar", members)


def recipe(name="conformer", **train_ds):
    content = yaml.safe_load((RECIPES / f"{name}.yaml").read_text())
    content["model"]["train_ds"] |= {"num_workers": 0} | train_ds
    return "recipe=" + put("recipe.yaml", yaml.safe_dump(content))


def epoch(*words):
    with audiobench.build_loader(*words, "device=cpu") as loader:
        return list(loader)


def outcomes(*words):
    return {key["key"].partition("=")[0]: key["outcome"] for key in compose(words)["recipe_reading"]["keys"]}


def test_the_classic_loader_gives_nemos_clips_and_frames(data):
    batches = epoch(recipe(manifest_filepath="short.json,long.json", batch_size=4, max_duration=1))
    frames = {name: int(length) for batch in batches for name, length in zip(batch.ids, batch.lengths, strict=True)}
    kept = [(name, one) for name, lengths in SECONDS.items() for one in lengths if 0.1 <= one <= 1]
    assert frames == {f"{name}{one}.wav": int(one * 16_000) // 160 for name, one in kept}
    assert [len(batch.ids) for batch in batches] == [4, 4, 1]


def test_its_features_are_nemos(corpora):
    clip = corpora / "speech/ES2011a.Headset-0-40s-46s.wav"
    (batch,) = epoch(recipe(), f"data.path={clip}", "model.preprocessor.dither=0", "model.spec_augment=null")
    assert_same_features(batch.features[0].numpy(), np.load(corpora / "reference/ES2011a.nemo.npy"))


def test_what_a_preprocessor_leaves_unsaid_is_nemos_default(data):
    put("r.yaml", "train_ds: {manifest_filepath: long.json, batch_size: 9}\npreprocessor: {window: hamming}\n")
    pipeline, (batch,) = compose(["recipe=r.yaml"])["pipeline"], epoch("recipe=r.yaml")
    assert (pipeline["spectrogram"]["win_length"], pipeline["dither"]["amplitude"]) == (320, 1e-5)
    assert (batch.features.shape, batch.lengths.tolist()) == ((5, 64, 112), [70, 80, 90, 100, 110])


@pytest.mark.parametrize(
    ("sizes", "expected"), [(2, {"short": [1, 4], "long": [1, 2, 2]}), ([5, 3], {"short": [5], "long": [2, 3]})]
)
def test_tarred_buckets_have_their_own_batch_sizes(data, sizes, expected):
    paths = "model.train_ds.manifest_filepath=[[short/m.json],[long/m.json]]"
    tars = "model.train_ds.tarred_audio_filepaths=[[short/audio__OP_0..0_CL_.tar],[long/audio_{0..0}.tar]]"
    batches = epoch(recipe("fast_conformer", bucketing_batch_size=sizes), paths, tars)
    assert {
        name: sorted(len(one.ids) for one in batches if all(name in id for id in one.ids)) for name in SECONDS
    } == expected


def test_lhotses_batches_are_those_of_its_own_constraint(data):
    constraint = pytest.importorskip("lhotse.dataset.sampling.base").TimeConstraint
    keys = {"batch_duration": 3, "quadratic_duration": 2, "batch_size": 4, "num_buckets": 2, "max_duration": 1.1}
    batches = epoch(recipe("lhotse", manifest_filepath=[["short.json"], ["long.json"]], shuffle=False, **keys))
    assert [[round(one, 2) for one in batch.seconds] for batch in batches] == [
        [0.2, 0.25, 0.3, 0.35], [0.7, 0.8], [0.9, 1.0], [0.4], [1.1],
    ]  # fmt: skip
    for batch in batches:
        theirs = constraint(max_duration=3, max_cuts=4, quadratic_duration=2)
        for seconds in batch.seconds:
            theirs.add(type("Cut", (), {"duration": seconds}))
        assert not theirs.exceeded()


def test_bins_with_sizes_leave_out_what_is_longer(data):
    keys = {"bucket_duration_bins": [0.3, 0.9], "bucket_batch_size": [3, 5], "batch_duration": None}
    batches = epoch(recipe("lhotse", manifest_filepath="short.json,long.json", **keys))
    assert sorted(sorted(batch.seconds) for batch in batches) == [[0.2, 0.25, 0.3], [0.35, 0.4, 0.7, 0.8, 0.9]]


def test_weights_give_each_input_its_share(data):
    def tarred(name, **more):
        paths = {"manifest_filepath": f"{name}/m.json", "tarred_audio_filepaths": f"{name}/audio_0.tar"}
        return {"type": "nemo_tarred", **paths, **more}

    inputs = [tarred("short", weight=3), {"type": "group", "weight": 1, "input_cfg": [tarred("long")]}]
    for written in (inputs, put("inputs.yaml", yaml.safe_dump(inputs))):
        came = Counter(name[:4] for batch in epoch(recipe("lhotse", input_cfg=written)) for name in batch.ids)
        assert came == {"shor": 12, "long": 5}  # 3 to 1 before the filter, which takes one short clip in six


@pytest.mark.slow
def test_augmentors_become_stages_and_nothing_is_dropped_unsaid(data):
    augmentor = {
        "noise": {"prob": 0.3, "manifest_path": "long.json", "min_snr_db": 0},
        "speed": {"prob": 0.5, "sr": 16_000, "resample_type": "kaiser_fast", "num_rates": 3},
        "shift": {"prob": 1},
    }
    word = recipe(manifest_filepath="long.json", augmentor=augmentor, trim_silence=True, some_new_key=3)
    noise, speed = audiobench.build_loader(word, "device=cpu").job.pipeline.stages[3:5]
    assert (speed.factors, noise.probability, noise.max_db) == ((1.11, 1, 0.91), 0.3, 50)
    said = {key.removeprefix("model.train_ds."): outcome for key, outcome in outcomes(word).items()}
    assert [said[key] for key in ("batch_size", "augmentor.speed")] == ["mapped", "approximated"]
    assert {key for key in said if said[key] == "left out"} == {
        "augmentor.shift",
        "trim_silence",
        "some_new_key",
        "model.tokenizer",
    }
    with pytest.warns(UserWarning, match="leaves out: .*trim_silence"):
        assert len(epoch(word)) == 1


@pytest.mark.parametrize("value", [0, 6])
def test_a_mistyped_override_is_refused_unless_it_has_a_plus(value):
    words = [recipe(), "data.path=x"]
    with pytest.raises(audiobench.InputError, match=r"Did you mean model\.train_ds\.num_workers\?"):
        compose([*words, f"model.train_ds.num_worker={value}"])
    assert outcomes(*words, "+model.train_ds.num_worker=6")["model.train_ds.num_worker"] == "left out"
    assert compose([*words, "model.train_ds.use_lhotse=true"])["recipe_reading"]["is_lhotse"]


def test_the_command_line_wins():
    config = compose(
        [recipe("lhotse"), "data.path=x", "loader.batch_size=3", "pipeline.mel.n_mels=128", "~pipeline.dither"]
    )
    assert (config["loader"]["batch_size"], config["loader"]["batch_seconds"], config["data"]["path"]) == (3, None, "x")
    assert (config["pipeline"]["mel"]["n_mels"], "dither" in config["pipeline"]) == (128, False)
    config = compose([recipe(), "data.path=x", "pipeline=fbank", "backend=dali", "model.train_ds.num_workers=6"])
    assert (config["pipeline"]["name"], config["backend"]["name"], config["loader"]["workers"]) == ("fbank", "dali", 6)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            "model: {train_ds: {manifest_filepath: '???'}}",
            r"manifest_filepath is \?\?\?.*filepath=\.\.\., or data\.path",
        ),
        ("dir: ???\nmodel:\n  train_ds:\n    manifest_filepath: ${dir}/a", r"manifest_filepath.*data\.path"),
        ("model: {train_ds: {manifest_filepath: a, batch_size: many}}", "batch_size=many is not valid"),
        ("model: {train_ds: {use_lhotse: true, manifest_filepath: a}}", "gives no batch"),
        ("model: {train_ds: {use_lhotse: true, input_cfg: [{type: txt}]}}", "type txt"),
        ("model: {train_ds: {manifest_filepath: '${ran:1}'}}", "ran_is_a_resolver_that_is_not_run"),
        ("model: !!python/object/apply:os.mkdir [ran]", "not valid YAML"),
        (
            "a: &a [1,1,1,1,1,1,1,1,1]\n"
            + "".join(f"{b}: &{b} [{f'*{a},' * 9}]\n" for a, b in zip("abcdefg", "bcdefgh", strict=True)),
            "over the limit",
        ),
        ("defaults: [base]", "Could not load 'base'"),
        ("{defaults: [base], hydra: {searchpath: ['pkg://this']}}", "has a search path"),
    ],
)
def test_a_recipe_that_cannot_serve_is_refused_with_its_cause_and_never_run(content, message):
    OmegaConf.register_new_resolver("ran", lambda _: Path("ran").mkdir(), replace=True)
    with pytest.raises(InputError, match=message):
        compose(["recipe=" + put("r.yaml", content)])
    assert not Path("ran").exists()


@pytest.mark.slow
def test_compare_answers_both_questions_and_leaves_the_gpus_work_out(data, capsys):
    paths = {"manifest_filepath": [["short/m.json"], ["long/m.json"]], "tarred_audio_filepaths": [["short"], ["long"]]}
    quick = ["device=cpu", "model=emulated", "model.step_ms=1", "measure.seconds=0.2", "compare.repeats=2"]
    assert main(["compare", recipe("fast_conformer", num_workers=1, **paths), *quick, "output_dir=out"]) == 0
    rows, report = audiobench.load_result("out").rows, Path("out/report.md").read_text()
    assert rows[0].overrides == ["backend=torch_device", "data=tarred"]
    assert [(row.baseline, "spectrogram" in row.summary.stage_ms) for row in rows] == [(0, False)] * 4
    (dali,), (shards,) = (
        [line for line in report.splitlines() if word in line] for word in ("DALI help", "shards help")
    )
    assert ("no GPU" in dali, "page cache was warm" in shards, "left out" in report) == (True, True, True)


@pytest.mark.slow
def test_advice_comes_in_the_recipes_keys_and_check_sees_the_features(data):
    words = [recipe(manifest_filepath="long.json", num_workers=3, batch_size=5), "device=cpu", "model=emulated"]
    assert main(["check", *words, "output_dir=out"]) == 0
    assert "mel" in [error.stage for error in audiobench.load_result("out").parity.errors]
    assert "model.train_ds.num_workers=1" in Path("out/report.md").read_text().replace("\\", "")


@pytest.mark.parametrize("use_dali", [False, True])
@pytest.mark.slow
def test_a_recipe_that_uses_dali_is_told_that_nemos_graph_aliases(data, use_dali):
    pytest.importorskip("nvidia.dali")
    main(
        [
            "check",
            recipe(manifest_filepath="long.json", use_dali=use_dali, num_workers=1),
            "device=cpu",
            "output_dir=out",
        ]
    )
    assert ("NeMo's own DALI graph does not filter" in Path("out/report.md").read_text()) == use_dali


def test_a_flat_list_of_tars_is_one_bucket_and_a_bucket_may_be_left_empty(data):
    flat = {"manifest_filepath": ["short/m.json", "long/m.json"], "tarred_audio_filepaths": ["short", "long"]}
    keys = {"batch_size": 20, "bucketing_batch_size": [2, 3]}
    assert [len(one.ids) for one in epoch(recipe("fast_conformer", **flat, **keys))] == [10]
    nested = {key: [[one] for one in value] for key, value in flat.items()}
    batches = epoch(recipe("fast_conformer", **nested, **keys, max_duration=0.5))
    assert sorted(len(one.ids) for one in batches) == [1, 2, 2]


def test_weights_inside_an_input_count_and_its_other_keys_are_named():
    inputs = [{"type": "nemo", "manifest_filepath": [["a", "3e0"], ["b", 1]], "max_open_streams": 2}]
    word = recipe("lhotse", input_cfg=inputs, channel_selector=0)
    assert compose([word])["data"]["weights"] == [0.75, 0.25]
    said = outcomes(word)
    assert said["input_cfg: max_open_streams"] == said["model.train_ds.channel_selector"] == "left out"


@pytest.mark.parametrize(
    ("words", "first"), [(["pipeline=fbank"], "kaldi_spectrogram"), (["+pipeline.mix_noise.path=n"], "dither")]
)
def test_only_the_gpus_work_is_left_out(words, first):
    settings = settings_from(compose([recipe(), "data.path=x", *words]))
    left = work_of_a_missing_gpu(settings, torch.device("cpu"))
    assert (left[0], "mix_noise" in left) == (first, False)


@pytest.mark.parametrize(
    ("interval", "answer"), [((0.98, 1.03), "Not measurably"), ((0.7, 1.6), "Too noisy"), ((1.1, 1.3), "Yes")]
)
def test_a_wide_interval_is_no_answer(interval, answer):
    ratio = Ratio(sum(interval) / 2, interval)
    row = SimpleNamespace(training=ratio, preprocessing=ratio, baseline=0)
    assert _answer(row, "with it", is_inverse=False).startswith(answer)


@pytest.mark.parametrize("text", ["a: !!map [b]", "a: !!python/object/apply:pathlib.WindowsPath [x]", "a: 1\na: 2"])
def test_a_bad_tag_or_a_repeated_key_is_named(tmp_path, text):
    (tmp_path / "r.yaml").write_text(text)
    with pytest.raises(audiobench.InputError, match="is not valid YAML"):
        audiobench.build_loader("recipe=r.yaml")
