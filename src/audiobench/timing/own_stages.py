"""Hotspots in the user's own stages and collate function, inside a built-in loader."""

import threading
import time
from contextlib import ExitStack, closing, suppress

import torch

from audiobench.loader.loader import Loader
from audiobench.result.hotspots import Hotspot
from audiobench.timing.hotspots import hotspots_from
from audiobench.timing.sampler import Sampler
from audiobench.timing.sampling import phase_seconds

LEAST_BATCHES = 2


def own_hotspots(loader: Loader, seconds: float) -> list[Hotspot]:
    """From one worker's batches, made in this thread for a share of a measurement's `seconds`."""
    job, backend = loader.job, loader.backend
    if (
        not job.has_own_code
        or backend.traits.native_threads
        or threading.current_thread() is not threading.main_thread()
    ):
        return []
    preprocess, sampler = backend.preprocessor(torch.Generator()), None
    with ExitStack() as stack:
        with suppress(OSError):
            sampler = stack.enter_context(closing(Sampler()))
        if not sampler:
            return []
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
    return [one for one in hotspots_from([(samples, 1 / samples.batches)]) if one.is_own]
