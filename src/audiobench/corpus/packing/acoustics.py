"""Small synthetic sets of noise and of room responses, with the cost of real ones."""

import io
from pathlib import Path
from typing import Literal

import numpy as np
import soundfile
from numpy.typing import NDArray

from audiobench.corpus.packing.builtin import RATE_HZ
from audiobench.corpus.packing.cache import cached_folder
from audiobench.corpus.packing.write import write_clips

RECORDINGS = 32
NOISE_SECONDS = (4, 30)  # some are shorter than a clip, and some longer
DECAY_SECONDS = (0.2, 0.9)  # by 60 dB, as in small and medium rooms


def builtin_acoustics(kind: Literal["noise", "responses"], cache_dir: str | None) -> Path:
    """Make a folder of 16-bit WAV files, as MUSAN and the usual sets of responses are."""

    def encoded(seed: int) -> tuple[str, bytes]:
        make = _noise if kind == "noise" else _response
        samples = make(np.random.default_rng(seed))
        file = io.BytesIO()
        soundfile.write(file, 0.9 * samples / np.abs(samples).max(), RATE_HZ, "PCM_16", format="WAV")
        return f"{seed:03d}.wav", file.getvalue()

    named = map(encoded, range(RECORDINGS))
    return cached_folder(cache_dir, f"builtin-{kind}-1", lambda folder: write_clips(named, RECORDINGS, "local", folder))


def _noise(rng: np.random.Generator) -> NDArray[np.float64]:
    """Make a noise from white to brown, and slowly swelling."""
    count = int(rng.uniform(*NOISE_SECONDS)) * RATE_HZ
    spectrum = np.fft.rfft(rng.standard_normal(count)) / (50 + np.fft.rfftfreq(count, 1 / RATE_HZ)) ** rng.random()
    return np.fft.irfft(spectrum, count) * (1.5 + np.sin(np.arange(count) / RATE_HZ * rng.uniform(0.5, 4)))


def _response(rng: np.random.Generator) -> NDArray[np.float64]:
    """Make the direct sound after a few milliseconds, and a tail that decays."""
    seconds = np.arange(RATE_HZ) / RATE_HZ
    delay = int(rng.uniform(0.002, 0.02) * RATE_HZ)
    tail = rng.uniform(0.02, 0.1) * rng.standard_normal(RATE_HZ) * 10 ** (-3 * seconds / rng.uniform(*DECAY_SECONDS))
    return np.concatenate([np.zeros(delay), [1.0], tail])[:RATE_HZ]
