"""Webdataset shards: each audio member of each tar is a clip."""

import gzip
import json
import tarfile
from collections import Counter
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple, cast

from audiobench.corpus.catalog import Clip, format_of, is_audio
from audiobench.corpus.decoding import containers
from audiobench.corpus.formats import columns
from audiobench.corpus.formats.base import Listing
from audiobench.corpus.storage import paths
from audiobench.corpus.storage.tars import TarMember, open_tar
from audiobench.errors import InputError

MAX_TRANSCRIPT_BYTES = 2**20
GZIP_MAGIC = b"\x1f\x8b"
# The first that a sample has is taken.
TEXT_FIELDS = ("txt", "text", "transcript", "transcription", "wrd", "lab", "json")


class _Member(NamedTuple):
    name: str
    stem: str  # less its last extension
    clip: Clip | None = None
    text: str | None = None

    @property
    def key(self) -> str:
        """Webdataset's: up to the first dot of the base name."""
        folder, slash, base = self.name.rpartition("/")
        return folder + slash + base.partition(".")[0]


def clips_in(tar: str, listing: Listing) -> list[Clip]:
    """List a tar's clips. A clip's transcript is the text among its neighbours of the same key."""
    with open_tar(tar, gzipped=False) as file:
        gzipped = file.read(2) == GZIP_MAGIC
        file.seek(0)
        members = _scan(tar, cast(BinaryIO, gzip.GzipFile(fileobj=file)) if gzipped else file, gzipped, listing)
    formats = {format_of(member.name) for member in members}
    stems = Counter(member.stem for member in members if member.clip)
    if not stems and formats & {"data", "pkl", "pickle"}:
        raise InputError(f"{tar} holds pickles, as Lhotse's webdataset export does, which are never loaded. Use Shar.")
    if formats and not stems:
        raise InputError(f"{tar} holds no audio, only: {', '.join(sorted(formats))[:200]}.")
    samples = list(_samples(members))
    # A tar that was not sorted has no neighbours. A text that stands alone goes to the one recording of its name.
    strays: dict[str, list[_Member]] = {}
    for member in (member for sample in samples if not any(other.clip for other in sample) for member in sample):
        strays.setdefault(member.stem, []).append(member)
    clips = []
    unclear = list[str]()
    for sample in samples:
        for member in (member for member in sample if member.clip):
            assert member.clip
            if (text := _text_of(member, sample)) is None and stems[member.stem] == 1:
                text = _text_of(member, strays.pop(member.stem, []) + strays.pop(member.key, []))
            unclear += [member.name for member in sample if text is None and member.text is not None]
            clips.append(member.clip._replace(text=text))
    alone = (member.name for stray in strays.values() for member in stray if member.text is not None)
    listing.leave_out("transcript", "no audio of its key stands beside it", (f"{name} in {tar}" for name in alone))
    listing.leave_out("text", "its name is not a transcript's", (f"{name} in {tar}" for name in dict.fromkeys(unclear)))
    return clips


def _samples(members: list[_Member]) -> Iterator[list[_Member]]:
    """Group the members in runs of one key. A name that comes again starts the next."""
    sample: dict[str, _Member] = {}
    for member in members:
        if sample and (member.name in sample or member.key != next(iter(sample.values())).key):
            yield list(sample.values())
            sample = {}
        sample[member.name] = member
    yield list(sample.values())


def _text_of(recording: _Member, sample: list[_Member]) -> str | None:
    """Where ids hold dots, a sample has several recordings, each with the texts of its own name."""
    taken = {member.stem for member in sample if member.clip} - {recording.stem, recording.key}

    def rank(member: _Member) -> tuple[bool, int, bool]:
        *_, field = member.stem.removeprefix(member.key).lower().split(".")
        is_own = member.stem in (recording.stem, recording.key, recording.name)
        is_a_transcript = is_own or field in (*columns.TEXTS, "normalized", "trans") or member.name.endswith(".json")
        return not is_a_transcript, TEXT_FIELDS.index(format_of(member.name)), member.stem != recording.stem

    texts = sorted((member for member in sample if member.text is not None and member.stem not in taken), key=rank)
    return texts[0].text if texts and not rank(texts[0])[0] else None


def _scan(tar: str, file: BinaryIO, gzipped: bool, listing: Listing) -> list[_Member]:
    members = []
    recordings = 0
    rate_hz = listing.features.frame_rate_hz if listing.features else None
    with tarfile.open(fileobj=file, mode="r:", tarinfo=_StrictInfo) as archive:
        for info in archive:
            name = paths.readable(info.name).removeprefix("./")
            kind = format_of(info.name)
            if info.isdir() or name.rpartition("/")[2].startswith("._"):  # macOS leaves one beside each real file
                continue
            member = _Member(name, name.rpartition(".")[0] if kind else name)
            content = b""
            if info.isreg() and not (is_audio(name) or kind == "npy"):
                file.seek(info.offset_data)
                is_text = kind in TEXT_FIELDS and info.size <= MAX_TRANSCRIPT_BYTES
                content = file.read(info.size if is_text else min(info.size, containers.HEAD_BYTES))
                if is_text:
                    member = member._replace(text=_transcript(member, content, tar, listing))
            looks_like_audio = kind not in TEXT_FIELDS and containers.kind_of(content)
            if (rate_hz and kind == "npy") or is_audio(name) or looks_like_audio:
                if not info.isreg() or info.issparse():
                    remedy = "Write the shard with tar --dereference --hard-dereference."
                    raise InputError(f"{info.name} in {tar} is a link or a sparse file. {remedy}")
                source = TarMember(tar, info.size, info.name, info.offset_data, info.offset, recordings, gzipped)
                clip = Clip(member.stem, source, frame_rate_hz=rate_hz if kind == "npy" else None)
                member = member._replace(clip=clip)
                recordings += 1
            members.append(member)
    if any(block.strip(b"\0") for block in iter(lambda: file.read(2**16), b"")):  # this also checks a gzip stream's sum
        raise InputError(f"{tar} goes on after its end mark: it is damaged, or several tars joined. Write it again.")
    return members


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


def _transcript(member: _Member, data: bytes, tar: str, listing: Listing) -> str | None:
    try:
        if format_of(member.name) == "json":
            facts = json.loads(data)
            if isinstance(facts, dict) and not facts.keys().isdisjoint(("start", "offset")):
                listing.note(
                    "Each member is a whole clip, as in webdataset: the start or offset in its JSON is not used."
                )
            return columns.transcript_in(facts)
        return data.decode(json.detect_encoding(data)).strip()
    except (ValueError, RecursionError):
        listing.leave_out("transcript", "not UTF-8 text, or not valid JSON", [f"{member.name} in {tar}"])
        return None
