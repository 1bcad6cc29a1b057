"""What a built-in loader yields, and how clips are collated into it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from audiobench.nested import with_arrays


@dataclass  # not frozen, which a Lightning Trainer refuses
class Batch:
    ids: list[str]
    features: torch.Tensor  # [B, F, T], float32, zero past each clip's length
    lengths: torch.Tensor  # [B], int64, on the host: the valid frames of each clip
    seconds: list[float]  # of audio in each clip's features
    texts: list[str | None] = field(default_factory=list)  # each clip's transcript, if it has one
    collated: Any = None  # what loader.collate returned, if it is set; `features` is then empty

    def with_tensors(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Batch":
        """Give the batch with `change` of each tensor that belongs on the device."""
        if self.collated is None:
            return replace(self, features=change(self.features))
        collated = with_arrays(self.collated, lambda array: change(array) if isinstance(array, torch.Tensor) else array)
        return replace(self, features=change(self.features), collated=collated)

    def pin_memory(self) -> "Batch":
        """Pin the batch. A DataLoader's pinning thread calls this."""
        return self.with_tensors(torch.Tensor.pin_memory)


@dataclass(frozen=True)
class Example:
    """One clip, as a user's collate function gets it."""

    id: str
    features: torch.Tensor  # [F, T]
    seconds: float
    text: str | None = None


def collate(
    examples: Sequence[Example],
    own: Callable[[list[Example]], Any] | None = None,
    empty: Callable[[tuple[int, ...], torch.dtype], torch.Tensor] | None = None,
    multiple: int = 1,
) -> Batch:
    """Pad the examples into one batch. The user's `own` function takes the place of the padding."""
    lengths = [example.features.shape[1] for example in examples]
    ids = [example.id for example in examples]
    seconds = [example.seconds for example in examples]
    texts = [example.text for example in examples]
    bins = len(examples[0].features)
    if own:
        return Batch(ids, torch.zeros(len(ids), bins, 0), torch.tensor(lengths), seconds, texts, own(list(examples)))
    shape = (len(ids), bins, multiple * math.ceil(max(lengths) / multiple))
    features = empty(shape, torch.float32) if empty else torch.zeros(shape)
    for row, example, length in zip(features, examples, lengths, strict=True):
        row[:, :length] = example.features
        if empty:
            row[:, length:] = 0
    return Batch(ids, features, torch.tensor(lengths), seconds, texts)
