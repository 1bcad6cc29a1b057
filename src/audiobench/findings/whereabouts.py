"""A hotspot in words: its place, the callers that explain it, and the audio that it reads."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from audiobench.findings.units import percent
from audiobench.result.hotspots import AudioRead, Hotspot

MOSTLY = 0.5
NEARLY_ALL = 0.8


def place_of(hotspot: Hotspot) -> str:
    """Give the user's file and line, or the library's name."""
    file = Path(hotspot.file)
    if not hotspot.is_own:
        return file.name if file.is_absolute() else file.parts[0]
    lines = "-".join(map(str, hotspot.loop)) if hotspot.loop else hotspot.line
    return f"{file.name}:{lines}"


def name_of(hotspot: Hotspot) -> str:
    """Write `function (place)`."""
    return f"{hotspot.function} ({place_of(hotspot)})"


def costliest_function(hotspots: Sequence[Hotspot]) -> Hotspot | None:
    """Give the costliest line of the costliest function, with that function's whole time."""
    functions = defaultdict[tuple[str, str, int], list[Hotspot]](list)
    for hotspot in hotspots:
        is_top_level = hotspot.function in ("<module>", "main")  # whose lines have nothing in common
        functions[hotspot.file, hotspot.function, hotspot.line if is_top_level else 0].append(hotspot)
    totals = (replace(lines[0], ms_per_batch=sum(line.ms_per_batch for line in lines)) for lines in functions.values())
    return max(totals, key=lambda hotspot: hotspot.ms_per_batch, default=None)


def described(hotspot: Hotspot) -> str:
    """Write `function (place)`, with the library's part in it."""
    return ", ".join(filter(None, [name_of(hotspot), library_part(hotspot)]))


def library_part(hotspot: Hotspot) -> str:
    """Name the library's function that takes most of a line's time, and the classes through which that was reached."""
    total_ms = sum(call.ms_per_batch for call in hotspot.calls)
    call = next((call.function for call in hotspot.calls if call.ms_per_batch > MOSTLY * total_ms), "")
    named = {name.partition(".")[0] for name in (call, hotspot.function)}
    callers = [name for name in hotspot.callers if name not in named]
    words = [f"in {call}"] if call else []
    if callers and not (hotspot.is_own and hotspot.audio):
        words.append(f"by way of {' > '.join(callers)}")
    return ", ".join(words)


def audio_words(audio: AudioRead | None, used_seconds: float | None = None) -> str:
    """Describe what a line decodes or resamples. `used_seconds` is the audio that a batch holds, if that is known."""
    if audio is None:
        return ""
    words = [f"{audio.rate_hz / 1e3:g} kHz {audio.codec}".rstrip()]
    if audio.resampled_hz:
        words.append(f"resampled to {audio.resampled_hz / 1e3:g} kHz")
    if audio.read_share is not None and audio.read_share < NEARLY_ALL:
        words.append(f"{percent(audio.read_share)} of each file is read")
    if used_seconds and used_seconds < MOSTLY * audio.seconds_per_batch:
        words.append(f"{percent(used_seconds / audio.seconds_per_batch)} of what is decoded is used")
    return ", ".join(words)
