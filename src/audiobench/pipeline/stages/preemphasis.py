"""The filter that raises the high frequencies."""

import numpy as np
import scipy

from audiobench.pipeline.nodes import Dali, Nodes
from audiobench.pipeline.padded import BatchTransform, Device
from audiobench.pipeline.stage import Factor, Stage, Surroundings, Values


class Preemphasis(Stage):
    """`x[i] - coefficient * x[i - 1]`, keeping the first sample."""

    name = "preemphasis"
    takes = ("waveform",)
    coefficient: Factor

    def reference_form(self, pipeline: Surroundings, values: Values) -> Values:
        return np.asarray(scipy.signal.lfilter([1, -self.coefficient], [1], values))

    def batched_form(self, pipeline: Surroundings, device: Device) -> BatchTransform:
        from torchaudio import transforms

        transform = transforms.Preemphasis(self.coefficient)
        return lambda batch: transform(batch.values)

    def dali_form(self, dali: Dali, pipeline: Surroundings, signal: Nodes) -> Nodes:
        filtered = dali.fn.preemphasis_filter(signal.values, preemph_coeff=self.coefficient, border="zero")
        return signal.with_values(filtered)
