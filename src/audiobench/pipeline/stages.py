"""What each stage means. Every backend translates these, and must give the same numbers."""

from typing import ClassVar, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from audiobench.schema import Section

WAVEFORM = ("resample", "speed", "gain", "noise", "dither", "fix_length", "preemphasis")  # stages that give one
FEATURES = ("spectrogram", "mel", "log", "dynamic_range", "dct", "normalise")


class Stage(Section):
    name: ClassVar[str]
    follows: ClassVar[tuple[str, ...]]  # the stages whose output it can take

    def bins(self, before: int) -> int:
        """F of its output, given F of its input."""
        return before

    def length(self, before: int) -> int:
        """T of its output, likewise. Resampling, whose answer depends on the clip, is left out."""
        return before


class Decode(Stage):
    """Encoded bytes to float samples in [-1, 1]."""

    name = "decode"
    follows = ()


class Downmix(Stage):
    """The mean of the channels."""

    name = "downmix"
    follows = ("decode",)


class Resample(Stage):
    """To `ceil(samples * rate_hz / own rate)` samples, by the backend's own filter. A clip at that rate is left."""

    name = "resample"
    follows = ("downmix",)
    rate_hz: PositiveInt


class FixLength(Stage):
    """Cut, or padded with zeros. From here on the padding counts as the clip's own frames."""

    name = "fix_length"
    follows = WAVEFORM
    samples: PositiveInt

    def length(self, before: int) -> int:
        return self.samples


class Preemphasis(Stage):
    """`x[i] - coefficient * x[i - 1]`, keeping the first sample."""

    name = "preemphasis"
    follows = WAVEFORM
    coefficient: float


class Spectrogram(Stage):
    """Power of centred frames: `samples // hop_length` of them, and at least one."""

    name = "spectrogram"
    follows = WAVEFORM
    n_fft: PositiveInt
    win_length: PositiveInt
    hop_length: PositiveInt
    window: Literal["hann_symmetric", "hann_periodic"]
    padding: Literal["zero", "reflect"] = "zero"

    @model_validator(mode="after")
    def _window_fits(self) -> "Spectrogram":
        if self.n_fft % 2 or self.win_length > self.n_fft:
            raise ValueError(f"n_fft ({self.n_fft}) must be even, and at least win_length ({self.win_length})")
        return self

    def bins(self, before: int) -> int:
        return self.n_fft // 2 + 1

    def length(self, before: int) -> int:
        return max(1, before // self.hop_length)

    def window_values(self) -> NDArray[np.float32]:
        points = self.win_length + (self.window == "hann_periodic")
        return np.hanning(points)[: self.win_length].astype(np.float32)


class Mel(Stage):
    """Triangular filters, each of unit area (Slaney's norm)."""

    name = "mel"
    follows = ("spectrogram",)
    n_mels: PositiveInt
    min_hz: NonNegativeFloat
    max_hz: PositiveFloat | None
    scale: Literal["slaney", "htk"]

    def bins(self, before: int) -> int:
        return self.n_mels


class Log(Stage):
    """`log(max(x, floor) + offset)`."""

    name = "log"
    follows = ("spectrogram", "mel")
    floor: NonNegativeFloat = 0
    offset: NonNegativeFloat = 0
    base: Literal["e", 10] = "e"

    @model_validator(mode="after")
    def _stays_finite(self) -> "Log":
        if self.floor + self.offset < 1e-37:
            raise ValueError("floor or offset must be positive, or silence would give minus infinity")
        return self


class DynamicRange(Stage):
    """`(max(x, peak - below_peak) + shift) * scale`, where the peak is the clip's own."""

    name = "dynamic_range"
    follows = ("log",)
    below_peak: PositiveFloat
    shift: float
    scale: float


class Dct(Stage):
    """The first terms of the orthonormal DCT-II across bins."""

    name = "dct"
    follows = ("log", "dynamic_range")
    n_mfcc: PositiveInt

    def bins(self, before: int) -> int:
        return self.n_mfcc


class Normalise(Stage):
    """`(x - mean) / (std + epsilon)` for each bin, over the clip's own frames, with ddof 1."""

    name = "normalise"
    follows = (*WAVEFORM, *FEATURES, "spec_augment")
    epsilon: PositiveFloat
