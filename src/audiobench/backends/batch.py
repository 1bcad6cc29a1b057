"""What a built-in loader yields, and how clips are collated into it."""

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
        """With `change` of each tensor that belongs on the device."""
        if self.collated is None:
            return replace(self, features=change(self.features))
        collated = with_arrays(self.collated, lambda one: change(one) if isinstance(one, torch.Tensor) else one)
        return replace(self, features=change(self.features), collated=collated)

    def pin_memory(self) -> "Batch":
        """Called by a DataLoader's pinning thread."""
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
    """The examples, padded into one batch. The user's `own` function takes the place of the padding."""
    lengths = [example.features.shape[1] for example in examples]
    shape = len(examples), len(examples[0].features), 0 if own else max(lengths) + -max(lengths) % multiple
    features = empty(shape, torch.float32) if empty else torch.zeros(shape)
    for row, example, length in () if own else zip(features, examples, lengths, strict=True):
        row[:, :length] = example.features
        if empty:
            row[:, length:] = 0
    ids, seconds = [one.id for one in examples], [one.seconds for one in examples]
    texts = [one.text for one in examples]
    return Batch(ids, features, torch.tensor(lengths), seconds, texts, own(list(examples)) if own else None)
