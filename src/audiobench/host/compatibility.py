"""Where the installed torch or DALI does not suit this host, in words, with the command that mends it."""

import os
import re
import sys
from importlib import metadata
from importlib.util import find_spec
from typing import Any

from audiobench.errors import InputError
from audiobench.host.drivers import LEAST_DRIVER, Card, find_cards, fitting_build

DALI_DISTRIBUTIONS = ("nvidia-dali-cuda120", "nvidia-dali-cuda130")
# What every built-in loader imports, and the light install leaves out.
LOADER_PACKAGES = ("braceexpand", "filelock", "fsspec", "scipy", "soundfile", "soxr", "tenacity", "torch", "xopen")


def require_loader_packages() -> None:
    if absent := [name for name in LOADER_PACKAGES if not find_spec(name)]:
        raise InputError(
            f"audiobench's own loaders need {', '.join(absent)} and more, which the light install leaves out.\n"
            "In audiobench's checkout, run: python scripts/install.py"
        )


def unusable_gpu() -> str | None:
    """Say why the torch that is imported cannot use this host's GPU. None if it can, or if there is no GPU."""
    torch = sys.modules.get("torch")
    if torch is None or not (cards := find_cards()):
        return None
    card = cards[0]
    lead = f"This host has a GPU ({cards[0].name}) that torch {torch.__version__} cannot use:"
    if torch.cuda.is_available():
        if any(_has_kernels(torch, card) for card in cards):
            return None
        cause = "it has no kernels for compute capability {}.{}".format(*card.capability or ())
    elif not torch.version.cuda:
        cause = "it was built without CUDA"
    elif card.driver < (least := LEAST_DRIVER.get(int(torch.version.cuda.partition(".")[0]), 0)):
        cause = f"its CUDA {torch.version.cuda} needs driver {least} or later, and the driver is {card.driver}"
    elif (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return f"{lead} CUDA finds no device with CUDA_VISIBLE_DEVICES={visible!r}. Unset it, or ask your scheduler."
    else:
        return f"{lead} CUDA does not start. To see why, run: python -c 'import torch; torch.cuda.init()'"
    if build := fitting_build(cards):
        return f"{lead} {cause}. To use it, run: pip install --force-reinstall {' '.join(build.requirements)}"
    return f"{lead} {cause}. To use it, upgrade the driver to {LEAST_DRIVER[12]} or later."


def dali_warnings(*, on_gpu: bool) -> list[str]:
    found = {name: version for name in DALI_DISTRIBUTIONS if (version := installed_version(name))}
    warnings = []
    if len(found) > 1:
        warnings.append(
            f"Both {' and '.join(found)} are installed. They share their files, so the later has overwritten the "
            f"other. Run pip uninstall {' '.join(found)}, and then install the one that you want."
        )
    if on_gpu and "nvidia.dali" in sys.modules:  # in every version up to 2.4, the latest that was read
        warnings.append(
            "DALI synchronises the GPU from a thread when a batch is freed, which breaks CUDA graph capture, as in "
            "torch.compile's reduce-overhead mode. With CUDA graphs, use backend=torch_fast backend.features=device."
        )
    return warnings


def installed_version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def _has_kernels(torch: Any, card: Card) -> bool:
    """Machine code (sm_80) serves its own generation of cards from that one up, and PTX (compute_80) all later ones."""
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    if not (built and card.capability):
        return True
    return any(
        (int(major), int(minor)) <= card.capability and (kind == "compute" or int(major) == card.capability[0])
        for kind, major, minor in built
    )
