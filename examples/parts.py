"""A model, a stage and a collate function, to be named as a `_target_`. See docs/own-code.md."""

from typing import Any

import torch
from torch import nn


class Encoder(nn.Module):
    def __init__(self, width: int, bins: int = 80) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Conv1d(bins, width, 5, 2), nn.GELU(), nn.Conv1d(width, width, 5, 2))

    def forward(self, features: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        return torch.square(self.layers(features)).mean()


class Clip:
    def __init__(self, limit: float = 0.5) -> None:
        self.limit = limit

    def __call__(self, waveform: torch.Tensor) -> torch.Tensor:
        return waveform.clamp(-self.limit, self.limit)

    def dali(self, waveform: Any) -> Any:
        from nvidia.dali import math

        return math.clamp(waveform, -self.limit, self.limit)


def time_major(clips: list[Any]) -> dict[str, Any]:
    frames = [clip.features.T for clip in clips]
    return {"features": nn.utils.rnn.pad_sequence(frames), "texts": [clip.text for clip in clips]}
