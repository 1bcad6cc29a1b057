"""Run the named benchmarks, or all. Prints markdown tables, saves the figures, and fails on a missed target."""

import json
import sys
from datetime import datetime
from importlib import import_module
from pathlib import Path

import psutil

from audiobench.host.environment import environment

NAMES = ("accuracy", "advice", "coverage", "reference", "speed", "host_cost", "endurance", "fidelity",
         "formats", "icefall", "stores", "choices",
         "steadiness", "comparison", "regressions", "planning", "tuning", "suggesting", "prediction",
         "profiling", "footprint", "watching", "padding", "scale", "growth", "splitting",
         "example", "gpu")  # fmt: skip


def main(names: list[str]) -> int:
    if not set(names) <= set(NAMES):
        print(f"usage: scripts/benchmark [{' | '.join(NAMES)}] ...", file=sys.stderr)
        return 2
    machine = environment()
    print(f"{machine['cpu']}, {machine['cores']:g} cores, Python {machine['python']}, {machine['packages']}")
    path = Path("outputs", f"benchmark-{datetime.now():%Y-%m-%d_%H-%M-%S}.json")
    path.parent.mkdir(exist_ok=True)
    figures = {}
    for name in names or NAMES:
        print(f"\n## {name}\n")
        psutil.cpu_times_percent()  # the next call counts from here
        figures[name] = import_module(f"benchmarks.{name}").main()
        figures[name]["stolen_share"] = stolen = psutil.cpu_times_percent().steal / 100
        print(f"The hypervisor withheld {stolen:.1%} of the cores' time.")
        print({True: "Target met.", False: "TARGET MISSED.", None: "No target."}[figures[name]["met"]], flush=True)
        path.write_text(json.dumps({"environment": machine, **figures}, indent=1))
    print(f"\nSaved {path}")
    return 0 if all(one["met"] is not False for one in figures.values()) else 1


if __name__ == "__main__":
    raise SystemExit(main(sys.argv[1:]))
