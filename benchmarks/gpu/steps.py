"""One step of the proof: `-m benchmarks.gpu.steps NAME DEVICE FOLDER DEADLINE`. Each case is saved as it ends."""

import json
import os
import re
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

import audiobench
from audiobench.checks.parity import check_parity
from audiobench.config.compose import compose, group_options
from audiobench.config.settings import settings_from
from audiobench.corpus.packing.builtin import builtin_folder
from audiobench.distributed.devices import rank_device
from audiobench.findings.labels import labels
from audiobench.host.drivers import find_cards
from audiobench.host.environment import environment
from audiobench.report.compare import table_rows
from audiobench.report.results import CompareResult, ProfileResult, Result
from audiobench.report.shared import describe_parity
from benchmarks.corpora import encoded
from benchmarks.gpu.plain_loop import against_a_plain_loop
from benchmarks.gpu.processes import GRACE_SECONDS, run_until, torchrun
from benchmarks.gpu.race import FIGURES

Found = dict[str, Any]  # `passed`, which is None for a case that was not run; `found` in a line, and any figures
Cases = dict[str, Callable[[], Found]]

AUDIOBENCH = [sys.executable, "-m", "audiobench"]
BACKENDS = "backend=torch,torch_fast,torch_device,dali,dali_cpu"
DEVICE_SHARE = 0.02
EMULATED = "model=emulated model.step_ms=20"
OURS, DALI = "backend=torch_fast backend.features=device", "backend=dali"
CONTESTANTS = (DALI, "backend=torch_device", OURS)
RACE_AIM = 1.5  # of ours over DALI
TRAIN = [str(Path(__file__).with_name("train.py"))]
SLOW_CLIP_MS, PLAIN_STEPS, STALL_ERROR = "25", "80", 0.05


@dataclass(frozen=True)
class Steps:
    device: str
    folder: Path
    deadline: float  # on the wall clock

    def host(self) -> Cases:
        def torch_and_driver() -> Found:
            facts, device = environment(), rank_device(self.device)
            product = torch.ones(8, 8, device=device) @ torch.ones(8, 8, device=device)
            cards = [f"{card.name}, driver {card.driver}" for card in find_cards()] or ["no card"]
            found = " ".join([f"{'; '.join(cards)}; torch {torch.__version__}.", *facts["warnings"]])
            return {"passed": bool((product == 8).all()) and not facts["warnings"], "found": found}

        def dali_libraries() -> Found:
            from audiobench.backends.dali.requirements import has_cufft

            return {"passed": has_cufft(), "found": f"cuFFT loads: {has_cufft()}"}

        return {"torch and the driver": torch_and_driver, "DALI's libraries": dali_libraries}

    def parity(self) -> Cases:
        return {name: partial(self._dali, "readers.file", f"pipeline={name}") for name in group_options()["pipeline"]}

    def readers(self) -> Cases:
        files = sorted(builtin_folder("local", None).rglob("*.flac"))[:64]
        rows = (json.dumps({"audio_filepath": str(file), "offset": 0.25, "duration": 1.0}) for file in files)
        (manifest := self.folder / "manifest.json").write_text("\n".join(rows))
        setups = [
            ("readers.file", "data=local"),
            ("readers.webdataset", "data=tarred"),
            ("readers.nemo_asr", f"data.path={manifest}"),
            ("external_source", "loader.batch_seconds=200"),
        ]
        return {reader: partial(self._dali, reader, word) for reader, word in setups}

    def device_features(self) -> Cases:
        return {"`backend.features=device`": self._device_features}

    def first_command(self) -> Cases:
        return {"`backend=dali data=tarred`": partial(self._run, [*AUDIOBENCH, "backend=dali", "data=tarred"], 1)}

    def race(self) -> Cases:
        return {encoding: partial(self._race, encoding) for encoding in ("16 kHz WAV", "16 kHz FLAC", "48 kHz FLAC")}

    def profile(self) -> Cases:
        libraries = {"a plain loop": "torch", "Lightning": "lightning", "Trainer": "transformers"}
        return {name: partial(self._profile, library) for name, library in libraries.items()}

    def stall(self) -> Cases:
        def case(words: str) -> Found:
            return against_a_plain_loop(settings_from(compose([f"device={self.device}", *words.split()])))

        setups = (f"backend=dali {self._conformer}", f"loader.workers=1 {self._conformer}", f"backend=dali {EMULATED}")
        return {f"`{words}`": partial(case, words) for words in setups}

    def ranks(self) -> Cases:
        command = torchrun("-m", "audiobench", "backend=dali", "data=tarred", "measure.seconds=5")
        two: Cases = {
            "torchrun, a device each": partial(self._run, command, 2),
            "a wrong-device pipeline": self._planted,
        }
        one: Cases = {"two ranks that share one device, over gloo": self._shared}
        return two | one if self.device == "cpu" else two if torch.cuda.device_count() > 1 else one

    def compare_conformer(self) -> Cases:
        return {f"`{self._conformer}`": partial(self._compare, self._conformer)}

    def compare_20_ms(self) -> Cases:
        return {f"`{EMULATED}`": partial(self._compare, EMULATED)}

    @property
    def _conformer(self) -> str:
        return "model=conformer_large" if self.device == "cuda" else "model=conformer_tiny"

    def _dali(self, reader: str, word: str) -> Found:
        """Parity leaves out the random stages, so a whole epoch is read as well."""
        with audiobench.build_loader("backend=dali", f"device={self.device}", word) as loader:
            job, backend = loader.job, loader.backend
            parity, ids, is_sound = check_parity(loader), [], True
            for batch in loader:
                ids += batch.ids
                is_sound &= batch.features.device.type == self.device and bool(batch.features.isfinite().all())
        is_whole = sorted(ids) == sorted(clip.id for clip in job.catalog.clips)
        epoch = "every clip once" if is_whole and is_sound else "WRONG clips, devices or values"
        return {
            "passed": parity.passed
            and is_whole
            and is_sound
            and (backend.reader, backend.features_on) == (reader, self.device),
            "found": f"{backend.reader}, features on {backend.features_on}: {describe_parity(parity)}; {epoch}",
            "parity": asdict(parity),
        }

    def _device_features(self) -> Found:
        """Its share of the model's step. The comparisons set it against DALI."""
        words = ["backend=torch_fast", "backend.features=device", f"device={self.device}"]
        with audiobench.build_loader(*words) as loader:
            parity = check_parity(loader)
        self._launch([*AUDIOBENCH, *words, self._conformer, "measure.seconds=5", f"output_dir={self.folder / 'run'}"])
        result = audiobench.load_result(self.folder / "run")
        assert isinstance(result, Result)
        share = result.summary.stall_ms["device"] / result.summary.step_ms
        found = f"{describe_parity(parity)}; {share:.1%} of the step, and the aim is {DEVICE_SHARE:.0%} on a GPU"
        return {"passed": parity.passed and (share < DEVICE_SHARE or self.device == "cpu"), "found": found}

    def _race(self, encoding: str) -> Found:
        """Each turn has a fresh process, and the GPU to itself. They go there and back, so that a drift cancels."""
        words = [f"data.path={encoded(encoding)}", f"device={self.device}", "loader.batch_size=32"]
        turns: dict[str, list[dict[str, float]]] = {name: [] for name in CONTESTANTS}
        for name in (*CONTESTANTS, *reversed(CONTESTANTS)):
            log = self._launch([sys.executable, "-m", "benchmarks.gpu.race", *name.split(), *words])
            turns[name].append(json.loads(_printed(FIGURES, log)))
        means = {name: {key: fmean(turn[key] for turn in own) for key in own[0]} for name, own in turns.items()}
        rows = [
            f"`{name}`: {mean['audio_seconds_per_second']:,.0f} audio-s/s, on {mean['host_cores']:.1f} cores, "
            f"with {mean['gpu_ms_per_audio_hour']:,.0f} ms of GPU time an audio hour"
            for name, mean in means.items()
        ]
        lead = means[OURS]["audio_seconds_per_second"] / means[DALI]["audio_seconds_per_second"]
        rows.append(f"`torch_fast` is {lead:.2f} times as fast as DALI, and the aim is {RACE_AIM} on a GPU")
        return {"passed": lead >= RACE_AIM or self.device == "cpu", "found": "<br>".join(rows), "turns": turns}

    def _profile(self, library: str) -> Found:
        """The true stall follows from two plain runs: one as it is profiled, and one whose clips cost nothing."""
        if not find_spec(library):
            return {"passed": None, "found": f"{library} is not installed."}
        script = [*TRAIN, library, self.device]
        slow_ms, fed_ms = (
            float(_printed("step_ms=", self._launch([sys.executable, *script, clip_ms, PLAIN_STEPS])))
            for clip_ms in (SLOW_CLIP_MS, "0")
        )
        truth, output = 1 - fed_ms / slow_ms, self.folder / library
        self._launch([*AUDIOBENCH, "profile", "measure.seconds=10", f"output_dir={output}", *script, SLOW_CLIP_MS])
        result = audiobench.load_result(output)
        assert isinstance(result, ProfileResult) and result.summary and result.timings
        stall, blamed, device = result.summary.headline[0], result.hotspots[0].function, result.timings.ranks[0].device
        return {
            "passed": abs(stall - truth) < STALL_ERROR and "__getitem__" in blamed and device.startswith(self.device),
            "found": f"{result.summary.verdict} on {device}: stall {stall:.3f}, plain runs' {truth:.3f}; `{blamed}`",
            "summary": asdict(result.summary),
        }

    def _launch(self, command: list[str]) -> str:
        """The command's output. One that runs out of time is stopped early enough to read what it saved."""
        status, log = run_until(command, self.deadline - time.time() - GRACE_SECONDS - 2)
        if status:
            raise RuntimeError(f"{log}\nIt ended with status {status}: {log.strip().rpartition(chr(10))[2]}")
        return log

    def _run(self, command: list[str], ranks: int) -> Found:
        log = self._launch([*command, f"output_dir={self.folder / 'run'}"])
        result = audiobench.load_result(self.folder / "run")
        assert isinstance(result, Result) and result.setup
        return {
            "passed": (result.setup.features_on, result.summary.world_size) == (self.device, ranks),
            "found": _headline(result),
            "summary": asdict(result.summary),
            "log": log,
        }

    def _faults(self, program: str) -> list[str]:
        self._launch(torchrun("-m", "benchmarks.gpu.two_ranks", program, self.device, str(self.folder / program)))
        return [file.read_text() for file in sorted((self.folder / program).glob("*/fault.txt"))]

    def _planted(self) -> Found:
        faults = self._faults("wrong_device")
        is_named = len(faults) == 1 and "rank 1: DALI pipeline is on cuda:0, expected cuda:1" in faults[0]
        return {"passed": is_named, "found": " ".join(faults) or "The planted fault was not found."}

    def _shared(self) -> Found:
        faults, result = self._faults("shared_card"), audiobench.load_result(self.folder / "shared_card")
        assert isinstance(result, Result)
        is_said = self.device == "cpu" or ("share 1 GPU" in _headline(result) and "together with rank" in str(faults))
        passed = is_said and result.summary.world_size == 2
        return {"passed": passed, "found": _headline(result), "summary": asdict(result.summary), "placement": faults}

    def _compare(self, model: str) -> Found:
        """Three rounds, or as many as there is time for."""
        words = [
            BACKENDS,
            "backend.features=host,device",
            "data=local,tarred",
            *model.split(),
            "measure.seconds=6",
            "compare.repeats=3",
        ]
        log = self._launch([*AUDIOBENCH, "compare", *words, f"device={self.device}", f"output_dir={self.folder / 'c'}"])
        result = audiobench.load_result(self.folder / "c")
        assert isinstance(result, CompareResult)
        rows = [f"{name}: loader {loading}; together {training}" for name, loading, training, _ in table_rows(result)]
        return {
            "passed": all(row.status == "measured" for row in result.rows),
            "found": "<br>".join([f"{min(len(row.repeats) for row in result.rows)} of 3 rounds", *rows]),
            "rows": [asdict(row) | {"repeats": len(row.repeats)} for row in result.rows],
            "log": log,
        }


def _printed(lead: str, log: str) -> str:
    """Find the rest of the line that begins with `lead`."""
    if not (line := re.search(f"^{lead}(.*)", log, re.MULTILINE)):
        raise RuntimeError(f"{log}\nIt ran out of time before it printed its figures.")
    return line[1]


def _headline(result: Result) -> str:
    summary = result.summary
    times = f"loader {summary.loader_ms:.1f} ms, step {summary.step_ms:.1f}, together {summary.end_to_end_ms:.1f}"
    where = labels(result.timings, result.setup, result.environment)[0]
    return f"{summary.verdict}: {times}, stall {summary.stall_share:.3f}. {where}"


def run_cases(cases: Cases, folder: Path) -> None:
    for name, case in cases.items():
        try:
            found = case()
        except Exception as error:
            lines = f"{type(error).__name__}: {error}".strip().splitlines()
            found = {"passed": False, "found": " ".join(lines[-3:]), "log": traceback.format_exc()}
        with (folder / "cases.jsonl").open("a") as file:
            print(json.dumps({"case": name, **found}), file=file)


if __name__ == "__main__":
    step, device, folder, deadline = sys.argv[1:]
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path.cwd())]))
    os.chdir(folder)  # so that no script writes into the checkout
    run_cases(getattr(Steps(device, Path(folder), float(deadline)), step)(), Path(folder))
