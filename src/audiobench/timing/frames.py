"""Whose code a frame is, and what kind of work it does."""

import re
import site
import sys
import sysconfig
from functools import cache
from pathlib import Path

from audiobench.result.hotspots import Category

# The first that matches a frame's module and function, or the names that a line calls.
_CATEGORIES: dict[Category, str] = {
    "sampler": r"_next_index",
    "hand-over": r"multiprocessing/|pin_memory|share_memory|torch/storage|_multiprocessingdataloaderiter",
    "reading": r"tarfile|tariterators|gopen|fsspec|gzip|zipfile|socket|ssl|http|urllib|requests|boto|arrow|sqlite|lmdb"
    r"|h5py|json|pathlib|read_bytes|(?<![\w.])open\(|np\.load|npyio|torch\.load|serialization",
    "resampling": r"resampl|soxr",
    "tokenising": r"tokeni[sz]|sentencepiece|tiktoken|g2p|phonemi",
    "decoding": r"decod|soundfile|sf\.read|torchcodec|(audio|librosa)\.load|load_audio|miniaudio|pydub|audioread"
    r"|wavfile|wave\.py|ffmpeg|datasets/features/",
    "augmentation": r"augment|perturb|noise|reverb|audiomentations|masking|pitch_?shift|time_?stretch",
    "features": r"feature|fbank|mfcc|(?<![a-z])(log)?mel|spectro|fft|stft|kaldi\.py",
    "collation": r"collat|pad_sequence|torch\.stack",
}
_PATTERNS = {category: re.compile(pattern) for category, pattern in _CATEGORIES.items()}
_PACKAGE_FOLDERS = ("site-packages", "dist-packages")


@cache
def is_own(file: str) -> bool:
    """The user's code is all but the standard library, installed packages and audiobench. What they run is theirs."""
    if file.startswith("<") or not Path(file).is_absolute():  # generated, frozen or compiled
        return file in ("<string>", "<stdin>") and not hasattr(sys.modules["__main__"], "__file__")
    path = Path(file)
    if path.is_relative_to(Path(__file__).parents[1]):
        return False
    if (started := _started_package()) and path.is_relative_to(started):
        return True
    roots = [sysconfig.get_path("stdlib"), *site.getsitepackages()]
    return not (set(_PACKAGE_FOLDERS) & set(path.parts) or any(map(path.is_relative_to, roots)))


def _started_package() -> Path | None:
    """Find the package that `python -m` runs. A module named `__main__` is a tool's, which runs the user's code."""
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    if not (spec and spec.origin) or spec.name.endswith("__main__"):
        return None
    return Path([spec.origin, *Path(spec.origin).parents][spec.name.count(".")])


@cache
def library_path(file: str) -> str:
    """Give it without the folders that lead to the library, whose names say nothing of its work."""
    roots = [root for root in map(Path, sys.path) if root.is_absolute() and Path(file).is_relative_to(root)]
    return str(Path(file).relative_to(max(roots, key=lambda root: len(root.parts)))) if roots else file


@cache
def category_of(name: str) -> Category:
    return next((category for category, pattern in _PATTERNS.items() if pattern.search(name.lower())), "other")
