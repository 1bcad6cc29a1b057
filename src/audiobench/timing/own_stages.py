"""Hotspots in the user's own stages and collate function, inside a built-in loader."""

import threading
import time
from contextlib import ExitStack, closing

import torch

from audiobench.loader.loader import Loader
from audiobench.result.hotspots import Hotspot
from audiobench.timing.hotspots import hotspots_from
from audiobench.timing.sampler import Sampler
from audiobench.timing.sampling import phase_seconds

LEAST_BATCHES = 2


def own_hotspots(loader: Loader, seconds: float) -> list[Hotspot]:
    """Sample one worker's batches, made in this thread for a share of a measurement's `seconds`."""
    job = loader.job
    backend = loader.backend
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not (job.has_own_code and is_main_thread) or backend.traits.native_threads:
        return []
    preprocess = backend.preprocessor(torch.Generator())
    try:
        sampler = Sampler()
    except OSError:
        return []
    with closing(sampler), ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)  # as in a worker
        batches = loader.measuring.endless_plan()[0].read(endless=True)
        backend.to_device(preprocess(next(batches)))  # the first pays for imports and buffers
        deadline = time.perf_counter() + phase_seconds(seconds)
        for number, clips in enumerate(batches, 1):
            sampler.call(lambda clips: backend.to_device(preprocess(clips)), clips)
            if number >= LEAST_BATCHES and time.perf_counter() > deadline:
                break
        samples = sampler.samples()
    return [hotspot for hotspot in hotspots_from([(samples, 1 / samples.batches)]) if hotspot.is_own]
