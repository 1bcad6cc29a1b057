"""A Conformer with a CTC head, and its training step."""

from dataclasses import dataclass

import torch
import torchaudio
from torch import nn

from audiobench.backends.batch import Batch
from audiobench.models.training import Training
from audiobench.pipeline.pipeline import Pipeline

FRAME_RATE_HZ = 100  # what the encoder expects; faster inputs, such as waveforms, are strided down to it


@dataclass(frozen=True)
class Size:
    width: int
    layers: int
    heads: int
    kernel: int
    halvings: int  # of the frame rate, before the first layer
    vocabulary: int


SIZES = {
    "conformer_tiny": Size(width=64, layers=2, heads=2, kernel=15, halvings=3, vocabulary=32),
    "conformer_large": Size(width=512, layers=18, heads=8, kernel=31, halvings=2, vocabulary=128),
}


class ConformerCTC(nn.Module):
    def __init__(self, size: Size, pipeline: Pipeline) -> None:
        super().__init__()
        first_stride = max(1, round(pipeline.output.rate_hz / FRAME_RATE_HZ))
        self._strides = [first_stride] + [2] * size.halvings
        subsampling: list[nn.Module] = []
        for number, stride in enumerate(self._strides):
            channels = size.width if number else pipeline.output.bins
            subsampling += [nn.Conv1d(channels, size.width, 2 * stride + 1, stride, padding=stride), nn.SiLU()]
        self.subsampling = nn.Sequential(*subsampling)
        # Only its layers: Conformer.forward reads the lengths back from the device, which would stall the host.
        encoder = torchaudio.models.Conformer(size.width, size.heads, 4 * size.width, size.layers, size.kernel)
        self.layers = encoder.conformer_layers
        self.head = nn.Linear(size.width, size.vocabulary)

    def output_lengths(self, lengths: torch.Tensor) -> torch.Tensor:
        for stride in self._strides:
            lengths = (lengths - 1) // stride + 1
        return lengths

    def forward(self, features: torch.Tensor, output_lengths: torch.Tensor) -> torch.Tensor:
        """Turn features [B, F, T] into log-probabilities [T', B, vocabulary]."""
        hidden = self.subsampling(features)
        if hidden.shape[0] == hidden.shape[2] == 1:  # batch norm cannot train on a single value
            hidden = nn.functional.pad(hidden, (0, 1))
        hidden = hidden.permute(2, 0, 1)
        is_padding = torch.arange(len(hidden), device=hidden.device) >= output_lengths[:, None]
        for layer in self.layers:
            hidden = layer(hidden, is_padding)
        log_probs: torch.Tensor = self.head(hidden).float().log_softmax(-1)
        return log_probs


class ConformerStep(Training):
    """Forward, CTC loss, backward and AdamW. The targets are random: the cost is real, the learning is not."""

    model: ConformerCTC

    def __init__(self, name: str, pipeline: Pipeline, device: torch.device) -> None:
        super().__init__(ConformerCTC(SIZES[name], pipeline), device)
        self._vocabulary = SIZES[name].vocabulary

    def loss(self, batch: Batch) -> torch.Tensor:
        lengths = self.model.output_lengths(batch.lengths)
        target_lengths = (lengths // 4).clamp(min=1)
        targets = torch.randint(1, self._vocabulary, (len(lengths), int(target_lengths.max())), device=self.device)
        with self.autocast():
            log_probs = self.forward(batch.features, lengths.to(self.device, non_blocking=True))
        return nn.functional.ctc_loss(log_probs, targets, lengths, target_lengths, zero_infinity=True)
