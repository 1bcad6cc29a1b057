"""A bounded random sample of a corpus, in the other layout."""

import hashlib
import io
import random
from itertools import accumulate
from pathlib import Path

import soundfile

from audiobench.corpus import audio
from audiobench.corpus.cache import cached_folder
from audiobench.corpus.catalog import Catalog, Clip, Layout
from audiobench.corpus.write import write_clips

MAX_SAMPLE_BYTES = 2**30
_MAX_BYTES_PER_SECOND = 48_000 * 2 * 4  # bounds a segment's size without opening its recording


def convert_sample(catalog: Catalog, layout: Layout, most_clips: int, seed: int, cache_dir: str | None) -> Path:
    """The folder of the converted sample. It is made again whenever one of its clips has changed."""
    drawn = random.Random(seed).sample(catalog.clips, min(most_clips, len(catalog.clips)))
    fitting = sum(total <= MAX_SAMPLE_BYTES for total in accumulate(map(_most_bytes, drawn)))
    clips = drawn[: max(1, fitting)]
    identity = repr([(clip, Path(clip.path).stat().st_mtime_ns) for clip in clips])
    name = f"sample-{layout}-{hashlib.sha256(identity.encode()).hexdigest()[:16]}"
    named = ((f"{number:06d}.{clip.format}", _encoded(clip)) for number, clip in enumerate(clips))
    return cached_folder(cache_dir, name, lambda folder: write_clips(named, len(clips), layout, folder))


def _most_bytes(clip: Clip) -> float:
    return min(clip.size_bytes, (clip.duration_seconds or 1e9) * _MAX_BYTES_PER_SECOND)


def _encoded(clip: Clip) -> bytes:
    """The clip as a file of its own, in the codec that it has, so that it costs as much to decode."""
    encoded = audio.read(clip)
    with audio.open_audio(clip, encoded) as source:
        is_whole = audio.span(clip, source) == (0, source.frames)
        container, subtype = source.format, source.subtype
    # Decoded even when it is only copied, so that a bad clip is reported under the name that the user knows.
    samples, rate_hz = audio.decode(clip, encoded, "int32" if subtype.startswith("PCM") else "float32")
    if is_whole:
        return encoded or audio.read_recording(clip)
    cut = io.BytesIO()
    with soundfile.SoundFile(cut, "w", rate_hz, samples.shape[1], subtype, format=container) as file:
        for start in range(0, len(samples), rate_hz):  # libsndfile's Vorbis encoder crashes on one long write
            file.write(samples[start : start + rate_hz])
    return cut.getvalue()
