"""`tune` on scripts, against a full sweep, and against its edits pasted into the script and run with no audiobench."""

import ast
import json
import multiprocessing
import os
import runpy
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

SCRIPTS = Path(__file__).with_name("scripts")
_TRAINER = "--output_dir checkpoints --use_cpu --save_strategy no"
# The command, and any config.yaml.
SLOW = {
    "loop, decoding": ("plain_loop.py augment", ""),
    "loop, latency": ("plain_loop.py fetch -j 1", ""),
    "loop, short epochs": ("plain_loop.py load_tables_first --clips 240 --jobs 2", ""),
    "loop, BLAS": ("plain_loop.py project --jobs=2 --step-ms 10", ""),
    "Lightning, both": ("lightning_module.py config.yaml", "work: fetch_and_decode\nstep_ms: 40\nnum_workers: 1\n"),
    "Lightning, uneven": ("lightning_module.py config.yaml", "work: fetch_unevenly\nstep_ms: 20\nnum_workers: 2\n"),
    "Trainer, decoding": ("hugging_face.py decode 25", ""),
    "Trainer, latency": (f"hugging_face.py fetch 30 {_TRAINER} --dataloader_num_workers 2", ""),
    "Lhotse, features": ("lhotse_recipe.py +latency_ms=0 +train_ds.workers=0", ""),
    "Lhotse, latency": ("lhotse_recipe.py +latency_ms=15 +train_ds.workers=1", ""),
}
HEALTHY = {
    "loop": ("plain_loop.py decode -j 1 --step-ms 80", ""),
    "Lightning": ("lightning_module.py config.yaml", "work: fetch\nstep_ms: 60\nnum_workers: 4\n"),
    "Trainer": (f"hugging_face.py augment 70 {_TRAINER} --dataloader_num_workers 2", ""),
}
SWEPT_WORKERS = (1, 2, 3, 4, 8, 16)
DEEP = {"prefetch_factor": 8, "persistent_workers": True, "worker_init_fn": "one thread"}
SWEEP_SECONDS = 1.5
FINAL_SECONDS = 3.0
FINAL_ROUNDS = 3
PRELOADED = ["lightning", "lhotse.dataset", "transformers.trainer", "hydra", "torch._dynamo"]


@dataclass(frozen=True)
class Plain:
    """A script in a folder, run with no audiobench. The sweep `forces` its loader's arguments."""

    folder: Path
    words: list[str]
    forces: dict[str, Any] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)

    def pace_ms(self, seconds: float) -> float:
        """Give the time from one backward pass to the next, once the first second has passed."""
        context = multiprocessing.get_context("forkserver")
        ours, theirs = context.Pipe()
        process = context.Process(target=self._run, args=(seconds, theirs))
        process.start()
        theirs.close()
        pace_ms = float(ours.recv())
        os.killpg(process.pid or 0, signal.SIGKILL)
        process.join()
        return pace_ms

    def _run(self, seconds: float, connection: Any) -> None:
        import torch
        from threadpoolctl import threadpool_limits

        os.setsid()
        os.chdir(self.folder)
        for stream in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        if self.variables:  # BLAS has read its variable already
            threadpool_limits(1, "blas")
        times_s: list[float] = []
        epochs_s: list[float] = []
        backward = torch.autograd.backward
        iterate = torch.utils.data.DataLoader.__iter__

        def timed_backward(*arguments: Any, **keywords: Any) -> None:
            times_s.append(time.perf_counter())
            # Short epochs are timed whole.
            starts_s = [next(at_s for at_s in times_s if at_s > start_s) for start_s in epochs_s[1:]]
            edges_s = starts_s or [at_s for at_s in times_s if at_s > times_s[0] + 1]
            if edges_s and edges_s[-1] - edges_s[0] > seconds:
                connection.send(1e3 * (edges_s[-1] - edges_s[0]) / (len(times_s) - 1 - times_s.index(edges_s[0])))
                time.sleep(60)
            backward(*arguments, **keywords)

        def forced_iterate(loader: Any) -> Any:
            if self.forces:
                one_thread = (lambda worker: threadpool_limits(1)) if "worker_init_fn" in self.forces else None
                vars(loader).update({"prefetch_factor": 2} | self.forces | {"worker_init_fn": one_thread})
            if times_s or not epochs_s:
                epochs_s.append(time.perf_counter())
            return iterate(loader)

        torch.autograd.backward = timed_backward
        torch.utils.data.DataLoader.__iter__ = forced_iterate  # type: ignore[method-assign]
        multiprocessing.set_start_method("fork", force=True)
        sys.argv = list(self.words)
        sys.path.insert(0, str(self.folder))
        runpy.run_path(self.words[0], run_name="__main__")


def pasted(edits: Sequence[dict[str, Any]], original: Plain) -> Plain:
    """Copy a script, and put each edit's text where the edit says."""
    folder = shutil.copytree(original.folder, original.folder.with_name("pasted"))
    words = list(original.words)
    variables = {}
    for edit in edits:
        file = folder / Path(edit["file"]).name
        lines = file.read_text().splitlines()
        if edit["where"] == "command":
            key = edit["text"].partition("=")[0] + "="
            words = [word for word in words if not word.startswith(key)] + edit["text"].split()
        elif edit["where"] == "environment":
            variables = dict([edit["text"].split("=")])
        elif edit["where"] == "config":
            lines[edit["line"] - 1] = edit["text"]
        else:
            lines = _with_keyword(lines, edit["line"], edit["text"])
        file.write_text("\n".join(lines) + "\n")
    return Plain(folder, words, variables=variables)


def _with_keyword(lines: list[str], line: int, text: str) -> list[str]:
    calls = (node for node in ast.walk(ast.parse("\n".join(lines))) if isinstance(node, ast.Call))
    call = next(call for call in calls if call.lineno == line)
    (new,) = ast.parse(f"f({text})").body[0].value.keywords  # type: ignore[attr-defined]
    call.keywords = [*(keyword for keyword in call.keywords if keyword.arg != new.arg), new]
    end = call.end_lineno or line
    blanks = [""] * (end - line)
    return [*lines[: line - 1], lines[line - 1][: call.col_offset] + ast.unparse(call), *blanks, *lines[end:]]


def run_case(name: str, command: str, config: str) -> dict[str, Any]:
    with TemporaryDirectory() as scratch:
        folder = shutil.copytree(SCRIPTS, Path(scratch, "own"))
        (folder / "config.yaml").write_text(config)
        own = Plain(folder, command.split())
        start_s = time.monotonic()
        words = [sys.executable, "-m", "audiobench", "tune", f"output_dir={scratch}/out", *own.words]
        subprocess.run(words, cwd=folder, check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        result = json.loads(Path(scratch, "out/result.json").read_text())
        figures = {
            "seconds": round(time.monotonic() - start_s),
            "starts": result["starts"],
            "edits": [edit["text"] for edit in result["edits"]],
            "gives": result["trials"][result["chosen"]]["sameness"],
            "stated": result["gain"],
        }
        if name in SLOW:
            figures |= _against_plain_runs(own, pasted(result["edits"], own))
    print(name, figures, flush=True)
    return figures


def _against_plain_runs(own: Plain, edited: Plain) -> dict[str, Any]:
    settings = [{"num_workers": workers} | more for workers, more in product(SWEPT_WORKERS, ({}, DEEP))]
    swept = (Plain(own.folder, own.words, setting) for setting in settings)
    best = min(swept, key=lambda plain: plain.pace_ms(SWEEP_SECONDS))
    rounds_ms = [[plain.pace_ms(FINAL_SECONDS) for plain in (edited, own, best)] for _ in range(FINAL_ROUNDS)]
    edited_ms, own_ms, best_ms = map(fmean, zip(*rounds_ms, strict=True))
    return {"pasted": round(own_ms / edited_ms, 3), "swept": round(own_ms / best_ms, 3), "sweep's best": best.forces}


def main(names: Sequence[str] = ()) -> dict[str, Any]:
    multiprocessing.set_forkserver_preload(PRELOADED)
    cases = {name: run_case(name, *case) for name, case in (SLOW | HEALTHY).items() if name in names or not names}
    slow = [figures for name, figures in cases.items() if name in SLOW]
    reached = sum(case["pasted"] - 1 >= 0.9 * (case["swept"] - 1) and case["seconds"] <= 180 for case in slow)
    intervals = [(case["stated"]["interval"], case["pasted"]) for case in slow if case["edits"]]
    held = sum(low <= gain <= high for (low, high), gain in intervals)
    left_alone = sum(not figures["edits"] for name, figures in cases.items() if name in HEALTHY)
    print(f"90% of the sweep's gain in time: {reached}. Intervals that hold: {held}. Left alone: {left_alone}.")
    return {"cases": cases, "met": reached == len(SLOW) and held >= 9 and left_alone == len(HEALTHY)}
