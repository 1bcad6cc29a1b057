"""What a loader's calls of audio libraries show of its files: their codec, their rate, and how much of each is read."""

import builtins
import io
import sys
import traceback
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import wraps
from typing import Any

from audiobench.result.hotspots import AudioRead
from audiobench.timing.frames import is_own

MOST_FILES = 100_000  # whose names are remembered
_CODECS = {"MPEG_LAYER_III": "MP3", "OPUS": "Opus", "VORBIS": "Vorbis"}

Line = tuple[str, int] | None  # the user's innermost file and line on a stack, if it has one


@dataclass
class AudioCalls:
    """Totals over some batches."""

    batches: int = 0
    kinds: Counter[tuple[Line, str, int]] = field(default_factory=Counter)  # the seconds decoded, by codec and rate
    file_seconds: Counter[Line] = field(default_factory=Counter)  # of the files that those came from
    resampled: Counter[tuple[int, int]] = field(default_factory=Counter)  # the calls, by the rates from and to
    files: Counter[int] = field(default_factory=Counter)  # the batches that opened each, by its name's hash

    def __add__(self, other: "AudioCalls") -> "AudioCalls":
        return AudioCalls(
            *(own + theirs for own, theirs in zip(vars(self).values(), vars(other).values(), strict=True))
        )

    @contextmanager
    def noting(self) -> Iterator[None]:
        """Note the calls that are made meanwhile, for one batch."""
        batch = _Batch(self)
        with ExitStack() as stack:
            for owner, name, note in batch.functions():
                stack.enter_context(_noted(owner, name, note))
            yield
        self.batches += 1
        if len(self.files) < MOST_FILES:
            self.files.update(batch.files)

    def summary(self, line: Line = None) -> AudioRead | None:
        """Describe the commonest kind of file that `line` decodes; or, if it decodes none, that any line does."""
        if not (self.kinds or self.resampled):
            return None
        lines = [line] if line in self.file_seconds else list(self.file_seconds)
        kinds = Counter({kind: seconds for kind, seconds in self.kinds.items() if kind[0] in lines})
        _, codec, rate_hz = max(kinds, key=kinds.__getitem__, default=(None, "", 0))
        resampled = [rates for rates, _ in self.resampled.most_common() if rate_hz in (0, rates[0])]
        from_hz, to_hz = resampled[0] if resampled else (0, None)
        file_seconds = sum(self.file_seconds[known] for known in lines)
        read_share = min(1.0, kinds.total() / file_seconds) if file_seconds else None
        return AudioRead(codec, rate_hz or from_hz, to_hz, kinds.total() / self.batches, read_share)

    @property
    def repeats_files(self) -> bool:
        """Whether the same few files come again and again."""
        return 2 * len(self.files) < self.files.total()


class _Batch:
    """Each method takes what a library's function returned, and then its arguments."""

    def __init__(self, calls: AudioCalls) -> None:
        self._calls = calls
        self._last_source: object = None
        self.files: set[int] = set()

    def functions(self) -> Iterator[tuple[Any, str, Callable[..., None]]]:
        """List those of the libraries that are in use. librosa and torchaudio come down to these."""
        yield builtins, "open", self._on_open
        yield io, "open", self._on_open
        if module := sys.modules.get("soundfile"):
            yield getattr(module, "SoundFile", None), "read", self._on_soundfile
        if module := sys.modules.get("torchcodec.decoders"):
            yield getattr(module, "AudioDecoder", None), "get_samples_played_in_range", self._on_torchcodec
        if module := sys.modules.get("soxr"):
            yield module, "resample", self._on_soxr
        if module := sys.modules.get("torchaudio.functional.functional"):
            yield module, "_apply_sinc_resample_kernel", self._on_torchaudio
        if module := sys.modules.get("torchaudio.transforms._transforms"):
            yield module, "_apply_sinc_resample_kernel", self._on_torchaudio

    def _on_open(self, opened: object, file: object = None, *arguments: Any, **keywords: Any) -> None:
        if not isinstance(file, int) and not str(file).startswith("/proc/"):
            self.files.add(zlib.crc32(str(file).encode(errors="replace")))

    def _on_soundfile(self, samples: Any, file: Any, *arguments: Any, **keywords: Any) -> None:
        if isinstance(file.name, str):
            self._on_open(file, file.name)
        codec = _CODECS.get(file.subtype, file.format)
        self._on_samples(file, codec, file.samplerate, len(samples) / file.samplerate, file.frames / file.samplerate)

    def _on_torchcodec(self, samples: Any, decoder: Any, *arguments: Any, **keywords: Any) -> None:
        facts = decoder.metadata
        codec = "WAV" if facts.codec.startswith("pcm") else facts.codec.upper().removesuffix("FLOAT")
        seconds = facts.duration_seconds_from_header or samples.duration_seconds
        self._on_samples(decoder, codec, facts.sample_rate, samples.duration_seconds, seconds)
        self._on_rates(facts.sample_rate, samples.sample_rate)

    def _on_soxr(self, resampled: object, x: object, in_rate: float, out_rate: float, *more: Any, **keys: Any) -> None:
        self._on_rates(in_rate, out_rate)

    def _on_torchaudio(self, resampled: object, waveform: object, from_hz: int, to_hz: int, *more: Any) -> None:
        self._on_rates(from_hz, to_hz)

    def _on_samples(self, source: object, codec: str, rate_hz: int, seconds: float, file_seconds: float) -> None:
        line = _own_line()
        self._calls.kinds[line, codec, rate_hz] += seconds  # type: ignore[assignment]
        if source is not self._last_source:  # a file may be read in blocks
            self._calls.file_seconds[line] += file_seconds  # type: ignore[assignment]
        self._last_source = source

    def _on_rates(self, from_hz: float, to_hz: float) -> None:
        if from_hz != to_hz:
            self._calls.resampled[round(from_hz), round(to_hz)] += 1


def _own_line() -> Line:
    places = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe()))
    return next((place for place in places if is_own(place[0])), None)


@contextmanager
def _noted(owner: Any, name: str, note: Callable[..., None]) -> Iterator[None]:
    if (original := getattr(owner, name, None)) is None:  # this version has no such function
        yield
        return

    @wraps(original)
    def noted(*arguments: Any, **keywords: Any) -> Any:
        returned = original(*arguments, **keywords)
        with suppress(AttributeError, TypeError, ZeroDivisionError):  # another version's arguments
            note(returned, *arguments, **keywords)
        return returned

    setattr(owner, name, noted)
    try:
        yield
    finally:
        setattr(owner, name, original)
