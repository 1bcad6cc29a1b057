"""The deterministic stages. Every backend translates these, and must give the same numbers."""

from dataclasses import replace
from typing import Annotated, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from audiobench.errors import InputError
from audiobench.pipeline.stage import FRAMES, Signal, Stage

Samples = Annotated[int, Field(ge=1, le=2**16)]  # of a frame
Bands = Annotated[int, Field(ge=1, le=4096)]
Factor = Annotated[float, Field(ge=-(10**6), le=10**6)]
Level = Annotated[float, Field(ge=0, le=10**6)]
PositiveLevel = Annotated[float, Field(gt=0, le=10**6)]


class Decode(Stage):
    """Encoded bytes to float samples in [-1, 1]."""

    name = "decode"
    takes = ("encoded",)

    def gives(self, signal: Signal) -> Signal:
        return Signal("channels")


class Downmix(Stage):
    """The mean of the channels."""

    name = "downmix"
    takes = ("channels",)

    def gives(self, signal: Signal) -> Signal:
        return Signal("mono")


class Resample(Stage):
    """To `ceil(samples * rate_hz / own rate)` samples, by the backend's own filter. A clip at that rate is left."""

    name = "resample"
    takes = ("mono",)
    rate_hz: int = Field(ge=1, le=768_000)

    def gives(self, signal: Signal) -> Signal:
        return Signal("waveform", 1, self.rate_hz)


class FixLength(Stage):
    """Cut, or padded with zeros. From here on the padding counts as the clip's own frames."""

    name = "fix_length"
    takes = ("waveform",)
    samples: int = Field(ge=1, le=10**9)

    def gives(self, signal: Signal) -> Signal:
        return replace(signal, fixed_seconds=self.samples / signal.rate_hz)

    def length(self, before: int) -> int:
        return self.samples


class Preemphasis(Stage):
    """`x[i] - coefficient * x[i - 1]`, keeping the first sample."""

    name = "preemphasis"
    takes = ("waveform",)
    coefficient: Factor


class Spectrogram(Stage):
    """Power of centred frames: `samples // hop_length` of them, and at least one."""

    name = "spectrogram"
    takes = ("waveform",)
    n_fft: Samples
    win_length: Samples
    hop_length: Samples
    window: Literal["hann_symmetric", "hann_periodic", "hamming", "blackman", "bartlett"]
    padding: Literal["zero", "reflect"] = "zero"

    @model_validator(mode="after")
    def _window_fits(self) -> "Spectrogram":
        if self.n_fft % 2 or self.win_length > self.n_fft:
            raise ValueError(f"n_fft ({self.n_fft}) must be even, and at least win_length ({self.win_length})")
        return self

    def gives(self, signal: Signal) -> Signal:
        return replace(signal, kind="power", bins=self.n_fft // 2 + 1, rate_hz=signal.rate_hz / self.hop_length)

    def length(self, before: int) -> int:
        return max(1, before // self.hop_length)

    def window_values(self) -> NDArray[np.float32]:
        points = self.win_length + 1 if self.window == "hann_periodic" else self.win_length
        shape = np.hanning if self.window.startswith("hann") else getattr(np, self.window)
        return shape(points)[: self.win_length].astype(np.float32)


class KaldiSpectrogram(Spectrogram):
    """Power of Kaldi's frames, with `snip_edges` off: `samples / hop_length` of them, rounded, and at least one.

    The clip is mirrored once about its ends. Each frame loses its mean, is pre-emphasised, and takes Povey's window.
    """

    name = "kaldi_spectrogram"
    window: Literal["povey"] = "povey"  # type: ignore[assignment]
    padding: Literal["mirror"] = "mirror"  # type: ignore[assignment]
    preemphasis: float = Field(default=0.97, ge=0, le=1)

    @model_validator(mode="after")
    def _frames_overlap(self) -> "KaldiSpectrogram":
        if self.hop_length > self.win_length:
            raise ValueError("hop_length cannot exceed win_length")
        return self

    @property
    def edge(self) -> int:
        """The samples before the clip's start that its first frame has."""
        return (self.win_length - self.hop_length) // 2

    def length(self, before: int) -> int:
        return max(1, (before + self.hop_length // 2) // self.hop_length)

    def window_values(self) -> NDArray[np.float32]:
        return (np.hanning(self.win_length) ** 0.85).astype(np.float32)


class Mel(Stage):
    """Triangular filters, each of unit area (Slaney's norm). Kaldi's are triangles on the HTK scale, of height 1."""

    name = "mel"
    takes = ("power",)
    n_mels: Bands
    min_hz: Level
    max_hz: PositiveLevel | None
    scale: Literal["slaney", "htk", "kaldi"]

    def gives(self, signal: Signal) -> Signal:
        return replace(signal, kind="mel", bins=self.n_mels)

    def kaldi_filters(self, bins: int, rate_hz: int) -> NDArray[np.float32]:
        """Give Kaldi's filters, as [n_mels, bins]."""
        low, high = np.log1p(np.array([self.min_hz, self.max_hz or rate_hz / 2]) / 700)
        places = (np.log1p(np.linspace(0, rate_hz / 2, bins) / 700) - low) / (high - low) * (self.n_mels + 1)
        return np.asarray(1 - np.abs(places - np.arange(1, self.n_mels + 1)[:, None]), np.float32).clip(min=0)


class Log(Stage):
    """`log(max(x, floor) + offset)`."""

    name = "log"
    takes = ("power", "mel")
    floor: Level = 0
    offset: Level = 0
    base: Literal["e", 10] = "e"

    @model_validator(mode="after")
    def _stays_finite(self) -> "Log":
        if self.floor + self.offset < 1e-37:
            raise ValueError("floor or offset must be positive, or silence would give minus infinity")
        return self

    def gives(self, signal: Signal) -> Signal:
        return replace(signal, kind="log")


class DynamicRange(Stage):
    """`(max(x, peak - below_peak) + shift) * scale`, where the peak is the clip's own."""

    name = "dynamic_range"
    takes = ("log",)
    below_peak: PositiveLevel
    shift: Factor
    scale: Factor


class Dct(Stage):
    """The first terms of the orthonormal DCT-II across bins."""

    name = "dct"
    takes = ("log",)
    n_mfcc: Bands

    def gives(self, signal: Signal) -> Signal:
        if self.n_mfcc > signal.bins:
            raise InputError(f"pipeline.dct.n_mfcc cannot exceed the {signal.bins} bins that it is given.")
        return replace(signal, kind="frames", bins=self.n_mfcc)


class Normalise(Stage):
    """`(x - mean) / (std + epsilon)` for each bin, over the clip's own frames, with ddof 1."""

    name = "normalise"
    takes = ("waveform", *FRAMES)
    epsilon: PositiveLevel

    def gives(self, signal: Signal) -> Signal:
        return signal if signal.kind == "waveform" else replace(signal, kind="frames")


class PadTo(Stage):
    """Zeros, so that a batch's T is a multiple of this. Clips keep their lengths. `pad_to=16` says the same."""

    name = "pad_to"
    takes = ("waveform", *FRAMES)
    multiple: int = Field(ge=1, le=10**6)

    @model_validator(mode="before")
    @classmethod
    def _from_number(cls, given: object) -> object:
        return {"multiple": given} if isinstance(given, int) else given


class Stored(Stage):
    """Stands for all the stages that made stored features. A clip is read as those, so it has nothing to do."""

    name = "stored"
    takes = ("waveform",)
    bins: PositiveInt
    rate_hz: PositiveFloat
    fixed_seconds: PositiveFloat | None = None

    def gives(self, signal: Signal) -> Signal:
        return Signal("log", self.bins, self.rate_hz, self.fixed_seconds)
