"""`tune` on a script, and `compare` on commands. Their loaders sleep, many times as long as their steps."""

import shlex
import signal
import sys
from pathlib import Path

import pytest

import audiobench
from audiobench.cli.arguments import parse_arguments
from audiobench.config.compose import compose
from audiobench.config.settings import settings_from
from audiobench.errors import InputError
from audiobench.experiments import script_turns
from audiobench.experiments.script_commands import parse_command
from audiobench.script.exchange import Exchange
from audiobench.script.turns.messages import Train
from tests.support.helpers import wait_for
from tests.support.profiling import SCRIPTS, run_command

STORED = Path(__file__).parents[1] / "stored/format-1"
TRAIN = """\
import argparse, os, pathlib, time, torch
from torch.utils.data import DataLoader

parser = argparse.ArgumentParser()
parser.add_argument("--workers", type=int, default=1)
parser.add_argument("--plant", default="")
parser.add_argument("--steps", type=int, default=-1)
args = parser.parse_args()


def slow_part():
    time.sleep(0.01)


class Clips(torch.utils.data.Dataset):
    shift = 0

    def __len__(self):
        return 60

    def __getitem__(self, index):
        time.sleep(0.005)
        index += self.shift
        if args.plant == "slow":
            slow_part()
        clip = torch.full((64,), float(index))
        clip[5] += 1e-4 * (args.plant == "sample" and index == 59)
        return clip


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return map(Clips().__getitem__, range(60))


model = torch.nn.Linear(64, 1)
loader = DataLoader(Stream() if args.plant == "stream" else Clips(), 2, num_workers=args.workers)
step = 0
while True:
    for batch in loader:
        model(batch * (2 if args.plant == "loop" else 1)).sum().backward()
        pathlib.Path("last.pt").write_text("spoiled")
        pathlib.Path(f"new-{os.getpid()}.pt").touch()
        step += 1
        if step == args.steps:
            raise SystemExit
    Clips.shift += args.plant == "later"
"""


@pytest.fixture
def train():
    Path("train.py").write_text(TRAIN)
    Path("last.pt").write_text("precious")
    yield
    assert Path("last.pt").read_text() == "precious"
    assert {path.name for path in Path().iterdir()} <= {"train.py", "last.pt", "out"}


def race(jobs, command, *words, **options):
    return run_command(jobs, command, "measure.seconds=1", *words, **options)


@pytest.mark.plots
def test_tune_gives_lightnings_ranks_more_workers_on_the_line_that_makes_the_loader(jobs):
    pytest.importorskip("lightning")
    script = SCRIPTS / "with_lightning.py"
    result, output = race(jobs, "tune", script, "--devices", 2, ranks=2, PLANT_MS=80, STEP_MS=20)
    edit = result.edits[0]
    assert "DataLoader(" in script.read_text().splitlines()[edit.line - 1]
    assert (Path(edit.file), edit.keyword, edit.text) == (script, "num_workers", f"num_workers={edit.value}"), output
    assert edit.value > 1
    assert (result.starts, result.script.world_size, result.trials[result.chosen].sameness) == (1, 2, "same")
    assert "with the same batches" in output
    assert Path("out/report-settings.png").exists()


def test_tune_proposes_no_workers_that_repeat_a_stream_and_restarts_a_script_that_ends(jobs, train):
    result, output = race(jobs, "tune", "train.py", "--plant", "stream", "--steps", 70)
    assert not [edit for edit in result.edits if edit.keyword == "num_workers" and edit.value > 1], output
    assert "its workers repeat clips" in output
    assert result.starts > 1


def test_compare_catches_each_change_and_fails_the_slower_loader(jobs, train):
    commands = [f"PYTHONPATH=x python train.py --plant={plant}" for plant in ("", "slow", "sample", "loop", "later")]
    result, output = race(jobs, "compare", "diff.max_slowdown=0.2", *commands, status=1)
    assert [row.same_batches for row in result.rows] == [True, True, False, False, False], output
    assert (result.rows[1].is_whole_epoch, result.rows[1].has_next_epoch) == (True, True)
    assert result.rows[4].difference == "they differ from the second epoch on"
    assert result.rows[1].changes[0].name == "slow_part (train.py)"
    assert result.rows[2].difference.startswith("batch 30 differs")
    assert "the models are given other data" in result.rows[3].difference
    assert (result.outcome, result.starts, result.files.restored) == ("exceeded", 5, [str(Path("last.pt").resolve())])


@pytest.mark.parametrize(("others_ms", "is_named"), [(900, True), (100, False)])
def test_other_programs_are_named(monkeypatch, others_ms, is_named):
    loads = iter([(5000, 40), (6000, 40 + others_ms)])
    monkeypatch.setattr(script_turns, "_host_load", lambda: next(loads))
    venue = script_turns.Venue(settings_from(compose([])), [])
    script = script_turns.RunningScript(None, Exchange(Path()), None, venue)
    script.ask(Train(None, 0, 0, 4, 0.0))
    result = script_turns.with_failures(audiobench.load_result(STORED / "tune-script.json"), venue)
    assert (result.findings[0].code == "other_programs") == is_named


def test_ctrl_c_ends_every_script_and_puts_the_files_back(jobs, train):
    command = jobs.python("-m", "audiobench", "compare", "output_dir=out", "python train.py", "python train.py")
    wait_for(lambda: len(list(Path().glob("new-*.pt"))) == 2, seconds=60)
    command.send_signal(signal.SIGINT)
    assert jobs.finish([command])[0] == [130]


@pytest.mark.parametrize(
    ("words", "script"),
    [
        ("tune measure.seconds=60 train.py --lr 1e-4 a=b", ["train.py", "--lr", "1e-4", "a=b"]),
        ("tune -m my.train", ["-m", "my.train"]),
        ("tune model=emulated data.path=a.py", []),
        ("compare diff.max_slowdown=0.1 'A=1 python a.py x=2' b.py", ["A=1 python a.py x=2", "b.py"]),
        ("compare 'data.path=my python files' backend=torch,dali", []),
    ],
)
def test_which_words_are_the_scripts(words, script):
    assert list(parse_arguments(shlex.split(words)).script) == script


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("compare 'python a.py'", "two or more commands"),
        ("compare python a.py python b.py", "each in quotes"),
        ("compare loader.workers=2 'python a.py' 'python b.py'", "loader.workers is not a key"),
        ("tune loader.workers=2 a.py", "loader.workers is not a key"),
    ],
)
def test_mistyped_words(words, said):
    with pytest.raises(InputError, match=said):
        parse_arguments(shlex.split(words))


def test_a_command_may_have_a_folder_and_variables():
    Path("old tree").mkdir()
    Path("old tree/a.py").touch()
    command = parse_command(f"cd 'old tree' && env A=1 PYTHONPATH=src {sys.executable} -u a.py B=2")
    assert (command.folder.name, command.words) == ("old tree", ["-u", "a.py", "B=2"])
    assert command.variables == {"A": "1", "PYTHONPATH": "src"}
    assert Path(parse_command("torchrun a.py").words[0]).name == "torchrun"


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("bash run.sh", "could not be undone"),
        ("/elsewhere/bin/python a.py", "not this environment's Python"),
        ("python -uI a.py", "keep audiobench out"),
        ("python a.py > log", "No shell runs"),
        ("python a.py >log 2>&1", "No shell runs"),
        ("rm -r out; python a.py", "could not be undone"),
        ("python missing.py", "does not exist"),
        ("cd nowhere && python a.py", "does not exist"),
        ("python 'a.py", "cannot be read"),
    ],
)
def test_a_command_that_could_not_be_kept_safe_is_refused(text, said):
    Path("a.py").touch()
    with pytest.raises(InputError, match=said):
        parse_command(text)


ON_A_GPU = """\
import time, torch

class Clips(torch.utils.data.Dataset):
    def __len__(self):
        return 10**5

    def __getitem__(self, index):
        time.sleep(0.02)
        return torch.full((2**18,), float(index))

model = torch.nn.Linear(2**18, 1).cuda()
for batch in torch.utils.data.DataLoader(Clips(), 4, num_workers=1):
    torch.cuda._sleep(3 * 10**7)
    model(batch.cuda(non_blocking=True)).sum().backward()
"""


@pytest.mark.gpu
def test_scripts_take_turns_on_a_gpu(jobs):
    Path("train.py").write_text(ON_A_GPU)
    tuned, output = race(jobs, "tune", "train.py")
    assert (tuned.is_on_gpu, tuned.edits[0].keyword, tuned.edits[0].same_batches) == (True, "num_workers", True), output
    assert any(trial.setting.pin_memory for trial in tuned.trials)
    Path("out").rename("tuned")
    compared, output = race(jobs, "compare", "python train.py", "python train.py")
    assert (compared.rows[1].same_batches, compared.apart_because) == (True, ""), output
