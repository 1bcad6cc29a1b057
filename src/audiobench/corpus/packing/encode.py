"""A clip as a file of its own."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

import soundfile

from audiobench.corpus import audio
from audiobench.corpus.catalog import AUDIO_FORMATS, Clip, StoredFeatures
from audiobench.corpus.decoding import features
from audiobench.corpus.decoding.spans import resample
from audiobench.errors import InputError

# "same": its own codec, so that it costs as much to decode. "keep": likewise, unless that would lose quality again.
Codec = Literal["same", "keep", "flac", "wav", "opus"]
OPUS_RATES_HZ = (8000, 12_000, 16_000, 24_000, 48_000)
_WRITABLE = {"WAV": "wav", "WAVEX": "wav", "RF64": "wav", "FLAC": "flac", "OGG": "ogg", "MP3": "mp3"}


@dataclass(frozen=True)
class Store:
    """How clips are written."""

    name: str  # with all that decides the bytes
    encode: Callable[[Clip, bytes | None], tuple[str, bytes, float]]  # as `as_file` does
    features: StoredFeatures | None = None

    @classmethod
    def of(cls, codec: Codec, rate_hz: int | None = None) -> "Store":
        return cls(f"{codec}/{rate_hz}", partial(as_file, codec=codec, rate_hz=rate_hz))


def as_file(clip: Clip, encoded: bytes | None, codec: Codec, rate_hz: int | None = None) -> tuple[str, bytes, float]:
    """Give the extension, the bytes and the seconds. It is decoded even when it is only copied, to find any damage."""
    if clip.frame_rate_hz:
        if codec not in ("same", "keep"):
            raise InputError(f"{clip.source.location} holds features, from which no {codec} can be made.")
        values, frame_rate_hz = audio.decode(clip, encoded)
        return "npy", features.encode(values), len(values) / frame_rate_hz
    header = audio.header(clip, encoded)
    container = header.container
    subtype = header.codec
    is_pcm = header.is_ordinary and subtype.startswith("PCM")
    is_exact = is_pcm and rate_hz in (None, header.rate_hz) and codec != "opus"
    samples, own_hz = audio.decode(clip, encoded, "int32" if is_exact else "float32")
    rate_hz = rate_hz or header.rate_hz
    if codec == "opus":
        rate_hz = next((opus_hz for opus_hz in OPUS_RATES_HZ if opus_hz >= rate_hz), OPUS_RATES_HZ[-1])
    extension = "opus" if (container, subtype) == ("OGG", "OPUS") else _WRITABLE.get(container)
    extension = extension or {"NIST": "sph"}.get(container, container.lower())
    is_unchanged = header.is_whole and clip.channel is None and not clip.perturbation and rate_hz == own_hz
    # A WAV or FLAC that is not an ordinary one loses nothing by being written as one.
    may_copy = codec == "same" or header.is_ordinary or extension not in ("wav", "flac")
    if is_unchanged and may_copy and extension in AUDIO_FORMATS and codec in ("same", "keep", extension):
        return extension, encoded or audio.read_recording(clip), len(samples) / own_hz
    if codec == "opus":
        extension = "opus"
        container = "OGG"
        subtype = "OPUS"
    elif codec != "same" or not (header.is_ordinary and container in _WRITABLE):
        is_wav = codec == "wav" or (codec != "flac" and extension == "wav")
        extension = "wav" if is_wav else "flac"
        container = extension.upper()
        if not header.is_ordinary and subtype.startswith(("PCM", "FLAC", "ALAC")):
            subtype = "PCM_24" if (samples * 2**15 % 1).any() else "PCM_16"
        if not (subtype.startswith(("PCM", "FLOAT")) and soundfile.check_format(container, subtype)):
            subtype = "PCM_24" if subtype in ("PCM_32", "FLOAT", "DOUBLE") else "PCM_16"
    if samples.dtype.kind == "f":
        samples = resample(samples, own_hz, rate_hz)
        if subtype != "FLOAT":
            samples = samples.clip(-1, 1)
    written = io.BytesIO()
    with soundfile.SoundFile(written, "w", rate_hz, samples.shape[1], subtype, format=container) as file:
        for start in range(0, len(samples), rate_hz):  # libsndfile's Vorbis encoder crashes on one long write
            file.write(samples[start : start + rate_hz])
    return extension, written.getvalue(), len(samples) / rate_hz
