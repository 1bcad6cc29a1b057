"""Shared buffers on their way to a GPU: pinned once, and copied on a stream of their own."""

import os
import weakref
from collections import deque
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from audiobench.errors import InputError

PORTABLE = 1  # cudaHostRegisterPortable: pinned for every GPU


def pin(memory: torch.Tensor, device: torch.device) -> NDArray[np.uint8]:
    """Give `memory` as an array, which is pinned for as long as it or any view of it lives."""
    with torch.cuda.device(device):  # or it would open a context on GPU 0
        if status := int(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), memory.nbytes, PORTABLE)):
            raise InputError(f"CUDA cannot pin a shared buffer here (error {status}). Set loader.pin_memory=false.")
    array = memory.numpy()
    weakref.finalize(array, _unpin, memory, device, os.getpid()).atexit = False
    return array


def _unpin(memory: torch.Tensor, device: torch.device, owner: int) -> None:
    if os.getpid() == owner:
        with torch.cuda.device(device):
            torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())


class Uploader:
    """Copies to a GPU while it still works on the last step. The host never waits."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream: Any = None
        self._in_flight: deque[tuple[Any, torch.Tensor]] = deque()  # held, so that no worker writes into them

    def __call__(self, tensor: torch.Tensor) -> torch.Tensor:
        while self._in_flight and self._in_flight[0][0].query():
            self._in_flight.popleft()
        self._stream = self._stream or torch.cuda.Stream(self._device)
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            there = tensor.to(self._device, non_blocking=True)
        done = self._stream.record_event()
        self._in_flight.append((done, tensor))
        training = torch.cuda.current_stream(self._device)
        training.wait_event(done)
        there.record_stream(training)
        return there

    def finish(self) -> None:
        """Wait for the copies, and let go of their buffers."""
        while self._in_flight:
            self._in_flight[0][0].synchronize()
            self._in_flight.popleft()
