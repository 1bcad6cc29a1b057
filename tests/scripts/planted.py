"""What the scripts here share: a cost planted in each clip, and a model whose step takes a set time.

Variables set them, so that each script is as its user would write it.
"""

import os
import time
import zlib
from pathlib import Path

import numpy as np
import torch

BATCH_SIZE, SAMPLES, CLIPS = 4, 1600, int(os.environ.get("CLIPS", "40000"))
WORKERS = int(os.environ.get("WORKERS", "1"))
CLIP_SECONDS = float(os.environ.get("PLANT_MS", "40")) / BATCH_SIZE / 1e3
STEP_SECONDS = float(os.environ.get("STEP_MS", "10")) / 1e3
LOGS = os.environ.get("LOGS")  # a folder for each plant's cost and each step's time. A file "off" in it ends the plant
SCALE = CLIP_SECONDS / 0.01
MATRIX, BYTES = np.ones((500, 500), np.float32), memoryview(np.arange(1 + int(6e5 * SCALE)).tobytes())
ROWS = np.ones((1 + int(8e3 * SCALE), 500), np.float32) if os.environ.get("PLANT") == "operator" else MATRIX
IS_STEADY = "STEADY" in os.environ  # each call's work is sized from the last one's time, as the core's speed changes
work = SCALE


def python_loop():
    end, level = time.thread_time() + CLIP_SECONDS, 0.0
    while time.thread_time() < end:
        for sample in range(300):
            level = 0.9 * level + abs(sample)
            level = min(level, 1e3)


def c_call_with_gil():
    total = sum(range(int(4e5 * work)))
    return total + 1


def c_call_without_gil():
    packed = zlib.compress(BYTES[: int(6e5 * work)], 4)
    return len(packed)


def operator():
    product = ROWS[: 1 + int(1500 * work)] @ MATRIX
    return product[0, 0]


def short_python():
    level = 0
    for sample in range(4000):
        level += sample * sample


def short_calls():
    """Returns the cost of its Python part, which is the plant."""
    spent = 0.0
    while spent < CLIP_SECONDS:
        start = time.thread_time()
        short_python()
        spent += time.thread_time() - start
        zlib.compress(BYTES[:2000], 1)
    return spent


def sleep():
    time.sleep(CLIP_SECONDS)


if LOGS:
    torch.manual_seed(0)
PLANT = globals()[os.environ.get("PLANT", "sleep")]


def log(name, value):
    if LOGS:
        with Path(LOGS, f"{name}.log").open("a") as file:
            file.write(f"{value}\n")


def plant():
    global work
    if LOGS and Path(LOGS, "off").exists():
        return
    clock = time.perf_counter if PLANT is sleep else time.thread_time
    start, own = clock(), PLANT()
    log("plant", cost := own if PLANT is short_calls else clock() - start)
    if IS_STEADY and PLANT in (c_call_with_gil, c_call_without_gil, operator):
        work *= (CLIP_SECONDS / cost) ** 0.3


def waveform(number):
    plant()
    return np.random.default_rng(number).standard_normal(SAMPLES, np.float32)


class Clips(torch.utils.data.Dataset):
    """Each is padded to twice its length."""

    sample_rate = 16_000

    def __init__(self, clips=CLIPS):
        self.clips = clips

    def __len__(self):
        return self.clips

    def __getitem__(self, number):
        return {"audio": waveform(number), "audio_lengths": SAMPLES // 2}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.head = torch.nn.Linear(64, 1)

    def forward(self, audio, audio_lengths=None):
        if self.training:
            log(f"steps-{os.environ.get('LOCAL_RANK', '0')}", time.perf_counter())
        time.sleep(STEP_SECONDS)
        features = torch.nn.functional.dropout(audio.flatten(1)[:, :64], 0.1, self.training)
        loss = self.head(features).square().mean()
        if self.training:
            log("losses", loss.item().hex())
        return {"loss": loss}


def train(loader, audio_of=lambda batch: batch["audio"]):
    model = Model()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(1000):
        for batch in loader:
            model(audio_of(batch))["loss"].backward()
            optimizer.step()
            optimizer.zero_grad()


def hugging_face_clips(*, streaming):
    import datasets

    def prepare(rows):
        return {"audio": [torch.from_numpy(waveform(number)) for number in rows["number"]]}

    clips = datasets.Dataset.from_dict({"number": range(CLIPS)})
    if streaming:
        return clips.to_iterable_dataset(4).map(prepare, batched=True, batch_size=1, remove_columns=["number"])
    return clips.with_transform(prepare)
