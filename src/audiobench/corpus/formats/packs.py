"""`pack.json`, which says what `pack` wrote in a folder."""

import json
from dataclasses import asdict

from audiobench.corpus.catalog import StoredFeatures
from audiobench.corpus.storage import paths, remote
from audiobench.errors import InputError
from audiobench.schema import parse

PACK_FILE = "pack.json"
AUDIO_VERSION = 1  # a pack of audio stays in the format that every version reads
FEATURES_VERSION = 2


def described(features: StoredFeatures | None) -> dict[str, object]:
    if features:
        return {"format_version": FEATURES_VERSION, "features": asdict(features)}
    return {"format_version": AUDIO_VERSION}


def require_whole(home: str, shards: int | None, one_file: str) -> StoredFeatures | None:
    """Give the features that it holds, if any. `shards` is how many are there, if they should all be."""
    if shards is None and remote.is_http(home) and ("?" in one_file or "/shard-" not in one_file):
        return None  # a server may refuse a guess
    file = paths.join(home, PACK_FILE)
    if not paths.is_there(file):
        return None
    content = paths.read_file(file)
    try:
        facts = json.loads(content)
        version = int(facts["format_version"])
        written = int(facts["shards"])
    except (ValueError, LookupError, TypeError, OverflowError):
        return None  # another program's file of that name
    if version > FEATURES_VERSION:
        raise InputError(
            f"{file} has format version {version}, and this audiobench reads {FEATURES_VERSION}. Upgrade it."
        )
    if shards is not None and shards < written:
        raise InputError(f"{file} says {written} shards, and {shards} are there. Copy the whole set.")
    return parse(StoredFeatures, facts.get("features"), f"{file}: features") if version == FEATURES_VERSION else None
