"""`backend=torch`."""

import gc
import math
import time
from collections import defaultdict
from collections.abc import Generator, Sequence
from contextlib import nullcontext
from itertools import count
from typing import Any

import torch
from torch.utils.data import DataLoader

from audiobench.backends.backend import Job
from audiobench.backends.batch import Batch
from audiobench.backends.torch.dataset import FileBatches, ShardBatches
from audiobench.backends.torch.streaming import stream_clips
from audiobench.backends.torch.transforms import Preprocessor, collate
from audiobench.corpus import audio
from audiobench.corpus.catalog import Clip
from audiobench.errors import InputError
from audiobench.result import ReadAhead

STAGE_LAPS = 3


class TorchBackend:
    features_on = "cpu"

    def __init__(self, job: Job) -> None:
        self._job = job
        self.reader = "webdataset" if job.catalog.layout == "tarred" else "soundfile"
        self.read_ahead = ReadAhead(job.workers, job.workers * job.prefetch)

    def batches(self, clips: Sequence[Clip], seed: int, *, endless: bool) -> Generator[Batch, None, None]:
        on_gpu = self._job.device.type == "cuda"
        # The pinning thread takes the current device, and would otherwise open a context on GPU 0.
        with torch.cuda.device(self._job.device) if on_gpu else nullcontext():
            iterator = iter(self._data_loader(clips, seed, endless, pin=on_gpu))
        try:
            for item in iterator:
                if isinstance(item, InputError):
                    raise item
                yield item
        finally:
            # Dropping the iterator does this too, but a traceback can keep it alive.
            getattr(iterator, "_shutdown_workers", lambda: None)()

    def stage_ms(self, clips: Sequence[Clip]) -> dict[str, float]:
        preprocess, size = Preprocessor(self._job.pipeline), self._job.batch_size
        threads = torch.get_num_threads()
        torch.set_num_threads(1)  # as in a worker
        try:
            laps = [_time_stages(preprocess, clips, size) for _ in range(STAGE_LAPS)]
        finally:
            torch.set_num_threads(threads)
        # Only the first lap reads files that may not be cached. For the rest, the fastest is the least disturbed.
        fastest = {name: min(lap[name] for lap in laps) for name in laps[0]} | {"read": laps[0]["read"]}
        return {name: total_ms * size / len(clips) for name, total_ms in fastest.items()}

    def _data_loader(self, clips: Sequence[Clip], seed: int, endless: bool, pin: bool) -> DataLoader[Any]:
        job = self._job
        dataset: FileBatches | ShardBatches
        if job.catalog.layout == "tarred":
            dataset, numbers = ShardBatches(clips, job.pipeline, job.batch_size, endless), None
            dataset.shuffle_seed = seed if job.shuffle else None
        else:
            dataset = FileBatches(clips, job.pipeline, job.batch_size, endless)
            numbers = _Endless() if endless else range(math.ceil(len(clips) / job.batch_size))
        gc.collect()  # a forked worker that collects an inherited DALI pipeline or loader crashes
        return DataLoader(
            dataset,
            batch_size=None,
            sampler=numbers,
            num_workers=job.workers,
            prefetch_factor=job.prefetch if job.workers else None,
            pin_memory=pin,
            worker_init_fn=_keep_inherited_objects,
            generator=torch.Generator().manual_seed(seed),  # or it would draw from the user's global generator
        )


class _Endless:
    def __iter__(self) -> "count[int]":
        return count()


def _keep_inherited_objects(worker: int) -> None:
    gc.freeze()


def _time_stages(preprocess: Preprocessor, clips: Sequence[Clip], batch_size: int) -> dict[str, float]:
    totals_ms: dict[str, float] = defaultdict(float)
    last = time.perf_counter()

    def charge(name: str) -> None:
        nonlocal last
        now = time.perf_counter()
        totals_ms[name] += (now - last) * 1e3
        last = now

    for start in range(0, len(clips), batch_size):
        examples = []
        for clip in clips[start : start + batch_size]:
            encoded = next(stream_clips([clip]))[1] if clip.member else audio.read(clip)
            charge("read")
            for name, example in preprocess.stages(clip, encoded):  # noqa: B007 - the last is the finished one
                charge(name)
            examples.append(example)
        collate(examples)
        charge("collate")
    return totals_ms
