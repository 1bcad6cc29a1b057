"""Quicker ways to the samples of a sound, whole, 16-bit WAV or FLAC. Any other file is left to `audio.decode`."""

import io
import struct
import wave
from contextlib import suppress

import miniaudio
import numpy as np
from numpy.typing import NDArray

from audiobench.corpus.audio import MAX_CLIP_SECONDS, MAX_RATE_HZ, MIN_RATE_HZ

Decoded = tuple[NDArray[np.int16], int]  # samples as [frames, channels], and their rate


def decode_plain(encoded: bytes) -> Decoded | None:
    """The samples may be a view of `encoded`."""
    with suppress(wave.Error, EOFError, RuntimeError, struct.error, miniaudio.DecodeError):
        return _wav(encoded) if encoded.startswith(b"RIFF") else _flac(encoded) if encoded.startswith(b"fLaC") else None
    return None


def _wav(encoded: bytes) -> Decoded | None:
    with wave.open(file := io.BytesIO(encoded)) as wav:
        channels, width, rate_hz, frames, *_ = wav.getparams()
        if width == 2 and _is_usual(rate_hz, frames) and file.tell() + 2 * frames * channels == len(encoded):
            return np.frombuffer(encoded, "<i2", offset=file.tell()).reshape(frames, channels), rate_hz
    return None


def _flac(encoded: bytes) -> Decoded | None:
    """miniaudio passes over a frame whose checksum fails, and says nothing. So damage shows as too few samples."""
    (info,) = struct.unpack_from(">Q", encoded, 18)  # of STREAMINFO: rate, channels - 1, bits - 1, frames
    rate_hz, channels, bits, frames = info >> 44, (info >> 41) % 8 + 1, (info >> 36) % 32 + 1, info % 2**36
    if bits != 16 or not _is_usual(rate_hz, frames):
        return None
    samples = np.frombuffer(miniaudio.flac_read_s16(encoded).samples, np.int16)
    return (samples.reshape(frames, channels), rate_hz) if len(samples) == frames * channels else None


def _is_usual(rate_hz: int, frames: int) -> bool:
    return MIN_RATE_HZ <= rate_hz <= MAX_RATE_HZ and 0 < frames <= MAX_CLIP_SECONDS * rate_hz
