"""What a GPU graph needs of its host. DALI loads these on first use, and fails there with no word on what to do."""

from nvidia import dali

from audiobench.backends.dali.graph import features_device
from audiobench.backends.job import Job
from audiobench.errors import InputError
from audiobench.host.compatibility import dali_warnings
from audiobench.host.drivers import LEAST_DRIVER, find_cards
from audiobench.pipeline.stages.spectrogram import Spectrogram

CUDA = dali.__cuda_version__ // 1000  # the major version that this DALI was built for
CUDA_13_CAPABILITY = (7, 5)  # the oldest card that CUDA 13 compiles for
CUFFT_PACKAGE = "nvidia-cufft-cu12" if CUDA == 12 else "'nvidia-cufft<13'"


def require_gpu_support(job: Job) -> None:
    """Raise InputError, with the command that mends it, if the job's graph cannot run on this host's GPU."""
    if problem := _driver_problem() or _missing_cufft(job):
        raise InputError("\n".join([problem, *dali_warnings(on_gpu=False)]))


def _driver_problem() -> str | None:
    cards = find_cards() if CUDA >= 13 else ()  # any card that torch runs on suits the CUDA 12 build
    if all(card.driver >= LEAST_DRIVER[13] and (card.capability or (0, 0)) >= CUDA_13_CAPABILITY for card in cards):
        return None
    return (
        f"This DALI is built for CUDA {CUDA}, which needs driver {LEAST_DRIVER[13]} and a card newer than the V100. "
        f"This host has driver {cards[0].driver} and {cards[0].name}. Run:\n"
        f"  pip uninstall nvidia-dali-cuda{CUDA}0 && pip install nvidia-dali-cuda120 nvidia-cufft-cu12"
    )


def has_cufft() -> bool:
    """Tell whether DALI can load cuFFT, which needs no GPU. Its other libraries are for images, video and arrays."""
    return bool(dali.backend.GetCufftVersion() > 0)


def _missing_cufft(job: Job) -> str | None:
    if features_device(job) != "cuda" or not job.pipeline.find(Spectrogram) or has_cufft():
        return None
    return (
        f"DALI needs cuFFT for CUDA {CUDA} to compute features on the GPU, and cannot load it. Run:\n"
        f"  pip install {CUFFT_PACKAGE}\n"
        "Or use backend=dali_cpu, which needs none."
    )
