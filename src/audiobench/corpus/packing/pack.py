"""Any corpus into shuffled, even webdataset shards, with a manifest and DALI's indexes."""

import glob
import json
import math
import random
import re
import shutil
import tarfile
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from itertools import count, pairwise
from pathlib import Path

from filelock import FileLock

from audiobench.corpus import audio
from audiobench.corpus.catalog import BadClipError, Catalog, Clip, Clips, is_audio
from audiobench.corpus.formats.packs import PACK_FILE, described
from audiobench.corpus.packing.encode import Store
from audiobench.corpus.packing.write import add_member
from audiobench.corpus.probe import bad_clip
from audiobench.corpus.storage.sources import ByteRange
from audiobench.defaults import PACKED_SHARD_BYTES
from audiobench.errors import InputError
from audiobench.result.answer import BadClip

SHARD_MULTIPLE = 8  # so that 1, 2, 4 or 8 readers get equally many
MAX_KEY_CHARACTERS = 80  # a USTAR name holds 100
LOCK_FILE = "lock"


@dataclass(frozen=True)
class Packed:
    clips: int
    shards: int
    seconds: float
    size_bytes: int
    bad: list[BadClip]


@dataclass(frozen=True)
class PackOptions:
    shards: int | None
    store: Store
    seed: int
    skip_bad: bool
    threads: int


def pack(catalog: Catalog, folder: Path, recipe: PackOptions, progress: Callable[[float], object]) -> Packed:
    """It is written under a hidden name, and takes its own only once it is whole."""
    require_empty_folder(folder)
    total = len(catalog.clips)
    suitable = SHARD_MULTIPLE * math.ceil((catalog.size_bytes + 1) / PACKED_SHARD_BYTES / SHARD_MULTIPLE)
    shards = recipe.shards or min(total, suitable)
    if shards > total:
        raise InputError(f"pack.shards={shards} is more than the {total} clips. Ask for fewer.")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with (
            tempfile.TemporaryDirectory(prefix=_unfinished_prefix(folder), dir=folder.parent) as scratch,
            FileLock(Path(scratch, LOCK_FILE)),
        ):
            partial = Path(scratch, "shards")
            partial.mkdir()
            packed = _Packer(_seekable(catalog, Path(scratch)), partial, recipe).run(shards, catalog.bad, progress)
            partial.rename(folder)  # refused by the system, if anything has appeared there meanwhile
    except OSError as error:
        raise InputError(f"Cannot write {folder}: {error.strerror}.") from None
    return packed


def remove_unfinished(folder: Path) -> list[Path]:
    """Remove what packs into `folder` left when they were killed. One that is still running holds its lock."""
    removed = []
    for scratch in folder.parent.glob(f"{glob.escape(_unfinished_prefix(folder))}*"):
        with suppress(OSError):  # a lock's timeout is one
            if (scratch / "shards").is_dir() and not scratch.is_symlink():
                with FileLock(scratch / LOCK_FILE, timeout=0):
                    shutil.rmtree(scratch / "shards")
                shutil.rmtree(scratch)
                removed.append(scratch)
    return removed


def _unfinished_prefix(folder: Path) -> str:
    return f".{folder.name}.unfinished-"


def require_empty_folder(folder: Path) -> None:
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise InputError(f"{folder} already exists, and is never overwritten. Choose another pack.to.")


class _Packer:
    def __init__(self, clips: Clips, folder: Path, recipe: PackOptions) -> None:
        self._clips = clips
        self._folder = folder
        self._recipe = recipe
        self._keys = list(_keys(clips))
        self._done: list[float] = []  # each packed clip's seconds
        self._bad: list[BadClip] = []
        self._stop = threading.Event()

    def run(self, shards: int, known_bad: list[BadClip], progress: Callable[[float], object]) -> Packed:
        order = random.Random(self._recipe.seed).sample(range(len(self._clips)), len(self._clips))
        edges = pairwise(number * len(order) // shards for number in range(shards + 1))
        with ThreadPoolExecutor(self._recipe.threads) as pool:
            writing = [pool.submit(self._write_shard, number, order[a:b]) for number, (a, b) in enumerate(edges)]
            try:
                while True:
                    ended, running = wait(writing, 0.2, FIRST_EXCEPTION)
                    if not running or any(future.exception() for future in ended):
                        break
                    progress(len(self._done) / len(order))
            finally:
                self._stop.set()
        with (self._folder / "manifest.jsonl").open("wb") as manifest:
            for future in writing:
                with future.result().open("rb") as rows:
                    shutil.copyfileobj(rows, manifest)
                future.result().unlink()
        if not self._done:
            raise InputError(f"No clip can be read. One is {self._bad[0].location}: {self._bad[0].cause}.")
        shards = len(list(self._folder.glob("*.tar")))
        bad = known_bad + sorted(self._bad, key=lambda clip: clip.id)
        size_bytes = sum(tar.stat().st_size for tar in self._folder.glob("*.tar"))
        facts = described(self._recipe.store.features) | {"clips": len(self._done), "shards": shards}
        facts_text = json.dumps(facts | {"seed": self._recipe.seed, "skipped": [vars(clip) for clip in bad]}, indent=1)
        (self._folder / PACK_FILE).write_text(facts_text + "\n")
        return Packed(len(self._done), shards, math.fsum(self._done), size_bytes, bad)

    def _write_shard(self, number: int, positions: Sequence[int]) -> Path:
        """Write one shard, and return the file of its manifest rows."""
        tar = self._folder / f"shard-{number:06d}.tar"
        index = []
        with tarfile.open(tar, "w", format=tarfile.USTAR_FORMAT) as archive, tar.with_suffix(".rows").open("w") as rows:
            for at in positions:
                if self._stop.is_set():
                    break
                clip = self._clips[at]
                key = self._keys[at]
                try:
                    extension, data, seconds = self._recipe.store.encode(clip, audio.read(clip))
                except BadClipError as error:
                    if not self._recipe.skip_bad:
                        raise
                    self._bad.append(bad_clip(error))
                    continue
                seconds = math.ceil(seconds * 1e7 + 0.5) / 1e7  # readers round a duration down to a sample
                facts = {"source_id": clip.id, "duration": seconds}
                texts = {}
                if clip.text is not None:
                    facts["text"] = clip.text
                    texts["txt"] = clip.text.encode(errors="replace")
                members = {extension: data, "json": json.dumps(facts).encode(), **texts}
                offsets = {kind: add_member(archive, f"{key}.{kind}", part) for kind, part in members.items()}
                index.append(" ".join(f"{kind} {offsets[kind]} {len(members[kind])} {key}.{kind}" for kind in members))
                rows.write(json.dumps({"audio_filepath": f"{key}.{extension}", "shard_id": number} | facts) + "\n")
                self._done.append(seconds)
        if index:
            tar.with_suffix(".idx").write_text("\n".join([f"v1.2 {len(index)}", *index]) + "\n")
        else:  # all its clips were bad
            tar.unlink()
        return tar.with_suffix(".rows")


def _keys(clips: Clips) -> Iterator[str]:
    """Make each id unique and safe for every reader: webdataset ends a key at a dot, and DALI's index at a space."""
    taken: set[str] = set()
    numbers = count(2)
    for clip in clips:
        name = clip.id.rpartition(".")[0] if is_audio(clip.id) else clip.id
        key = stem = re.sub(r"[^A-Za-z0-9_-]", "_", name)[-MAX_KEY_CHARACTERS:].strip("_") or "clip"
        while key in taken:
            key = f"{stem}-{next(numbers)}"
        taken.add(key)
        yield key


def _seekable(catalog: Catalog, scratch: Path) -> Clips:
    """Shuffling reads at random, which gzipped tars and row groups cannot serve. They are unpacked first."""
    if not catalog.is_sequential:
        return catalog.clips

    def unpacked() -> Iterator[Clip]:
        with (scratch / "recordings").open("wb") as file:
            last = None
            for clip, encoded in audio.read_many(catalog.clips):
                assert encoded is not None
                if encoded is not last:
                    offset = file.tell()
                    last = encoded
                    file.write(encoded)
                yield clip._replace(source=ByteRange(file.name, len(encoded), clip.source.file_name, offset))

    return Clips.of(unpacked())
