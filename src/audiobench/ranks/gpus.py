"""What this process can find out about its GPUs."""

import os
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class GpuView:
    current: int  # the index of the current CUDA device
    visible: int
    uuid: str  # of the device that this rank should use
    contexts: frozenset[str] | None  # UUIDs of the GPUs on which NVML lists this process; None: it could not be asked


def view_gpus(device: torch.device) -> GpuView | None:
    """None if `device` is no GPU that this process has."""
    if device.type != "cuda" or not torch.cuda.is_available() or device.index >= torch.cuda.device_count():
        return None
    entries = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    entry = entries[device.index].strip() if device.index < len(entries) else ""
    # MIG slices of one card are separate devices, though CUDA may give them all the card's UUID.
    uuid = entry if entry.startswith("MIG-") else f"GPU-{torch.cuda.get_device_properties(device).uuid}"
    return GpuView(torch.cuda.current_device(), torch.cuda.device_count(), uuid, _contexts())


def _contexts() -> frozenset[str] | None:
    try:
        import pynvml
    except ImportError:
        return None
    try:
        pynvml.nvmlInit()
        try:
            handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
            return frozenset(
                pynvml.nvmlDeviceGetUUID(handle)
                for handle in handles
                if any(one.pid == os.getpid() for one in pynvml.nvmlDeviceGetComputeRunningProcesses(handle))
            )
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        return None
