"""What this process can find out about its GPUs."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

T = TypeVar("T")


@dataclass(frozen=True)
class GpuView:
    current: int  # the index of the current CUDA device
    visible: int
    uuid: str | None  # of the device that this rank should use; None: it could not be found
    contexts: frozenset[str] | None  # UUIDs of the GPUs on which NVML lists this process; None: it could not be asked


def view_gpus(device: torch.device) -> GpuView | None:
    """Describe the GPUs; or give None if `device` is no GPU that this process has."""
    if device.type != "cuda" or not torch.cuda.is_available() or device.index >= torch.cuda.device_count():
        return None
    return GpuView(torch.cuda.current_device(), torch.cuda.device_count(), gpu_uuid(device), _contexts())


def gpu_uuid(device: torch.device) -> str | None:
    entries = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    entry = entries[device.index].strip() if device.index < len(entries) else ""
    if entry.startswith("MIG-"):  # slices of one card are separate devices, though CUDA may give them the card's UUID
        return entry
    if uuid := getattr(torch.cuda.get_device_properties(device), "uuid", None):  # from torch 2.5 on
        return f"GPU-{uuid}"
    if entry.startswith("GPU-"):
        return entry
    index = int(entry or device.index)
    return _ask_nvml(lambda nvml: str(nvml.nvmlDeviceGetUUID(nvml.nvmlDeviceGetHandleByIndex(index))))


def is_exclusive() -> bool:
    """Ask whether this host's GPUs take one process each, as they do in the compute mode Exclusive_Process."""

    def of_any_card(nvml: Any) -> bool:
        handles = map(nvml.nvmlDeviceGetHandleByIndex, range(nvml.nvmlDeviceGetCount()))
        return nvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS in map(nvml.nvmlDeviceGetComputeMode, handles)

    return bool(_ask_nvml(of_any_card))


def _contexts() -> frozenset[str] | None:
    def with_this_process(nvml: Any) -> frozenset[str]:
        return frozenset(
            nvml.nvmlDeviceGetUUID(handle)
            for handle in map(nvml.nvmlDeviceGetHandleByIndex, range(nvml.nvmlDeviceGetCount()))
            if any(process.pid == os.getpid() for process in nvml.nvmlDeviceGetComputeRunningProcesses(handle))
        )

    return _ask_nvml(with_this_process)


def _ask_nvml(question: Callable[[Any], T]) -> T | None:
    try:
        import pynvml
    except ImportError:
        return None
    try:
        pynvml.nvmlInit()
        try:
            return question(pynvml)
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        return None
