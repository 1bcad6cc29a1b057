"""Cards, drivers and installations other than this machine's."""

import os
import runpy
import subprocess
import sys
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import audiobench
from audiobench import InputError
from audiobench.cli.main import main
from audiobench.distributed.devices import rank_device
from audiobench.errors import SetupWarning
from audiobench.findings.labels import labels
from audiobench.host import compatibility, gpus
from audiobench.host.drivers import BUILDS, find_cards
from tests.support.helpers import QUICK

SCRIPTS = Path(__file__).parents[2] / "scripts"
H100, V100 = "NVIDIA H100 80GB HBM3, 9.0", "Tesla V100-SXM2-32GB, 7.0"


@pytest.fixture
def card(tmp_path, monkeypatch):
    """Puts an nvidia-smi on the path that gives this answer."""

    def plug_in(answer):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{answer}'\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
        find_cards.cache_clear()

    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80", "sm_90", "compute_90"])
    yield plug_in
    find_cards.cache_clear()


@pytest.mark.parametrize(
    ("answer", "available", "words"),
    [
        (
            f"535.104.05, {H100}",
            False,
            "needs driver 580 or later, and the driver is 535.*torch==2.10.0 torchaudio==2.10.0",
        ),
        (f"580.65.06, {V100}", True, "no kernels for compute capability 7.0.*torch==2.10.0"),
        ("580.65.06, Tesla P100, 6.0", True, "torch==2.7.1"),
        ("470.82.01, Tesla T4", False, "upgrade the driver to 525"),
        (f"580.65.06, {H100}", False, "CUDA_VISIBLE_DEVICES=''"),
    ],
)
def test_a_gpu_that_torch_cannot_use_is_explained(card, monkeypatch, answer, available, words):
    card(answer)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: available)
    assert rank_device("auto").type == "cpu"
    with pytest.raises(InputError, match=words):
        rank_device("cuda")


@pytest.mark.parametrize("capability", ["8.6", "9.0", "12.0"])
def test_a_gpu_that_torch_has_kernels_for_is_used(card, monkeypatch, capability):
    card(f"580.65.06, A card, {capability}")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert str(rank_device("auto")) == "cuda:0"


@pytest.mark.slow
def test_a_fall_to_the_cpu_is_said_beside_the_verdict(card, files, capsys):
    card(f"535.104.05, {H100}")
    assert main([*QUICK, "device=auto", f"data.path={files}", "loader.workers=0", "output_dir=out"]) == 0
    top = Path("out/report.md").read_text().partition("## ")[0]
    assert all("needs driver 580" in text and "pip install" in text for text in (top, capsys.readouterr().out))


def test_ranks_on_one_card_are_not_called_two_gpus():
    result = audiobench.load_result(Path(__file__).parents[1] / "stored/format-1/run.json")

    def label(*uuids):
        ranks = [replace(result.timings.ranks[0], device="cuda:0", gpu=uuid) for uuid in uuids]
        return labels(replace(result.timings, ranks=ranks), None, result.environment)[0]

    assert "2 ranks that share 1 GPU" in label("GPU-a", "GPU-a")
    assert "on 2 GPUs" in label("GPU-a", "GPU-b")
    assert "on 2 GPUs" in label(None, None)


@pytest.mark.parametrize(("visible", "uuid"), [("", "GPU-1"), ("2,3", "GPU-3"), ("GPU-x,GPU-y", "GPU-y")])
def test_a_torch_that_gives_no_uuid(monkeypatch, visible, uuid):
    nvml = SimpleNamespace(nvmlDeviceGetHandleByIndex=int, nvmlDeviceGetUUID="GPU-{}".format)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(name="as in torch 2.4"))
    monkeypatch.setattr(gpus, "_ask_nvml", lambda question: question(nvml))
    assert gpus.gpu_uuid(torch.device("cuda:1")) == uuid


@pytest.mark.parametrize(("modes", "is_exclusive"), [((0, 0), False), ((3, 3), True)])
def test_nvml_tells_whether_a_gpu_takes_one_process(monkeypatch, modes, is_exclusive):
    nvml = SimpleNamespace(
        NVML_COMPUTEMODE_EXCLUSIVE_PROCESS=pytest.importorskip("pynvml").NVML_COMPUTEMODE_EXCLUSIVE_PROCESS,
        nvmlDeviceGetCount=lambda: len(modes),
        nvmlDeviceGetHandleByIndex=int,
        nvmlDeviceGetComputeMode=modes.__getitem__,
    )
    monkeypatch.setattr(gpus, "_ask_nvml", lambda question: question(nvml))
    assert gpus.is_exclusive() == is_exclusive


def test_two_dali_distributions_are_named(files, monkeypatch):
    pytest.importorskip("nvidia.dali")
    monkeypatch.setattr(compatibility, "installed_version", lambda name: "2.4.0")
    with pytest.warns(SetupWarning, match="Both nvidia-dali-cuda120 and nvidia-dali-cuda130"):
        audiobench.build_loader("backend=dali", f"data.path={files}", "device=cpu")


def test_dali_is_said_to_break_graph_capture():
    pytest.importorskip("nvidia.dali")
    assert any("CUDA graph" in warning for warning in compatibility.dali_warnings(on_gpu=True))
    assert not compatibility.dali_warnings(on_gpu=False)


@pytest.fixture
def installer(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delenv("AUDIOBENCH_TORCH", raising=False)
    return SimpleNamespace(**runpy.run_path(str(SCRIPTS / "install.py")))


@pytest.mark.parametrize(
    ("answer", "build"), [(f"580.65.06, {H100}", 0), (f"575.51, {H100}", 1), (f"590.1, {V100}", 1)]
)
def test_the_scripts_pin_a_torch_that_fits_the_driver(card, answer, build):
    card(answer)
    command = [sys.executable, "-S", str(SCRIPTS / "install.py"), "--pins", "none.txt"]  # with nothing installed
    pins = subprocess.run(command, check=True, capture_output=True, text=True).stdout.split()
    assert sorted(pin for pin in pins if pin.startswith(("torch=", "torchaudio="))) == BUILDS[build].requirements


def test_a_login_node_keeps_the_torch_that_a_gpu_host_chose(card, installer):
    card("")
    assert installer.host_build("\n".join(installer.pins(BUILDS[1]))) == BUILDS[1]


@pytest.mark.parametrize(
    ("installed", "added"),
    [
        ({"torch": "2.14.1", "torchaudio": "2.11.1", "nvidia-dali-cuda130": "2.4.0"}, []),
        (
            {"torch": "2.8.0a0+5228986.nv25.6", "nvidia-dali-cuda120": "1.53.0"},
            ["nvidia-cufft-cu12", "torchaudio==2.8.0"],
        ),
        ({"torch": "2.13.0"}, ["nvidia-cufft-cu12", "nvidia-dali-cuda120>=1.53", "torchaudio>=2.11"]),
    ],
)
def test_the_installer_leaves_an_existing_torch_and_dali_alone(installer, installed, added):
    wanted = [one.partition(";")[0] for one in installer.missing(installer.dependencies(), installed)]
    assert sorted(one for one in wanted if one.startswith(("torch", "nvidia-dali", "nvidia-cufft"))) == added
    assert "soundfile>=0.12" in wanted
    assert "pytest" not in wanted


def test_the_installer_reads_the_dependencies_that_pip_would(installer):
    built = [one for one in metadata.requires("audiobench-harness") if "extra ==" not in one]
    assert sorted(map(installer.name_of, installer.dependencies())) == sorted(map(installer.name_of, built))
    assert set(installer.LIGHT) < set(map(installer.name_of, built))


@pytest.mark.parametrize(
    ("installed", "said"),
    [
        ({"pydantic": "1.10.13"}, "pydantic 1.10.13 is installed, and audiobench needs pydantic>=2.5"),
        ({"hydra-core": "1.4.0.dev1"}, "hydra-core 1.4.0.dev1 is installed"),
        ({"torch": "2.1.0a0+b5021ba"}, "needs torch>=2.4"),
    ],
)
def test_the_installer_refuses_before_it_downloads(installer, installed, said):
    installer.check_environment({"pydantic": "2.5", "hydra-core": "1.3.2", "torch": "2.10.0+cpu"})
    with pytest.raises(SystemExit, match=said):
        installer.check_environment(installed)


# Hides each package that only the whole install brings, from every Python that starts.
LIGHT_ONLY = """
import sys
names = "aiohttp av braceexpand miniaudio numba pyarrow scipy soundfile soxr tenacity torchaudio webdataset xopen"
for name in names.split():
    sys.modules[name] = None
"""
LIGHT_SCRIPT = """
import time, torch
for batch in torch.utils.data.DataLoader(range(10**6), collate_fn=lambda rows: time.sleep(0.01) or torch.ones(1)):
    torch.nn.Linear(1, 1)(batch).sum().backward()
"""
LIGHT_USE = """
import audiobench, importlib, time
from audiobench.cli.main import main
for name in "tune_script compare_scripts compare_own suggest".split():
    importlib.import_module(f"audiobench.experiments.{name}")
importlib.import_module("audiobench.script.contender")
audiobench.measure(range(10**9), lambda batch: time.sleep(0.002), seconds=0.2).save("measured")
commands = "profile measure.seconds=0.5 output_dir=out train.py", "diff measured measured", "report out", "run"
print([main(words.split()) for words in commands])
"""


def test_what_the_light_install_offers_runs_without_the_other_packages(jobs):
    Path("light").mkdir()
    Path("light/sitecustomize.py").write_text(LIGHT_ONLY)
    Path("train.py").write_text(LIGHT_SCRIPT)
    path = os.pathsep.join([str(Path("light").resolve()), *sys.path])
    _, (output,) = jobs.finish([jobs.python("-c", LIGHT_USE, variables={"PYTHONPATH": path})])
    assert "[0, 0, 0, 2]" in output, output
    assert "need braceexpand, scipy, soundfile" in output
    assert "python scripts/install.py" in output
