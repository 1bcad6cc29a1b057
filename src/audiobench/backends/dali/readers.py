"""DALI's own readers, over exactly the clips that they are given.

Each is handed a list, manifest or index written from the catalog. Left to themselves they skip bad manifest lines,
and silently merge tar members whose names hold an extra dot.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nvidia.dali import fn, types

from audiobench.corpus.catalog import Catalog, Clip
from audiobench.corpus.shards import runs

Node = Any  # a DALI DataNode


@dataclass(frozen=True)
class Source:
    """The start of a graph."""

    tag: Node  # says which clip a sample is
    position_of: Callable[[Any], int]  # a tag's value to an index into the clips
    encoded: Node | None  # None where the reader decodes as well
    audio: Node  # left unused, and so pruned, when only reading is timed


def reader_name(catalog: Catalog) -> str:
    if catalog.layout == "tarred":
        return "readers.webdataset"
    # decoders.audio cannot seek, so a segment would cost its whole recording.
    return "readers.nemo_asr" if any(clip.is_segment for clip in catalog.clips) else "readers.file"


def read(
    name: str, clips: Sequence[Clip], scratch: Path, decoding: dict[str, Any], shuffle_buffer: int, pad: bool
) -> Source:
    """`decoding` holds the decoder's options. With `pad` the last batch is filled with copies, not the next lap."""
    common = {"pad_last_batch": pad}
    decoding = decoding | {"dtype": types.FLOAT}
    if name == "readers.nemo_asr":
        audio, tag = fn.readers.nemo_asr(
            manifest_filepaths=[_write_manifest(clips, scratch)],
            read_sample_rate=False,
            read_text=False,
            read_idxs=True,
            **decoding,
            **common,
        )
        return Source(tag, _number, None, audio)
    if name == "readers.file":
        encoded, tag = fn.readers.file(files=[clip.path for clip in clips], labels=list(range(len(clips))), **common)
        return Source(tag, _number, encoded, fn.decoders.audio(encoded, **decoding)[0])
    paths, indexes = _write_indexes(clips, scratch)
    encoded = fn.readers.webdataset(
        paths=paths,
        index_paths=indexes,
        ext=["audio"],
        missing_component_behavior="error",
        random_shuffle=shuffle_buffer > 1,
        initial_fill=max(1, shuffle_buffer),
        **common,
    )
    tag = fn.get_property(encoded, key="source_info")  # "<tar>:<offset>:<name in the index>"
    return Source(tag, _last_field, encoded, fn.decoders.audio(encoded, **decoding)[0])


def _number(tag: Any) -> int:
    return int(tag.item())


def _last_field(tag: Any) -> int:
    return int(tag.tobytes().rpartition(b":")[2])


def _write_manifest(clips: Sequence[Clip], scratch: Path) -> str:
    manifest = scratch / "manifest.json"
    with manifest.open("w", encoding="utf-8", errors="surrogateescape") as file:
        for clip in clips:
            row = {"audio_filepath": clip.path, "offset": clip.offset_seconds}
            if clip.duration_seconds:
                row["duration"] = clip.duration_seconds
            file.write(json.dumps(row, ensure_ascii=False) + "\n")
    return str(manifest)


def _write_indexes(clips: Sequence[Clip], scratch: Path) -> tuple[list[str], list[str]]:
    """One index for each stretch of a tar. A member's name in it is its position in `clips`."""
    paths: list[str] = []
    indexes: list[str] = []
    position = 0
    for run in runs(clips):
        lines = [f"v1.2 {len(run)}"]
        for clip in run:
            assert clip.member
            lines.append(f"audio {clip.member.data_offset} {clip.size_bytes} {position}")
            position += 1
        index = scratch / f"{len(indexes)}.idx"
        index.write_text("\n".join(lines) + "\n")
        paths.append(run[0].path)
        indexes.append(str(index))
    return paths, indexes
