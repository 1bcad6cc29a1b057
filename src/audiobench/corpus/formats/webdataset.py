"""Webdataset shards: each audio member of each tar is a clip."""

import gzip
import json
import tarfile
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO, NamedTuple, cast

from audiobench.corpus.catalog import Clip, format_of, is_audio
from audiobench.corpus.decoding import containers
from audiobench.corpus.formats import columns
from audiobench.corpus.formats.base import Listing
from audiobench.corpus.storage import paths
from audiobench.corpus.storage.tars import TarMember, gunzipped, open_tar
from audiobench.errors import InputError

MAX_TRANSCRIPT_BYTES = 2**20
GZIP_MAGIC = b"\x1f\x8b"
# The first that a sample has is taken.
TEXT_FIELDS = ("txt", "text", "transcript", "transcription", "wrd", "lab", "json")


class _Member(NamedTuple):
    name: str  # less any .gz
    stem: str  # less its last extension too
    clip: Clip | None = None
    text: str | None = None
    chosen_text: str | None = None  # if it is the field that data.text_column names, or its JSON has that key

    @property
    def key(self) -> str:
        """Webdataset's: up to the first dot of the base name."""
        folder, slash, base = self.name.rpartition("/")
        return folder + slash + base.partition(".")[0]

    @property
    def field(self) -> str:
        """Webdataset's: all that follows the key."""
        return self.name[len(self.key) + 1 :].lower()

    def is_named(self, chosen: str) -> bool:
        """Tell whether a user's name for a field means this one, with its extension or without."""
        return chosen.removesuffix(".gz") in (self.field, self.field.rpartition(".")[0], format_of(self.name))


def clips_in(tar: str, listing: Listing) -> list[Clip]:
    """List every recording in a tar."""
    return Shard(tar, listing).recordings()


class Shard:
    """One tar's members. A clip's transcript is the text among its neighbours of the same key."""

    def __init__(self, tar: str, listing: Listing) -> None:
        self._tar = tar
        self._listing = listing
        with open_tar(tar, gzipped=False) as file:
            gzipped = file.read(2) == GZIP_MAGIC
            file.seek(0)
            members = _scan(tar, cast(BinaryIO, gzip.GzipFile(fileobj=file)) if gzipped else file, gzipped, listing)
        formats = {format_of(member.name) for member in members}
        self._stems = Counter(member.stem for member in members if member.clip)
        if not self._stems and formats & {"data", "pkl", "pickle"}:
            raise InputError(
                f"{tar} holds pickles, as Lhotse's webdataset export does, which are never loaded. Use Shar."
            )
        if formats and not self._stems:
            raise InputError(f"{tar} holds no audio, only: {', '.join(sorted(formats))[:200]}.")
        self._samples = list(_samples(members))

    def recordings(self) -> list[Clip]:
        """List every recording, for a manifest to pick from."""
        return [member.clip for sample in self._samples for member in sample if member.clip]

    def samples(self) -> list[Clip]:
        """List the clips of a webdataset, with their transcripts."""
        samples = self._with_one_recording_each()
        # A tar that was not sorted has no neighbours. A text that stands alone goes to the one recording of its name.
        strays: dict[str, list[_Member]] = {}
        for member in (member for sample in samples if not any(other.clip for other in sample) for member in sample):
            strays.setdefault(member.stem, []).append(member)
        chosen = self._listing.wanted.text_column
        text_of = _chosen_text_of if chosen else _text_of
        clips = []
        unclear = list[str]()
        for sample in samples:
            for member in (member for member in sample if member.clip):
                assert member.clip
                if (text := text_of(member, sample)) is None and self._stems[member.stem] == 1:
                    text = text_of(member, strays.pop(member.stem, []) + strays.pop(member.key, []))
                unclear += [member.name for member in sample if text is None and member.text is not None]
                clips.append(member.clip._replace(text=text))
        if chosen and clips and all(clip.text is None for clip in clips):
            raise InputError(f"data.text_column={chosen}, and no sample of {self._tar} has such a field or JSON key.")
        alone = (member.name for stray in strays.values() for member in stray if member.text is not None)
        self._leave_out("transcript", "no audio of its key stands beside it", alone)
        self._leave_out("text", "its name is not a transcript's", dict.fromkeys(unclear))
        return clips

    def _with_one_recording_each(self) -> list[list[_Member]]:
        """Leave out a sample's other audio fields. Where ids hold dots, its recordings are clips of their own."""
        recordings = [own for sample in self._samples if (own := [member for member in sample if member.clip])]
        chosen = (self._listing.wanted.audio_column or "").strip().lower()
        if not (chosen or _are_fields(recordings, self._samples)):
            return self._samples
        others = set[str]()
        for own in recordings:
            usual = [member for member in own if member.stem in (member.key, f"{member.key}.audio")]
            fitting = [member for member in own if member.is_named(chosen)] if chosen else usual
            if len(own) > 1 or chosen:
                if len(fitting) != 1:
                    fields = " and ".join(member.field for member in own)
                    raise InputError(
                        f"The sample {own[0].key} in {self._tar} has audio in {fields}. "
                        "Name one of those in data.audio_column."
                    )
                others.update(member.name for member in own if member is not fitting[0])
        self._leave_out("audio field", "data.audio_column chooses another", sorted(others))
        return [[member for member in sample if member.name not in others] for sample in self._samples]

    def _leave_out(self, what: str, why: str, names: Iterable[str]) -> None:
        self._listing.leave_out(what, why, (f"{name} in {self._tar}" for name in names))


def _are_fields(recordings: list[list[_Member]], samples: list[list[_Member]]) -> bool:
    """Tell whether samples have several audio fields. Those have the same names in each, and no transcripts apart."""
    names = Counter(frozenset(member.field for member in own) for own in recordings if len(own) > 1)
    if len(names) != 1 or any(part.isdecimal() or not part for field in next(iter(names)) for part in field.split(".")):
        return False
    texts = {member.stem for sample in samples for member in sample if member.text is not None}
    several = [own for own in recordings if len(own) > 1]
    has_own_texts = all(member.stem in texts - {member.key} for member in several[0])
    is_one_name = len({member.stem for member in several[0]}) == 1
    return not has_own_texts and (len(several) > 1 or several[0][0].key in texts or is_one_name)


def _chosen_text_of(recording: _Member, sample: list[_Member]) -> str | None:
    taken = {member.stem for member in sample if member.clip} - {recording.stem, recording.key}
    texts = (member.chosen_text for member in sample if member.stem not in taken)
    return next((text for text in texts if text is not None), None)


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
    chosen = (listing.wanted.text_column or "\0").strip().lower()
    rate_hz = listing.features.frame_rate_hz if listing.features else None
    with tarfile.open(fileobj=file, mode="r:", tarinfo=_StrictInfo) as archive:
        for info in archive:
            is_gzipped = info.name.endswith(".gz")  # as webdataset unpacks such a field
            name = paths.readable(info.name).removeprefix("./").removesuffix(".gz")
            kind = format_of(name)
            if info.isdir() or name.rpartition("/")[2].startswith("._"):  # macOS leaves one beside each real file
                continue
            member = _Member(name, name.rpartition(".")[0] if kind else name)
            content = b""
            if info.isreg() and not (is_audio(name) or kind == "npy"):
                file.seek(info.offset_data)
                is_text = (kind in TEXT_FIELDS or member.is_named(chosen)) and info.size <= MAX_TRANSCRIPT_BYTES
                content = file.read(info.size if is_text or is_gzipped else min(info.size, containers.HEAD_BYTES))
                if is_gzipped:
                    content = gunzipped(content, MAX_TRANSCRIPT_BYTES) or content
                if is_text:
                    member = _with_text(member, content, chosen, tar, listing)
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


def _with_text(member: _Member, data: bytes, chosen: str, tar: str, listing: Listing) -> _Member:
    try:
        if format_of(member.name) == "json":
            facts = json.loads(data)
            if isinstance(facts, dict) and not facts.keys().isdisjoint(("start", "offset")):
                listing.note(
                    "Each member is a whole clip, as in webdataset: the start or offset in its JSON is not used."
                )
            text = columns.transcript_in(facts)
            chosen_text = text if member.is_named(chosen) else columns.transcript_in(facts, chosen)
            return member._replace(text=text, chosen_text=chosen_text)
        text = data.decode(json.detect_encoding(data)).strip()
    except (ValueError, RecursionError):
        listing.leave_out("transcript", "not UTF-8 text, or not valid JSON", [f"{member.name} in {tar}"])
        return member
    is_known = format_of(member.name) in TEXT_FIELDS
    return member._replace(text=text if is_known else None, chosen_text=text if member.is_named(chosen) else None)
