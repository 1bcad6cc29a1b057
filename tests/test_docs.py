"""Every command and snippet in the docs. `-m docs` runs them, with small budgets; otherwise they are only checked."""

import gzip
import json
import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from audiobench.cli.arguments import COMMANDS, parse_arguments
from audiobench.cli.main import main
from tests.support.helpers import write_audio, write_manifest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
# What `readers_files` has done, what needs Slurm, and what would install or test the project from inside its tests.
NOT_RUN = re.compile(r"cp |mkdir |srun |scripts/(test|benchmark)|python (scripts/install|-m benchmarks|-m pytest)")
# The commands, with less time, fewer ranks and loopback only.
SHIMS = """
set -e
audiobench() {
    case $1 in
        diff | report | pack) python -m audiobench "$@" ;;
        profile) shift; python -m audiobench profile measure.seconds=2 "${@/measure.seconds=60/measure.seconds=2}" ;;
        tune | compare) case "$*" in
            *.py*) python -m audiobench "$1" measure.seconds=1 "${@:2}" ;;
            *) python -m audiobench "$@" measure.seconds=0.4 compare.repeats=2 tune.batch=false loader.batch_size=2 ;;
        esac ;;
        *) python -m audiobench "$@" measure.seconds=0.4 compare.repeats=2 tune.batch=false loader.batch_size=2 ;;
    esac || [ $? = 3 ]
}
torchrun() {
    shift 4
    [ "$1" = profile ] && set -- profile measure.seconds=2 "${@:2}" || set -- "$@" measure.seconds=0.4 model=emulated
    python -m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port $PORT -m audiobench "$@"
}
"""


def blocks(language):
    for page in PAGES:
        text = page.read_text()
        for found in re.finditer(rf"^```{language}\n(.*?)^```", text, re.M | re.S):
            yield pytest.param(found[1], id=f"{page.stem}-{text.count(chr(10), 0, found.start()) + 1}")


def commands(block):
    lines = block.replace("\\\n", " ").splitlines()
    return [line.replace("scripts/run", "audiobench") for line in lines if not NOT_RUN.match(line)]


@pytest.fixture
def readers_files():
    """What the docs take the reader to have."""
    clips = [write_audio(Path(f"musan/{at}.wav").absolute(), 1 + at / 50, seed=at) for at in range(48)]
    rows = [{"audio_filepath": str(one), "duration": 1 + at / 50, "text": "a"} for at, one in enumerate(clips)]
    write_manifest(Path("train.json"), rows)
    with gzip.open("cuts.jsonl.gz", "wt") as file:
        for at, row in enumerate(rows):
            source, seconds = {"type": "file", "channels": [0], "source": row["audio_filepath"]}, row["duration"]
            recording = {"id": str(at), "sources": [source], "sampling_rate": 16_000, "duration": seconds}
            cut = {"id": str(at), "start": 0, "duration": seconds, "channel": 0, "recording": recording}
            print(json.dumps(cut | {"supervisions": [], "type": "MonoCut"}), file=file)
    Path("package").mkdir()
    Path("faster").mkdir()
    Path("faster/train.py").symlink_to(ROOT / "examples/train.py")
    for name, target in {"examples": "examples", "train.py": "examples/train.py"}.items():
        Path(name).symlink_to(ROOT / target)
    Path("package/train.py").symlink_to(ROOT / "examples/train.py")


@pytest.mark.parametrize("block", list(blocks("sh")))
@pytest.mark.slow
def test_each_commands_keys_exist(block, monkeypatch):
    monkeypatch.chdir(ROOT)
    for line in commands(block):
        words = shlex.split(line, comments=True)
        arguments = parse_arguments(words := words[words.index("audiobench") + 1 :])
        reads_results = arguments.command in ("diff", "report") or any("=" not in one for one in arguments.words)
        assert arguments.script or reads_results or main([*words, "--cfg", "job"]) == 0


def test_the_page_of_keys_is_what_the_settings_give():
    keys = runpy.run_path(str(ROOT / "scripts/keys.py"))
    assert keys["page"]() == keys["PAGE"].read_text(), "Run: python scripts/keys.py"


def test_each_link_leads_to_a_file_and_a_heading():
    for page in PAGES:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), (page.name, name)
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else []
            assert not anchor or anchor in (
                re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings
            ), (page.name, anchor)


@pytest.mark.docs
@pytest.mark.parametrize("block", [one for one in blocks("sh") if commands(*one.values)])
def test_each_command_runs(block, readers_files, jobs):
    if "data.path=shards/" in block:
        assert main(["pack", "data.path=train.json", "pack.to=shards"]) == 0
    variables = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "PORT": str(jobs.port)}
    done = subprocess.run(
        ["bash", "-c", SHIMS + "\n".join(commands(block))], env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.docs
@pytest.mark.parametrize("block", list(blocks("python")))
def test_each_snippet_runs(block, jobs):
    statuses, outputs = jobs.finish([jobs.python("-c", re.sub(r"seconds=\d+", "seconds=2", block))])
    assert statuses == [0], outputs[0]


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_its_own_help_whose_examples_parse(command, capsys):
    assert main([command, "--help"]) == 0
    title, *lines = capsys.readouterr().out.splitlines()
    assert title.startswith(f"audiobench {command}: ")
    examples = [shlex.split(line)[1:] for line in lines if line.startswith("  audiobench ")]
    assert {parse_arguments(words).command for words in examples} == {command}
