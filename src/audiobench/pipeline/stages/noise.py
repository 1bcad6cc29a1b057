"""Random gain and white noise. Backends must agree on the distribution, and not on the draws."""

from pydantic import model_validator

from audiobench.pipeline.nodes import Dali, Nodes
from audiobench.pipeline.padded import BatchTransform, Device, Padded, Tensor
from audiobench.pipeline.stage import Decibels, Level, Probability, Stage, Surroundings


class DecibelRange(Stage):
    """A change to a waveform, by a level that is drawn evenly in decibels."""

    takes = ("waveform",)
    is_random = True
    min_db: Decibels
    max_db: Decibels
    probability: Probability = 1

    @model_validator(mode="after")
    def _is_a_range(self) -> "DecibelRange":
        if self.min_db > self.max_db:
            raise ValueError(f"min_db ({self.min_db:g}) must not exceed max_db ({self.max_db:g})")
        return self


class Gain(DecibelRange):
    """Scaled by a gain, with no clipping."""

    name = "gain"

    def batched_form(self, pipeline: Surroundings, device: Device) -> BatchTransform:
        return lambda batch: batch.values * batch.amplitudes(self.min_db, self.max_db) ** batch.chosen(self.probability)

    def dali_form(self, dali: Dali, pipeline: Surroundings, signal: Nodes) -> Nodes:
        gain = dali.math.pow(signal.amplitude(self.min_db, self.max_db), signal.chosen(self.probability))
        return signal.with_values(signal.values * gain)


class Noise(DecibelRange):
    """Plus white Gaussian noise, at a signal-to-noise ratio."""

    name = "noise"

    def batched_form(self, pipeline: Surroundings, device: Device) -> BatchTransform:
        def add(batch: Padded) -> Tensor:
            power = batch.zeroed(batch.values).square().sum(2, keepdim=True) / batch.lengths[:, None, None]
            level = power.sqrt() * batch.chosen(self.probability)
            return batch.values + batch.white_noise() * (level / batch.amplitudes(self.min_db, self.max_db))

        return add

    def dali_form(self, dali: Dali, pipeline: Surroundings, signal: Nodes) -> Nodes:
        level = dali.fn.reductions.rms(signal.values) / signal.amplitude(self.min_db, self.max_db)
        level = level * signal.chosen(self.probability)
        return signal.with_values(signal.values + dali.fn.random.normal(signal.values) * level)


class Dither(Stage):
    """Plus white Gaussian noise with a deviation of `amplitude`."""

    name = "dither"
    takes = ("waveform",)
    is_random = True
    amplitude: Level

    def batched_form(self, pipeline: Surroundings, device: Device) -> BatchTransform:
        return lambda batch: batch.values + batch.white_noise() * self.amplitude

    def dali_form(self, dali: Dali, pipeline: Surroundings, signal: Nodes) -> Nodes:
        return signal.with_values(signal.values + dali.fn.random.normal(signal.values) * self.amplitude)
