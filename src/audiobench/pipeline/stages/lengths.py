"""The stages that cut or pad."""

from dataclasses import replace

import numpy as np
from pydantic import Field, model_validator

from audiobench.pipeline.nodes import Dali, Nodes
from audiobench.pipeline.padded import BatchTransform, Device
from audiobench.pipeline.stage import (
    FRAMES,
    Signal,
    Stage,
    Surroundings,
    Values,
)


class FixLength(Stage):
    """Cut, or padded with zeros. From here on the padding counts as the clip's own frames."""

    name = "fix_length"
    takes = ("waveform",)
    samples: int = Field(ge=1, le=10**9)

    def gives(self, signal: Signal) -> Signal:
        return replace(signal, fixed_seconds=self.samples / signal.rate_hz)

    def length(self, before: int) -> int:
        return self.samples

    def reference_form(self, pipeline: Surroundings, values: Values) -> Values:
        missing = max(0, self.samples - values.shape[1])
        return np.pad(values, ((0, 0), (0, missing)))[:, : self.samples]

    def batched_form(self, pipeline: Surroundings, device: Device) -> BatchTransform:
        from torch.nn.functional import pad

        return lambda batch: pad(batch.zeroed(batch.values), (0, self.samples - batch.values.shape[2]))

    def dali_form(self, dali: Dali, pipeline: Surroundings, signal: Nodes) -> Nodes:
        fixed = dali.fn.slice(signal.values, start=[0], shape=[self.samples], axes=[0], out_of_bounds_policy="pad")
        return Nodes(dali, fixed, signal.length * 0 + self.samples)


class PadTo(Stage):
    """Zeros, so that a batch's T is a multiple of this. Clips keep their lengths. `pad_to=16` says the same.

    Collating adds the zeros, so its forms change nothing.
    """

    name = "pad_to"
    takes = ("waveform", *FRAMES)
    multiple: int = Field(ge=1, le=10**6)

    @model_validator(mode="before")
    @classmethod
    def _from_number(cls, given: object) -> object:
        return {"multiple": given} if isinstance(given, int) else given

    def reference_form(self, pipeline: Surroundings, values: Values) -> Values:
        return values

    def batched_form(self, pipeline: Surroundings, device: Device) -> BatchTransform:
        return lambda batch: batch.values

    def dali_form(self, dali: Dali, pipeline: Surroundings, signal: Nodes) -> Nodes:
        return signal
