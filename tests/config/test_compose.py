import re

import hydra
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from audiobench import InputError
from audiobench.config.compose import GROUPS, compose, group_options
from audiobench.config.settings import settings_from
from audiobench.pipeline.pipeline import pipeline_from


@pytest.mark.parametrize("word", [f"{group}={name}" for group, names in group_options().items() for name in names])
@pytest.mark.slow
def test_every_option_gives_valid_settings(word):
    group, name = word.split("=")
    settings = settings_from(compose([word, *[f"{group}._target_=a.b"] * (name == "custom")]))
    chosen = (settings.backend.name, settings.data.layout, pipeline_from(settings.pipeline).name, settings.model.name)
    assert chosen[GROUPS.index(group)] == name


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("loader.worker=2", "Did you mean loader.workers?"),
        ("num_workers=2", "Did you mean loader.workers?"),
        ("batch_size=2", "Did you mean loader.batch_size?"),
        ("bakend=dali", "Did you mean backend?"),
        ("backend=dalli", "Did you mean dali?"),
        ("device=cdua", "Did you mean cuda?"),
        ("pipeline.mel.nmels=3", "Did you mean pipeline.mel.n_mels?"),
        ("pipeline.mel.scale=HTK", "Did you mean htk?"),
        ("+pipeline.normalize={}", "Did you mean normalise?"),
        ("model.step_ms=5", "belongs to model=emulated"),
        ("+model.step_ms=5", "belongs to model=emulated"),
        ("+model._target_=a.b", "belongs to model=custom"),
        ("+backend.reader=native", "belongs to backend=dali"),
        ("pipeline.name=whisper", "Write pipeline=whisper."),
        ("model.name=emulated", "Write model=emulated."),
        ("what_if.workers=4", "audiobench report"),
        ("loader.workers=-1", "loader.workers=-1 is not valid"),
        ("loader.batch_size=true", "loader.batch_size=True is not valid"),
        ("measure.seconds=inf", "finite"),
        ("+loader.extra=1", "loader.extra is not a key"),
        ("backend=torch,dali", "several values"),
        ("train.json", "data.path=train.json"),
        ("seed={", "Cannot parse"),
        ("seed=${missing}", "missing"),
        ("pipeline.spectrogram.n_fft=256", "at least win_length"),
        ("pipeline.mel.max_hz=9000", "half the sample rate"),
        ("~pipeline.spectrogram", "mel cannot come after preemphasis"),
        ("~pipeline.resample", "must start with"),
    ],
)
@pytest.mark.slow
def test_a_mistake_is_named(word, message):
    with pytest.raises(InputError, match=re.escape(message)):
        pipeline_from(settings_from(compose([word])).pipeline)


@settings(max_examples=15)
@given(st.text(st.sampled_from("a/ {}.0,=é[]()*#:'\\"), max_size=12))
@pytest.mark.slow
def test_a_path_needs_no_quotes(tail):
    assert compose([f"data.path=x{tail}"])["data"]["path"] == f"x{tail}"


def test_a_later_override_wins():
    config = compose(["backend=dali", "loader.workers=1", "backend=torch", "loader.workers=3"])
    assert (config["backend"]["name"], config["loader"]["workers"]) == ("torch", 3)


def test_a_config_folder_adds_options_but_cannot_hide_one(tmp_path):
    (tmp_path / "pipeline").mkdir()
    mine = tmp_path / "pipeline/phone.yaml"
    mine.write_text("defaults: [logmel, _self_]\nname: phone\nresample: {rate_hz: 8000}\n")
    pipeline = pipeline_from(compose(["pipeline=phone"], tmp_path)["pipeline"])
    assert (pipeline.rate_hz, pipeline.output.bins) == (8000, 80)
    mine.rename(mine.with_stem("logmel"))
    with pytest.raises(InputError, match="Rename it"):
        compose([], tmp_path)


def test_it_leaves_the_callers_hydra_alone(tmp_path):
    (tmp_path / "theirs.yaml").write_text("answer: 42\n")
    with hydra.initialize_config_dir(str(tmp_path), version_base="1.3"):
        assert compose(["seed=3"])["seed"] == 3
        assert hydra.compose("theirs").answer == 42
