"""One clip's bytes and samples."""

import io
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import groupby
from typing import Any, BinaryIO

import numpy as np
import soundfile
from numpy.typing import NDArray

from audiobench.corpus import storage
from audiobench.corpus.catalog import BadClipError, Clip
from audiobench.corpus.shards import open_tar
from audiobench.errors import InputError

MAX_CLIP_SECONDS = 3 * 3600  # a recording may be longer, if it is cut into segments
MIN_RATE_HZ, MAX_RATE_HZ = 1000, 768_000
UNSTATED_FRAMES = 2**62  # libsndfile gives more than this for a FLAC that was written to a pipe


def read(clip: Clip) -> bytes | None:
    """The encoded recording; None for a segment of a loose file, which `decode` reads by seeking."""
    return None if clip.is_segment and not clip.member else read_recording(clip)


def read_recording(clip: Clip) -> bytes:
    if clip.member is None:
        with _blame(clip):
            return storage.read_file(clip.path)
    with open_tar(clip.path, clip.member.gzipped) as tar:
        return _read_member(clip, tar)


def read_many(clips: Iterable[Clip]) -> Iterator[tuple[Clip, bytes | None]]:
    """`read` of each. A tar stays open between its clips, so in stored order a gzipped one is decompressed once."""
    for _, group in groupby(clips, lambda clip: clip.path):
        with ExitStack() as stack:
            tar, member, encoded = None, None, None
            for clip in group:
                if clip.member is None:
                    encoded = read(clip)
                elif clip.member != member:
                    tar = tar or stack.enter_context(open_tar(clip.path, clip.member.gzipped))
                    member, encoded = clip.member, _read_member(clip, tar)
                yield clip, encoded


def decode(clip: Clip, encoded: bytes | None, dtype: str = "float32") -> tuple[NDArray[Any], int]:
    """Samples as [frames, channels], and their rate. The dtype "quick" is int16 for 16-bit audio, else float32."""
    with open_audio(clip, encoded) as audio:
        start, frames = span(clip, audio)
        if start:
            audio.seek(start)
        if dtype == "quick":
            dtype = "int16" if audio.subtype == "PCM_16" else "float32"
            if audio.format == "FLAC":  # soundfile seeks to where a read has ended, which adds a sixth to its cost
                audio.seekable = lambda: False
        samples = audio.read(frames, dtype=dtype, always_2d=True)
        if len(samples) == 0:
            raise BadClipError(clip, "it holds no samples")
        if len(samples) < frames and audio.format == "FLAC":
            raise BadClipError(clip, "it is cut short")
        if audio.subtype in ("FLOAT", "DOUBLE") and not np.isfinite(samples).all():
            raise BadClipError(clip, "it holds samples that are not finite")
        return samples if clip.channel is None else samples[:, [clip.channel]], audio.samplerate


def span(clip: Clip, audio: soundfile.SoundFile) -> tuple[int, int]:
    """The clip's first frame and frame count. Both round down, as in NeMo and DALI; a duration past the end is cut."""
    rate_hz, length = audio.samplerate, audio.frames
    if not MIN_RATE_HZ <= rate_hz <= MAX_RATE_HZ:
        raise BadClipError(
            clip, f"its rate of {rate_hz:,} Hz is outside the limits, {MIN_RATE_HZ:,} to {MAX_RATE_HZ:,}"
        )
    if clip.channel is not None and clip.channel >= audio.channels:
        raise BadClipError(clip, f"it has no channel {clip.channel}")
    start = int(clip.offset_seconds * rate_hz)
    if start and start >= length:
        where = f"{clip.offset_seconds:g} s lies past its end, at {length / rate_hz:.2f} s"
        raise BadClipError(clip, f"the offset {where}")
    frames = min(length - start, int(clip.duration_seconds * rate_hz) if clip.duration_seconds else length)
    if frames > MAX_CLIP_SECONDS * rate_hz:
        raise BadClipError(
            clip, f"it lasts over the limit of {MAX_CLIP_SECONDS // 3600} hours, so cut it into segments"
        )
    return start, frames


@contextmanager
def open_audio(clip: Clip, encoded: bytes | None) -> Iterator[soundfile.SoundFile]:
    """With no `encoded`, only the parts that are asked for are read from storage."""
    with _blame(clip), ExitStack() as stack:
        source: bytes | io.IOBase = os.fsencode(clip.path)
        if encoded is not None:
            source = io.BytesIO(encoded)
        elif clip.member or storage.is_remote(clip.path):
            file = stack.enter_context(
                open_tar(clip.path, clip.member.gzipped) if clip.member else storage.open_file(clip.path)
            )
            place = (clip.member.data_offset, clip.size_bytes) if clip.member else (0, file.seek(0, io.SEEK_END))
            source = stack.enter_context(_Window(file, *place))
        elif storage.size_of(clip.path) is None:  # libsndfile would say only "System error"
            raise BadClipError(clip, "there is no such file")
        audio = stack.enter_context(soundfile.SoundFile(source))
        yield stack.enter_context(Restated.of(audio)) if audio.frames > UNSTATED_FRAMES else audio


class Restated(soundfile.SoundFile):  # type: ignore[misc]
    """A copy in memory of a FLAC whose header gives no length."""

    @classmethod
    def of(cls, audio: soundfile.SoundFile) -> "Restated":
        audio.seekable = lambda: False  # or soundfile would seek after each read, which fails at the end
        copy = io.BytesIO()
        with soundfile.SoundFile(copy, "w", audio.samplerate, audio.channels, audio.subtype, format="FLAC") as file:
            while len(block := audio.read(2**16, "int32")):
                file.write(block)
        copy.seek(0)
        return cls(copy)


def _read_member(clip: Clip, tar: BinaryIO) -> bytes:
    assert clip.member
    tar.seek(clip.member.data_offset)
    if len(data := tar.read(clip.size_bytes)) != clip.size_bytes:
        raise InputError(f"{clip.path} was cut short while it was being read.")
    return data


@contextmanager
def _blame(clip: Clip) -> Iterator[None]:
    try:
        yield
    except soundfile.LibsndfileError as error:
        raise BadClipError(clip, error.error_string.removeprefix("Error : ").rstrip(".")) from None
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError) as error:
        raise BadClipError(clip, str(error.strerror)) from None
    except OSError as error:
        raise InputError(f"The storage failed on {clip.location}: {error.strerror or error}.") from None


class _Window(io.RawIOBase):
    """Part of a file, for libsndfile. That would take an error for the end of the file, so closing raises it."""

    def __init__(self, file: BinaryIO, offset: int, size: int) -> None:
        self._file, self._offset, self._size, self._at = file, offset, size, 0
        self._error: BaseException | None = None

    def seek(self, distance: int, whence: int = io.SEEK_SET) -> int:
        self._at = max(0, distance + (0, self._at, self._size)[whence])
        return self._at

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        try:
            self._file.seek(self._offset + self._at)
            data = b"" if self._error else self._file.read(max(0, min(len(buffer), self._size - self._at)))
        except BaseException as error:
            self._error, data = error, b""
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)

    def close(self) -> None:
        error, self._error = self._error, None
        if error:
            raise error
