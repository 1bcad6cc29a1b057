"""A bounded random sample of a corpus, in any layout."""

import hashlib
import json
import random
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, chain, islice, pairwise
from pathlib import Path

from audiobench.corpus import audio
from audiobench.corpus.catalog import BadClipError, Catalog, Clip, Layout
from audiobench.corpus.formats.packs import PACK_FILE, described
from audiobench.corpus.packing.cache import cached_folder
from audiobench.corpus.packing.encode import Store
from audiobench.corpus.packing.write import GROUP_ROWS, write_clips
from audiobench.corpus.storage import paths
from audiobench.corpus.storage.sources import UNKNOWN

MAX_SAMPLE_BYTES = 2**30
_MAX_BYTES_PER_SECOND = 48_000 * 2 * 4  # bounds a segment's size without opening its recording


def convert_sample(
    catalog: Catalog,
    layout: Layout,
    most_clips: int,
    seed: int,
    cache_dir: str | None,
    skip_bad: bool = False,
    store: Store | None = None,
) -> Path:
    """Give the folder of the converted sample. It is made again whenever one of its clips has changed."""
    store = store or replace(Store.of("same"), features=catalog.features)
    drawn = random.Random(seed).sample(range(len(catalog.clips)), min(most_clips, len(catalog.clips)))
    group_rows = GROUP_ROWS
    if catalog.has_row_groups:  # one row of each group would cost the whole corpus
        groups = [range(*edges) for edges in pairwise(accumulate(map(len, catalog.clips.by_shard()), initial=0))]
        drawn = list(islice(chain.from_iterable(random.Random(seed).sample(groups, len(groups))), most_clips))
        group_rows = max(map(len, groups))
    typical = catalog.size_bytes / len(catalog.clips)
    totals = accumulate(_most_bytes(catalog.clips[at], typical) for at in drawn)
    clips = catalog.clips.take(sorted(drawn[: max(1, sum(total <= MAX_SAMPLE_BYTES for total in totals))]))
    identity = repr(
        (list(clips), paths.versions_of(list(dict.fromkeys(clip.source.path for clip in clips))), skip_bad, store.name)
    )
    name = f"sample-{layout}-{hashlib.sha256(identity.encode(errors='replace')).hexdigest()[:16]}"

    def named() -> Iterator[tuple[str, bytes]]:
        for number, (clip, encoded) in enumerate(audio.read_many(clips)):
            try:
                extension, data, _ = store.encode(clip, encoded)
            except BadClipError:
                if skip_bad:
                    continue
                raise
            yield f"{number:06d}.{extension}", data

    def fill(folder: Path) -> None:
        write_clips(named(), len(clips), layout, folder, group_rows)
        if store.features:
            (folder / PACK_FILE).write_text(json.dumps(described(store.features) | {"shards": 0}))

    return cached_folder(cache_dir, name, fill)


def _most_bytes(clip: Clip, typical: float) -> float:
    size_bytes = typical if clip.source.size_bytes == UNKNOWN else clip.source.size_bytes
    return min(size_bytes, (clip.duration_seconds or 1e9) * _MAX_BYTES_PER_SECOND)
