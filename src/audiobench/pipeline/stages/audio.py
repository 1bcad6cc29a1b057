"""The stages that decode or resample. They have no forms here: each backend has its own decoder and filter."""

from typing import Annotated

from pydantic import Field

from audiobench.errors import InputError
from audiobench.pipeline.stage import Probability, Signal, Stage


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


class Speed(Stage):
    """Resampled to play at one of `factors` times its speed, which changes its length and its pitch."""

    name = "speed"
    takes = ("waveform",)
    is_random = True
    factors: Annotated[tuple[Annotated[float, Field(ge=0.25, le=4)], ...], Field(min_length=1, max_length=1000)]
    probability: Probability = 1

    def gives(self, signal: Signal) -> Signal:
        if signal.fixed_seconds:
            raise InputError("pipeline.speed cannot come after fix_length, since it changes the length again.")
        return signal

    @property
    def retimes(self) -> bool:
        return True
