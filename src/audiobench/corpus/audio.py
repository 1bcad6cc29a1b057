"""One clip's bytes and samples. libsndfile reads the ordinary recordings, and FFmpeg the rest."""

import io
import math
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, BinaryIO, cast

import numpy as np
import soundfile
from numpy.typing import NDArray

from audiobench.corpus.catalog import BadClipError, Clip
from audiobench.corpus.decoding import containers, features, ffmpeg
from audiobench.corpus.decoding.containers import DamageError, Data, FileBytes
from audiobench.corpus.decoding.spans import ENDLESS, Samples, Span, joined
from audiobench.corpus.storage import paths
from audiobench.corpus.storage.sources import Transcribed, Window
from audiobench.corpus.storage.tars import gunzipped
from audiobench.errors import StorageError

MP3_SLACK_FRAMES = 2 * 1152  # encoders differ in whether they count the header's own frame, and a last, short one
MP3_RUN_UP_FRAMES = 8 * 1152  # a frame may keep its bits in those before it
MAX_VORBIS_PAGE_FRAMES = 255 * 1024  # packets, each of half the usual long block
MISSING_SECONDS = 1.0  # a clip is bad if it lacks more than this of its stated length
MISSING_SHARE = 0.1  # and more than this share of it
_SKIPPED_FRAMES = 2**16  # at a time


@dataclass(frozen=True)
class Header:
    """What is known of a clip without decoding it, where that can be."""

    container: str  # libsndfile's name for it, or its usual extension in capitals
    codec: str  # libsndfile's subtype, or FFmpeg's name in capitals
    rate_hz: int
    channels: int
    start: int
    frames: int
    recording_frames: int | None  # None if the clip ends before the recording's length is known
    is_ordinary: bool  # libsndfile reads it as it is

    @property
    def is_whole(self) -> bool:
        return self.frames == self.recording_frames


def read(clip: Clip) -> bytes | None:
    """Give the clip's encoded recording; None for a segment outside a shard, which `decode` reads by seeking."""
    return None if clip.is_segment and not clip.source.in_shard else read_recording(clip)


def read_recording(clip: Clip) -> bytes:
    with _blame(clip):
        return clip.source.read()


def read_many(clips: Iterable[Clip], *, streamed: bool = False) -> Iterator[tuple[Clip, bytes | None]]:
    """Give each clip with its `read`. A shard stays open between its clips; if `streamed`, it is read as training does.

    A clip whose transcript is stored with its recording has it from here on.
    """
    for _, group in groupby(clips, lambda clip: clip.source.path):
        together = list(group)
        first = together[0].source
        if not first.in_shard:
            yield from ((clip, read(clip)) for clip in together)
            continue
        with _blame(together[0]):
            reader = first.stream if streamed else first.read_many
            for clip, got in zip(together, reader([clip.source for clip in together]), strict=True):
                if not isinstance(got, Transcribed):
                    yield clip, got
                elif clip.text == "":  # a window of a recording has none of its transcript
                    yield clip, got.recording
                else:
                    yield clip._replace(text=got.text), got.recording


def decode(clip: Clip, encoded: bytes | None, dtype: str = "float32") -> Samples:
    """Give samples as [frames, channels], and their rate. The dtype "quick" is int16 for 16-bit audio, else float32.

    Audio that libsndfile does not read as it is, and a perturbed clip, are float32 whatever is asked for. So are
    stored features, which come as [frames, bins], with their frame rate.
    """
    if clip.frame_rate_hz:
        with _blame(clip):
            stored = clip.source.read() if encoded is None else encoded
            values = features.decode(stored, getattr(clip.source, "chunks", ()), _span(clip), clip.frame_rate_hz)
            return values, cast(int, clip.frame_rate_hz)
    with _blame(clip), _Recording(clip, encoded) as recording:
        samples, rate_hz = recording.samples(_span(clip), "float32" if clip.perturbation else dtype)
        _require_channel(clip, samples.shape[1])
    require_stated_length(clip, len(samples) / rate_hz)
    if clip.channel is not None:
        samples = samples[:, [clip.channel]]
    if clip.perturbation:  # resampling from this rate, as every pipeline does, changes the speed
        speed, volume = clip.perturbation
        return samples * np.float32(volume), round(rate_hz * speed)
    return samples, rate_hz


def header(clip: Clip, encoded: bytes | None) -> Header:
    """Read the header.

    With no `encoded`, only the parts that this takes are read from storage. A file that is cut short is found.
    """
    if clip.frame_rate_hz:
        values, rate_hz = decode(clip, encoded)
        return Header("FEATURES", f"of {values.shape[1]} bins", rate_hz, 1, 0, len(values), len(values), False)
    with _blame(clip), _Recording(clip, encoded) as recording:
        found = recording.header(_span(clip))
        _require_channel(clip, found.channels)
    require_stated_length(clip, found.frames / found.rate_hz)
    return found


def is_far_too_short(clip: Clip, seconds: float) -> bool:
    """Tell whether so much of its recording is far less than its list says. Lists round, and may be a little off."""
    if clip.offset_seconds:  # the last of a recording's windows often runs past its end
        return False
    stated = min(clip.seconds * clip.speed, clip.duration_seconds or math.inf)
    return stated - seconds > max(MISSING_SECONDS, MISSING_SHARE * stated)


def require_stated_length(clip: Clip, seconds: float) -> None:
    """A file may be cut where its container does not show it, as an Ogg is between two pages."""
    if is_far_too_short(clip, seconds):
        raise BadClipError(clip, f"it lasts {seconds / clip.speed:.2f} s, and is listed with {clip.seconds:.2f} s")


def ordinary_header(clip: Clip, encoded: bytes | None) -> Header | None:
    """Take the header at its word. Give None unless libsndfile reads the clip as it is."""
    with _blame(clip), _Recording(clip, encoded) as recording:
        sound = recording.ordinary(_span(clip))
        return None if sound is None else _stated(sound, _span(clip))


def _span(clip: Clip) -> Span:
    return Span(clip.offset_seconds, clip.duration_seconds)


def _require_channel(clip: Clip, channels: int) -> None:
    if clip.channel is not None and clip.channel >= channels:
        raise DamageError(f"it has no channel {clip.channel}")


class _Recording:
    """A clip's recording, whose files are opened as they are needed."""

    def __init__(self, clip: Clip, encoded: bytes | None, *, is_unpacked: bool = False) -> None:
        self._clip = clip
        if clip.source.in_shard and clip.source.file_name.endswith(".gz") and not is_unpacked:
            encoded = gunzipped(clip.source.read() if encoded is None else encoded)
        self._encoded = encoded
        self._path = clip.source.local_file if encoded is None else None
        self._stored: FileBytes | None = None
        self._to_close: list[Any] = []  # an ExitStack would add a fiftieth to a short WAV's cost

    def __enter__(self) -> "_Recording":
        return self

    def __exit__(self, *error: Any) -> None:
        if self._to_close:
            try:
                self._to_close.pop().__exit__(*error)
            finally:
                self.__exit__(*error)

    def ordinary(self, span: Span) -> soundfile.SoundFile | None:
        """Open libsndfile's file, if that gives the span rightly. What follows the span need not be sound."""
        data = self._data()
        try:
            # Not by path, or it would go by the extension where it does not know the content.
            file = _descriptor(data.file) if isinstance(data, FileBytes) and self._path else self._file()
            sound = soundfile.SoundFile(file)
            self._to_close.append(sound)
        except soundfile.LibsndfileError:
            return None
        length = sound.frames
        spare = length - span.frames(sound.samplerate)[1]
        is_inside = spare > 0 or (spare == 0 and sound.format == "FLAC")  # whose decoder finds a cut by itself
        is_sound = length < ENDLESS and (is_inside or containers.is_one_stream(data))
        return sound if is_sound else None

    def samples(self, span: Span, dtype: str) -> Samples:
        if (sound := self.ordinary(span)) is None:
            return self._unusual(span)
        start, frames = span.within(sound.samplerate, sound.frames)
        try:
            samples = _read(sound, start, frames, dtype)
        except soundfile.LibsndfileError:
            if sound.format == "FLAC":
                raise
            return self._unusual(span, verify=True)
        if len(samples) < frames:
            streams = self._streams(verify=True)
            if len(streams) > 1 or not streams[0].is_sized or not len(samples):
                return self._unusual(span)
            # Sound Ogg pages may skip some time, and an MP3 inside a WAV has only an estimate of its length.
            if sound.format == "FLAC" or (sound.format == "MP3" and len(samples) < frames - MP3_SLACK_FRAMES):
                raise DamageError(containers.CUT_SHORT)
        if sound.subtype in ("FLOAT", "DOUBLE"):
            _require_finite(samples)
        return samples, sound.samplerate

    def header(self, span: Span) -> Header:
        if (sound := self.ordinary(span)) is not None:
            stated = _stated(sound, span)
            last = stated.start + stated.frames - 1
            if sound.format == "FLAC":
                sound.seek(last)
            elif sound.format == "MP3" and not (sound.seek(last) and len(sound.read(1))):
                frames = len(self.samples(span, "float32")[0])  # its header overstates
                return replace(stated, frames=frames, recording_frames=stated.start + frames)
            return stated
        first, *more = self._streams()
        kind = containers.kind_of(self._data()) or "other"
        codec, rate_hz, channels, length = ffmpeg.facts_of(self._file(first.start))
        if more or not (length and first.is_sized and kind == "m4a"):
            samples, rate_hz = self._unusual(span)
            start, stop = span.frames(rate_hz)
            frames = len(samples)
            length = start + len(samples) if start + len(samples) < stop else None
        else:
            start, frames = span.within(rate_hz, length)
        return Header(kind.upper(), codec.upper(), rate_hz, channels, start, frames, length, is_ordinary=False)

    def _unusual(self, span: Span, *, verify: bool = False) -> Samples:
        # FFmpeg passes over a damaged Ogg page. Checking them all is too costly only for a part of a long file.
        is_cheap = span == Span() or len(self._data()) <= containers.SEARCHED_OGG_BYTES
        streams = self._streams(verify=verify or is_cheap)
        if len(streams) == 1:
            is_sized = streams[0].is_sized and containers.kind_of(self._data()) is not None
            samples, rate_hz = ffmpeg.decode(self._file(streams[0].start), span, is_sized=is_sized)
            _require_finite(samples)
            return samples, rate_hz
        parts = []
        for stream in streams:
            with _Recording(self._clip, self._data()[stream.start : stream.end], is_unpacked=True) as part:
                parts.append(part.samples(Span(), "float32"))
        samples, rate_hz = joined(parts)
        start, frames = span.within(rate_hz, len(samples))
        return samples[start : start + frames], rate_hz

    def _streams(self, *, verify: bool = False) -> list[containers.Stream]:
        if not len(self._data()):
            raise DamageError(self._clip.source.when_empty)
        if self._data()[:23] == b"version https://git-lfs":
            raise DamageError("it is a Git LFS pointer, so run git lfs pull")
        return containers.streams_in(self._data(), verify=verify)

    def _data(self) -> Data:
        if self._encoded is not None:
            return self._encoded
        if self._stored is None:
            size = paths.size_of(self._path) if self._path else None
            if self._path and size is None:
                raise DamageError("there is no such file")
            opened = io.FileIO(self._path) if self._path else self._clip.source.open()
            self._stored = FileBytes(opened.__enter__(), size)
            self._to_close.append(opened)
        return self._stored

    def _file(self, start: int = 0) -> BinaryIO:
        """Open a new file for each decoder, with a position of its own, and with no name to go by."""
        data = self._data()
        if isinstance(data, bytes):
            return _InMemory(data[start:])
        guarded = _Guarded(data.file, start, len(data) - start)
        self._to_close.append(guarded)
        return cast(BinaryIO, guarded)


def _descriptor(file: BinaryIO) -> int:
    """Give a copy of the descriptor, which libsndfile closes. It takes the position for the start of the audio."""
    file.seek(0)
    return os.dup(file.fileno())


def _stated(sound: soundfile.SoundFile, span: Span) -> Header:
    facts = (sound.format, sound.subtype, sound.samplerate, sound.channels)
    return Header(*facts, *span.within(sound.samplerate, sound.frames), sound.frames, is_ordinary=True)


def _read(sound: soundfile.SoundFile, start: int, frames: int, dtype: str) -> NDArray[Any]:
    run_up = 0
    if start and sound.seekable():
        if sound.subtype == "VORBIS":  # libsndfile lands in the wrong place if it seeks into the last page
            run_up = start - max(0, min(start, sound.frames - MAX_VORBIS_PAGE_FRAMES))
        elif sound.subtype == "MPEG_LAYER_III":
            run_up = min(start, MP3_RUN_UP_FRAMES)
        sound.seek(start - run_up)
    elif start:  # as in GSM
        for at in range(0, start, _SKIPPED_FRAMES):
            sound.read(min(_SKIPPED_FRAMES, start - at), "int16")
    # soundfile seeks to where a read has ended. That adds a sixth to a FLAC's cost, which only "quick" is spared.
    if dtype == "quick" or sound.format == "WAV":
        sound.seekable = lambda: False
    if dtype == "quick":
        dtype = "int16" if sound.subtype == "PCM_16" else "float32"
    return np.asarray(sound.read(run_up + frames, dtype=dtype, always_2d=True)[run_up:])


def _require_finite(samples: NDArray[Any]) -> None:
    if not np.isfinite(samples).all():
        raise DamageError("it holds samples that are not finite")


@contextmanager
def _blame(clip: Clip) -> Iterator[None]:
    try:
        yield
    except DamageError as error:
        raise BadClipError(clip, str(error)) from None
    except soundfile.LibsndfileError as error:
        cause = error.error_string.removeprefix("Error : ").rstrip(".")
        raise BadClipError(clip, f"it is damaged or cut short ({cause})") from None
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError) as error:
        raise BadClipError(clip, str(error.strerror)) from None
    except OSError as error:
        raise StorageError(f"The storage failed on {clip.source.location}: {error.strerror or error}.") from None


class _InMemory(io.BytesIO):
    """A damaged header can send libsndfile before the start. Raising inside its callback would print a traceback."""

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        return super().seek(max(0, offset) if whence == os.SEEK_SET else offset, whence)


class _Guarded(Window):
    """A file for a decoder, which would take an error for the end of the file. Closing it raises that error."""

    def __init__(self, file: BinaryIO, start: int, size: int) -> None:
        self._error: BaseException | None = None
        super().__init__(file, start, size)

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        try:
            return 0 if self._error else super().readinto(buffer)
        except BaseException as error:
            self._error = error
            return 0

    def close(self) -> None:
        error = self._error
        self._error = None
        if error:
            raise error
