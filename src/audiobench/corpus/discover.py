"""`data.path` to a catalog: recognise the layout, and hand it to its reader."""

import glob
import os
from pathlib import Path

from braceexpand import UnbalancedBracesError, braceexpand

from audiobench.corpus.catalog import AUDIO_FORMATS, UNSUPPORTED_FORMATS, Catalog, is_audio
from audiobench.corpus.folder import files_under, read_files
from audiobench.corpus.manifest import read_manifest
from audiobench.corpus.shards import is_tar, read_shards
from audiobench.errors import InputError

MANIFEST_SUFFIXES = (".json", ".jsonl", ".ndjson", ".manifest")
_EXPECTED = f"Point data.path at audio files ({', '.join(sorted(AUDIO_FORMATS))}), a NeMo manifest, or .tar shards."


def discover(path: str, layout: str = "auto") -> Catalog:
    """`layout` only chooses between files and shards where `path` holds both."""
    try:
        catalog = _read(path, layout)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or path}: {error.strerror}.") from None
    if not catalog.clips:
        raise InputError(f"{path} holds no audio clips.\n{_EXPECTED}")
    for clip in catalog.clips:
        if clip.format in UNSUPPORTED_FORMATS:
            raise InputError(f"{clip.location} is {clip.format.upper()}, which is not supported. Convert it to FLAC.")
    return catalog


def _read(path: str, layout: str) -> Catalog:
    matches = _expand(path)
    if len(matches) == 1 and matches[0].is_file() and matches[0].suffix.lower() in MANIFEST_SUFFIXES:
        return read_manifest(matches[0])
    files = [file for match in matches for file in (files_under(match) if match.is_dir() else [match])]
    tars, audio = [file for file in files if is_tar(file.name)], [file for file in files if is_audio(file.name)]
    if tars and audio and layout == "auto":
        raise InputError(f"{path} holds both audio files and tars. Choose with data=local or data=tarred.")
    if tars and not (audio and layout == "local"):
        return read_shards(tars)
    folders = [(match if match.is_dir() else match.parent).absolute() for match in matches]
    return read_files([file.absolute() for file in audio], Path(os.path.commonpath(folders)))


def _expand(path: str) -> list[Path]:
    if "://" in path:
        raise InputError("data.path is a URL, and only local paths are supported. Mount or copy the data.")
    if not path.strip():
        raise InputError(f"data.path is empty. {_EXPECTED}")
    path = os.path.expanduser(path)  # noqa: PTH111 - a pattern is not yet a path
    if Path(path).exists():
        return [Path(path)]
    try:
        patterns = list(braceexpand(path.replace("_OP_", "{").replace("_CL_", "}")))  # NeMo's spelling of braces
    except UnbalancedBracesError:
        patterns = [path]
    matches = []
    for pattern in patterns:
        found = [pattern] if Path(pattern).exists() else sorted(glob.glob(pattern, recursive=True))  # noqa: PTH207
        if not found:
            raise InputError(f"data.path: {pattern} does not exist (the working folder is {Path.cwd()}).")
        matches += found
    unique = dict.fromkeys(map(Path, matches))
    # `**` matches a folder and also what it holds.
    return [match for match in unique if not any(parent in unique for parent in match.parents)]
