"""Loose audio files."""

import os
from collections.abc import Iterator
from pathlib import Path

from audiobench.corpus.catalog import Catalog, Clip
from audiobench.errors import InputError


def files_under(folder: Path, _above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Every file at any depth, in name order. Links are followed; hidden names are passed over."""
    real = folder.resolve()
    if real in _above:  # a link back to a parent
        return
    with os.scandir(folder) as scan:
        entries = sorted((entry for entry in scan if not entry.name.startswith(".")), key=lambda entry: entry.name)
    for entry in entries:
        if entry.is_dir():
            yield from files_under(Path(entry.path), _above | {real})
        else:
            yield Path(entry.path)


def read_files(files: list[Path], root: Path) -> Catalog:
    """A clip's id is its path below `root`."""
    clips = []
    for file in files:
        if not file.is_file():
            raise InputError(f"{file} is a broken link, or not a regular file. Repair it, or remove it.")
        clips.append(Clip(file.relative_to(root).as_posix(), str(file.absolute()), file.stat().st_size))
    return Catalog("local", clips)
