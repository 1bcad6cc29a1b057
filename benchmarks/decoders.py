"""Whether each of torch_fast's own ways to decode earns its place against the libraries that audiobench has anyway."""

import io
import time
from collections.abc import Callable
from statistics import median
from typing import Any

import numpy as np
import soundfile

from audiobench.corpus.decoding import ffmpeg
from audiobench.corpus.decoding.plain import decode_plain
from audiobench.corpus.decoding.spans import Span, resample
from audiobench.corpus.packing.builtin import RATE_HZ, synthetic_flac

CLIPS = 6
ROUNDS = 15
LEAST_GAIN = 1.1  # over the quicker library
# libsndfile's container and subtype, and the rate
CODECS = {
    "WAV": ("WAV", "PCM_16", 16_000),
    "FLAC": ("FLAC", "PCM_16", 16_000),
    "48 kHz MP3": ("MP3", "MPEG_LAYER_III", 48_000),
    "Opus": ("OGG", "OPUS", 16_000),
}


def main() -> dict[str, Any]:
    print("| CPU time over ours | soundfile | FFmpeg |\n| --- | --- | --- |")
    rows = {}
    for name, (container, subtype, rate_hz) in CODECS.items():
        files = [_encoded(seed, container, subtype, rate_hz) for seed in range(CLIPS)]
        rows[name] = _race(files, "int16" if subtype == "PCM_16" else "float32")
        print(f"| {name} | {rows[name]['soundfile']:.2f} | {rows[name]['FFmpeg']:.2f} |", flush=True)
    return {"rows": rows, "met": all(min(row.values()) >= LEAST_GAIN for row in rows.values())}


def _encoded(seed: int, container: str, subtype: str, rate_hz: int) -> bytes:
    samples, _ = soundfile.read(io.BytesIO(synthetic_flac(seed)), dtype="float32", always_2d=True)
    file = io.BytesIO()
    soundfile.write(file, np.clip(resample(samples, RATE_HZ, rate_hz), -1, 1), rate_hz, subtype, format=container)
    return file.getvalue()


def _race(files: list[bytes], dtype: str) -> dict[str, float]:
    """Give each library's CPU time over ours: the median over rounds, in each of which all take a turn."""
    if decode_plain(io.BytesIO(files[0])) is None:
        raise SystemExit("This needs the system's libopus and libmpg123: apt install libopus0 libmpg123-0")
    libraries: dict[str, Callable[[Any], object]] = {
        "soundfile": lambda file: soundfile.read(file, dtype=dtype),
        "FFmpeg": lambda file: ffmpeg.decode(file, Span(), is_sized=True),
    }
    ratios: dict[str, list[float]] = {name: [] for name in libraries}
    for _ in range(ROUNDS):
        own_seconds = _cpu_seconds(decode_plain, files)
        for name, decode in libraries.items():
            ratios[name].append(_cpu_seconds(decode, files) / own_seconds)
    return {name: median(values) for name, values in ratios.items()}


def _cpu_seconds(decode: Callable[[Any], object], files: list[bytes]) -> float:
    start = time.process_time()
    for encoded in files:
        decode(io.BytesIO(encoded))
    return time.process_time() - start
