import json
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path

import pytest

import audiobench
from audiobench.cli.main import main
from tests.support.results import example_result
from tests.test_promises import STORED, leaves


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return example_result().save(tmp_path_factory.mktemp("saved"))


def test_a_saved_result_opens_whole(saved):
    assert audiobench.load_result(saved) == audiobench.load_result(saved.parent) == example_result()


@pytest.mark.parametrize("name", ["profile", "run-whole-epoch"])
@pytest.mark.slow
def test_a_stored_result_with_epochs_or_hotspots_opens_whole_and_renders(name):
    file = STORED / f"format-1/{name}.json"
    assert leaves(json.loads(file.read_text())).items() <= leaves(asdict(audiobench.load_result(file))).items()
    assert main(["report", str(file), "output_dir=out"]) == 0
    assert Path("out/report.md").read_text().startswith("# Data loading is the bottleneck")


def test_the_fields_that_other_programs_read(saved):
    data = json.loads(saved.read_text())
    assert (data["format_version"], data["kind"], data["summary"]["verdict"]) == (1, "run", "data_bound")
    assert data["summary"]["stall_interval"] == pytest.approx([1 - 60 / 97] * 2)
    assert set(data["findings"][0]) == {"code", "message", "overrides", "share", "where"}
    assert set(data["summary"]) >= {
        *("loader_ms", "step_ms", "end_to_end_ms", "stall_share", "preprocess_ms", "stage_ms"),
        *("audio_seconds_per_second", "padding_share", "world_size", "slowest_rank"),
    }


def test_a_result_prints_its_verdict_and_findings():
    result = example_result()
    assert str(result).startswith("Data loading is the bottleneck: training waits 38%")
    assert result.findings[0].message in str(result)


def test_another_result_is_never_overwritten(saved):
    before = saved.read_bytes()
    with pytest.raises(audiobench.InputError, match="never overwritten"):
        replace(example_result(), command="other").save(saved.parent)
    assert example_result().save(saved.parent) == saved
    assert saved.read_bytes() == before


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:200], "not valid JSON"),
        (lambda text: "[]", "not an audiobench result"),
        (lambda text: text.replace('"format_version": 1', '"format_version": 2'), "version 2"),
        (lambda text: text.replace('"loader_ms"', '"x"'), "summary.loader_ms is missing"),
        (lambda text: text.replace('"data_bound"', '"bound"'), "summary.verdict"),
    ],
)
def test_a_damaged_file_is_named(saved, tmp_path, damage, message):
    (tmp_path / "result.json").write_text(damage(saved.read_text()))
    with pytest.raises(audiobench.InputError, match=message):
        audiobench.load_result(tmp_path / "result.json")


@pytest.mark.slow
def test_report_and_help_import_no_torch(saved, tmp_path):
    program = (
        "import sys; from audiobench.cli.main import main;"
        f"sys.exit(main(['--help']) or main(['report', {str(saved)!r}, 'output_dir=again']) or 'torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True, capture_output=True)
    assert (tmp_path / "again/report.md").read_text() == saved.with_name("report.md").read_text()


def test_a_backend_that_was_stored_by_name_alone_gets_its_traits():
    rows = audiobench.load_result(Path(__file__).with_name("stored") / "format-1/compare.json").rows
    traits = {row.setup.backend: (row.setup.traits.native_threads, row.setup.notes) for row in rows if row.setup}
    assert traits["torch"] == (False, [])
    assert traits["dali"] == (True, ["DALI computed the features on the CPU."])
