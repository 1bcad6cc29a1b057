"""A backend from outside audiobench, which resamples with soxr. It serves `pipeline=waveform`:

audiobench compare pipeline=waveform backend._target_=examples.own_backend.Soxr +backend.quality=LQ,HQ
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import soxr
import torch

import audiobench


class Soxr(audiobench.Backend):
    def __init__(self, job: Any, quality: str = "HQ") -> None:
        super().__init__(job)
        self.quality = quality

    def preprocess(self, clip: Any, encoded: bytes | None, done: Callable[[str], None]) -> tuple[torch.Tensor, float]:
        samples, rate_hz = self.decode(clip, encoded)
        done("decode")
        mono = samples.mean(axis=1)
        done("downmix")
        if rate_hz != (wanted_hz := self.job.pipeline.rate_hz):
            length = math.ceil(len(mono) * wanted_hz / rate_hz)  # soxr would round to the nearest
            mono = soxr.resample(np.pad(mono, (0, rate_hz // 100)), rate_hz, wanted_hz, self.quality)[:length]
        done("resample")
        return torch.from_numpy(mono)[None], len(samples) / rate_hz
