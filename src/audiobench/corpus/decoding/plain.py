"""Quicker ways to the samples of a sound MP3, Opus, or 16-bit WAV or FLAC. Any other file is left to `audio.decode`."""

import io
import struct
import wave
from contextlib import suppress
from typing import Any, BinaryIO

import miniaudio
import numpy as np
import soundfile
from numpy.typing import NDArray

from audiobench.corpus.catalog import Clip
from audiobench.corpus.decoding import mp3, opus
from audiobench.corpus.decoding.containers import DamageError, is_one_stream, kind_of
from audiobench.corpus.decoding.spans import MAX_CLIP_SECONDS, MAX_RATE_HZ, MIN_RATE_HZ

LEAST_SHARE = 0.8  # of its recording, for which a clip is worth decoding all of that
MAX_LOSSY_BYTES_PER_SECOND = 64_000  # Opus's highest bit rate, which is above MP3's

Decoded = tuple[NDArray[Any], int]  # samples as [frames, channels], and their rate


def decode_plain_clip(clip: Clip, encoded: bytes | None) -> Decoded | None:
    """Manifests give whole files a duration too, which makes them segments, and leaves them unread until now."""
    if clip.offset_seconds or clip.channel is not None or clip.perturbation or clip.frame_rate_hz:
        return None
    if encoded is None and not clip.source.local_file:
        return None
    with (
        suppress(OSError, ValueError),
        clip.source.open() if encoded is None else io.BytesIO(encoded) as file,
    ):
        return decode_plain(file, clip.duration_seconds)
    return None


def decode_plain(file: BinaryIO, seconds: float | None = None) -> Decoded | None:
    """Decode its first `seconds`, or all. Only the header is read, unless those are most of it."""
    magic = file.read(4)
    decode = next((decode for start, decode in _DECODERS.items() if magic.startswith(start)), None)
    file.seek(0)
    with suppress(wave.Error, EOFError, RuntimeError, struct.error, miniaudio.DecodeError, DamageError):
        if decoded := decode and decode(file, seconds):
            samples, rate_hz = decoded
            return samples[: _wanted(rate_hz, len(samples), seconds)], rate_hz
    return None


def _wav(file: BinaryIO, seconds: float | None) -> Decoded | None:
    with wave.open(file) as wav:
        channels, width, rate_hz, frames, *_ = wav.getparams()
        start = file.tell()
    if width != 2 or not _is_usual(rate_hz, frames, seconds):
        return None
    encoded = _whole(file)
    if len(encoded) != start + 2 * frames * channels:
        return None
    return np.frombuffer(encoded, "<i2", offset=start).reshape(frames, channels), rate_hz


def _flac(file: BinaryIO, seconds: float | None) -> Decoded | None:
    """miniaudio passes over a frame whose checksum fails, and says nothing. So damage shows as too few samples."""
    (info,) = struct.unpack_from(">Q", file.read(26), 18)  # of STREAMINFO: rate, channels - 1, bits - 1, frames
    rate_hz = info >> 44
    channels = (info >> 41) % 8 + 1
    bits = (info >> 36) % 32 + 1
    frames = info % 2**36
    if bits != 16 or not _is_usual(rate_hz, frames, seconds):
        return None
    encoded = _whole(file)
    if not is_one_stream(encoded):
        return None
    samples = np.frombuffer(miniaudio.flac_read_s16(encoded).samples, np.int16)
    return (samples.reshape(frames, channels), rate_hz) if len(samples) == frames * channels else None


def _mp3(file: BinaryIO, seconds: float | None) -> Decoded | None:
    """Decode an MP3, if it has the header that gives its length."""
    if not mp3.library() or _is_far_longer(file, seconds):
        return None
    encoded = _whole(file)
    if kind_of(encoded) != "mp3" or not is_one_stream(encoded):
        return None
    with soundfile.SoundFile(io.BytesIO(encoded)) as sound:
        rate_hz = sound.samplerate
        frames = sound.frames
        channels = sound.channels
    if not _is_usual(rate_hz, frames, seconds):
        return None
    samples = mp3.decode(encoded, frames, channels)
    return None if samples is None else (samples, rate_hz)


def _opus(file: BinaryIO, seconds: float | None) -> Decoded | None:
    if b"OpusHead" not in file.read(36) or not opus.library() or _is_far_longer(file, seconds):
        return None
    if not ((parsed := opus.parse(_whole(file))) and _is_usual(parsed.rate_hz, parsed.frames, seconds)):
        return None
    samples = opus.decode(parsed)
    return None if samples is None else (samples, parsed.rate_hz)


_DECODERS = {b"RIFF": _wav, b"fLaC": _flac, b"ID3": _mp3, b"\xff": _mp3, b"OggS": _opus}  # by a file's first bytes


def _is_far_longer(file: BinaryIO, seconds: float | None) -> bool:
    """Judge by the file's size, so that a long recording is not read for its first segment."""
    return bool(seconds and file.seek(0, io.SEEK_END) > MAX_LOSSY_BYTES_PER_SECOND * (1 + seconds))


def _whole(file: BinaryIO) -> bytes:
    """Read the whole file. Of a BytesIO, this makes no copy."""
    file.seek(0)
    return file.read()


def _wanted(rate_hz: int, frames: int, seconds: float | None) -> int:
    return int(min(frames, seconds * rate_hz)) if seconds else frames


def _is_usual(rate_hz: int, frames: int, seconds: float | None) -> bool:
    is_in_limits = MIN_RATE_HZ <= rate_hz <= MAX_RATE_HZ and 0 < frames <= MAX_CLIP_SECONDS * rate_hz
    return is_in_limits and _wanted(rate_hz, frames, seconds) >= LEAST_SHARE * frames
