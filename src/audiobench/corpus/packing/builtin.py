"""The built-in corpus: synthetic clips with the cost, not the meaning, of read speech."""

import io
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import soundfile
from numpy.typing import NDArray

from audiobench.corpus.catalog import Layout
from audiobench.corpus.packing.cache import cached_folder
from audiobench.corpus.packing.write import write_clips

NAME = "builtin-1"  # count up whenever the sound changes, so that no cache serves the old one
CLIPS = 256
RATE_HZ = 16_000
_FORMANT_RANGES_HZ = ((300, 800), (900, 2300), (2400, 3200))


def builtin_folder(layout: Layout, cache_dir: str | None) -> Path:
    """Give the corpus in one layout. Both layouts hold the same FLAC files."""

    def fill(folder: Path) -> None:
        with ThreadPoolExecutor(4) as pool:
            named = list(pool.map(lambda number: (f"{number:06d}.flac", synthetic_flac(number)), range(CLIPS)))
        write_clips(named, CLIPS, "local", folder / "local")
        write_clips(named, CLIPS, "tarred", folder / "tarred")

    return cached_folder(cache_dir, NAME, fill) / layout


def synthetic_flac(seed: int) -> bytes:
    rng = np.random.default_rng(seed)
    # As in audiobook corpora: most clips lie just under a cap, and a tail of short ones lies below.
    seconds = np.clip(rng.normal(14.3, 1.4), 10, 17) if rng.random() < 0.72 else rng.uniform(1.5, 12)
    encoded = io.BytesIO()
    soundfile.write(encoded, _utterance(rng, int(seconds * RATE_HZ)), RATE_HZ, "PCM_16", format="FLAC")
    return encoded.getvalue()


def _utterance(rng: np.random.Generator, samples: int) -> NDArray[np.float64]:
    """Make vowels, fricatives and pauses over room noise: a pulse train or a hiss, through three resonances."""
    from scipy.signal import lfilter  # slow to import, and needed once

    pitch_hz = rng.uniform(90, 230)
    sounds = []
    length = 0
    while length < samples:
        count = int(rng.uniform(0.06, 0.28) * RATE_HZ)
        kind = rng.random()
        sound = rng.standard_normal(count)
        if kind < 0.62:
            cycles = np.cumsum(pitch_hz * np.linspace(rng.uniform(0.85, 1.2), rng.uniform(0.85, 1.2), count)) / RATE_HZ
            poles = [0.96 * np.exp(2j * np.pi * rng.uniform(*span) / RATE_HZ) for span in _FORMANT_RANGES_HZ]
            source = np.diff(np.floor(cycles), prepend=0) + 0.03 * sound
            sound = lfilter([1, -0.9], np.poly([*poles, *np.conj(poles)]).real, source)
        loudness = 0.0
        if kind < 0.8:
            loudness = rng.uniform(0.03, 0.12) if kind < 0.62 else rng.uniform(0.003, 0.02)
        sounds.append(sound / sound.std() * loudness * np.sqrt(np.hanning(count)))
        length += count
    room = rng.standard_normal(samples) * rng.uniform(0.0003, 0.0012)
    return np.asarray(np.concatenate(sounds)[:samples] + room).clip(-1, 1)
