"""Clips, and the catalog that holds them."""

import hashlib
import marshal
import random
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any, Literal, NamedTuple, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from audiobench.corpus.storage import paths, remote
from audiobench.corpus.storage.sources import UNKNOWN, Source
from audiobench.errors import InputError
from audiobench.result.answer import BadClip, Reading
from audiobench.result.checks import Contents

Layout = Literal["local", "tarred", "parquet", "arrow"]

# A file of one of these names is a clip, even if it turns out to be a bad one. Any other is judged by its content.
AUDIO_FORMATS = frozenset(
    ("wav", "flac", "mp3", "ogg", "oga", "opus", "m4a", "aac", "webm", "mka", "sph", "aif", "aiff", "aifc", "w64",
     "caf", "au", "wma", "amr", "ac3", "wv", "ape", "tta", "shn")
)  # fmt: skip
MAX_TRANSCRIPT_CHARACTERS = 2**20  # about 18 hours of speech
SIZED_FILES = 200  # of those whose size the listing did not give, to estimate the rest


class Clip(NamedTuple):
    id: str
    source: Source
    offset_seconds: float = 0.0
    duration_seconds: float | None = None  # None: to the end
    seconds: float = 0.0  # its length, if stated or probed
    channel: int | None = None  # None: all of them
    text: str | None = None
    perturbation: tuple[float, float] | None = None  # the factors of its speed and its volume
    frame_rate_hz: float | None = None  # set if its source holds features, and not audio

    @property
    def format(self) -> str:
        return format_of(self.source.file_name)

    @property
    def is_segment(self) -> bool:
        return self.offset_seconds > 0 or self.duration_seconds is not None or self.channel is not None

    @property
    def speed(self) -> float:
        return self.perturbation[0] if self.perturbation else 1.0

    def without_text(self) -> "Clip":
        """Give a clip that is equal for a listed one and the same once it is read, which may bring its transcript."""
        return self._replace(text=None)


class Clips(Sequence[Clip]):
    """Clips in a few flat arrays. As a list, a million would take a gigabyte, which each forked worker would copy."""

    def __init__(self, records: bytearray, types: list[type[Source]], rows: NDArray[Any]) -> None:
        self._records = records
        self._types = types
        self._rows = rows

    @classmethod
    def of(cls, clips: Iterable[Clip]) -> "Clips":
        records = bytearray()
        numbers = array("q")
        seconds = array("d")
        types: dict[type[Source], int] = {}
        shards: dict[object, int] = {}
        kinds: dict[tuple[object, ...], int] = {}
        for clip in clips:
            if clip.text and len(clip.text) > MAX_TRANSCRIPT_CHARACTERS:
                limit = f"{MAX_TRANSCRIPT_CHARACTERS:,} characters"
                raise InputError(f"The transcript of {clip.id[:200]} is longer than the limit of {limit}.")
            start = len(records)
            source = clip.source
            stored = (types.setdefault(type(source), len(types)), *vars(source).values())
            records += marshal.dumps((clip.id, stored, *clip[2:]))
            kind = kinds.setdefault(_kind_of(clip), len(kinds))
            shard = shards.setdefault(source.shard, len(shards)) if source.in_shard else 0
            numbers.extend((start, len(records), source.size_bytes, shard, hash(stored), kind))
            seconds.append(clip.seconds)
        names = ("start", "end", "size_bytes", "shard", "recording", "kind")
        rows = np.empty(len(seconds), [*((name, "i8") for name in names), ("seconds", "f8")])
        for name, values in zip(names, np.array(numbers).reshape(-1, len(names)).T, strict=True):
            rows[name] = values
        rows["seconds"] = seconds
        return cls(records, list(types), rows)

    def __len__(self) -> int:
        return len(self._rows)

    @overload
    def __getitem__(self, at: int) -> Clip: ...
    @overload
    def __getitem__(self, at: slice) -> "Clips": ...
    def __getitem__(self, at: int | slice) -> "Clip | Clips":
        if isinstance(at, slice):
            return Clips(self._records, self._types, self._rows[at])
        start, end, *_, seconds = self._rows[at].item()
        name, (kind, *fields), offset, duration, _, *rest = marshal.loads(self._records[start:end])
        return Clip(name, self._types[kind](*fields), offset, duration, seconds, *rest)

    def take(self, positions: ArrayLike) -> "Clips":
        return Clips(self._records, self._types, self._rows[np.asarray(positions, int)])

    def joined(self, parts: Iterable["Clips"]) -> "Clips":
        """Join `parts`, which are all parts of these clips, one after another."""
        return Clips(self._records, self._types, np.concatenate([self._rows[:0], *(part._rows for part in parts)]))

    def is_part_of(self, whole: "Clips") -> bool:
        return self._records is whole._records

    def detached(self) -> "Clips":
        """Make them small enough to send to a process that has their whole. There they are `attached`."""
        return Clips(bytearray(), [], self._rows)

    def attached(self, whole: "Clips") -> "Clips":
        return Clips(whole._records, whole._types, self._rows)

    def with_seconds(self, seconds: ArrayLike) -> "Clips":
        return self._with("seconds", seconds)

    def with_sizes(self, sizes: ArrayLike) -> "Clips":
        return self._with("size_bytes", sizes)

    def _with(self, name: str, values: ArrayLike) -> "Clips":
        rows = self._rows.copy()
        rows[name] = values
        return Clips(self._records, self._types, rows)

    @property
    def seconds(self) -> NDArray[np.float64]:
        return self._rows["seconds"]

    @property
    def sizes(self) -> NDArray[np.int64]:
        """Of each clip's whole recording; UNKNOWN where the listing did not give it."""
        return self._rows["size_bytes"]

    @property
    def recording_numbers(self) -> NDArray[np.int64]:
        """Equal for the clips of one recording."""
        return self._rows["recording"]

    def longest(self, count: int) -> NDArray[np.intp]:
        """Give their positions, in order. Sizes stand in where durations are not known."""
        return np.sort(np.argsort(self.seconds if self.seconds.all() else self.sizes, kind="stable")[-count:])

    def by_shard(self) -> Iterator["Clips"]:
        """Give the clips, split wherever the next is in another shard."""
        edges = [0, *(np.flatnonzero(np.diff(self._rows["shard"])) + 1).tolist(), len(self)]
        return (self[start:end] for start, end in pairwise(edges) if end > start)

    def shard_numbers(self) -> set[int]:
        return set(np.unique(self._rows["shard"]).tolist())

    def kinds(self) -> list[int]:
        """Give the position of one clip for each format, and for each way of storing or cutting it."""
        return sorted(np.unique(self._rows["kind"], return_index=True)[1].tolist())

    def recordings(self) -> "Clips":
        """Give one clip of each recording."""
        return self.take(np.sort(np.unique(self._rows["recording"], return_index=True)[1]))

    def stored_bytes(self) -> int:
        """Give their size in storage. It is estimated if there are many files of unknown size."""
        recordings = self.recordings()
        unknown = np.flatnonzero(recordings.sizes == UNKNOWN).tolist()
        sample = random.Random(0).sample(unknown, min(len(unknown), SIZED_FILES))
        sized = sum(size or 0 for size in paths.sizes_of([recordings[at].source.path for at in sample]))
        return int(recordings.sizes.clip(min=0).sum() + sized * len(unknown) / max(1, len(sample)))


@dataclass(frozen=True)
class StoredFeatures:
    bins: int
    frame_rate_hz: float
    stages: list[dict[str, Any]] | None = None  # that made them, with their keys; None if another tool did


@dataclass(frozen=True)
class Catalog:
    """Every clip of a corpus. A shard's clips stand together, in their stored order."""

    layout: Layout
    clips: Clips
    source: str = ""  # what the layout was recognised as
    out_of_range: int = 0  # clips left out for their duration
    bad: list[BadClip] = field(default_factory=list)  # left out under data.on_error=skip
    contents: Contents | None = None  # if its headers have been read
    unread_shards: int = 0  # if it lists only some of the shards
    reading: Reading = field(default_factory=Reading)
    entry_seconds: tuple[float, ...] = ()  # the longest clip of each entry of data.path, if that was asked for
    fewest_shards: int = 0  # that any of those entries has
    features: StoredFeatures | None = None  # if its clips are those, and not audio

    @property
    def has_row_groups(self) -> bool:
        """Whether its shards are the row groups of Parquet files, or the record batches of Arrow ones."""
        return self.layout in ("parquet", "arrow")

    @cached_property
    def shards(self) -> int:
        return sum(1 for _ in self.clips.by_shard()) if self.layout != "local" else 0

    @cached_property
    def size_bytes(self) -> int:
        return self.clips.stored_bytes()

    @property
    def whole_bytes(self) -> int:
        """With an estimate for the shards that it does not list."""
        return round(self.size_bytes * (1 + self.unread_shards / max(1, self.shards)))

    @cached_property
    def examples(self) -> list[Clip]:
        """A clip for each format, and for each way of storing or cutting it."""
        return [self.clips[at] for at in self.clips.kinds()]

    @property
    def is_remote(self) -> bool:
        return any(paths.is_remote(clip.source.path) for clip in self.examples)

    @property
    def is_sequential(self) -> bool:
        return any(clip.source.is_sequential for clip in self.examples)

    def fingerprint(self) -> str:
        """Give a digest that is equal for the same clips in the same order, wherever they are mounted."""
        digest = hashlib.sha256()
        for clip in self.clips:
            digest.update(ascii((clip.id, *list(vars(clip.source).values())[1:], clip.duration_seconds)).encode())
        return digest.hexdigest()


def _kind_of(clip: Clip) -> tuple[object, ...]:
    """Give all that a backend may go by when it chooses a reader for the clip."""
    source = clip.source
    path = source.path
    url = "://" in path and (path.partition(":")[0], remote.is_plain(path))
    is_utf8 = path.isascii() or path.isprintable()
    cut = (clip.is_segment, clip.channel is None, clip.perturbation is None)
    return type(source), source.is_sequential, url, is_utf8, format_of(source.file_name), cut


def format_of(name: str) -> str:
    if "://" in name:
        name = name.partition("?")[0]
    stem, _, extension = name.rpartition("/")[2].rpartition(".")
    return extension.lower() if stem else ""


def is_audio(name: str) -> bool:
    """Judge a file by its name. macOS leaves a `._` file of metadata beside each real one."""
    return format_of(name) in AUDIO_FORMATS and not name.rpartition("/")[2].startswith("._")


def segment_id(name: str, offset_seconds: float) -> str:
    return f"{name}@{offset_seconds:.10g}" if offset_seconds else name


class BadClipError(InputError):
    """One clip is missing or damaged. A failure of the storage is no such error, and is never skipped."""

    def __init__(self, clip: Clip, cause: str) -> None:
        remedy = "Repair it, remove it from the corpus, or set data.on_error=skip."
        super().__init__(f"Cannot read the clip {clip.source.location}: {cause}.\n{remedy}")
        self.clip = clip
        self.cause = cause

    def __reduce__(self) -> tuple[Any, ...]:
        return BadClipError, (self.clip, self.cause)
