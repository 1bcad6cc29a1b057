"""The clips and the model that these scripts share. The step sleeps, as a host does that waits for its GPU."""

import io
import random
import time
from collections.abc import Callable

import numpy as np
import soundfile
import soxr
import torch

NOISE = 0.1 * np.random.default_rng(0).standard_normal(4 * 44_100).astype(np.float32)
FLAC = io.BytesIO()
soundfile.write(FLAC, NOISE, 44_100, format="FLAC")
PROJECTION = np.random.default_rng(1).standard_normal((512, 512)).astype(np.float32)
_has_tables = False


def decode(index: int) -> np.ndarray:
    samples, rate_hz = soundfile.read(io.BytesIO(FLAC.getvalue()), dtype="float32")
    return np.asarray(soxr.resample(samples, rate_hz, 16_000))


def augment(index: int) -> np.ndarray:
    return np.asarray(decode(index) * random.uniform(0.5, 1.5))


def fetch(index: int) -> np.ndarray:
    time.sleep(0.02)
    return NOISE[:16_000]


def fetch_and_decode(index: int) -> np.ndarray:
    time.sleep(0.01)
    return decode(index)


def fetch_unevenly(index: int) -> np.ndarray:
    time.sleep(0.4 if random.Random(index).random() < 0.01 else 0.002)
    return NOISE[:16_000]


def load_tables_first(index: int) -> np.ndarray:
    global _has_tables
    time.sleep(0.002 if _has_tables else 0.5)
    _has_tables = True
    return NOISE[:16_000]


def project(index: int) -> np.ndarray:
    frames = NOISE[: 64 * 512].reshape(64, 512)
    for _ in range(8):
        frames = np.tanh(frames @ PROJECTION)
    return frames.reshape(-1)


class Clips(torch.utils.data.Dataset[dict[str, torch.Tensor]]):
    def __init__(self, work: str, clips: int = 50_000) -> None:
        self.work: Callable[[int], np.ndarray] = globals()[work]
        self.clips = clips

    def __len__(self) -> int:
        return self.clips

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        return {"audio": torch.from_numpy(self.work(index)[:16_000] + np.float32(index / self.clips))}


class Model(torch.nn.Module):
    def __init__(self, step_ms: float) -> None:
        super().__init__()
        self.head = torch.nn.Linear(64, 1)
        self.step_ms = step_ms

    def forward(self, audio: torch.Tensor) -> dict[str, torch.Tensor]:
        time.sleep(self.step_ms / 1e3)
        return {"loss": self.head(audio.flatten(1)[:, :64]).square().mean()}
