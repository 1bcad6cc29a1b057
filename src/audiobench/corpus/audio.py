"""One clip's bytes and samples."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import soundfile
from numpy.typing import NDArray

from audiobench.corpus.catalog import Clip
from audiobench.errors import InputError


def read(clip: Clip) -> bytes | None:
    """The encoded recording; None for a segment of a loose file, which `decode` reads by seeking."""
    return None if clip.is_segment and not clip.member else read_recording(clip)


def read_recording(clip: Clip) -> bytes:
    with blame(clip), Path(clip.path).open("rb", buffering=0) as file:
        if clip.member is None:
            return file.readall()
        file.seek(clip.member.data_offset)
        return file.read(clip.size_bytes)


def decode(clip: Clip, encoded: bytes | None, dtype: str = "float32") -> tuple[NDArray[np.float32], int]:
    """Samples as [frames, channels], and their rate."""
    with open_audio(clip, encoded) as audio:
        start, frames = span(clip, audio)
        if start:
            audio.seek(start)
        samples = audio.read(frames, dtype=dtype, always_2d=True)
        if len(samples) == 0:
            raise InputError(f"{clip.location} holds no samples. Remove it from the corpus.")
        return samples, audio.samplerate


def span(clip: Clip, audio: soundfile.SoundFile) -> tuple[int, int]:
    """The clip's first frame and frame count. Both round down, as in NeMo and DALI; a duration past the end is cut."""
    start = int(clip.offset_seconds * audio.samplerate)
    if start and start >= audio.frames:
        raise InputError(
            f"The offset {clip.offset_seconds:g} s lies past the end of {clip.location}, which is "
            f"{audio.frames / audio.samplerate:.2f} s long. Correct the manifest."
        )
    wanted = int(clip.duration_seconds * audio.samplerate) if clip.duration_seconds else audio.frames
    return start, min(wanted, audio.frames - start)


@contextmanager
def open_audio(clip: Clip, encoded: bytes | io.IOBase | None) -> Iterator[soundfile.SoundFile]:
    source = io.BytesIO(encoded) if isinstance(encoded, bytes) else encoded or clip.path
    with blame(clip), soundfile.SoundFile(source) as audio:
        yield audio


@contextmanager
def blame(clip: Clip) -> Iterator[None]:
    """Turn a failure to read or decode into an InputError that names the clip."""
    try:
        yield
    except (soundfile.LibsndfileError, OSError) as error:
        cause = error.strerror if isinstance(error, OSError) else error.error_string.removeprefix("Error : ")
        raise InputError(
            f"Cannot read the clip {clip.location}: {str(cause).rstrip('.')}.\nRepair it, or remove it from the corpus."
        ) from None
