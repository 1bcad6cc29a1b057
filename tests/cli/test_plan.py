import json
from pathlib import Path

import pytest

import audiobench
from audiobench.cli.main import main
from audiobench.config.compose import compose
from audiobench.config.settings import settings_from
from audiobench.experiments.runner import Runner
from audiobench.experiments.starting_point import starting_point
from audiobench.loader.opening import open_corpus
from audiobench.result.plans import Conditions
from audiobench.timing.storage_probe import probe_storage
from benchmarks.corpora import served
from tests.support.helpers import QUICK

STORED = Path(__file__).parents[1] / "stored/format-1"
BRIEF = ["device=cpu", "measure.seconds=0.2", "output_dir=out"]
ON_A_LINK = ["what_if.latency_ms=5", "what_if.workers=1"]


@pytest.fixture(scope="module")
def recorded(files, tmp_path_factory):
    folder = tmp_path_factory.mktemp("recorded") / "run"
    words = [*QUICK, "measure.seconds=4", f"data.path={files}", "pipeline=fbank", f"output_dir={folder}"]
    assert main([*words, "model.step_ms=0.001", "loader.workers=0", "require.max_stall=0.01"]) == 1
    return folder


@pytest.mark.slow
def test_a_plan_from_a_saved_run_measures_every_store_and_backend(recorded, files, monkeypatch):
    pytest.importorskip("nvidia.dali")
    monkeypatch.setattr("audiobench.experiments.options.MOST_TURNS", 1)
    before = sorted(files.iterdir())
    assert main(["plan", str(recorded), *BRIEF, "what_if.ranks=8", "what_if.cores=64", *ON_A_LINK]) == 0
    result, run = audiobench.load_result("out"), audiobench.load_result(recorded)
    assert {one.step_ms for one in result.options} == {run.summary.step_ms}
    words = {word for one in result.options for word in one.overrides}
    assert {f"data.store={one}" for one in ("auto", "wav", "flac", "opus", "features")} <= words
    assert {"backend=dali", "backend=torch_fast", "loader.workers=0"} <= words
    assert {one.setup.pipeline for one in result.evidence.costs if one.setup} == {"fbank"}
    assert result.evidence.survey.hours == pytest.approx(6.05 / 3600, rel=0.001)
    assert result.recommended in [one.overrides for one in result.options]
    timed = {result.evidence.costs[option.cost].store: option for option in result.evidence.timed}
    assert all(option.stretches and option.share.latency_ms == 5 for option in timed.values())
    assert (timed.keys() >= {"auto", "opus", "features"}, result.tracebacks) == (True, [])
    assert sorted(files.iterdir()) == before
    assert Path("out/report.html").exists()


@pytest.mark.slow
def test_on_a_gpu_that_takes_one_process_backends_go_one_at_a_time(recorded, monkeypatch):
    groups, run_in_turns = [], Runner.run_in_turns

    def counted(runner, tasks, goes_on):
        groups.append(len(tasks))
        return run_in_turns(runner, tasks, goes_on)

    monkeypatch.setattr("audiobench.experiments.runner.wants_gpu", lambda device: True)
    monkeypatch.setattr("audiobench.host.gpus.is_exclusive", lambda: True)
    monkeypatch.setattr(Runner, "run_in_turns", counted)
    monkeypatch.setattr("audiobench.experiments.options.MOST_RACES", 0)
    assert main(["plan", str(recorded), *BRIEF]) == 0
    assert groups == [1, 1, 1]
    assert {"torch", "torch_fast"} <= {
        cost.backend for cost in audiobench.load_result("out").evidence.costs if cost.laps
    }


@pytest.mark.slow
def test_a_run_has_laps_and_says_that_its_limit_failed(recorded):
    result = audiobench.load_result(recorded)
    assert result.findings[0].code == "stall_exceeded"
    assert all(lap.reference_ms > 0 for lap in result.timings.ranks[0].laps)
    assert main(["diff", str(recorded), str(recorded), "output_dir=out"]) == 0
    assert audiobench.load_result("out").basis == "reference"


@pytest.mark.slow
def test_a_saved_command_gives_the_loaders_words_and_never_code(recorded):
    def start(*words, more=""):
        data = json.loads((recorded / "result.json").read_text())
        Path("result.json").write_text(json.dumps(data | {"command": f"{data['command']} {more}"}))
        return starting_point(["result.json", *words], None, Conditions())

    same, moved = start(more="data.cache_dir=/elsewhere"), start("data.path=here")
    assert [word.partition("=")[0] for word in same.words] == ["loader.batch_size", "data.path", "pipeline"]
    assert (moved.recorded.gives_loader, moved.words[-1]) == (True, "data.path=here")
    assert not start("pipeline=logmel").recorded.gives_loader
    with_code = start(more="+pipeline.x._target_=os.system")
    assert (with_code.words, with_code.has_data) == ([], False)
    with pytest.raises(audiobench.InputError, match="another batch size"):
        start("loader.batch_size=64")


@pytest.mark.slow
def test_a_saved_run_whose_data_is_elsewhere_still_plans(recorded, files):
    Path("result.json").write_text((recorded / "result.json").read_text().replace(str(files), "gone"))
    assert main(["plan", "result.json", *BRIEF, "what_if.latency_ms=500"]) == 0
    assert audiobench.load_result("out").options[0].end_to_end_ms > 4 * 500
    assert "cannot be read here" in Path("out/report.md").read_text()


def test_the_commands_keep_the_users_config():
    start = starting_point(
        ["--config-name=mine", "+experiment=a", "model=emulated", "output_dir=x"], Path("c"), Conditions()
    )
    assert start.loader_words == ["--config-name=mine", "+experiment=a", "--config-dir=c"]


@pytest.mark.slow
def test_a_profile_alone_plans_workers_and_cores():
    assert main(["plan", str(STORED / "profile.json"), "what_if.cores=64", "what_if.step_ms=1", "output_dir=out"]) == 0
    assert [one.name for one in audiobench.load_result("out").options] == ["as it is", "more workers", "more cores"]
    assert "num_workers=" in Path("out/report.md").read_text()
    assert main(["report", "out", "what_if.latency_ms=5"]) == 2


@pytest.mark.slow
@pytest.mark.parametrize("is_packed", [False, True])
def test_the_probe_meets_a_servers_latency(files, is_packed):
    """The shard is shorter than one of the probe's requests."""
    if is_packed:
        assert main(["pack", f"data.path={files}", "pack.to=shards", "pack.shards=1"]) == 0
    with served(Path("shards").resolve() if is_packed else files, 40) as url:
        storage = probe_storage(open_corpus(settings_from(compose([f"data.path={url}"]))), 0.2)
    assert storage.latency_ms + storage.request_cpu_ms >= 30
    assert storage.megabytes_per_second > 0


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["what_if.gpus=8"], "what_if.gpus is not a key"),
        (["what_if.ranks=1e9"], "what_if.ranks"),
        (["data.store=opus"], "tries every store"),
        (["train.json"], "For data, write data.path"),
        ([str(STORED / "compare.json")], "is one of compare"),
        ([str(STORED / "profile.json"), "what_if.latency_ms=5"], "Give its data too"),
        (["backend=torch_device"], "there is none here"),
    ],
)
def test_bad_input_exits_2(words, message, capsys):
    assert main(["plan", *words]) == 2
    assert message in capsys.readouterr().err
    assert not Path("outputs").exists()
