"""Which kind of tarred set some tars belong to: webdataset, NeMo or Shar."""

import random
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby

from audiobench.corpus.catalog import Clip
from audiobench.corpus.formats import lhotse, nemo, packs
from audiobench.corpus.formats.base import Found, Listing, Wanted
from audiobench.corpus.formats.tables import first_row, rows_in
from audiobench.corpus.formats.text import rows_of
from audiobench.corpus.formats.webdataset import Shard, clips_in
from audiobench.corpus.storage import paths
from audiobench.corpus.storage.tars import is_tar
from audiobench.errors import InputError

NEMO = "NeMo tarred set"
SHAR = "Lhotse Shar"
WEBDATASET = "webdataset"

Set = tuple[Sequence[str], Sequence[str]]  # manifests, and their tars


def read_sets(sets: Sequence[Set], listing: Listing, *, whole: bool) -> Found:
    """Unless they are `whole`, the manifests may list other tars too."""
    parts = []
    unread = 0
    source = NEMO
    for manifests, tars in sets:
        chosen = some(tars, listing.wanted)
        if packs.require_whole(paths.folder_of(tars[0]), None, tars[0]):  # stored features, which the shards describe
            return read_tars(list(tars), listing, whole=whole)
        if lhotse.is_shar(first_row(rows_in(manifests[0], Listing(listing.wanted)))):
            if len(manifests) != len(tars):
                raise InputError(f"There are {len(manifests)} files of cuts for {len(tars)} tars. Give one for each.")
            source = SHAR
            parts.append(lhotse.read_shar(chosen, listing, dict(zip(tars, manifests, strict=True))))
        else:
            members = nemo.Members([clip for tar in chosen for clip in clips_in(tar, listing)])
            is_whole = whole and len(chosen) == len(tars)
            parts.append(nemo.read_tarred(manifests, chosen, members, listing, whole=is_whole))
        unread += len(tars) - len(chosen)
    return Found(source, chain.from_iterable(parts), "tarred", unread, has_columns=source == NEMO)


def sets_of(manifests: list[str]) -> list[Set] | None:
    """Give each manifest with the tars that lie beside it; None if there are none."""
    whole_sets = {
        paths.folder_of(manifest) for manifest in manifests if paths.name_of(manifest) == nemo.TARRED_MANIFEST
    }
    copies = {paths.join(home, nemo.SHARDED_MANIFESTS) for home in whole_sets}  # they list the same rows again
    sets: list[Set] = []
    originals = (manifest for manifest in manifests if paths.folder_of(manifest) not in copies)
    for home, group in groupby(originals, paths.folder_of):
        own = list(group)
        if paths.name_of(home) == nemo.SHARDED_MANIFESTS:
            home = paths.folder_of(home)
        rows = (row for manifest in own for _, row in rows_of(manifest))
        names = dict.fromkeys(f"audio_{row['shard_id']}.tar" for row in rows if "shard_id" in row)
        tars = [paths.join(home, name) for name in names]
        if not tars or not paths.is_there(tars[0]):
            tars = list(filter(is_tar, paths.files_in(home)))
        if not tars:
            return None
        sets.append((own, tars))
    return sets


def read_tars(tars: list[str], listing: Listing, *, whole: bool) -> Found:
    """NeMo's and Lhotse's keep their segments outside the tars. Read as webdataset, they would give other clips."""
    tars = list(_without_shar_fields(tars, listing))
    chosen = some(tars, listing.wanted)
    sources: dict[str, None] = {}
    parts: list[Iterable[Clip]] = []
    for home, group in groupby(chosen, paths.folder_of):
        here = list(group)
        is_whole = whole and chosen == tars
        if _is_shar(here[0]):
            source = SHAR
            clips = lhotse.read_shar(here, listing)
            if is_whole:
                for file in paths.files_in(home):
                    if lhotse.SHAR_CUTS.fullmatch(paths.name_of(file)):
                        lhotse.shar_tar_of(file)
        else:
            features = packs.require_whole(
                home, sum(paths.folder_of(tar) == home for tar in tars) if whole else None, here[0]
            )
            if features:
                listing.found_features(features)
                listing.pass_copies([paths.join(home, "manifest.jsonl")])
                source = "stored features"
                clips = (clip for tar in here for clip in Shard(tar, listing).samples())
            else:
                source, clips = _nemo_or_webdataset(here, listing, is_whole)
        sources[source] = None
        parts.append(clips)
    has_columns = sources.keys() <= {NEMO, WEBDATASET}
    return Found(" and ".join(sources), chain.from_iterable(parts), "tarred", len(tars) - len(chosen), has_columns)


def _nemo_or_webdataset(tars: list[str], listing: Listing, is_whole: bool) -> tuple[str, Iterator[Clip]]:
    """The rest of a webdataset's tars are scanned only as they are listed, since its clips may be millions."""
    first = Shard(tars[0], listing)
    shards = chain([first], (Shard(tar, listing) for tar in tars[1:]))
    if manifests := nemo.manifests_beside(tars, nemo.Members(first.recordings()), listing, whole=is_whole):
        members = nemo.Members([clip for shard in shards for clip in shard.recordings()])
        return NEMO, nemo.read_tarred(manifests, tars, members, listing, whole=is_whole)
    return WEBDATASET, (clip for shard in shards for clip in shard.samples())


def _is_shar(tar: str) -> bool:
    found = lhotse.SHAR_TAR.fullmatch(paths.name_of(tar))
    return bool(found and (found[1] or lhotse.shar_cuts_of(tar)))


def _without_shar_fields(tars: list[str], listing: Listing) -> Iterator[str]:
    """A Shar set has tars of other fields too, such as features."""
    for _, group in groupby(tars, paths.folder_of):
        here = list(group)
        shar = list(filter(_is_shar, here))
        listing.leave_out("tar", "it is not a Shar set's recordings", sorted(set(here) - set(shar or here)))
        yield from shar or here


def some(files: Sequence[str], wanted: Wanted) -> list[str]:
    if wanted.most_shards is None or len(files) <= wanted.most_shards:
        return list(files)
    return [files[at] for at in sorted(random.Random(wanted.seed).sample(range(len(files)), wanted.most_shards))]
