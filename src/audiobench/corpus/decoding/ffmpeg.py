"""Decoding through PyAV, which brings its own FFmpeg, for what libsndfile cannot read."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, groupby, islice
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from audiobench.corpus.decoding.containers import CUT_SHORT, DamageError
from audiobench.corpus.decoding.spans import ENDLESS, Samples, Span, joined, require_short

RUN_UP_SECONDS = 0.5  # decoded before a segment, since a frame depends on those before it
MAX_PADDING_FRAMES = 4096  # that AAC adds to fill its last block
# By FFmpeg's names. These state their length to the sample:
_COUNTED = ("flac", "nistsphere", "wv", "ape", "tta")
# These have an index or numbered frames, so that seeking in them is exact, as it is in PCM:
_SEEKABLE = ("mov", "matroska", "flac", "wv")
# A lossy stream may fall this far short of what its header says.
SHORT_SHARE = 0.02
SHORT_SECONDS = 0.15


class Facts(NamedTuple):
    codec: str
    rate_hz: int
    channels: int
    frames: int | None  # None if only decoding it all would tell


def facts_of(file: BinaryIO) -> Facts:
    with _opened(file, is_sized=True) as stream:
        first = _first(stream, _frames(stream))
        return Facts(_codec(stream), first.sample_rate, first.layout.nb_channels, _stated_frames(stream, first))


def decode(file: BinaryIO, span: Span, *, is_sized: bool) -> Samples:
    """Decode the span's float32 samples. What lies after it is not read."""
    with _opened(file, is_sized=is_sized) as stream:
        frames = _frames(stream)
        opening = [_first(stream, frames), *islice(frames, 1)]
        rate_hz = opening[0].sample_rate
        stated = _stated_frames(stream, opening[0])
        start, stop = span.frames(rate_hz)
        if stated:
            span.within(rate_hz, stated)  # before anything long is decoded
        at, frames = _sought(stream, opening, start) or (0, chain(opening, frames))
        kept = list[Any]()
        kept_from = at
        for frame in frames:
            if (at := at + round(frame.samples * rate_hz / frame.sample_rate)) <= start:
                kept_from = at
                continue
            kept.append(frame)
            require_short(min(at, stop) - start, rate_hz)
            if at >= stop:
                break
        if at < min(stop, _promised_frames(stream, opening[0]) if is_sized else 0):
            raise DamageError("it is damaged or cut short")
        length = stated if stated and 0 <= at - stated <= MAX_PADDING_FRAMES else at
        count = span.within(rate_hz, length)[1]
        runs = groupby(kept, lambda frame: (frame.format.name, frame.layout.nb_channels, frame.sample_rate))
        nothing = (np.zeros((0, opening[0].layout.nb_channels), np.float32), rate_hz)
        samples, _ = joined([nothing, *((_samples(list(run)), own_hz) for (*_, own_hz), run in runs)])
        return samples[start - kept_from :][:count], rate_hz


@contextmanager
def _opened(file: BinaryIO, *, is_sized: bool) -> Iterator[Any]:
    """Open its first audio stream. FFmpeg may open nothing else: a playlist would name files and URLs."""
    import av

    file.seek(0)
    options = {"protocol_whitelist": "none"} | ({} if is_sized else {"ignore_length": "1"})
    try:
        container = av.open(file, "r", container_options=options, metadata_errors="ignore")
    except av.FFmpegError:
        raise DamageError("it is in no audio format that libsndfile or FFmpeg knows") from None
    with container:
        stream = next(iter(container.streams.audio), None)
        if stream is None or stream.codec_context is None:
            raise DamageError("it holds no audio that FFmpeg can decode")
        stream.codec_context.thread_count = 1  # as every decoder here: workers are the unit of parallel work
        stream.codec_context.options = {"err_detect": "crccheck+explode"} if _codec(stream) == "flac" else {}
        try:
            yield stream
        except av.FFmpegError as error:
            raise DamageError(f"it is damaged or cut short, or FFmpeg lacks its coding ({error.strerror})") from None


def _frames(stream: Any) -> Iterator[Any]:
    import av

    due = None
    for packet in stream.container.demux(stream):
        try:
            for frame in packet.decode():
                if _container(stream) == "flac" and frame.pts is not None:  # whose parser drops a damaged frame
                    if due is not None and frame.pts > due:
                        raise DamageError("it is damaged: a frame is missing")
                    due = frame.pts + frame.samples
                yield frame
        except av.error.InvalidDataError:
            if _container(stream) != "mp3":  # whose tags and padding come as packets, as where files were joined
                raise


def _first(stream: Any, frames: Iterator[Any]) -> Any:
    if (frame := next(frames, None)) is None:
        raise DamageError(CUT_SHORT if stream.duration else "it holds no samples")
    return frame


def _container(stream: Any) -> str:
    return str(stream.container.format.name).partition(",")[0]


def _codec(stream: Any) -> str:
    return str(stream.codec_context.codec.canonical_name)


def _stated_frames(stream: Any, first: Any) -> int | None:
    is_stated = stream.duration and _container(stream) in (*_COUNTED, "mov")
    return round(stream.duration * stream.time_base * first.sample_rate) if is_stated else None


def _promised_frames(stream: Any, first: Any) -> int:
    """Give the fewest frames of a sound file.

    FFmpeg passes over what is damaged in MP3 and Matroska, and says nothing.
    """
    if _container(stream) in _COUNTED:
        return _stated_frames(stream, first) or 0
    container = stream.container
    is_stated = _container(stream) == "mp3" or (_container(stream) == "matroska" and len(container.streams) == 1)
    seconds = (container.duration or 0) / 1e6 if is_stated and not _codec(stream).startswith("pcm_") else 0
    if _container(stream) == "matroska":  # whose duration counts from zero
        seconds -= (container.start_time or 0) / 1e6
    return int((seconds * (1 - SHORT_SHARE) - SHORT_SECONDS) * first.sample_rate)


def _sought(stream: Any, opening: list[Any], start: int) -> tuple[int, Iterator[Any]] | None:
    """Give the frames from a little before `start` and the first's position, or None if its stamps cannot tell."""
    rate_hz = opening[0].sample_rate
    second = opening[-1]
    # Matroska's stamps are milliseconds, which only Opus's frames are multiples of.
    is_exact = (stream.time_base * rate_hz).numerator == 1 or _codec(stream) == "opus"
    is_exact &= _container(stream) in _SEEKABLE or _codec(stream).startswith("pcm_")
    if not (is_exact and 2 * RUN_UP_SECONDS * rate_hz < start < ENDLESS):
        return None
    if len(opening) < 2 or second.pts is None:
        return None
    # The first frame may have been trimmed, so positions are counted from the second.
    zero = second.pts * stream.time_base * rate_hz - opening[0].samples
    stream.container.seek(int(((start + zero) / rate_hz - RUN_UP_SECONDS) / stream.time_base), stream=stream)
    frames = _frames(stream)
    if (first := next(frames, None)) is None or first.pts is None:
        raise DamageError(f"the offset {start / rate_hz:g} s lies past its end")
    if (at := round(first.pts * stream.time_base * rate_hz - zero)) > start:
        raise DamageError(f"its index is damaged: seeking to {start / rate_hz:g} s leads to {at / rate_hz:g} s")
    return at, chain([first], frames)


def _samples(frames: list[Any]) -> NDArray[np.float32]:
    """Give the samples of frames that are alike, as [frames, channels]."""
    try:
        values = np.concatenate([frame.to_ndarray() for frame in frames], axis=1)
    except ValueError:
        raise DamageError(f"its samples are in a format that is not read, {frames[0].format.name}") from None
    values = values.T if frames[0].format.is_planar else values.reshape(-1, frames[0].layout.nb_channels)
    if values.dtype.kind == "f":
        return np.asarray(values, np.float32)
    full_scale = np.float32(2 ** (8 * values.itemsize - 1))
    return np.asarray(values.astype(np.float32) / full_scale - np.float32(values.dtype.kind == "u"))
