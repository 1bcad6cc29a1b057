"""Each backend's error against features from NeMo and Whisper themselves. It needs AUDIOBENCH_CORPORA."""

import os
from pathlib import Path
from typing import Any

import numpy as np

import audiobench

BACKENDS = ("torch", "torch_fast", "torch_device", "dali", "dali_cpu")


def main() -> dict[str, Any]:
    if not (corpora := os.environ.get("AUDIOBENCH_CORPORA")):
        print("AUDIOBENCH_CORPORA is not set, so there is nothing to compare with.")
        return {"met": None}
    print(f"| Pipeline | Mean error, worst of {len(BACKENDS)} backends | Largest error |\n| --- | --- | --- |")
    clip, worst = Path(corpora, "speech/ES2011a.Headset-0-40s-46s.wav"), {}
    for pipeline, source in (("logmel", "nemo"), ("whisper", "whisper")):
        expected, errors = np.load(Path(corpora, f"reference/ES2011a.{source}.npy")), []
        for backend in BACKENDS:
            with audiobench.build_loader(f"backend={backend}", f"pipeline={pipeline}", f"data.path={clip}") as loader:
                (batch,) = loader
            errors.append(np.abs(batch.features[0].cpu().numpy() - expected))
        worst[pipeline] = float(max(map(np.mean, errors))), float(np.max(errors))
        print(f"| {pipeline} | {worst[pipeline][0]:.1e} | {worst[pipeline][1]:.1e} |")
    return {"errors": worst, "met": all(mean < 1e-4 and most < 1e-2 for mean, most in worst.values())}
