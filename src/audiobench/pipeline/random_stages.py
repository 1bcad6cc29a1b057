"""Stages that draw afresh for each clip. Backends must agree on the distribution, not on the draws."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, model_validator

from audiobench.errors import InputError
from audiobench.pipeline.stage import FRAMES, Kind, Signal, Stage


class RandomStage(Stage):
    takes: ClassVar[tuple[Kind, ...]] = ("waveform",)
    is_random = True


class Speed(RandomStage):
    """Resampled to play at one of `factors` times its speed, which changes its length and its pitch."""

    name = "speed"
    factors: Annotated[tuple[Annotated[float, Field(ge=0.25, le=4)], ...], Field(min_length=1, max_length=1000)]
    probability: float = Field(default=1, ge=0, le=1)

    def gives(self, signal: Signal) -> Signal:
        if signal.fixed_seconds:
            raise InputError("pipeline.speed cannot come after fix_length, since it changes the length again.")
        return signal

    @property
    def retimes(self) -> bool:
        return True


class Decibels(RandomStage):
    min_db: float = Field(ge=-200, le=200)
    max_db: float = Field(ge=-200, le=200)

    @model_validator(mode="after")
    def _is_a_range(self) -> "Decibels":
        if self.min_db > self.max_db:
            raise ValueError(f"min_db ({self.min_db:g}) must not exceed max_db ({self.max_db:g})")
        return self


class Gain(Decibels):
    """Scaled by a gain drawn evenly in decibels, with no clipping."""

    name = "gain"
    probability: float = Field(default=1, ge=0, le=1)


class Noise(Decibels):
    """Plus white Gaussian noise, at a signal-to-noise ratio drawn evenly in decibels."""

    name = "noise"
    probability: float = Field(default=1, ge=0, le=1)


class Dither(RandomStage):
    """Plus white Gaussian noise with a deviation of `amplitude`."""

    name = "dither"
    amplitude: float = Field(ge=0, le=10**6)


class SpecAugment(RandomStage):
    """Bands of bins and of frames are masked. Each width is drawn evenly from 0 to the widest, and then its place.

    First, a time warp moves one frame by up to `time_warp` frames, and stretches both sides to fit.
    """

    name = "spec_augment"
    takes = FRAMES
    frequency_masks: int = Field(ge=0, le=1000)
    frequency_bins: int = Field(ge=0, le=10**9)
    time_masks: int = Field(ge=0, le=1000)
    time_share: float = Field(default=1, ge=0, le=1)  # the widest, as a share of the clip
    time_frames: int = Field(default=10**9, ge=1, le=10**9)  # the widest
    # That all time masks may cover together. A short clip then gets fewer and narrower ones.
    masked_share: float | None = Field(default=None, gt=0, le=1)
    time_warp: int = Field(default=0, ge=0, le=10**9)
    fill: Literal["zero", "mean"] = "zero"  # the clip's own mean
    probability: float = Field(default=1, ge=0, le=1)  # of the warp, and apart from it of the masks

    def gives(self, signal: Signal) -> Signal:
        return replace(signal, kind="frames")

    def time_bands(self, frames: Any, floor: Any, minimum: Any) -> tuple[Any, Any]:
        """Give how many time masks a clip of `frames` gets, and the widest; in the arithmetic of any backend."""
        count = frames * 0 + self.time_masks
        widest = minimum(floor(frames * self.time_share), self.time_frames)
        if self.masked_share and self.time_masks:
            count = minimum(-floor(frames * -self.masked_share / self.time_frames), self.time_masks)
            widest = minimum(widest, floor(frames * self.masked_share / count))
        return count, widest
