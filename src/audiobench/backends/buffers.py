"""Memory that batches are made in again and again, since fresh pages cost more than the arithmetic done in them.

A buffer is reused only once nothing refers to the batch that was made in it.
"""

import math
import os
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from audiobench.backends.batch import Batch
from audiobench.backends.pinning import pin
from audiobench.errors import InputError
from audiobench.host.resources import require_shared_memory

Empty = Callable[[tuple[int, ...], torch.dtype], torch.Tensor]  # an uninitialised tensor, for a batch's features

HEADROOM = 1.25  # of a new buffer over the batch that it is for, so that few batches outgrow it
MOST_HELD = 3  # of one worker's buffers, by the training process. It gets copies of any more batches
# The state of a shared buffer: one of these, or the number of the epoch in which a worker filled it.
FREE = 0
HELD = -1


class Buffers:
    """For batches that stay in the process that made them."""

    def __init__(self, most: int) -> None:
        self._memory = [np.empty(0, np.uint8)] * most
        self._leases: list[Callable[[], object]] = [lambda: None] * most

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        size_bytes = math.prod(shape) * dtype.itemsize
        at = next((at for at, lease in enumerate(self._leases) if lease() is None), None)
        if not size_bytes or at is None:
            return torch.empty(shape, dtype=dtype)
        if len(self._memory[at]) < size_bytes:
            self._memory[at] = torch.empty(int(HEADROOM * size_bytes), dtype=torch.uint8).numpy()  # which is aligned
        lease = self._memory[at][:size_bytes]
        self._leases[at] = weakref.ref(lease)
        return _as_tensor(lease, dtype, shape)


@dataclass(frozen=True)
class Parcel:
    """What a worker sends in place of a batch whose features lie in a shared buffer."""

    kind: type[Batch]
    fields: dict[str, Any]  # with no features, and the lengths as a list
    place: tuple[int, int]  # the worker, and its buffer
    shape: tuple[int, ...]
    dtype: torch.dtype
    memory: torch.Tensor | None  # unless the training process has it already


def new_states(workers: int, prefetch: int) -> torch.Tensor:
    """Make each worker's ring of states: for its queue, for the batches that are held, and for one on its way."""
    states = torch.zeros(workers, prefetch + MOST_HELD + 1, dtype=torch.int64, device="cpu")
    states.share_memory_()
    return states


class RingWriter:
    """A worker's end of its ring."""

    def __init__(self, states: torch.Tensor, worker: int) -> None:
        self._states = states[worker].numpy()
        self._worker = worker
        self._epoch = FREE
        self._memory = [torch.empty(0, dtype=torch.uint8)] * len(self._states)
        self._taken: tuple[int, bool] | None = None  # the buffer of the batch being made, and whether to send it

    def start_epoch(self) -> None:
        """Batches of an earlier one that were not received never will be, so their buffers are free."""
        self._epoch += 1
        self._taken = None

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        size_bytes = math.prod(shape) * dtype.itemsize
        free = (self._states >= FREE) & (self._states < self._epoch)
        if not (size_bytes and free.any()):  # a worker may be asked for more once the others have ended their epoch
            return torch.empty(shape, dtype=dtype)
        at = int(free.argmax())
        is_small = len(self._memory[at]) < size_bytes
        if is_small:
            size = int(HEADROOM * size_bytes)
            require_shared_memory(size)
            self._memory[at] = torch.empty(0, dtype=torch.uint8).set_(torch.UntypedStorage._new_shared(size))
        self._taken = (at, is_small or self._states[at] != FREE)
        self._states[at] = self._epoch
        return self._memory[at][:size_bytes].view(dtype).view(shape)

    def pack(self, batch: Batch | InputError) -> Batch | InputError | Parcel:
        taken = self._taken
        self._taken = None
        if taken is None or isinstance(batch, InputError):
            return batch
        at, is_new = taken
        features = batch.features
        fields = vars(batch) | {"features": None, "lengths": batch.lengths.tolist()}
        memory = self._memory[at] if is_new else None
        return Parcel(type(batch), fields, (self._worker, at), tuple(features.shape), features.dtype, memory)


class RingReader:
    """The training process's end of all its workers' rings. For a `gpu`, each buffer is pinned once."""

    def __init__(self, states: torch.Tensor, gpu: torch.device | None) -> None:
        self._states = states.numpy()
        self._gpu = gpu
        self._memory: dict[tuple[int, int], NDArray[np.uint8]] = {}

    def unpack(self, parcel: Parcel | Batch) -> Batch:
        if isinstance(parcel, Batch):  # which found no free buffer
            return parcel
        if parcel.memory is not None:
            self._memory.pop(parcel.place, None)  # first, since it may be the same, and CUDA pins nothing twice
            self._memory[parcel.place] = pin(parcel.memory, self._gpu) if self._gpu else parcel.memory.numpy()
        is_crowded = np.count_nonzero(self._states[parcel.place[0]] == HELD) >= MOST_HELD
        self._states[parcel.place] = HELD
        lease = self._memory[parcel.place][: math.prod(parcel.shape) * parcel.dtype.itemsize]
        weakref.finalize(lease, _release, self._states, parcel.place, os.getpid()).atexit = False
        features = _as_tensor(lease, parcel.dtype, parcel.shape)
        batch = parcel.kind(**parcel.fields)
        batch.features = features.clone() if is_crowded else features
        batch.lengths = torch.tensor(batch.lengths, device="cpu")
        return batch


def _as_tensor(lease: NDArray[np.uint8], dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    """It and all its views keep `lease` alive."""
    return torch.from_numpy(lease).view(dtype).view(shape)


def _release(states: NDArray[np.int64], place: tuple[int, int], owner: int) -> None:
    if os.getpid() == owner:  # a forked process has only a copy of the batch's reference
        states[place] = FREE
