"""Folders that are made once, and that several processes may ask for at the same moment."""

import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import get_args

from filelock import FileLock
from platformdirs import user_cache_path

from audiobench.corpus.catalog import Layout
from audiobench.errors import InputError

MAX_SAMPLES_BYTES = 8 * 2**30
IN_USE_SECONDS = 3600  # a sample that was asked for this lately may still be being timed


def cached_folder(cache_dir: str | None, name: str, fill: Callable[[Path], None]) -> Path:
    """Give the folder `name` in the cache, made by `fill` if it is new. It takes that name only once it is whole.

    `fill` runs under the lock of the whole cache, so it cannot make another cached folder.
    """
    root = cache_root(cache_dir)
    folder = root / name
    partial = root / f".{name}.partial"
    if folder.is_dir():
        with suppress(OSError):  # another user's cache may be read-only
            os.utime(folder)
        return folder
    try:
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(root / ".lock"):
            if not folder.is_dir():
                _prune(root)
                try:
                    partial.mkdir()
                    fill(partial)
                    partial.rename(folder)
                finally:
                    shutil.rmtree(partial, ignore_errors=True)
    except OSError as error:
        raise InputError(f"Cannot write to the cache {root}: {error.strerror}. Set data.cache_dir.") from None
    return folder


def cache_root(cache_dir: str | None) -> Path:
    return (Path(cache_dir).expanduser() if cache_dir else user_cache_path("audiobench")).absolute()


def _prune(root: Path) -> None:
    """Remove what killed processes left, and the samples used longest ago. Only our own names are touched."""
    digest = "[0-9a-f]" * 16
    for partial in (*root.glob(f".sample-*-{digest}.partial"), *root.glob(".builtin-*.partial")):
        shutil.rmtree(partial, ignore_errors=True)
    samples = [folder for layout in get_args(Layout) for folder in root.glob(f"sample-{layout}-{digest}")]
    total_bytes = 0
    for folder in sorted(samples, key=lambda folder: -folder.stat().st_mtime):
        total_bytes += sum(file.stat().st_size for file in folder.iterdir())
        if total_bytes > MAX_SAMPLES_BYTES and time.time() - folder.stat().st_mtime > IN_USE_SECONDS:
            # Renamed first, so that a half-removed sample never passes for a whole one.
            shutil.rmtree(folder.rename(root / f".{folder.name}.partial"), ignore_errors=True)
