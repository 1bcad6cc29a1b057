"""A batch's seconds of audio, with and without padding, where the batch itself shows them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from audiobench.nested import arrays_in, is_array, parts_of

FRAME_SECONDS = 0.01  # taken for granted, and said so in the report
NOMINAL_RATE_HZ = 16_000  # where the rate is not known, so that the seconds give the padding and nothing else
RATES_HZ = range(4000, 384_001)
MOST_CHANNELS = 8  # an array with more rows than this for each clip holds features, and not a waveform
_NOT_AUDIO = re.compile(r"label|target|text|token|decoder|transcript")
_RATE = re.compile(r"(^|[.'\[])(target_|audio_)?(sample_?rates?|sampling_rates?|sr|fs)('\])?(\[\d+\])?$")
_LENGTHS = re.compile(r"len|num_frames|num_samples")


@dataclass(frozen=True)
class AudioSeconds:
    audio: float
    padded: float
    source: str  # how they were read, in words
    knows_rate: bool = True


def rate_of(holder: Any) -> int | None:
    """Read the sample rate that an object, such as a dataset, has as an attribute."""
    attributes = {**vars(type(holder)), **getattr(holder, "__dict__", {})}
    return _only_rate((name.lower(), value) for name, value in attributes.items())


def _only_rate(named: Iterable[tuple[str, Any]]) -> int | None:
    values = [value for name, value in named if _RATE.search(name)]
    numbers: list[Any] = []
    for value in values:
        numbers += value.reshape(-1).tolist() if is_array(value) else [value]
    rates_hz = {int(number) for number in numbers if isinstance(number, int | float)}
    return rates_hz.pop() if len(rates_hz) == 1 and min(rates_hz) in RATES_HZ else None


def read_audio_seconds(batch: Any, rate_hz: int | None = None) -> AudioSeconds | None:
    """Read the audio from Lhotse's cuts, an attention mask or lengths, set against the batch's largest array of floats.

    Lengths in samples are at the rate that the batch gives, or else at `rate_hz`.
    """
    arrays = [(name, array) for name, array in arrays_in(batch) if not _NOT_AUDIO.search(name)]
    floats = [array for _, array in arrays if "float" in str(array.dtype) and len(array.shape) in (2, 3)]
    if not floats:
        return None
    shape = tuple(max(floats, key=lambda array: array.nbytes).shape)
    is_waveform = len(shape) == 2 or min(shape[1:]) <= MOST_CHANNELS
    cuts = {id(part): part for _, part in parts_of(batch) if _is_cut(part)}
    # A mixed cut holds its tracks' cuts.
    inner = {id(part) for cut in cuts.values() for _, part in parts_of(cut) if part is not cut}
    seconds = [cut.duration for key, cut in cuts.items() if key not in inner]
    if len(seconds) == shape[0]:
        return AudioSeconds(sum(seconds), max(seconds) * len(seconds), "the durations of Lhotse's cuts")
    found = [lengths for name, array in arrays if (lengths := _valid_and_padded(name, array, shape, is_waveform))]
    if not found:
        return None
    valid, padded, name = max(found)
    if not is_waveform:
        return AudioSeconds(valid * FRAME_SECONDS, padded * FRAME_SECONDS, f"{name}, taken as frames of 10 ms")
    if rate_hz := _only_rate(parts_of(batch)) or rate_hz:
        return AudioSeconds(valid / rate_hz, padded / rate_hz, f"{name}, as samples at {rate_hz / 1e3:g} kHz")
    return AudioSeconds(valid / NOMINAL_RATE_HZ, padded / NOMINAL_RATE_HZ, name, knows_rate=False)


def _is_cut(part: Any) -> bool:
    return type(part).__module__.startswith("lhotse.cut") and hasattr(part, "duration")


def _valid_and_padded(name: str, array: Any, shape: tuple[int, ...], is_waveform: bool) -> tuple[int, int, str] | None:
    if not re.search("int|bool", str(array.dtype)) or tuple(array.shape[:1]) != shape[:1]:
        return None
    if len(array.shape) == 2 and "attention_mask" in name and array.shape[1] in shape[1:]:
        return int(array.sum()), shape[0] * array.shape[1], name
    if len(array.shape) != 1 or not shape[0]:
        return None
    # With no name to go by, only lengths that reach the end of the longer axis are surely the audio's.
    longest = int(array.max())
    steps = max(shape[1:])
    if _LENGTHS.search(name) and not is_waveform and longest == min(shape[1:]):
        steps = longest  # clips with fewer frames than bins
    is_sure = longest == steps or (_LENGTHS.search(name) and 0 < longest < steps)
    return (int(array.sum()), shape[0] * steps, name) if is_sure else None
