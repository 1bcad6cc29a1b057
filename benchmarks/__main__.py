"""Run the named benchmarks, or all. Prints markdown tables, saves the figures, and fails on a missed target."""

import json
import sys
from collections.abc import Callable
from datetime import datetime
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import psutil

from audiobench.host.environment import environment
from benchmarks import gpu

NAMES = ("accuracy", "advice", "coverage", "reference", "speed", "host_cost", "endurance", "fidelity",
         "decoders", "formats", "icefall", "stores", "choices",
         "steadiness", "comparison", "regressions", "planning", "tuning", "suggesting", "prediction",
         "profiling", "account", "trainers", "recipes", "proving", "gating",
         "footprint", "watching", "padding", "scale", "growth", "splitting",
         "example", "gpu")  # fmt: skip


def chosen(words: list[str]) -> dict[str, Callable[[], dict[str, Any]]]:
    """Each step of `gpu` is a benchmark of its own, so that it is saved as it ends."""
    runs: dict[str, Callable[[], dict[str, Any]]] = {}
    for name in [word for word in words if word in NAMES] or NAMES:
        if name == "gpu":
            steps = [word for word in words if word in gpu.STEPS] or gpu.STEPS
            runs |= {f"gpu {step}": partial(gpu.main, step) for step in steps}
        else:
            runs[name] = partial(_run, name)
    return runs


def _run(name: str) -> Any:
    return import_module(f"benchmarks.{name}").main()


def main(words: list[str]) -> int:
    if not set(words) <= {*NAMES, *(gpu.STEPS if "gpu" in words else ())}:
        print(f"usage: scripts/benchmark [{' | '.join(NAMES)}] ...", file=sys.stderr)
        print(f"       scripts/benchmark gpu [{' | '.join(gpu.STEPS)}] ...", file=sys.stderr)
        return 2
    machine = environment()
    print(f"{machine['cpu']}, {machine['cores']:g} cores, Python {machine['python']}, {machine['packages']}")
    path = Path("outputs", f"benchmark-{datetime.now():%Y-%m-%d_%H-%M-%S}.json")
    path.parent.mkdir(exist_ok=True)
    figures = {}
    for name, run in chosen(words).items():
        print(f"\n## {name}\n")
        psutil.cpu_times_percent()  # the next call counts from here
        figures[name] = run()
        figures[name]["stolen_share"] = stolen = psutil.cpu_times_percent().steal / 100
        print(f"The hypervisor withheld {stolen:.1%} of the cores' time.")
        print({True: "Target met.", False: "TARGET MISSED.", None: "No target."}[figures[name]["met"]], flush=True)
        path.write_text(json.dumps({"environment": machine, **figures}, indent=1))
    print(f"\nSaved {path}")
    return 0 if all(one["met"] is not False for one in figures.values()) else 1


if __name__ == "__main__":
    raise SystemExit(main(sys.argv[1:]))
