"""NeMo's tarred sets: tars of audio alone, and a manifest that says what their clips are."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain

from audiobench.corpus.catalog import Clip, format_of, segment_id
from audiobench.corpus.formats import columns
from audiobench.corpus.formats.base import Listing
from audiobench.corpus.formats.locate import Locator
from audiobench.corpus.formats.tables import AUDIO_FOLDERS, first_row, read_table
from audiobench.corpus.formats.text import Row, rows_of
from audiobench.corpus.storage import paths, remote
from audiobench.corpus.storage.sources import Source
from audiobench.errors import ForbiddenError, InputError, passing_over

TARRED_MANIFEST = "tarred_audio_manifest.json"
SHARDED_MANIFESTS = "sharded_manifests"
_VERSIONED = re.compile(r"tarred_audio_manifest(?:_version_(\d+))?\.json")


class Members:
    """The recordings in some tars, by the names that a manifest gives them."""

    def __init__(self, clips: Sequence[Clip]) -> None:
        self.clips = clips
        self._in_shard: dict[tuple[str, str], Clip] = {}
        for clip in clips:
            tar = clip.source.path
            shard = shard_number(tar)
            if (other := self._in_shard.get((shard, clip.id), clip).source.path) != tar:
                raise InputError(f"{other} and {tar} both hold {clip.id}. Give each folder of tars its own manifest.")
            self._in_shard |= {(shard, clip.id): clip, (shard, f"{clip.id}.{clip.format}"): clip}
        self._anywhere = {name: clip for (_, name), clip in self._in_shard.items()}
        # Common Voice's tars keep their members in a folder, which its tables leave out.
        bare = Counter(paths.name_of(name) for name in self._anywhere)
        self._anywhere |= {
            base: clip for name, clip in self._anywhere.items() if bare[base := paths.name_of(name)] == 1
        }

    def find(self, written: str, shard: str) -> Clip | None:
        """A `-subN` row is another segment of a member, and the member's extension may differ from the row's."""
        stem = written.rpartition(".")[0] or written
        extension = format_of(written)
        stems = (stem, re.sub(r"-sub\d+$", "", stem))
        names = (name for stem in stems for name in (f"{stem}.{extension}", stem))
        return next(
            filter(None, (self._in_shard.get((shard, name)) or self._anywhere.get(name) for name in names)), None
        )


def read_tarred(
    manifests: Sequence[str], tars: Sequence[str], members: Members, listing: Listing, *, whole: bool
) -> Iterator[Clip]:
    """List the manifests' rows in the tars' order. Unless the set is `whole`, rows of other tars are passed over."""
    shards = {shard_number(tar) for tar in tars}
    order = {clip.source: at for at, clip in enumerate(members.clips)}
    in_one_folder = len(set(map(paths.folder_of, tars))) == 1
    packed_ids = dict[Source, str]()

    def in_its_tar(written: str, row: Row) -> Source | None:
        shard = str(row.get("shard_id"))
        is_elsewhere = not whole and "shard_id" in row and shard not in shards
        if not is_elsewhere and (recording := members.find(written, shard)):
            if "source_id" in row:  # `pack` wrote it, and it has one id through its tar and through the manifest
                packed_ids[recording.source] = recording.id
            return recording.source
        if whole or ("shard_id" in row and in_one_folder and not is_elsewhere):
            which = f" (shard_id {shard})" if "shard_id" in row else ""
            raise InputError(f"no tar of this set holds {written}{which}. Is a tar missing?")
        listing.leave_out("row", "its tar is not among those that were read", [written])
        return None

    listing.use(*manifests)
    clips = [clip for manifest in manifests for clip in read_table(manifest, listing, find=in_its_tar)]
    if not clips:
        raise InputError(f"No row of {manifests[0]} names a member of {tars[0]}. Is it the manifest of other tars?")
    named = {clip.source for clip in clips}
    unnamed = (clip.source.location for clip in members.clips if clip.source not in named)
    listing.leave_out("audio file", "no row of the manifest gives a clip of it", unnamed)
    for clip in sorted(clips, key=lambda clip: order[clip.source]):
        packed_id = packed_ids.get(clip.source)
        yield clip._replace(id=segment_id(packed_id, clip.offset_seconds)) if packed_id else clip


def manifests_beside(tars: Sequence[str], members: Members, listing: Listing, *, whole: bool) -> list[str]:
    """Find the manifests that describe `tars`, which lie in one folder; `members` are of the first.

    Webdataset has none.
    """
    home = paths.folder_of(tars[0])
    if remote.is_http(home) and not paths.name_of(tars[0]).startswith("audio_"):  # a server may refuse a guess
        return []
    beside = [paths.join(home, TARRED_MANIFEST)] if remote.is_http(home) else paths.files_in(home)
    versions = {int(found[1] or 0): file for file in beside if (found := _VERSIONED.fullmatch(paths.name_of(file)))}
    sharded = [paths.join(home, f"{SHARDED_MANIFESTS}/manifest_{shard_number(tar)}.json") for tar in tars]
    # Concatenating adds tars, and a manifest of the next version that lists the old ones too.
    choices = [[versions[max(versions)]] if versions else [], sharded]
    if not whole and not max(versions, default=0):
        choices.reverse()
    for choice in choices:
        if choice and paths.is_there(choice[0]):
            if choice is not sharded:
                older = (file for file in versions.values() if file not in choice)
                listing.leave_out("list", f"{paths.name_of(choice[0])} is a later version", older)
                listing.pass_copies(sharded)
            return choice
    names = set(map(paths.name_of, beside))
    lists = [file for file in beside if re.search(r"\.jsonl?(\.gz)?$", file)]
    if "pack.json" in names:  # its manifest only repeats what is in its shards
        listing.pass_copies([paths.join(home, "manifest.jsonl")])
        return []
    fitting = [file for file in lists if _names_a_member(file, members)]
    if len(fitting) > 1:
        raise InputError(f"{' and '.join(fitting[:5])} each list clips of these tars. Choose with data.manifest.")
    if fitting and shard_number(fitting[0]) == shard_number(tars[0]):  # there may be one for each tar
        alike = {shard_number(file): file for file in lists if re.sub(r"\d", "", file) == re.sub(r"\d", "", fitting[0])}
        if len(alike) > 1:
            return [alike[number] for number in map(shard_number, tars) if number in alike]
    return fitting


def belongs_to_tars(manifest: str, first: Row) -> bool:
    """Tell whether its rows name members of tars, and not files. Tars may have been unpacked beside it."""
    written = _written(first)
    if written is None:
        return False
    with passing_over(InputError), suppress(ForbiddenError):  # such a file is a guess
        home = paths.folder_of(manifest)
        Locator(home, *(paths.join(home, name) for name in AUDIO_FOLDERS), may_be_missing=False).find(written)
        return False
    return "shard_id" in first or "/" not in written


def is_tarred_manifest(manifest: str, first: Row) -> bool:
    """Tell whether a manifest says that its audio is tarred."""
    in_sharded = paths.name_of(paths.folder_of(manifest)) == SHARDED_MANIFESTS
    return "shard_id" in first or in_sharded or bool(_VERSIONED.fullmatch(paths.name_of(manifest)))


def shard_number(path: str) -> str:
    """Read the number in `audio_7.tar` or `manifest_7.json`."""
    found = re.search(r"(\d+)\D*$", paths.name_of(path))
    return str(int(found[1])) if found else ""


def _written(row: Row) -> str | None:
    written = next((row[key] for key in columns.NEMO_PATHS if key in row), None)
    return written if isinstance(written, str) and written else None


def _names_a_member(file: str, members: Members) -> bool:
    with passing_over(InputError):  # it is some other JSON
        rows = iter(rows_of(file))
        first = first_row(rows)
        if _written(first) is None:
            return False
        for row in chain([first], (row for _, row in rows)):
            if members.find(_written(row) or "", str(row.get("shard_id"))):
                return True
    return False
