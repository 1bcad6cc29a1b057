"""Backends by name, or by the user's `_target_`. Each is imported only when asked for, with its libraries."""

from importlib import import_module
from typing import cast

from audiobench.backends.base import Backend
from audiobench.backends.job import Job
from audiobench.config.settings import BackendSettings
from audiobench.errors import InputError, suggestion
from audiobench.host.compatibility import dali_warnings

_NEEDS_TORCHAUDIO = (
    "It needs a torchaudio from the same source as torch: beside a CPU-only torch, install the CPU-only torchaudio "
    "from PyTorch's own index."
)
_NEEDS_DALI = "It needs NVIDIA DALI, on Linux: pip install nvidia-dali-cuda120 nvidia-cufft-cu12. Or use backend=torch."
# name: module, class, and what to do when its libraries do not load
_BACKENDS = {
    "torch": ("torch.backend", "TorchBackend", _NEEDS_TORCHAUDIO),
    "torch_device": ("torch.device", "TorchDeviceBackend", _NEEDS_TORCHAUDIO),
    "torch_fast": ("torch.fast", "TorchFastBackend", f"{_NEEDS_TORCHAUDIO} It needs numba too."),
    "dali": ("dali.backend", "DaliBackend", _NEEDS_DALI),
    "dali_cpu": ("dali.backend", "DaliBackend", _NEEDS_DALI),
}


def open_backend(job: Job) -> Backend:
    if target := job.backend.target:
        backend = target.instantiate(job)
        if not isinstance(backend, Backend):
            raise InputError(f"backend._target_={target.path} must be a subclass of audiobench.Backend.")
        return backend
    return backend_class(job.backend)(job)


def backend_class(settings: BackendSettings) -> type[Backend]:
    """Give the base class, for a user's own."""
    if settings.target:
        return Backend
    name = settings.name
    if name not in _BACKENDS:
        raise InputError(f"backend.name={name} is not valid without a _target_. {suggestion(name, _BACKENDS)}")
    module_name, class_name, remedy = _BACKENDS[name]
    if settings.features == "device":
        if name != "torch_fast":
            raise InputError(f"backend.features=device is for backend=torch_fast, and not for backend={name}.")
        module_name = "torch.packed"
        class_name = "PackedBackend"
    try:
        module = import_module(f"audiobench.backends.{module_name}")
    except (ImportError, OSError) as error:
        remedies = dali_warnings(on_gpu=False) if remedy is _NEEDS_DALI else []
        raise InputError("\n".join([f"backend={name} cannot load: {error}.", *(remedies or [remedy])])) from None
    return cast(type[Backend], getattr(module, class_name))
