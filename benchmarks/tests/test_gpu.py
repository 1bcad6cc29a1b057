"""The runner of `scripts/benchmark gpu`, and its quick steps."""

import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import gpu
from benchmarks.__main__ import chosen, main
from benchmarks.gpu.steps import Steps

FAULTY_STEP = """
import sys, time
from pathlib import Path
from benchmarks.gpu.steps import run_cases
run_cases({"a": lambda: 1 / 0, "b": lambda: {"passed": True, "found": ""}, "c": lambda: sys.exit(3)}, Path(sys.argv[3]))
"""


@pytest.mark.slow
def test_a_step_goes_on_past_a_failure_and_keeps_its_cases_through_a_crash(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    Path("faulty.py").write_text(FAULTY_STEP)
    cases = gpu.run_step("faulty", "any", "cpu", 100)
    assert [(case["passed"], case["found"]) for case in cases] == [
        (False, "ZeroDivisionError: division by zero"),
        (True, ""),
        (False, "It ended with status 3."),
    ]


def test_a_frozen_step_is_stopped():
    Path("frozen.py").write_text("import time; time.sleep(600)")
    (case,) = gpu.run_step("frozen", "any", "cpu", 0.2)
    assert (case["passed"], "was stopped" in case["found"]) == (False, True)


@pytest.mark.slow
def test_each_reader_is_reached(tmp_path):
    pytest.importorskip("nvidia.dali")
    steps = Steps("cpu", tmp_path, 0)
    assert all(getattr(steps, name)() for name in gpu.STEPS)
    found = steps.readers()["readers.nemo_asr"]()
    assert found["passed"], found


def test_steps_are_chosen_by_name():
    assert list(chosen(["gpu", "race", "host"])) == ["gpu race", "gpu host"]
    assert list(chosen(["speed", "gpu"])) == ["speed", *(f"gpu {step}" for step in gpu.STEPS)]
    assert main(["race"]) == 2


@pytest.mark.slow
def test_the_gpu_tests_and_steps_load_without_any_optional_package():
    absent = ["av", "datasets", "hypothesis", "lhotse", "lightning", "pyarrow", "threadpoolctl", "torchcodec", "xdist"]
    program = f"""
import sys
sys.modules.update(dict.fromkeys({absent}))
import benchmarks.gpu.steps, pytest
sys.exit(pytest.main(["-m", "gpu", "--collect-only", "--disable-plugin-autoload", "-p", "no:cacheprovider"]))
"""
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "test_both_filters_work_on_a_gpu" in done.stdout
