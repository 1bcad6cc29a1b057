"""Stages that draw afresh for each clip. Backends must agree on the distribution, not on the draws."""

from typing import Annotated

from pydantic import Field, NonNegativeFloat, NonNegativeInt, model_validator

from audiobench.pipeline.stages import FEATURES, WAVEFORM, Stage


class RandomStage(Stage):
    """Parity is judged with these off."""


class Speed(RandomStage):
    """Resampled to play at one of `factors` times its speed, which changes its length and its pitch."""

    name = "speed"
    follows = ("resample",)
    factors: Annotated[tuple[Annotated[float, Field(ge=0.25, le=4)], ...], Field(min_length=1)]


class _Decibels(RandomStage):
    follows = WAVEFORM
    min_db: float = Field(ge=-200, le=200)
    max_db: float = Field(ge=-200, le=200)

    @model_validator(mode="after")
    def _is_a_range(self) -> "_Decibels":
        if self.min_db > self.max_db:
            raise ValueError(f"min_db ({self.min_db:g}) must not exceed max_db ({self.max_db:g})")
        return self


class Gain(_Decibels):
    """Scaled by a gain drawn evenly in decibels, with no clipping."""

    name = "gain"


class Noise(_Decibels):
    """Plus white Gaussian noise, at a signal-to-noise ratio drawn evenly in decibels."""

    name = "noise"


class Dither(RandomStage):
    """Plus white Gaussian noise with a deviation of `amplitude`."""

    name = "dither"
    follows = WAVEFORM
    amplitude: NonNegativeFloat


class SpecAugment(RandomStage):
    """Bands of bins and of frames set to zero. Each width is drawn evenly from 0 to the widest, and then its place."""

    name = "spec_augment"
    follows = FEATURES
    frequency_masks: NonNegativeInt
    frequency_bins: NonNegativeInt
    time_masks: NonNegativeInt
    time_share: float = Field(ge=0, le=1)
