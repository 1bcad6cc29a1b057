"""`data.path` to a catalog: recognise the layout, and hand it to its reader."""

from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from itertools import chain, groupby

from audiobench.corpus.catalog import Catalog, Clips
from audiobench.corpus.folders import Entry, shared_folder
from audiobench.corpus.formats import hugging_face, nemo, tarred
from audiobench.corpus.formats.base import Found, Listing, Wanted
from audiobench.corpus.formats.lists import Lists
from audiobench.corpus.patterns import EXPECTED, expand
from audiobench.corpus.storage import columnar, paths
from audiobench.debug import log
from audiobench.errors import InputError, redact, unspaced

FORMAT_MODULES = ("lhotse", "kaldi")  # in formats/. Of their FORMATS the first that fits is taken; else it is a table
_FORMATS = [form for name in FORMAT_MODULES for form in import_module(f"audiobench.corpus.formats.{name}").FORMATS]


def discover(path: str | Sequence[str], wanted: Wanted = Wanted()) -> Catalog:  # noqa: B008 - it is immutable
    shown = ", ".join(map(unspaced, [path] if isinstance(path, str) else path))
    listing = Listing(wanted)
    try:
        lists = Lists(_FORMATS, listing)
        parts = _recognise([Entry(matches, lists) for matches in expand(path)], lists, shown)
        _require_obeyed(wanted, parts, shown)
        clips = Clips.of(chain.from_iterable(part.clips for part in parts))
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or shown}: {error.strerror}.") from None
    reading = listing.account()
    if not clips:
        causes = "".join(f" Left out: {kind.example} ({kind.why})." for kind in reading.left_out)
        raise InputError(f"{shown} holds no audio clips.{causes}\n{EXPECTED}")
    layouts = {part.layout for part in parts}
    if len(layouts) > 1:
        what = "loose files with shards" if "local" in layouts else " with ".join(sorted(layouts)) + " shards"
        raise InputError(f"{shown} mixes {what}. Time them apart, or pack them.")
    source = " and ".join(dict.fromkeys(part.source for part in parts))
    unread = sum(part.unread_shards for part in parts)
    log.debug("%s is read as %s, in the layout %s, with %s", redact(shown), source, *layouts, redact(str(reading)))
    catalog = Catalog(layouts.pop(), clips, source, unread_shards=unread, reading=reading, features=listing.features)
    if len({bool(clip.frame_rate_hz) for clip in catalog.examples}) > 1:
        raise InputError(f"{shown} mixes stored features with audio. Time them apart.")
    return catalog


def columnar_layout(path: str | Sequence[str], wanted: Wanted) -> str | None:
    """Name Parquet's or Arrow's layout, if the audio is inside such files.

    No clip is listed, and no fault is raised.
    """
    with suppress(InputError, OSError):
        files = Entry(expand(path)[0], Lists(_FORMATS, Listing(wanted))).columnar
        for file in files[:2] + files[-1:]:
            if hugging_face.holds_audio(file, wanted):
                return columnar.kind_of(file)
    return None


def _require_obeyed(wanted: Wanted, parts: list[Found], shown: str) -> None:
    chosen = {"data.audio_column": wanted.audio_column, "data.text_column": wanted.text_column}
    plain = next((part for part in parts if not part.has_columns), None)
    if plain and (key := next(filter(chosen.get, chosen), None)):
        raise InputError(f"{key} is set, and {shown} is read as {plain.source}, which has no columns. Leave it out.")


def _recognise(entries: list[Entry], lists: Lists, shown: str) -> list[Found]:
    """Entries that name lists are read together, since one list may need another."""
    named = [entry.named_lists for entry in entries if entry.named_lists]
    others = [entry for entry in entries if not entry.named_lists]
    are_tars = all(entry.tars for entry in others)
    if manifest := lists.listing.wanted.manifest:
        if named or not are_tars:
            raise InputError(
                f"data.manifest is for a tarred set, and {shown} is not tars. Give the manifest as data.path."
            )
        manifests = [_manifests(matches, lists) for matches in expand(manifest, "data.manifest")]
        return [_tarred_sets(manifests, others, lists)]
    files = list(chain.from_iterable(named))
    if files and others and are_tars and nemo.belongs_to_tars(files[0], lists.first_row(files[0])):
        return [_tarred_sets(named, others, lists)]
    columnar_entries = [entry for entry in entries if entry.columnar]
    for entry in columnar_entries:  # splits give their files the same names
        entry.columnar_root = shared_folder(other.root for other in columnar_entries)
    found = []
    for entry in entries:
        if not entry.named_lists:
            found.append(entry.read(shown))
        elif entry.named_lists is named[0]:
            found.append(lists.read(files))
    return found


def _manifests(matches: list[str], lists: Lists) -> list[str]:
    manifests: list[str] = []
    for match in matches:
        if paths.is_folder(match):
            manifests += filter(lists.may_be_one, paths.files_in(match))
        else:
            manifests.append(match)
    if not manifests:
        raise InputError(f"data.manifest: {matches[0]} holds no manifest.")
    return manifests


def _tarred_sets(manifests: list[list[str]], entries: list[Entry], lists: Lists) -> Found:
    """Pair them as NeMo pairs its buckets: the first manifest with the first folder of tars, and so on."""
    tars = [tar for entry in entries for tar in entry.tars]
    buckets = [list(group) for _, group in groupby(tars, paths.folder_of)]
    every = list(chain.from_iterable(manifests))
    by_folder = [list(group) for _, group in groupby(every, paths.folder_of)]
    one_by_one = [[manifest] for manifest in every]
    sets = [(every, tars)]
    for grouped in (manifests, by_folder, one_by_one):
        if len(grouped) == len(buckets):
            sets = list(zip(grouped, buckets, strict=True))
            break
    return tarred.read_sets(sets, lists.listing, whole=not any(entry.named for entry in entries))
