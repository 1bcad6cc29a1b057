import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch

import audiobench
from audiobench.cli.main import main
from tests.support.helpers import QUICK, is_alive, wait_for, write_audio


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("speech/manifest.json", "local"),
        ("speech/manifest.json", "tarred"),
        ("webdataset", "local"),
        ("webdataset", "tarred"),
    ],
)
@pytest.mark.slow
def test_real_recordings_to_a_report(backend, corpora, name, layout, capsys):
    assert main([*QUICK, f"backend={backend}", f"data={layout}", f"data.path={corpora / name}", "output_dir=out"]) == 0
    result, report = audiobench.load_result("out"), Path("out/report.md").read_text()
    assert (result.setup.backend, result.setup.corpus.layout) == (backend, layout)
    assert "Clips were repeated" in report
    assert ("converted sample" in report) == ((name == "webdataset") == (layout == "local"))
    assert ("DALI computed the features on the CPU" in report) == (backend == "dali")
    assert report.splitlines()[0].removeprefix("# ") in capsys.readouterr().out


@pytest.mark.slow
def test_a_real_model_and_no_run_overwrites_another(files, capsys):
    words = [f"data.path={files}", "device=cpu", "measure.seconds=0.2"]
    before = {file: file.read_bytes() for file in files.iterdir()}
    assert main(words) == 0
    (first,) = Path("outputs").iterdir()
    result = audiobench.load_result(first)
    assert (result.setup.model, result.config["measure"]["seconds"]) == ("conformer_tiny", 0.2)
    assert result.command == f"python -m audiobench {' '.join(words)}"
    assert main([*words, f"output_dir={first}"]) == 2
    assert "never overwritten" in capsys.readouterr().err
    assert main(["report", str(first)]) == main(["report", str(first)]) == 0
    assert [audiobench.load_result(folder) for folder in Path("outputs").iterdir()] == [result] * 3
    assert {file: file.read_bytes() for file in files.iterdir()} == before


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["data.path=gone"], "gone does not exist"),
        (["data.path=empty"], "holds no audio"),
        (["data.path=m.json"], "m.json, line 2: not valid JSON"),
        (["data.path=bad"], "broken.wav: it is in no audio format"),
        (["loader.workes=2"], "Did you mean loader.workers?"),
        (["output_dir=m.json/x"], "not a writable folder"),
        (["--wat"], "--wat"),
    ],
)
def test_bad_input_exits_2_with_the_cause(backend, tmp_path, words, message, capsys):
    (tmp_path / "empty").mkdir()
    write_audio(tmp_path / "bad/fine.wav", 0.2)
    (tmp_path / "bad/broken.wav").write_bytes(b"junk" * 20)
    (tmp_path / "m.json").write_text('{"audio_filepath": "bad/fine.wav"}\n{"audio_filepath": \n')
    assert main([*QUICK, f"backend={backend}", *words]) == 2
    assert message in capsys.readouterr().err
    assert not Path("outputs").exists()


def test_a_mistyped_command(capsys):
    assert main(["repor"]) == 2
    assert "Did you mean report?" in capsys.readouterr().err


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_cuda_with_no_gpu(capsys):
    assert main(["device=cuda"]) == 2
    assert "needs a GPU" in capsys.readouterr().err


@pytest.mark.slow
def test_without_dali_only_its_backend_is_refused(files):
    program = (
        "import sys; sys.modules['nvidia.dali'] = None; from audiobench.cli.main import main;"
        "print('statuses', main(sys.argv[1:]), main([*sys.argv[1:], 'backend=dali']))"
    )
    done = subprocess.run([sys.executable, "-c", program, *QUICK, f"data.path={files}"], capture_output=True, text=True)
    assert "statuses 0 2" in done.stdout
    assert "pip install nvidia-dali-cuda120" in done.stderr


def test_cfg_prints_the_config(capsys):
    assert main(["pipeline.mel.n_mels=128", "--cfg", "job"]) == 0
    assert "n_mels: 128" in capsys.readouterr().out


@pytest.mark.slow
def test_ctrl_c_leaves_no_worker(files):
    words = [*QUICK, f"data.path={files}", "loader.workers=2", "measure.seconds=100"]
    run = psutil.Popen(
        [sys.executable, "-m", "audiobench", *words], stderr=subprocess.PIPE, text=True, start_new_session=True
    )
    try:
        next(line for line in run.stderr if line.startswith("Measuring"))
        workers = run.children(recursive=True)
        os.killpg(run.pid, signal.SIGINT)  # as a terminal does
        errors = run.communicate(timeout=60)[1]
    finally:
        run.kill() if is_alive(run) else None
    assert (run.returncode, len(workers)) == (130, 2)
    assert "Traceback" not in errors
    wait_for(lambda: not any(map(is_alive, workers)), seconds=10)


@pytest.mark.parametrize("ranks", [1, 2])
def test_ctrl_c_keeps_what_was_measured(jobs, files, ranks):
    words = [*QUICK, f"data.path={files}", f"ranks={ranks}", "output_dir=out"]
    run = jobs.python("-m", "tests.cli.interrupted", *words, "measure.seconds=20")
    statuses, outputs = jobs.finish([run])
    assert (statuses, "Traceback" in outputs[0], "Report: out/report.md" in outputs[0]) == ([130], False, True), outputs
    result = audiobench.load_result("out")
    assert (result.timings.interrupted, result.summary.world_size) == (True, ranks)
    assert "The measurement was interrupted" in Path("out/report.md").read_text()
