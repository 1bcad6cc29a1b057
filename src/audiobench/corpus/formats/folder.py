"""Loose audio files, with the transcripts that lie beside them."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from urllib.parse import unquote

from audiobench.corpus.catalog import Clip, format_of, is_audio
from audiobench.corpus.decoding import containers
from audiobench.corpus.formats import columns
from audiobench.corpus.formats.base import Listing
from audiobench.corpus.formats.text import keyed_lines, lines_of, text_of
from audiobench.corpus.storage import paths
from audiobench.corpus.storage.sources import Source
from audiobench.errors import InputError, StorageError, passing_over, redact

SNIFFED_FILES = 20  # of one extension. If none of them is audio, the rest are not opened
NOT_AUDIO = frozenset(
    ("txt", "json", "jsonl", "csv", "tsv", "lab", "md", "gz", "tar", "tgz", "parquet", "arrow", "scp")
)
SIDECARS = (".txt", ".normalized.txt", ".lab", ".trn", ".json")  # the first that a recording has is taken
KEYED = (".trans.txt", "/transcripts.txt")  # LibriSpeech's and MLS's: a recording's name and its words on each line
_ALIGNMENT = re.compile(r"\d+ +\d+ ")
_TIMIT_BOUNDS = re.compile(r"^0 \d+ ")


def audio_among(files: Sequence[str]) -> list[str]:
    """List those that are audio by their name, or else by their first bytes."""
    by_extension: dict[str, list[str]] = defaultdict(list)
    for file in files:
        if not (is_audio(file) or format_of(file) in NOT_AUDIO):
            by_extension[format_of(file)].append(file)
    found: set[str] = set()
    with ThreadPoolExecutor(paths.THREADS) as pool:
        for alike in by_extension.values():
            if any(pool.map(_holds_audio, alike[:: -(-len(alike) // SNIFFED_FILES)])):
                found |= {file for file, is_so in zip(alike, pool.map(_holds_audio, alike), strict=True) if is_so}
    return [file for file in files if file in found or is_audio(file)]


def _holds_audio(file: str) -> bool:
    return bool(paths.size_of(file) and containers.kind_of(paths.read_head(file, containers.HEAD_BYTES)))


def read_files(recordings: Sequence[str], others: Iterable[str], root: str, listing: Listing) -> Iterator[Clip]:
    """A clip's id is its path below `root`. Transcripts are looked for among `others`."""
    beside = {file.lower(): file for file in others}
    beside |= _texts_elsewhere(recordings, beside)
    texts: dict[str, dict[str, str]] = {}  # by folder
    for file in (file for file in beside.values() if file.endswith(KEYED)):
        texts.setdefault(paths.folder_of(file), {}).update(_keyed(file, listing))
    sidecar_text = partial(_sidecar_text, beside, listing)
    with ThreadPoolExecutor(paths.THREADS) as pool:
        each = pool.map if beside and paths.is_remote(root) else map
        own_texts = each(sidecar_text, recordings)
        for file, own_text in zip(recordings, own_texts, strict=True):
            size_bytes = None if paths.is_remote(file) else paths.size_of(file)
            source = Source(file) if size_bytes is None else Source(file, size_bytes)
            yield Clip(_id_of(file, root), source, text=_keyed_text(texts, file, default=own_text))
    stems = {paths.name_of(file).rpartition(".")[0] for file in recordings} if texts else set()
    listing.leave_out(
        "transcript", "no clip has its name", (key for own in texts.values() for key in own if key not in stems)
    )


def _id_of(file: str, root: str) -> str:
    name = redact(file).removeprefix(redact(root)).lstrip("/")
    return unquote(name.partition("?")[0]) if file.startswith("http") else paths.readable(name)


def _texts_elsewhere(recordings: Sequence[str], others: dict[str, str]) -> dict[str, str]:
    """VCTK keeps them in a tree of their own. One goes to its recording if no other file has its name."""
    texts = [name for name in others if name.endswith(".txt")]
    stems = [file.lower().rpartition(".")[0] for file in recordings] if texts else []
    counts = Counter(paths.name_of(name) for name in (*texts, *(f"{stem}.txt" for stem in stems)))
    by_name = {paths.name_of(name): others[name] for name in texts if counts[paths.name_of(name)] == 2}
    return {f"{stem}.txt": by_name[name] for stem in stems if (name := f"{paths.name_of(stem)}.txt") in by_name}


def is_transcript(file: str, stems: set[str]) -> bool:
    """`stems` are the recordings' names in lower case, with and without their extensions."""
    name = paths.name_of(file).lower()
    return file.endswith(KEYED) or any(name.endswith(end) and name.removesuffix(end) in stems for end in SIDECARS)


def _keyed(file: str, listing: Listing) -> dict[str, str]:
    try:
        texts = keyed_lines(file)
    except InputError as error:
        if file.endswith(KEYED[0]) or isinstance(error, StorageError):
            raise
        listing.leave_out("unreadable list", str(error).removeprefix(f"{file}, ").partition(". ")[0], [file])
        return {}
    if file.endswith(KEYED[1]) and any("\t" in text for text in texts.values()):
        listing.leave_out("unreadable list", "it has more fields than a name and a transcript", [file])
        return {}
    return texts


def _keyed_text(texts: dict[str, dict[str, str]], file: str, default: str | None) -> str | None:
    """Find a transcript from the nearest folder, going up, that lists it."""
    place = file
    while texts and paths.folder_of(place) != place:
        place = paths.folder_of(place)
        text = texts.get(place, {}).get(paths.name_of(file).rpartition(".")[0])
        if text is not None:
            return text
    return default


def _sidecar_text(beside: dict[str, str], listing: Listing, recording: str) -> str | None:
    if not beside:
        return None
    stems = (recording.lower().rpartition(".")[0], recording.lower())
    if (file := next((beside[key + end] for end in SIDECARS for key in stems if key + end in beside), None)) is None:
        return None
    with passing_over(ValueError, RecursionError):
        text = text_of(file)
        if file.endswith(".trn"):  # THCHS-30's later lines are its pinyin and its phones
            return next((line.strip() for _, line in lines_of(file)), "")
        if file.endswith(".lab") and _ALIGNMENT.match(text):
            listing.leave_out("transcript", "an alignment of phones", [file])
            return None
        if file.lower().endswith(".json"):
            return columns.transcript_in(json.loads(text))
        return _TIMIT_BOUNDS.sub("", text) if f"{stems[0]}.phn" in beside else text
    listing.leave_out("transcript", "not UTF-8 text, or not valid JSON", [file])
    return None
