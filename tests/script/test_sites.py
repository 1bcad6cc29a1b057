"""Each edit is given where the user would make it, in their script's own syntax."""

import argparse
import runpy
import sys
from functools import partialmethod
from pathlib import Path

import pytest
from torch.utils.data import DataLoader

from audiobench.script.sites import SiteFinder

HEAD = """\
import argparse, yaml
from torch.utils.data import DataLoader
parser = argparse.ArgumentParser()
parser.add_argument("-j", "--workers", type=int, default=1)
parser.add_argument("--keep", action="store_true")
args, _ = parser.parse_known_args()
config = yaml.safe_load(open("c.yaml"))
data = [1, 2]
"""
CONFIG = "valid:\n  num_workers: 1\ntrain:\n  num_workers: 1\n  pin_memory: false\n"
CONFIG += "features:\n  jobs: 1\nloader:\n  jobs: 1\n"


@pytest.fixture
def sites_of(monkeypatch):
    def find(code, *words):
        Path("train.py").write_text(HEAD + code)
        Path("c.yaml").write_text(CONFIG)
        monkeypatch.setattr(sys, "argv", ["train.py", *words])
        monkeypatch.setattr(sys, "orig_argv", ["python", *sys.argv])
        finder = SiteFinder()
        for owner, name, hook in (
            (DataLoader, "__init__", finder.build_loader),
            (argparse.ArgumentParser, "parse_known_args", finder.parse_flags),
        ):
            original = getattr(owner, name)
            monkeypatch.setattr(
                owner, name, partialmethod(lambda *given, f=hook, o=original, **more: f(o, *given, **more))
            )
        monkeypatch.setattr("audiobench.script.sites.is_own", lambda file: file.endswith("train.py"))
        loader = runpy.run_path(str(Path("train.py").resolve()))["loader"]
        return finder.sites(loader, is_trainers=False)

    return find


@pytest.mark.parametrize(
    ("code", "words", "expected"),
    [
        ("loader = DataLoader(data)", [], ("call", "train.py", 9, "num_workers=4")),
        ("loader = DataLoader(\n data,\n num_workers=1)", [], ("call", "train.py", 9, "num_workers=4")),
        ("loader = DataLoader(data, num_workers=args.workers)", [], ("command", "train.py", 9, "--workers 4")),
        ("loader = DataLoader(data, num_workers=args.workers)", ["-j", "2"], ("command", "train.py", 9, "-j 4")),
        ("loader = DataLoader(data, num_workers=args.workers * 2)", [], ("call", "train.py", 9, "num_workers=4")),
        ("workers = 2\nloader = DataLoader(data, num_workers=workers)", [], ("call", "train.py", 10, "num_workers=4")),
        (
            "loader = DataLoader(data, num_workers=args.workers, persistent_workers=args.workers > 1)",
            [],
            ("call", "train.py", 9, "num_workers=4"),
        ),
        ("loader = DataLoader(data, **config['train'])", ["c.yaml"], ("config", "c.yaml", 4, "num_workers: 4")),
        (
            "loader = DataLoader(data, num_workers=config['loader']['jobs'])",
            ["c.yaml"],
            ("config", "c.yaml", 9, "jobs: 4"),
        ),
        (
            "own = config['loader']\nloader = DataLoader(data, num_workers=own['jobs'])",
            ["c.yaml"],
            ("call", "train.py", 10, "num_workers=4"),
        ),
        ("loader = DataLoader(data, **config['train'])", [], ("library", "train.py", 9, "num_workers=4")),
        (
            "loader = DataLoader(data, num_workers=config['train'].get('num_workers', 0))",
            ["model.validation_ds.num_workers=1", "++model.train_ds.num_workers=1"],
            ("command", "train.py", 9, "++model.train_ds.num_workers=4"),
        ),
        (
            "own = DataLoader(data)\nrebuild = DataLoader\nloader = rebuild(own.dataset)",
            [],
            ("call", "train.py", 9, "num_workers=4"),
        ),
        (
            "class MyLoader(DataLoader):\n def __init__(self, *a): super().__init__(*a)\nloader = MyLoader(data)",
            [],
            ("call", "train.py", 11, "num_workers=4"),
        ),
    ],
)
def test_the_site_of_the_workers(sites_of, code, words, expected):
    site = sites_of(code, *words)["num_workers"]
    assert (site.where, Path(site.file).name, site.line, site.text(4)) == expected


def test_switches_are_written_as_their_sites_take_them(sites_of):
    sites = sites_of("loader = DataLoader(data, persistent_workers=args.keep, **config['train'])", "c.yaml")
    assert [sites[name].text(True) for name in ("persistent_workers", "pin_memory")] == ["--keep", "pin_memory: true"]


def test_the_edit_for_one_thread_keeps_the_scripts_own_function_and_works(sites_of):
    text = sites_of("loader = DataLoader(data, worker_init_fn=print)")["worker_init_fn"].text(True)
    code = f"""
import torch
class Threads(list):
    def __getitem__(self, index): return self.worker, torch.get_num_threads()
def print(worker): Threads.worker = 7; torch.set_num_threads(2)
loader = DataLoader(Threads(data), None, num_workers=1, {text})
"""
    Path("edited.py").write_text(HEAD + code)
    assert next(iter(runpy.run_path("edited.py")["loader"])) == [7, 1]
