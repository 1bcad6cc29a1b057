"""`compare` on two commands as a CI gate: how often it fails a loader that does 8% more work, and one that does not."""

import json
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

SCRIPT = Path(__file__).with_name("scripts") / "gated.py"
LIMIT = 0.02
MORE_WORK = 0.08
# The work, the workers, and the clips in a batch.
CASES = [
    ("flac", 1, 8),
    ("flac", 2, 16),
    ("python", 0, 4),
    ("python", 2, 4),
    ("mel", 1, 16),
    ("mel", 2, 8),
    ("resample", 0, 8),
    ("resample", 2, 8),
    ("flac", 3, 8),
    ("python", 1, 12),
]


def gate(case: tuple[str, int, int], more: list[float]) -> list[tuple[int, float, float, float]]:
    """Give the exit status of one comparison for each of `more`, with the ratio of times and its interval."""
    outcomes = []
    for share in more:
        commands = [f"python {SCRIPT} {' '.join(map(str, case))} {extra}" for extra in (0, share)]
        with TemporaryDirectory() as folder:
            words = [sys.executable, "-m", "audiobench", "compare", f"diff.max_slowdown={LIMIT}", "output_dir=out"]
            status = subprocess.run([*words, *commands], cwd=folder, capture_output=True, check=False).returncode
            row = json.loads(Path(folder, "out/result.json").read_text())["rows"][1]
        low, high = row["preprocessing"]["interval"]
        outcomes.append((status, 1 / row["preprocessing"]["value"], 1 / high, 1 / low))
        named = [change["name"] for change in row["changes"]]
        print(
            case, share, "exit {}, {:.3f} ({:.3f}-{:.3f})".format(*outcomes[-1]), row["same_batches"], named, flush=True
        )
    return outcomes


def main() -> dict[str, Any]:
    outcomes = [gate(case, [MORE_WORK, 0, 0]) for case in CASES]
    slower = [status for (status, *_), *_ in outcomes]
    unchanged = [status for _, *others in outcomes for status, *_ in others]
    for name, statuses in (("8% more work", slower), ("unchanged", unchanged)):
        print(f"{name}: {statuses.count(1)} failed, {statuses.count(3)} too noisy, {statuses.count(0)} passed")
    return {"outcomes": outcomes, "met": slower.count(1) >= 9 and 1 not in unchanged}
