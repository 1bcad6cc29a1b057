"""What a stage's DALI form works on. Each operator runs on the device of its input, so one graph serves both."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

Dali = Any  # the module nvidia.dali, which its backend hands in
Node = Any  # a DALI DataNode


@dataclass(frozen=True)
class Nodes:
    """A clip's signal, as two nodes of the graph."""

    dali: Dali
    values: Node  # [T] until the spectrogram, then [F, T]
    length: Node  # T, worked out on the CPU, so that it reaches the host with no wait for the GPU

    def with_values(self, values: Node) -> "Nodes":
        return replace(self, values=values)

    def constant(self, values: Any) -> Node:
        """Put an array on the signal's device."""
        return self.dali.types.Constant(values.astype(np.float32), device=self.values.device)

    def uniform(self) -> Node:
        """Draw a number from 0 to 1 for each clip, on the CPU. The length gives it its shape and its batch's size."""
        return self.dali.fn.random.uniform(self.length, range=[0, 1])

    def chosen(self, probability: float) -> Node:
        """Give 1 for each clip that is to be changed, and 0 for the others."""
        if probability == 1:
            return 1.0
        return (self.uniform() < probability) * 1.0

    def amplitude(self, min_db: float, max_db: float) -> Node:
        """Draw a factor for each clip, evenly in decibels."""
        decibels = min_db + self.uniform() * (max_db - min_db)
        return self.dali.math.pow(10.0, decibels / 20)
