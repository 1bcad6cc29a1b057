"""However a script ends, its checkpoints are safe and the report says what happened."""

import re
import signal
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch

from audiobench.cli.arguments import parse_arguments, repeating_command
from audiobench.cli.main import main
from audiobench.distributed.launcher import find_place
from audiobench.script.exchange import END_SIGNAL
from tests.support.helpers import wait_for
from tests.support.profiling import SCRIPTS, codes, is_starved, profile


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def write_script(text):
    Path("train.py").write_text(text)
    return "train.py"


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_script_that_deletes_and_saves_gets_a_verdict_and_its_checkpoints_back(jobs, ranks):
    Path("checkpoints").mkdir()
    torch.save({"head.weight": torch.ones(1, 64), "head.bias": torch.ones(1)}, "checkpoints/0.pt")
    before = contents("checkpoints")
    result, output = profile(jobs, "plain.py --save-every 3", ranks=ranks, PLANT_MS=80)
    assert contents("checkpoints") == before
    assert (result.script.ending, is_starved(result)) == ("answered", True), output
    assert result.files.restored == [str(Path("checkpoints/0.pt").resolve())]
    assert [Path("out/files/checkpoints", Path(path).name).exists() for path in result.files.moved] == [True]
    assert "Traceback" not in output


@pytest.mark.parametrize(
    ("script", "library"),
    [("with_lightning.py --save-every 4", "lightning"), ("with_trainer.py --streaming --save-every 4", "transformers")],
)
def test_a_framework_that_resumes_and_saves_gets_its_checkpoints_back(jobs, script, library):
    pytest.importorskip(library)
    name, *arguments = script.split()
    statuses, outputs = jobs.finish([jobs.python(str(SCRIPTS / name), *arguments, "--steps", "4")])
    assert statuses == [0], outputs[0]
    assert (before := contents("checkpoints"))
    result, output = profile(jobs, script)
    assert contents("checkpoints") == before
    assert (result.script.ending, bool(result.files.moved)) == ("answered", True), output


def test_watching_leaves_training_as_it_was_and_gives_a_verdict(jobs):
    script = "plain.py --steps 60 --validate-every 25"
    _, (plain,) = jobs.finish([jobs.python(str(SCRIPTS / "plain.py"), *script.split()[1:])])
    Path("final.pt").unlink()
    result, output = profile(jobs, script, "profile.replay=false")
    assert re.findall("(?:weights|validation) .*", plain)[3].startswith("weights")
    assert re.findall("^(?:weights|validation) .*", output, re.M) == re.findall(
        "^(?:weights|validation) .*", plain, re.M
    )
    assert (Path("final.pt").exists(), result.summary.stall_share > 0.3) == (True, True)
    assert (result.watched.steps, result.hotspots[0].function) == (56, "sleep")  # less both ends, and validation


def test_an_exit_handler_is_not_broken_off_by_the_signal_to_end(jobs):
    script = write_script(
        "import atexit, signal, torch\n"
        "for batch in torch.utils.data.DataLoader(range(3)):\n"
        "    pass\n"
        f"atexit.register(lambda: print(signal.raise_signal({END_SIGNAL}) or 'tidied up'))\n"
    )
    _, (output,) = jobs.finish([jobs.python("-m", "audiobench", "profile", "output_dir=out", script)])
    assert ("tidied up" in output, "Traceback" in output) == (True, False), output


def test_a_failure_is_reported_with_its_traceback(jobs):
    result, output = profile(jobs, "plain.py --fail-at 6", status=1)
    assert (codes(result)[0], output.count("ArithmeticError: the loss")) == ("script_failed", 1)
    assert "the loss is *not* finite" in Path("out/report.md").read_text()
    assert main(["report", "out", "output_dir=again"]) == 0


def test_a_script_runs_as_under_python_and_may_have_no_loader(jobs):
    Path("package").mkdir()
    Path("package/train.py").write_text("import sys; print(__name__, sys.argv, sys.path, 'torch' in sys.modules)")
    _, (plain,) = jobs.finish([jobs.python("-m", "package.train", "-h", "seed=1")])
    result, output = profile(jobs, "-m package.train -h seed=1", status=1)
    assert plain in output
    assert codes(result) == ["no_training_loader"]


LOOP = """
import itertools, queue, threading, time, torch

class Slow(torch.utils.data.IterableDataset):
    def __iter__(self):
        while True:
            time.sleep(0.02)
            yield torch.ones(1)

quick, slow = torch.utils.data.DataLoader(torch.ones(10**5, 1)), torch.utils.data.DataLoader(Slow())
"""
STEP = "    time.sleep(0.01); torch.ones(1, requires_grad=True).sum().backward()\n"


def test_a_pass_for_statistics_is_not_training_and_a_second_loader_is_input_too(jobs):
    text = f"{LOOP}list(itertools.islice(torch.utils.data.DataLoader(range(9)), 9))\nfor _ in zip(quick, slow):\n{STEP}"
    result, _ = profile(jobs, write_script(text), "profile.loader=2")
    assert ([one.batches > 9 for one in result.script.loaders], result.script.picked) == ([False, True, True], 2)
    assert (is_starved(result), codes(result)[0]) == (True, "other_loaders")
    assert result.hotspots[0].function == "Slow.__iter__"


OWN_WAYS = """
import threading, time, torch

class Doubling(torch.utils.data.DataLoader):
    def __iter__(self):
        return (2 * batch for batch in super().__iter__())

class Recomputing(torch.autograd.Function):  # as gradient checkpointing does on a GPU
    forward = staticmethod(lambda context, value: value.clone())

    @staticmethod
    def backward(context, gradient):
        (thread := threading.Thread(target=lambda: torch.ones(1, requires_grad=True).sum().backward())).start()
        return thread.join() or gradient

loader = Doubling(torch.ones(10**6, 1), num_workers=1, worker_init_fn=lambda _: time.sleep(0.2))
while True:
    batch = next(iter(loader))
    assert batch == 2
    time.sleep(0.01)
    Recomputing.apply(batch.requires_grad_()).sum().backward()
"""


def test_a_subclass_that_is_started_anew_for_each_step_with_a_nested_backward_pass(jobs):
    result, output = profile(jobs, write_script(OWN_WAYS))
    assert (is_starved(result), "epoch_restart" in codes(result)) == (True, True), output
    assert "Starting an epoch of 1 batch" in output


def test_a_loader_behind_a_thread_gets_the_training_threads_wait(jobs):
    feeding = "ready = queue.Queue(2)\nthreading.Thread(target=lambda: list(map(ready.put, slow))).start()\n"
    result, output = profile(jobs, write_script(f"{LOOP}{feeding}while ready.get():\n{STEP}"))
    assert (is_starved(result), result.script.is_prefetched) == (True, True), output


TIDY = f"""{LOOP}
import os, pathlib
pathlib.Path("run/log.txt").write_text("new")
pathlib.Path("run/LOCK").touch()
try:
  for step, _ in enumerate(torch.utils.data.DataLoader(Slow(), num_workers=1)):
{STEP}    if step == 5:
      {{}}
      pathlib.Path("run/stepped").touch()
finally:
  os.remove("run/LOCK")
  torch.save([], "run/last.pt")
"""


@pytest.fixture
def earlier_run(monkeypatch):
    Path("run").mkdir()
    for name in ("log.txt", "last.pt"):
        Path("run", name).write_text("earlier")
    with TemporaryDirectory() as folder:  # with a path that is short enough for a worker's socket
        monkeypatch.setenv("TMPDIR", folder)
        Path("temporary").symlink_to(folder)
        yield contents("run")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP, signal.SIGKILL])
def test_after_a_signal_the_files_are_back_and_nothing_lives_on(jobs, earlier_run, number):
    script = write_script(TIDY.format("pass"))
    command = jobs.python("-m", "audiobench", "profile", "measure.seconds=600", "output_dir=out", script)
    wait_for(lambda: Path("run/stepped").exists())
    command.send_signal(number)
    assert jobs.finish([command])[0] == [-number if number == signal.SIGKILL else 128 + number]
    assert (contents("run"), list(Path("temporary").glob("[ap]*"))) == (earlier_run, [])
    assert (Path("out/files/run/log.txt").read_text(), Path("out/files/run/last.pt").exists()) == ("new", True)


def test_a_child_python_with_a_path_of_its_own_keeps_originals_too(jobs, earlier_run):
    child = "import subprocess, sys; subprocess.run([sys.executable, 'child.py'], env={'PYTHONPATH': '.'}, check=True)"
    Path("child.py").write_text("open('run/other.txt', 'w').write('new')")
    Path("run/other.txt").write_text("earlier")
    result, _ = profile(jobs, write_script(TIDY.format(child)), "measure.seconds=1")
    assert (Path("run/other.txt").read_text(), result.script.ending) == ("earlier", "answered")
    assert Path("out/files/run/other.txt").read_text() == "new"


UPLOAD = (
    "import http.client, socket; torch.save([], 'run/a.pt'); server = socket.create_server(('127.0.0.1', 0)); "
    "http.client.HTTPConnection(*server.getsockname()).request('PUT', '/a.pt', b'weights')"
)


@pytest.mark.parametrize(("deed", "said"), [("os.system('sh rotate.sh')", "sh rotate.sh"), (UPLOAD, "send a file")])
def test_a_script_is_ended_before_what_cannot_be_undone(jobs, earlier_run, deed, said):
    Path("rotate.sh").write_text("rm run/last.pt")
    result, output = profile(jobs, write_script(TIDY.format(deed)), "measure.seconds=600")
    assert (result.script.ending, codes(result)[0], said in output) == ("saving", "script_saves", True), output
    assert (contents("run"), Path("out/files/run/stepped").exists()) == (earlier_run, False)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train.py --lr 1", "audiobench profile train.py"),
        ("profle train.py", "Did you mean profile?"),
        ("profile", "takes your script"),
        ("profile python train.py", "Leave the interpreter out"),
        ("profile loader.workers=2 train.py", "not a key of profile"),
        ("profile profile.replay=maybe train.py", "profile.replay"),
        ("profile train.py --lr 1 require.max_stall=0.1", "require.max_stall=0.1 is a key of audiobench, so it goes"),
        ("profile require.max_stall=10% train.py", "It is a share, so 0.1 means 10%"),
        ("profile --lr 1 train.py", "--lr is not an option"),
    ],
)
def test_bad_words(words, message, capsys):
    write_script("raise SystemExit")
    assert main(words.split()) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("words", ["train.py output_dir=x", "-- train.py measure.seconds=4"])
def test_a_script_may_have_keys_that_are_named_like_ours(words):
    arguments = parse_arguments(["profile", *words.split()])
    assert list(arguments.script) == words.removeprefix("-- ").split()
    assert repeating_command(arguments, find_place()).endswith(f"profile {words}")


BETWEEN_EPOCHS = """
import time, torch

def {name}():
    time.sleep(0.5)

while True:
    for _ in torch.utils.data.DataLoader(range(40)):
        time.sleep(0.01); torch.ones(1, requires_grad=True).sum().backward()
    {name}()
"""


@pytest.mark.parametrize(("name", "is_data_work"), [("make_batches", True), ("validate", False)])
def test_work_between_epochs_counts_unless_it_is_validation(jobs, name, is_data_work):
    result, output = profile(jobs, write_script(BETWEEN_EPOCHS.format(name=name)))
    assert (result.summary.epoch_stall_share > 0.25, f"in {name} (train.py:5)" in output) == (is_data_work,) * 2, output
