"""A Kaldi or ESPnet data folder: `wav.scp`, and perhaps `segments` and `text`."""

import re
import shlex
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from itertools import accumulate
from typing import BinaryIO

from audiobench.corpus.catalog import Clip
from audiobench.corpus.decoding import containers
from audiobench.corpus.formats.base import Format, Listing
from audiobench.corpus.formats.locate import Locator
from audiobench.corpus.formats.text import each, key_and_rest, keyed_lines, lines_of, seconds_in
from audiobench.corpus.storage import paths
from audiobench.corpus.storage.sources import ByteRange
from audiobench.errors import InputError

RECIPE_LEVELS = 5  # above a data folder: two for Kaldi's data/train, and up to four for ESPnet's dump/raw/org/train
ARK_HEAD_BYTES = 64
_IN_ARK = re.compile(r"(.+):(\d+)")
# The options with which each program only decodes the file that it is given. sph2pipe's -c picks a channel.
_DECODERS = {
    "flac": re.compile(r"(?=.* (-[cs]*d[cs]*|--decode)\b)( (-[cds]+|--decode|--stdout|--(totally-)?silent))+"),
    "sph2pipe": re.compile(r"( (-f (wav|rif|sph)|-[pu]|-c (?P<channel>[12])))*"),
    "cat": re.compile(""),
}


def read_kaldi(scp: str, listing: Listing) -> Iterator[Clip]:
    """A clip's id is its utterance's."""
    folder = paths.folder_of(scp)
    _, parent, recipe, *above = accumulate(
        range(RECIPE_LEVELS), lambda place, _: paths.folder_of(place), initial=folder
    )
    above = [place for place in (parent, *above) if not paths.is_remote(folder) or paths.is_remote(place)]
    locator = Locator(folder, recipe, *above, may_be_missing=listing.wanted.skip_bad, home=recipe)
    texts = keyed_lines(_beside(folder, "text"))
    segments = _beside(folder, "segments")
    recordings: dict[str, Clip] = {}
    utterances: dict[str, str] = {}  # to their recordings

    def recording_of(line: str) -> Clip:
        name, entry = key_and_rest(line)
        if name in recordings:
            raise InputError(f"the recording {name} is listed twice.")
        written, channel = _file_behind(entry) if entry.endswith("|") else (entry, None)
        if not written:
            raise InputError("expected a recording's name, and then its file.")
        if in_ark := _IN_ARK.fullmatch(written):
            return Clip(name, arks.entry(locator.find(in_ark[1]).path, int(in_ark[2]), name), text=texts.get(name))
        return Clip(name, locator.find(written), channel=channel, text=texts.get(name))

    def checked_segment_of(line: str) -> Clip:
        try:
            return segment_of(line)
        except InputError as error:
            utterances.setdefault(name := key_and_rest(line)[0], "")
            return listing.bad_entry(segments, name, error)

    def segment_of(line: str) -> Clip:
        fields = line.split()
        if len(fields) not in (4, 5) or (len(fields) == 5 and not fields[4].isdecimal()):
            raise InputError("expected an utterance, its recording, a start, an end, and perhaps a channel.")
        if (recording := recordings.get(fields[1])) is None:
            raise InputError(f"the recording {fields[1]} is not in wav.scp.")
        if fields[0] in utterances:
            raise InputError(f"the utterance {fields[0]} is listed twice.")
        utterances[fields[0]] = recording.id
        start = seconds_in(fields[2], "The start")
        seconds = None if re.fullmatch(r"-1(\.0*)?", fields[3]) else round(seconds_in(fields[3], "The end") - start, 9)
        if seconds is not None and seconds <= 0:
            raise InputError("the segment must end after it starts, or at -1.")
        channel = int(fields[4]) if len(fields) == 5 and recording.channel is None else recording.channel
        return Clip(fields[0], recording.source, start, seconds, seconds or 0.0, channel, texts.get(fields[0]))

    with _Arks() as arks:
        for recording in each(scp, lines_of(scp), recording_of):
            recordings[recording.id] = recording
    if has_segments := paths.is_there(segments):
        listing.use(segments)
        yield from each(segments, lines_of(segments), checked_segment_of)
        used = set(utterances.values())
        listing.leave_out("recording", "no segment lies in it", (name for name in recordings if name not in used))
    else:
        yield from recordings.values()
    heard = utterances if has_segments else recordings
    listing.leave_out("transcript", "no clip has its name", (name for name in texts if name not in heard))


def _file_behind(command: str) -> tuple[str, int | None]:
    """Give the file that a command would only decode, and the channel that it would pick. It is not run."""
    with suppress(ValueError):  # its quotes do not pair up, or it names no file
        program, *options, file = shlex.split(command.removesuffix("|"))
        known = _DECODERS.get(paths.name_of(program))
        if plain := known and known.fullmatch("".join(f" {option}" for option in options)):
            channel = plain.groupdict().get("channel")
            return file, int(channel) - 1 if channel else None
    raise InputError(
        "this entry is a command, and commands are never run. Only `flac -c -d -s FILE |` and "
        "`sph2pipe -f wav -p -c N FILE |` are read, as the files that they name. Convert the audio to WAV or FLAC."
    )


class _Arks(ExitStack):
    """Finds how long the audio at an offset is. The last archive stays open, since its entries stand together."""

    _open: tuple[str, BinaryIO] | None = None

    def entry(self, ark: str, offset: int, name: str) -> ByteRange:
        if not self._open or self._open[0] != ark:
            self.close()
            if paths.size_of(ark) is None:  # which is allowed, so it is a bad clip
                return ByteRange(ark, 0, name, offset)
            self._open = ark, self.enter_context(paths.open_file(ark, ARK_HEAD_BYTES))
        self._open[1].seek(offset)
        head = self._open[1].read(ARK_HEAD_BYTES)
        if head.startswith(b"RIFF"):
            start = 0
            size = 8 + int.from_bytes(head[4:8], "little")
        elif head.startswith(b"AUDIO") and len(head) > 6:  # kaldiio's: then a count of bytes, and a size in that many
            start = 6 + head[5]
            size = int.from_bytes(head[6 : 6 + head[5]], "little")
        else:
            what = "features, and not audio" if head.startswith(b"\0B") else "no audio"
            raise InputError(f"{ark} holds {what} at byte {offset}.")
        if offset + start + size > self._open[1].seek(0, 2):
            raise InputError(f"{ark} is cut short: the audio at byte {offset} runs past its end.")
        return ByteRange(ark, size, f"{name}.{containers.kind_of(head[start:]) or 'audio'}", offset + start)


def _beside(folder: str, name: str) -> str:
    files = [paths.join(folder, spelling) for spelling in (name, name.title(), name.upper(), f"{name}.gz")]
    return next(filter(paths.is_there, files), files[0])


FORMATS = [Format("Kaldi", read_kaldi, extension="scp", describes_folder="wav.scp")]
