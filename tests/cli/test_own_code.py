"""The user's own model, stage, collate function and config."""

from pathlib import Path

import hydra
import numpy as np
import pytest

import audiobench
from audiobench.cli.main import main
from audiobench.config.compose import compose
from audiobench.config.settings import settings_from
from tests.support.helpers import QUICK, features_by_id

SCALE = ["+pipeline.mine._target_=tests.own_code.Scale", "+pipeline.mine.factor=2", "+pipeline.mine._after_=resample"]
FIRST_BINS = ["+pipeline.few._target_=tests.own_code.first_bins", "+pipeline.few._bins_=8"]
CROP = ["+pipeline.crop._target_=tests.own_code.Crop", "+pipeline.crop._after_=resample"]
COLLATE = "loader.collate._target_=tests.own_code.means"
NET = ["model=custom", "model._target_=tests.own_code.Net"]


def run(command, path, *words):
    return main([command, f"data.path={path}", "device=cpu", "measure.seconds=0.2", "output_dir=out", *words])


@pytest.mark.slow
def test_a_stage_runs_in_every_backend(any_backend, files):
    plain, scaled = (features_by_id(any_backend, files, "pipeline=waveform", *more) for more in ([], SCALE))
    for name, waveform in plain.items():
        np.testing.assert_array_equal(scaled[name], 2 * waveform[:, 1:])


@pytest.mark.parametrize(
    "words",
    [NET, [*NET, "+model.bins=8", *FIRST_BINS], [*NET, COLLATE, "backend=torch_fast"], FIRST_BINS,
     ["model=custom", "model._target_=tests.own_code.step"]],
)  # fmt: skip
@pytest.mark.slow
def test_a_run_with_the_users_parts(files, words):
    assert run("run", files, *words) == 0
    result = audiobench.load_result("out")
    assert ("few" in result.summary.stage_ms) == (FIRST_BINS[0] in words)
    assert ("The step is audiobench's" in Path("out/report.md").read_text()) == (NET[0] not in words)


def seconds_by_id(*words):
    with audiobench.build_loader(*words, "loader.workers=1") as loader:
        return {name: seconds for batch in loader for name, seconds in zip(batch.ids, batch.seconds, strict=True)}


def test_only_the_audio_that_a_stage_keeps_counts(any_backend, files):
    seconds = seconds_by_id(*f"backend={any_backend}".split(), f"data.path={files}", *CROP, "+pipeline.crop.most=1600")
    assert list(seconds.values()) == pytest.approx([0.1] * 11)


def test_stacking_frames_cuts_no_audio(files):
    stack = ["+pipeline.stack._target_=tests.own_code.stack_pairs", "+pipeline.stack._bins_=160"]
    assert seconds_by_id(f"data.path={files}", *stack) == seconds_by_id(f"data.path={files}")


@pytest.mark.parametrize(("most", "is_padded"), [("1600", False), ("inf", True)])
@pytest.mark.slow
def test_clips_cropped_alike_have_no_padding(files, most, is_padded):
    assert run("run", files, *QUICK, *CROP, f"+pipeline.crop.most={most}") == 0
    result = audiobench.load_result("out")
    assert (result.summary.padding_share > 1e-6) == is_padded
    assert str(result.config["pipeline"]["crop"]["most"]) == most


def test_a_stage_may_keep_its_input(files):
    words = ["+pipeline.mix._target_=tests.own_code.Previous", "pipeline=waveform", "loader.workers=0"]
    stock, fast = (features_by_id(backend, files, *words) for backend in ("torch", "torch_fast"))
    for name in stock:
        np.testing.assert_array_equal(fast[name], stock[name])


def test_a_model_in_a_config_file_is_used_unless_another_is_chosen(tmp_path):
    (tmp_path / "mine.yaml").write_text("model: {_target_: tests.own_code.Net}\n")
    for words, name in (([], "custom"), (["model=emulated"], "emulated")):
        assert settings_from(compose(["--config-name=mine", *words], tmp_path)).model.name == name


def test_a_collate_function_takes_the_place_of_padding(files):
    with audiobench.build_loader(f"data.path={files}", COLLATE) as loader:
        (batch,) = loader
    assert (batch.collated["means"].shape, batch.collated["ids"], batch.features.numel()) == ((11, 80), batch.ids, 0)


@pytest.mark.slow
def test_a_stage_with_no_dali_form_is_a_skipped_row(files):
    pytest.importorskip("nvidia.dali")
    jitter = "+pipeline.mine._target_=tests.own_code.jitter"  # random, so parity leaves it out
    assert run("compare", files, *QUICK, "compare.repeats=2", "backend=torch,dali", jitter) == 0
    torch, dali = audiobench.load_result("out").rows
    assert (torch.status, dali.status) == ("measured", "skipped")
    assert "pipeline.mine (tests.own_code.jitter) has no DALI form" in dali.reason


@pytest.mark.parametrize(("dali_factor", "stage"), [(2, None), (3, "mine")])
@pytest.mark.slow
def test_a_dali_form_must_match_the_torch_form(files, dali_factor, stage):
    pytest.importorskip("nvidia.dali")
    run("check", files, "backend=dali", "model=emulated", *SCALE, f"+pipeline.mine.dali_factor={dali_factor}")
    assert audiobench.load_result("out").parity.stage == stage


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["model=custom"], "model._target_ must name"),
        (["model=custom", "model._target_=nowhere.Net"], "model._target_=nowhere.Net cannot be built"),
        ([*NET, "+model.width=3"], "unexpected keyword argument 'width'"),
        (FIRST_BINS[:1], "shape [80, T], and returned [8,"),
        ([*SCALE[:2], "+pipeline.mine._after_=mell"], "Did you mean mel?"),
        ([COLLATE], "Use model=custom or emulated"),
        ([COLLATE, "backend=torch_device"], "cannot take loader.collate"),
        (["--config-name", "mine"], "needs a --config-dir"),
    ],
)
def test_bad_input_exits_2(files, words, message, capsys):
    assert run("run", files, *words) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "head", "choice"),
    [
        ("mine", "defaults: [{override model: emulated}, _self_]", "--config-name=mine"),
        ("mine", "defaults: [config, {override model: emulated}, _self_]", "--config-name=mine"),
        ("experiment/mine", "# @package _global_\ndefaults: [{override /model: emulated}]", "+experiment=mine"),
    ],
)
@pytest.mark.slow
def test_a_whole_config(files, tmp_path, name, head, choice):
    (tmp_path / "conf/experiment").mkdir(parents=True)
    (tmp_path / f"conf/{name}.yaml").write_text(f"{head}\nmodel: {{step_ms: 3}}\nloader: {{batch_size: 2}}\n")
    assert run("run", files, "--config-dir", "conf", choice, "model.host_share=0.5") == 0
    result = audiobench.load_result("out")
    assert (result.setup.batch_size, result.config["model"]["step_ms"], result.setup.emulated) == (2, 3, "busy")
    assert choice in result.command


@pytest.mark.slow
def test_build_loader_inside_another_hydra_app(files, tmp_path):
    (tmp_path / "app.yaml").write_text("size: 4\n")
    with hydra.initialize_config_dir(str(tmp_path), version_base="1.3"):
        with audiobench.build_loader(f"data.path={files}", f"loader.batch_size={hydra.compose('app').size}") as loader:
            first, second = ([batch.ids for batch in loader] for _ in range(2))
            loader.set_epoch(1)
            assert first != second == [batch.ids for batch in loader]
        assert hydra.compose("app").size == 4


@pytest.mark.parametrize("command", [["compare", "seed=1,2"], ["tune"]], ids=["compare", "tune"])
@pytest.mark.slow
def test_the_traceback_of_the_users_code_is_shown(files, command, capsys):
    broken = "+pipeline.mine._target_=tests.own_code.raise_from_own_code"
    assert run(command[0], files, *QUICK, *command[1:], broken) == 1
    shown = "".join(capsys.readouterr())
    assert ("own_code.py" in shown, "in raise_from_own_code" in shown) == (True, True)
