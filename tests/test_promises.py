"""The two promises.

A program that follows the last release's user docs keeps working. A name here may go only where users gain, with the
upgrade step in CHANGELOG.md.

What any release stored opens, whole, in every later one. Add to `tests/stored`, and never regenerate it.
"""

import inspect
import json
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest

import audiobench
from audiobench.cli.main import main
from audiobench.config.compose import compose
from tests.support.helpers import noise

pytestmark = pytest.mark.plots

STORED = Path(__file__).with_name("stored")
KEYS = json.loads((STORED / "keys.json").read_text())
RESULTS = sorted(str(file.relative_to(STORED)) for file in STORED.glob("*/*.json") if not file.match("state-*"))
SIGNATURES = {
    "build_loader": "overrides * rank world_size config_dir",
    "check_placement": "model batch device * optimizer loader on_host",
    "compare": "loaders step * device to_device describe seconds",
    "load_result": "path *",
    "measure": "loader step * device to_device describe seconds workers prefetch progress",
    "suggest_batch_size": "loader step * device to_device seconds",
    "suggest_num_workers": "loader step * device to_device seconds",
    "watch": "loader *",
}


def leaves(value, path=()):
    if not (value and isinstance(value, dict | list | tuple)):
        return {path: list(value) if isinstance(value, tuple) else value}
    parts = value.items() if isinstance(value, dict) else enumerate(value)
    return {place: leaf for key, part in parts for place, leaf in leaves(part, (*path, key)).items()}


@pytest.mark.parametrize("name", RESULTS)
@pytest.mark.slow
def test_a_stored_result_opens_whole_and_renders(name):
    file = STORED / name
    opened = leaves(asdict(audiobench.load_result(file)))
    assert leaves(json.loads(file.read_text())).items() <= opened.items()
    what_if = ["what_if.step_ms=500"] if file.stem in ("run", "tune") else []
    assert main(["report", str(file), "output_dir=out", *what_if]) == 0
    assert Path("out/report.md").read_text().startswith("# ")


@pytest.mark.parametrize("entry", ["", "manifest.jsonl"])
def test_a_stored_pack_opens_whole(backend, entry):
    words = [f"backend={backend}", f"data.path={STORED / 'format-1/pack' / entry}", "pipeline=waveform", "device=cpu"]
    with audiobench.build_loader(*words, "loader.workers=1") as loader:
        (batch,) = loader
    assert dict(zip(batch.ids, batch.texts, strict=True)) == {"0": "one", "1": "två", "2": "three"}
    for number, samples, length in zip(map(int, batch.ids), batch.features, batch.lengths, strict=True):
        np.testing.assert_allclose(samples[:, :length], noise(0.02 * (number + 1), seed=number).T, atol=2**-14)


@pytest.mark.parametrize("pack", ["format-2/pack", "ba18cbc/features"])
@pytest.mark.slow
def test_a_stored_pack_of_features_opens_whole(pack):
    words = [f"data.path={STORED / pack}", "pipeline=fbank", "device=cpu", "loader.shuffle=false"]
    with (
        audiobench.build_loader(*words) as stored,
        audiobench.build_loader(*words, f"data.path={STORED / 'format-1/pack'}") as fresh,
    ):
        ours, theirs = (
            {
                text: one[:, :length]
                for text, one, length in zip(batch.texts, batch.features, batch.lengths, strict=True)
            }
            for batch in (*stored, *fresh)
        )
    assert ours.keys() == {"one", "två", "three"}
    for text, features in theirs.items():
        np.testing.assert_allclose(ours[text], features, atol=0.01)


@pytest.mark.parametrize(("name", "rest"), [("torch", ["2", "1"]), ("torch_fast", ["2", "1"]), ("dali", ["2", "0"])])
def test_a_stored_loader_state_goes_on_with_the_same_clips(name, rest):
    if name == "dali":
        pytest.importorskip("nvidia.dali")
    words = [f"data.path={STORED / 'format-1/pack'}", f"backend={name}", "pipeline=waveform", "device=cpu"]
    with audiobench.build_loader(*words, "loader.workers=1", "loader.batch_size=1") as loader:
        loader.load_state_dict(json.loads((STORED / f"ba18cbc/state-{name}.json").read_text()))
        assert [clip for batch in loader for clip in batch.ids] == rest


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_function_keeps_its_arguments(name):
    positional, keywords = map(str.split, SIGNATURES[name].split("*"))
    parameters = list(inspect.signature(getattr(audiobench, name)).parameters)
    assert parameters[: len(positional)] == positional
    assert set(keywords) <= set(parameters)


@pytest.mark.parametrize("option", KEYS)
@pytest.mark.slow
def test_an_option_keeps_its_keys(option):
    keys = {".".join(map(str, path)) for path in leaves(compose(option.split()))}
    assert set(KEYS[option].split()) <= keys
