"""Lhotse's cuts, its recordings with their supervisions, and its Shar sets."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, TypeVar

from audiobench.corpus.catalog import Clip
from audiobench.corpus.formats.base import Format, Listing
from audiobench.corpus.formats.lhotse_features import stored_clip
from audiobench.corpus.formats.locate import Locator
from audiobench.corpus.formats.text import Row, each, rows_of, seconds_in
from audiobench.corpus.formats.webdataset import clips_in
from audiobench.corpus.storage import paths
from audiobench.corpus.storage.sources import Source
from audiobench.errors import InputError

T = TypeVar("T")

SHAR_CUTS = re.compile(r"cuts(\.\d+|)\.jsonl(\.gz)?")
SHAR_TAR = re.compile(r"recording(\.\d+|)\.tar")
RECORDINGS = "Lhotse recordings"
SUPERVISIONS = "Lhotse supervisions"
_REMEDY = "Save its audio first, with cuts.save_audios()."


def read_cuts(manifest: str, listing: Listing) -> Iterator[Clip]:
    """A manifest of recordings reads as one cut for each."""
    locator = _locator(manifest, listing)
    return _each(manifest, "cut with a recording", lambda cut: _cut(cut, locator, listing))


def read_supervised(recordings: Sequence[str], supervisions: Sequence[str], listing: Listing) -> Iterator[Clip]:
    """Give one clip for each supervision, as `trim_to_supervisions` gives."""
    namesakes = [_recordings_beside(manifest) for manifest in supervisions]
    if len(recordings) > 1 and sorted(namesakes) == sorted(recordings):  # ids need be unique only within a split
        for own, manifest in zip(namesakes, supervisions, strict=True):
            yield from read_supervised([own], [manifest], listing)
        return
    by_id: dict[str, tuple[Row, Locator]] = {}
    for manifest in recordings:
        locator = _locator(manifest, listing)
        for name, row in _each(manifest, "recording", lambda row: (str(row["id"]), row)):
            if by_id.setdefault(name, (row, locator))[0] != row:
                raise InputError(f"{manifest} gives the id {name} to a second recording. Time the splits apart.")
    unused = dict.fromkeys(by_id)

    def clip_of(said: Row) -> Clip:
        if (name := str(said["recording_id"])) not in by_id:
            raise InputError(f"the recording {name} is not in {' or '.join(recordings)}.")
        unused.pop(name, None)
        recording, locator = by_id[name]
        span = {key: said[key] for key in ("id", "start", "duration")} | {"channel": said.get("channel", 0)}
        return _cut(span | {"recording": recording, "supervisions": [said | {"start": 0}]}, locator, listing)

    yield from chain.from_iterable(_each(manifest, "supervision", clip_of) for manifest in supervisions)
    listing.leave_out("recording", "it has no supervision", unused)


def read_supervisions(manifest: str, listing: Listing) -> Iterator[Clip]:
    """Read supervisions with the recordings of the same name, which `lhotse prepare` writes beside them."""
    recordings = _recordings_beside(manifest)
    if recordings == manifest or paths.size_of(recordings) is None:
        raise InputError(f"{manifest} holds supervisions, which name no audio. Give both: data.path=[recordings,it].")
    listing.use(recordings)
    return read_supervised([recordings], [manifest], listing)


def _recordings_beside(supervisions: str) -> str:
    return paths.join(paths.folder_of(supervisions), paths.name_of(supervisions).replace("supervisions", "recordings"))


def is_shar(row: Row) -> bool:
    return "'type': 'shar'" in repr(row.get("recording"))


def read_shar(tars: Sequence[str], listing: Listing, cuts_files: Mapping[str, str] | None = None) -> Iterator[Clip]:
    """`recording.N.tar` holds the audio of the cuts in `cuts.N.jsonl.gz`, or in its `cuts_files`, in the same order."""
    for tar in tars:
        cuts = cuts_files[tar] if cuts_files else shar_cuts_of(tar)
        if cuts is None:
            raise InputError(f"{tar} has no cuts file beside it. Copy the whole Shar set.")
        listing.use(cuts)
        recordings = iter(clips_in(tar, listing))

        def paired(cut: Row, recordings: Iterator[Clip] = recordings, tar: str = tar) -> Clip:
            clip = next(recordings, None)
            if clip is None or clip.id != str(cut.get("id")).removeprefix("./"):
                raise InputError(f"the cut {cut.get('id')} has no audio at its place in {tar}.")
            return _part_of(clip.id, clip.source, cut, cut.get("recording") or {}, listing)

        yield from _each(cuts, "cut", paired)
        if extra := next(recordings, None):
            raise InputError(f"{extra.source.location} has no cut in {cuts}. Is that file cut short?")


def shar_tar_of(cuts: str) -> str:
    found = SHAR_CUTS.fullmatch(paths.name_of(cuts))
    tar = paths.join(paths.folder_of(cuts), f"recording{found[1] if found else ''}.tar")
    if paths.size_of(tar) is None:
        raise InputError(f"{cuts} has no {paths.name_of(tar)} beside it. Copy the whole Shar set.")
    return tar


def shar_cuts_of(tar: str) -> str | None:
    found = SHAR_TAR.fullmatch(paths.name_of(tar))
    names = [f"cuts{found[1]}.jsonl{suffix}" for suffix in (".gz", "")] if found else []
    files = (paths.join(paths.folder_of(tar), name) for name in names)
    return next(filter(paths.is_there, files), None)


def _locator(manifest: str, listing: Listing) -> Locator:
    """A recipe keeps its manifests in data/manifests or data/fbank, and its paths are relative to itself."""
    folder = paths.folder_of(manifest)
    recipe = [] if paths.is_remote(folder) else [paths.folder_of(paths.folder_of(folder))]
    return Locator(folder, *recipe, may_be_missing=listing.wanted.skip_bad, home=folder)


def _each(manifest: str, what: str, convert: Callable[[Row], T]) -> Iterator[T]:
    def checked(row: Row) -> T:
        try:
            return convert(row)
        except InputError:
            raise
        except (LookupError, TypeError, AttributeError, ValueError, ArithmeticError) as error:
            raise InputError(f"not a Lhotse {what} ({type(error).__name__}: {error}).") from None

    return each(manifest, rows_of(manifest), checked)


def _cut(cut: Row, locator: Locator, listing: Listing) -> Clip:
    if cut.get("type") in ("MixedCut", "PaddingCut"):
        raise InputError(f"a {cut['type']} is not supported. {_REMEDY}")
    if cut.get("features") and (stored := stored_clip(cut, locator, listing)):
        return stored._replace(text=_text(cut, listing))
    recording = cut if "sources" in cut else cut["recording"]
    sources = [
        source | {"type": str(source["type"]).strip().lower(), "channels": list(map(int, source["channels"]))}
        for source in recording["sources"]
    ]
    source, channel = _source_and_channel(cut, sources)
    clip = _part_of(str(cut["id"]), Source(source["source"]), cut, recording, listing)
    return clip._replace(source=locator.find(source["source"]), channel=channel)


def _part_of(name: str, source: Source, cut: Row, recording: Row, listing: Listing) -> Clip:
    speed, volume = _perturbation(recording.get("transforms") or [], listing)
    start = seconds_in(cut.get("start"), "start")
    seconds = seconds_in(cut["duration"], "duration")
    half_sample = 0.5 / float(recording["sampling_rate"])  # Lhotse rounds to the nearest sample, and we round down
    is_whole = not start and seconds >= seconds_in(recording["duration"], "duration") - half_sample
    return Clip(
        name,
        source,
        offset_seconds=start * speed + half_sample if start else 0.0,  # a cut's times are those after the change
        duration_seconds=None if is_whole else seconds * speed + half_sample,
        seconds=seconds,
        text=_text(cut, listing),
        perturbation=None if speed == volume == 1 else (speed, volume),
    )


def _source_and_channel(cut: Row, sources: list[Row]) -> tuple[Row, int | None]:
    """Find the one of a recording's files that holds the cut, and its channel there; None for all of them."""
    stated = cut.get("channel", [number for source in sources for number in source["channels"]])
    channels = list(map(int, stated)) if isinstance(stated, list) else [int(stated)]
    source = next((source for source in sources if set(channels) <= set(source["channels"])), None)
    if source is None or 1 < len(channels) < len(source["channels"]):
        raise InputError(f"a cut of some channels of a file, or of several files, is not supported. {_REMEDY}")
    if source["type"] not in ("file", "url"):
        never = " Commands are never run." if source["type"] == "command" else ""
        raise InputError(f"an audio source of type {source['type']} is not supported.{never} {_REMEDY}")
    if len(channels) < len(source["channels"]):
        return source, source["channels"].index(channels[0])
    return source, None


def _perturbation(transforms: list[Row], listing: Listing) -> tuple[float, float]:
    """Give the factors of speed and volume."""
    factors = {"Speed": 1.0, "Volume": 1.0}
    for transform in transforms:
        if (name := str(transform.get("name")).strip().title()) in factors:
            factors[name] *= float(transform["kwargs"]["factor"])
            listing.note("Cuts whose speed or volume is perturbed are changed as they load, as in Lhotse.")
        elif name == "Resample":
            listing.note("Resampled cuts go straight from their files' rate to the pipeline's.")
        else:
            raise InputError(f"of a recording's transforms, {transform.get('name')} is not supported. {_REMEDY}")
    if not (0.1 <= factors["Speed"] <= 10 and math.isfinite(factors["Volume"])):
        raise InputError("a recording's speed must be from 0.1 to 10 times its own, and its volume finite.")
    return factors["Speed"], factors["Volume"]


def _text(cut: Row, listing: Listing) -> str | None:
    """Join the words in order of time, but for neighbours that only touch the cut, as `trim_to_supervisions` keeps."""
    spoken: list[Any] = [
        supervision
        for supervision in cut.get("supervisions") or []
        if isinstance(supervision, dict) and supervision.get("text")
    ]
    texts = []
    cut_seconds = float(cut.get("duration") or math.inf)
    for supervision in sorted(spoken, key=lambda supervision: float(supervision.get("start") or 0)):
        start = float(supervision.get("start") or 0)
        seconds = float(supervision.get("duration") or 0)
        if 2 * (min(start + seconds, cut_seconds) - max(start, 0)) >= seconds:
            texts.append(str(supervision["text"]))
        else:
            listing.leave_out(
                "transcript", "most of its supervision lies outside the cut", [str(supervision.get("id"))]
            )
    return " ".join(texts) or None


FORMATS = [
    *(Format("Lhotse cuts", read_cuts, key=key) for key in ("recording", "tracks", "supervisions")),
    Format(RECORDINGS, read_cuts, key="sources"),
]
