"""`profile` on trainers as their packages ship them, against runs of each on cached batches."""

import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import platformdirs
import soundfile

import audiobench
from audiobench.report.results import ProfileResult

HERE = Path(__file__).parent
PACKAGES = ["nemo_toolkit[asr]", "speechbrain"]
STALL_ERROR = 0.05
CLIPS = 32
ROWS = 8000
RATE_HZ = 48_000
SECONDS = 4

# The script, and the modules that work on a batch before its model.
CASES = {
    "NeMo's `EncDecCTCModel`": (
        "nemo_ctc.py",
        [
            "nemo.collections.asr.modules:AudioToMelSpectrogramPreprocessor",
            "nemo.collections.asr.modules:SpectrogramAugmentation",
        ],
    ),
    "SpeechBrain's `Brain`, with augmentation": (
        "speechbrain_speakers.py",
        ["speechbrain.augment.augmenter:Augmenter", "speechbrain.lobes.features:Fbank"],
    ),
    "`Trainer` with Wav2Vec2": ("wav2vec2_ctc.py", []),
}


def own_python() -> Path:
    """Install the trainers into an environment of their own, which borrows whatever suits it from this one."""
    folder = platformdirs.user_cache_path("audiobench") / "trainers"
    python = folder / "bin/python"
    if not (folder / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        (packages,) = folder.glob("lib/*/site-packages")
        (packages / "borrowed.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n")
        subprocess.run([python, "-m", "pip", "install", "--quiet", *PACKAGES], check=True)
        (folder / "installed").touch()
    return python


def _write_corpus(folder: Path) -> None:
    random = np.random.default_rng(0)
    for number in range(CLIPS):
        soundfile.write(folder / f"{number}.mp3", 0.1 * random.standard_normal(SECONDS * RATE_HZ), RATE_HZ)
    rows = (
        {"audio_filepath": str(folder / f"{number % CLIPS}.mp3"), "duration": SECONDS, "text": "amber kite"}
        for number in range(ROWS)
    )
    (folder / "train.json").write_text("".join(json.dumps(row) + "\n" for row in rows))


def _run(python: Path, words: list[str], folder: Path) -> str:
    variables = os.environ | {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    done = subprocess.run([python, *words], cwd=folder, env=variables, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def case(name: str, python: Path) -> dict[str, Any]:
    script, cached_modules = CASES[name]
    with TemporaryDirectory(prefix="audiobench-") as scratch:
        folder = Path(scratch)
        _write_corpus(folder)
        truth = float(_run(python, [str(HERE / "cached.py"), str(HERE / script), *cached_modules], folder).split()[-1])
        _run(python, ["-m", "audiobench", "profile", "output_dir=o", str(HERE / script)], folder)
        result = audiobench.load_result(folder / "o")
    assert isinstance(result, ProfileResult) and result.summary
    stall = result.summary.headline[0]
    rows = ", ".join(f"{row.category} {row.share:.2f}" for row in result.account if row.share >= 0.01)
    print(f"| {name} | {truth:.3f} | {stall:.3f} | {rows} |", flush=True)
    return {"truth": truth, "stall": stall, "met": abs(stall - truth) <= STALL_ERROR}


def main() -> dict[str, Any]:
    python = own_python()
    print("| Trainer | Stall, by cached batches | Measured | The account |\n| --- | --- | --- | --- |")
    cases = {name: case(name, python) for name in CASES}
    return {"cases": cases, "met": all(found["met"] for found in cases.values())}
