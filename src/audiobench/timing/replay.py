"""Private copies of batches, for the steps of a block to cycle through."""

import copy
import sys
from typing import Any

from audiobench.errors import InputError
from audiobench.nested import arrays_in
from audiobench.result.timings import Replayed
from audiobench.timing.feed import Feed


def keep(batch: Any) -> Any:
    """A copy that outlives the loader's buffers, on the same device and as pinned as the original."""
    torch = sys.modules.get("torch")
    copies: dict[int, Any] = {}
    for _, array in arrays_in(batch):
        if torch is not None and isinstance(array, torch.Tensor):
            clone = array.detach().clone()
            pinned = torch.cuda.is_initialized() and array.is_pinned()
            copies[id(array)] = (clone.pin_memory() if pinned else clone).requires_grad_(array.requires_grad)
    try:
        return copy.deepcopy(batch, copies)
    except (TypeError, RuntimeError):  # it holds a handle of some kind, so the original has to serve
        return batch


def size_bytes(batch: Any) -> int:
    return sum(int(array.nbytes) for _, array in arrays_in(batch))


def on_gpu(batch: Any) -> bool:
    return any(getattr(array, "is_cuda", False) for _, array in arrays_in(batch))


def record(batch: Any, feed: Feed) -> Replayed:
    if feed.describe is None:
        return Replayed(size_bytes(batch), *(feed.weigh(batch) if feed.weigh else (None, None)))
    description = feed.describe(batch)
    try:
        _, durations = description
        seconds = [float(duration) for duration in durations]
    except (TypeError, ValueError):
        raise InputError("describe must return a pair: the batch's ids, and each clip's seconds.") from None
    return Replayed(size_bytes(batch), sum(seconds), max(seconds, default=0.0) * len(seconds))
