"""Folders that are made once, and that several processes may ask for at the same moment."""

import shutil
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

from audiobench.errors import InputError


def cached_folder(cache_dir: str | None, name: str, fill: Callable[[Path], None]) -> Path:
    """The folder `name` in the cache, made by `fill` if it is new. It takes that name only once it is whole."""
    root = (Path(cache_dir).expanduser() if cache_dir else user_cache_path("audiobench")).absolute()
    folder, partial = root / name, root / f".{name}.partial"
    if folder.is_dir():
        return folder
    try:
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(root / f".{name}.lock"):
            if not folder.is_dir():
                shutil.rmtree(partial, ignore_errors=True)  # left by a process that was killed
                try:
                    partial.mkdir()
                    fill(partial)
                    partial.rename(folder)
                finally:
                    shutil.rmtree(partial, ignore_errors=True)
    except OSError as error:
        raise InputError(f"Cannot write to the cache {root}: {error.strerror}. Set data.cache_dir.") from None
    return folder
