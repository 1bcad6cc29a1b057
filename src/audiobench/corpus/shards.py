"""Webdataset shards: each audio member of each tar is a clip."""

import tarfile
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

from audiobench.corpus.catalog import Catalog, Clip, Member, is_audio
from audiobench.errors import InputError

TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz")


def is_tar(name: str) -> bool:
    return name.lower().endswith(TAR_SUFFIXES)


def read_shards(tars: list[Path]) -> Catalog:
    return Catalog("tarred", [clip for tar in tars for clip in _clips_in(tar)])


def by_tar(clips: Sequence[Clip]) -> Iterator[list[Clip]]:
    """Split `clips` wherever the next is in another tar."""
    return (list(group) for _, group in groupby(clips, lambda clip: clip.path))


def runs(clips: Sequence[Clip]) -> Iterator[Sequence[Clip]]:
    """Split `clips` wherever the next is not the next of the same tar, so that each part is one sequential read."""
    start = 0
    for end in range(1, len(clips) + 1):
        if end == len(clips) or not _adjacent(clips[end - 1], clips[end]):
            yield clips[start:end]
            start = end


def _adjacent(clip: Clip, after: Clip) -> bool:
    assert clip.member and after.member
    return clip.path == after.path and after.member.position == clip.member.position + 1


def _clips_in(tar: Path) -> list[Clip]:
    _refuse_other_layouts(tar)
    clips: list[Clip] = []
    path = str(tar.absolute())
    with tar.open("rb", buffering=0) as file:  # only headers are wanted, not the audio after them
        if file.read(2) == b"\x1f\x8b":
            raise InputError(f"{tar} is compressed with gzip, which is not supported. Decompress it with gunzip.")
        file.seek(0)
        try:
            with tarfile.open(fileobj=file, mode="r:") as archive:
                members, end = archive.getmembers(), archive.offset
        except tarfile.TarError as error:
            raise InputError(f"{tar} is not a whole tar file: {error}. Copy or write it again.") from None
        file.seek(end)
        # tarfile takes a damaged or missing header for the end of the archive.
        if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise InputError(f"{tar} is cut short or damaged at byte {end}. Copy or write it again.")
    for info in members:
        if info.isdir() or not is_audio(info.name):
            continue
        if not info.isreg() or info.issparse():
            raise InputError(f"{info.name} in {tar} is a link or a sparse file. Write the shard with plain files.")
        member = Member(info.name, len(clips), info.offset, info.offset_data)
        clips.append(Clip(info.name.rpartition(".")[0], path, info.size, member))
    return clips


def _refuse_other_layouts(tar: Path) -> None:
    """These keep their segments outside the tars. Read as webdataset, they would give other clips than training."""
    if (tar.parent / "tarred_audio_manifest.json").exists() or (tar.parent / "sharded_manifests").is_dir():
        raise InputError(f"{tar.parent} is a NeMo tarred set, which is not supported. Use its untarred manifest.")
    if tar.name.startswith("recording.") and any(tar.parent.glob("cuts.*.jsonl*")):
        raise InputError(f"{tar.parent} is a Lhotse Shar set, which is not supported. Use a folder or a NeMo manifest.")
