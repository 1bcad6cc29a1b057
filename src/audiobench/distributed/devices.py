"""Which device a rank trains on."""

import torch

from audiobench.distributed.launcher import find_place
from audiobench.errors import InputError
from audiobench.host.compatibility import unusable_gpu


def wants_gpu(choice: str) -> bool:
    """Tell a launcher, which must not start CUDA itself, whether its ranks will use a GPU."""
    return choice != "cpu" and (_has_gpu() or rank_device(choice).type == "cuda")


def rank_device(choice: str) -> torch.device:
    """Find the device that `choice` (auto, cpu, cuda or cuda:N) means for this process."""
    try:
        usual = "cuda" if choice == "auto" and _has_gpu() else "cpu"
        device = torch.device(usual if choice == "auto" else choice)
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise InputError(f"device={choice} is not a device that audiobench can time. Use auto, cpu or cuda.")
    if device.type == "cpu":
        return device
    if not _has_gpu():
        if why := unusable_gpu():
            raise InputError(f"device={choice} needs a GPU. {why}")
        cause = "it sees no GPU" if torch.version.cuda else "it was built without CUDA"
        raise InputError(
            f"device={choice} needs a GPU, and torch {torch.__version__} cannot use one: {cause}.\n"
            "Check nvidia-smi and CUDA_VISIBLE_DEVICES, or use device=cpu."
        )
    visible = torch.cuda.device_count()
    index = _own_index(visible) if device.index is None else device.index
    if index >= visible:
        raise InputError(f"This process needs cuda:{index}, but only {visible} GPUs are visible. Start fewer ranks.")
    return torch.device("cuda", index)


def _has_gpu() -> bool:
    return torch.cuda.is_available() and not unusable_gpu()  # it calls a card available that it has no kernels for


def _own_index(visible: int) -> int:
    place = find_place()
    if visible == 1:  # Slurm often shows each task only its own GPU, which is then cuda:0 whatever the local rank
        return 0
    # With devices=[2, 3], Lightning makes GPU 2 the current one of local rank 0.
    if torch.cuda.is_initialized() and (place.local_rank is None or (place.launcher == "Lightning" and place.in_group)):
        return torch.cuda.current_device()
    return place.local_rank or 0
