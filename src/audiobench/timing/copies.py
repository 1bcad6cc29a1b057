"""Private copies of batches, and what is recorded of a batch."""

import copy
import sys
from typing import Any

from audiobench.errors import InputError
from audiobench.loader.feed import Feed
from audiobench.nested import arrays_in, outer_arrays, with_arrays
from audiobench.result.timings import BatchFacts


def keep(batch: Any) -> Any:
    """Make a copy that outlives the loader's buffers, on the same device and as pinned as the original."""
    try:
        return with_arrays(batch, _clone)
    except (TypeError, RuntimeError) as error:  # it holds a handle of some kind, so the original has to serve
        if "out of memory" in str(error):
            raise
        return batch


def _clone(array: Any) -> Any:
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(array, torch.Tensor):
        return copy.deepcopy(array)
    clone = array.detach().clone()
    pinned = torch.cuda.is_initialized() and array.is_pinned()
    return (clone.pin_memory() if pinned else clone).requires_grad_(array.requires_grad)


def size_bytes(batch: Any) -> int:
    return sum(int(array.nbytes) for _, array in arrays_in(batch))


def on_gpu(batch: Any) -> bool:
    return any(getattr(array, "is_cuda", False) for _, array in arrays_in(batch))


def to_gpu(batch: Any, device: str) -> list[Any]:
    """Copy a batch's outermost tensors, as a training script would."""
    return [tensor.to(device, non_blocking=True) for tensor in _host_tensors(batch)]


def unpinned_bytes(batch: Any) -> int:
    """Sum the sizes of a batch's outermost tensors that lie in pageable memory. Call it only once CUDA has started."""
    return sum(int(tensor.nbytes) for tensor in _host_tensors(batch) if not tensor.is_pinned())


def _host_tensors(batch: Any) -> list[Any]:
    return [array for array in outer_arrays(batch) if getattr(array, "is_cpu", False)]


def record(batch: Any, feed: Feed) -> tuple[BatchFacts, list[str]]:
    """Describe a batch, with its clips' ids if it can be described."""
    if feed.describe is None:
        weigh = feed.weigh or feed.weigh_copy
        return BatchFacts(size_bytes(batch), *((weigh and weigh(batch)) or (None, None))), []
    description = feed.describe(batch)
    try:
        names, durations = description
        ids = [str(name.item() if hasattr(name, "item") else name) for name in names]
        seconds = [float(duration) for duration in durations]
    except (TypeError, ValueError):
        raise InputError("describe must return a pair: the batch's ids, and each clip's seconds.") from None
    return BatchFacts(size_bytes(batch), sum(seconds), max(seconds, default=0.0) * len(seconds)), ids
