"""A step of known length."""

import time

import torch

from audiobench.backends.batch import Batch
from audiobench.config.settings import ModelSettings
from audiobench.pipeline.pipeline import Pipeline


class EmulatedStep:
    """Sleeps on the CPU, or keeps the GPU busy. Under torchrun the ranks then meet, as they do over gradients."""

    def __init__(self, settings: ModelSettings, pipeline: Pipeline, device: torch.device) -> None:
        self._settings = settings
        self._pipeline = pipeline
        self._gpu = MatrixWork(device) if device.type == "cuda" else None
        self._queued: torch.cuda.Event | None = None
        self._token = torch.zeros(1, device=device) if torch.distributed.is_initialized() else None

    def duration_ms(self, batch: Batch) -> float:
        padded_seconds = self._pipeline.padded_seconds(batch.seconds)
        return self._settings.step_ms + self._settings.ms_per_audio_second * padded_seconds

    def __call__(self, batch: Batch) -> None:
        duration_ms = self.duration_ms(batch)
        host_ms = duration_ms * self._settings.host_share
        if self._gpu:  # the host's part overlaps the GPU's, as launching kernels does
            self._gpu.enqueue(duration_ms)
        # Counted in CPU time, so that it stretches like real work when it has to share a core or the GIL.
        end = time.thread_time() + host_ms / 1e3
        while time.thread_time() < end:
            sum(range(200))
        if not self._gpu:
            time.sleep((duration_ms - host_ms) / 1e3)
        if self._token is not None:
            torch.distributed.all_reduce(self._token)
        if self._gpu:  # as in real training, the host is at most a step ahead, and so loading overlaps the GPU's work
            previous = self._queued
            self._queued = torch.cuda.Event(blocking=True)
            self._queued.record()
            if previous:
                previous.synchronize()


class MatrixWork:
    """Matrix products that fill a device for a given time. A spinning kernel would leave room for DALI's."""

    def __init__(self, device: torch.device, side: int = 4096) -> None:
        self._device = device
        self._matrix = torch.randn(side, side, device=device, dtype=torch.half if device.type == "cuda" else None)
        self._product = torch.empty_like(self._matrix)
        self._time_products(3)
        # Long enough for a GPU's clock to settle under the load.
        self._product_ms = self._time_products(max(3, round(300 / self._time_products(3))))

    def enqueue(self, duration_ms: float) -> None:
        whole, part = divmod(duration_ms / self._product_ms, 1)
        self._multiply(int(whole))
        if rows := round(part * len(self._matrix)):
            torch.mm(self._matrix[:rows], self._matrix, out=self._product[:rows])

    def _multiply(self, products: int) -> None:
        for _ in range(products):
            torch.mm(self._matrix, self._matrix, out=self._product)

    def _time_products(self, products: int) -> float:
        start = time.perf_counter()
        self._multiply(products)
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        return (time.perf_counter() - start) * 1e3 / products
