"""What a built-in loader yields."""

from dataclasses import dataclass, field, replace

import torch


@dataclass(frozen=True)
class Batch:
    ids: list[str]
    features: torch.Tensor  # [B, F, T], float32, zero past each clip's length
    lengths: torch.Tensor  # [B], int64, on the host: the valid frames of each clip
    seconds: list[float]  # each clip's duration
    texts: list[str | None] = field(default_factory=list)  # each clip's transcript, if it has one

    def pin_memory(self) -> "Batch":
        """Called by a DataLoader's pinning thread."""
        return replace(self, features=self.features.pin_memory())
