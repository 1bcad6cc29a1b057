"""The reports that the README and the tutorial show. Their plots are copied into docs/ by hand."""

import subprocess
import sys
from datetime import datetime
from pathlib import Path
from typing import Any

SCRIPT = Path(__file__).parents[1] / "examples/train.py"
WHOLE_READ = 'soundfile.read(io.BytesIO(self.noise), dtype="float32")[0][start : start + len(speech)]'
PARTIAL_READ = 'soundfile.read(io.BytesIO(self.noise), len(speech), start, dtype="float32")[0]'
COMMANDS = {
    "run": ["model=emulated", "model.step_ms=60", "loader.workers=1"],
    "profile": ["train.py"],
    "tune": ["train.py"],
    "compare": ["python train.py", "python faster/train.py"],
}


def main() -> dict[str, Any]:
    """Run the tutorial's commands, in a folder that holds its script and the mended copy."""
    folder = Path(f"outputs/example-{datetime.now():%Y-%m-%d_%H-%M-%S}")
    (folder / "faster").mkdir(parents=True)
    (folder / "train.py").write_text(SCRIPT.read_text())
    (folder / "faster/train.py").write_text(SCRIPT.read_text().replace(WHOLE_READ, PARTIAL_READ))
    for command, words in COMMANDS.items():
        subprocess.run(
            [sys.executable, "-m", "audiobench", command, f"output_dir={command}", *words], cwd=folder, check=True
        )
    return {"folder": str(folder), "met": None}
