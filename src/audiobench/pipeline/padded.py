"""What a stage's batched form works on. It imports torch only when it runs, so that a config is checked without it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    import torch

Tensor: TypeAlias = "torch.Tensor"
Device: TypeAlias = "torch.device"
Generator: TypeAlias = "torch.Generator"


@dataclass(frozen=True)
class Padded:
    """A batch on any device. The padding can hold anything, and no clip's values may depend on it."""

    values: Tensor  # [B, F, T]
    lengths: Tensor  # [B], on the same device
    rng: Generator

    def is_padding(self) -> Tensor:
        """Tell, as [B, 1, T], whether each frame lies past its clip's end."""
        import torch

        return torch.arange(self.values.shape[2], device=self.values.device) >= self.lengths[:, None, None]

    def zeroed(self, values: Tensor) -> Tensor:
        """Give `values`, which have this batch's lengths, with zeros for their padding."""
        return values.masked_fill(self.is_padding(), 0)

    def uniform(self, *shape: int) -> Tensor:
        """Draw numbers from 0 to 1."""
        return self.values.new_empty(shape).uniform_(generator=self.rng)

    def white_noise(self) -> Tensor:
        return self.values.new_empty(self.values.shape).normal_(generator=self.rng)

    def chosen(self, probability: float) -> Tensor:
        """Give [B, 1, 1], with 1 for each clip that is to be changed, and 0 for the others."""
        if probability == 1:
            return self.values.new_ones(len(self.values), 1, 1)
        return (self.uniform(len(self.values), 1, 1) < probability).float()

    def amplitudes(self, min_db: float, max_db: float) -> Tensor:
        """Draw a factor for each clip, evenly in decibels, as [B, 1, 1]."""
        import torch

        decibels = self.values.new_empty(len(self.values), 1, 1).uniform_(min_db, max_db, generator=self.rng)
        return torch.pow(10, decibels / 20)


BatchTransform = Callable[[Padded], Tensor]  # to the batch's new values
ClipTransform = Callable[[Tensor], Tensor]  # of one clip, as [F, T]
