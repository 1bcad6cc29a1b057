"""Which device a rank trains on."""

import os

import torch

from audiobench.errors import InputError


def wants_gpu(choice: str) -> bool:
    """For a launcher, which must not start CUDA itself."""
    return choice != "cpu" and (torch.cuda.is_available() or rank_device(choice).type == "cuda")


def rank_device(choice: str) -> torch.device:
    """The device that `choice` (auto, cpu, cuda or cuda:N) means for this process."""
    try:
        device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if choice == "auto" else choice)
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise InputError(f"device={choice} is not a device that audiobench can time. Use auto, cpu or cuda.")
    if device.type == "cpu":
        return device
    if not torch.cuda.is_available():
        cause = "it sees no GPU" if torch.version.cuda else "it was built without CUDA"
        raise InputError(
            f"device={choice} needs a GPU, and torch {torch.__version__} cannot use one: {cause}.\n"
            "Check nvidia-smi and CUDA_VISIBLE_DEVICES, or use device=cpu."
        )
    visible = torch.cuda.device_count()
    # Slurm often shows each task only its own GPU, which is then cuda:0 whatever the local rank.
    implied = 0 if visible == 1 else int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
    index = implied if device.index is None else device.index
    if index >= visible:
        raise InputError(f"This process needs cuda:{index}, but only {visible} GPUs are visible. Start fewer ranks.")
    return torch.device("cuda", index)
