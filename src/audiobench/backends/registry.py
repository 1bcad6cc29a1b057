"""Backends by name. Each is imported only when asked for, so that none needs another's libraries."""

from importlib import import_module
from typing import cast

from audiobench.backends.backend import Backend, Job
from audiobench.errors import InputError

# name: module, class, and what to do when its libraries do not load
_BACKENDS = {
    "torch": (
        "audiobench.backends.torch.backend",
        "TorchBackend",
        "It needs webdataset, and a torchaudio from the same source as torch: beside a CPU-only torch, install the "
        "CPU-only torchaudio from PyTorch's own index.",
    ),
    "dali": (
        "audiobench.backends.dali.backend",
        "DaliBackend",
        "It needs NVIDIA DALI, on Linux: pip install nvidia-dali-cuda120. Or use backend=torch.",
    ),
}


def open_backend(name: str, job: Job) -> Backend:
    module_name, class_name, remedy = _BACKENDS[name]
    try:
        module = import_module(module_name)
    except (ImportError, OSError) as error:
        raise InputError(f"backend={name} cannot load: {error}.\n{remedy}") from None
    return cast(Backend, getattr(module, class_name)(job))
