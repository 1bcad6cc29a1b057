"""Webdataset shards: each audio member of each tar is a clip."""

import gzip
import json
import tarfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

from audiobench.corpus import storage
from audiobench.corpus.catalog import Clip, Member, format_of, is_audio
from audiobench.corpus.text import GZIP_MAGIC, transcript_in
from audiobench.errors import InputError

MAX_TRANSCRIPT_BYTES = 2**20
MAX_RUN_CLIPS = 1024


def is_tar(path: str) -> bool:
    return storage.name_of(path).lower().endswith((".tar", ".tar.gz", ".tgz"))


@contextmanager
def open_tar(path: str, gzipped: bool) -> Iterator[BinaryIO]:
    """Its plain bytes. Damage to a shard is never skipped, since it may hide any number of clips."""
    try:
        with storage.open_file(path) as file:
            yield gzip.GzipFile(fileobj=file) if gzipped else file  # type: ignore[misc]
    except (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is not a whole tar file: {error}. Copy or write it again.") from None
    except OSError as error:
        raise InputError(f"Cannot read the shard {path}: {error.strerror or error}.") from None


def runs(clips: Iterable[Clip]) -> Iterator[list[Clip]]:
    """Split wherever the next clip is not in the same or the next member of a tar, so that each run is one read."""
    run: list[Clip] = []
    for clip in clips:
        last = run[-1] if run else clip
        assert clip.member and last.member
        step = clip.member.position - last.member.position
        if clip.path != last.path or step not in (0, 1) or (step and len(run) >= MAX_RUN_CLIPS):
            yield run
            run = []
        run.append(clip)
    if run:
        yield run


def clips_in(tar: str) -> list[Clip]:
    """A clip's transcript is the `.txt` of its key, or else the text in its `.json`."""
    with open_tar(tar, gzipped=False) as file:
        gzipped = file.read(2) == GZIP_MAGIC
        if not gzipped:
            file.seek(0)
            return _scan(tar, file, gzipped)
    with open_tar(tar, gzipped) as file:
        return _scan(tar, file, gzipped)


def _scan(tar: str, file: BinaryIO, gzipped: bool) -> list[Clip]:
    clips: list[Clip] = []
    texts: dict[str, str] = {}
    formats = set()
    with tarfile.open(fileobj=file, mode="r:", tarinfo=_StrictInfo) as archive:
        for info in archive:
            formats.add(kind := format_of(info.name))
            key = storage.readable(info.name).rpartition(".")[0].removeprefix("./")
            if is_audio(info.name) and not info.isdir():
                if not info.isreg() or info.issparse():
                    remedy = "Write the shard with tar --dereference --hard-dereference."
                    raise InputError(f"{info.name} in {tar} is a link or a sparse file. {remedy}")
                clips.append(
                    Clip(key, tar, info.size, Member(info.name, len(clips), info.offset, info.offset_data, gzipped))
                )
            elif kind in ("txt", "json") and info.isreg() and info.size <= MAX_TRANSCRIPT_BYTES:
                file.seek(info.offset_data)
                text = _transcript(kind, file.read(info.size))
                if text is not None and (kind == "txt" or key not in texts):
                    texts[key] = text
    if any(block.strip(b"\0") for block in iter(lambda: file.read(2**16), b"")):  # this also checks a gzip stream's sum
        raise InputError(f"{tar} goes on after its end mark: it is damaged, or several tars joined. Write it again.")
    if not clips and formats & {"data", "pkl", "pickle"}:
        raise InputError(f"{tar} holds pickles, as Lhotse's webdataset export does, which are never loaded. Use Shar.")
    if formats and not clips:
        raise InputError(f"{tar} holds no audio that is known by its name, only: {', '.join(sorted(formats))[:200]}.")
    return [clip._replace(text=texts.get(clip.id, texts.get(_webdataset_key(clip.id)))) for clip in clips]


class _StrictInfo(tarfile.TarInfo):
    """tarfile takes a damaged or missing header for the end of the archive."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError(f"it is cut short or damaged at byte {archive.offset}") from None


def _webdataset_key(name: str) -> str:
    folder, slash, base = name.rpartition("/")
    return folder + slash + base.partition(".")[0]


def _transcript(kind: str, data: bytes) -> str | None:
    with suppress(ValueError, RecursionError):  # a stray member, in some other encoding or of some other kind
        content: Any = data.decode("utf-8-sig").strip() if kind == "txt" else json.loads(data)
        return content if kind == "txt" else transcript_in(content) if isinstance(content, dict) else None
    return None
