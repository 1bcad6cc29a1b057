"""The costly stages, tuned for one core. Each works in memory of its own, which its next call overwrites.

All of them release the GIL.
"""

import math
from functools import singledispatch
from itertools import pairwise
from typing import Any

import numpy as np
import scipy.sparse
import torch
from numpy.typing import NDArray
from torch import Tensor
from torchaudio.functional import melscale_fbanks

from audiobench.backends.torch.lanes import LANES
from audiobench.backends.torch.resampling import BandedFilter, Polyphase
from audiobench.backends.torch.spectra import INT16_SCALE, MIRROR, REFLECT, ZERO, FilterBank, Floats, Framing, Logarithm
from audiobench.compiling import summing
from audiobench.pipeline.padded import ClipTransform
from audiobench.pipeline.pipeline import Pipeline
from audiobench.pipeline.stage import Signal, Stage
from audiobench.pipeline.stages.lengths import FixLength
from audiobench.pipeline.stages.levels import DynamicRange, Log, Normalise
from audiobench.pipeline.stages.preemphasis import Preemphasis
from audiobench.pipeline.stages.spectrogram import KaldiSpectrogram, Spectrogram

PADDINGS = {"zero": ZERO, "reflect": REFLECT, "mirror": MIRROR}


class Scratch:
    """Memory that is kept, since fresh pages cost more than most of the arithmetic done in them."""

    def __init__(self) -> None:
        self._memory = torch.empty(0)

    def take(self, *shape: int, after: int = 0) -> Tensor:
        """Give uninitialised memory. What was taken from the first `after` elements stays valid."""
        end = after + math.prod(shape)
        if end > len(self._memory):
            self._memory = torch.empty(end * 3 // 2, dtype=torch.float32, device="cpu")
        return self._memory[after:end].view(shape)


class Resampler:
    """It gives torchaudio's samples, and takes int16 too."""

    def __init__(self, from_hz: int, to_hz: int) -> None:
        self._polyphase = Polyphase(from_hz, to_hz)
        self._out = Scratch()
        self._filter = BandedFilter(self._polyphase)

    def __call__(self, signal: Tensor) -> Tensor:
        out = self._out.take(1, self._filter.room(signal.shape[1]))
        self._filter(signal.numpy()[0], out.numpy()[0])
        return out[:, : self._polyphase.length(signal.shape[1])]


class Spectra:
    """The spectrogram, with the stages around it that `fused_stages` names. It takes int16 too."""

    def __init__(self, stage: Spectrogram, pipeline: Pipeline) -> None:
        bins = stage.gives(Signal()).bins
        mel = pipeline.fused_mel
        filters = scipy.sparse.identity(bins, np.float32, "csr")
        if mel and mel.scale == "kaldi":
            filters = mel.kaldi_filters(pipeline)
        elif mel:
            span_hz = mel.span_hz(pipeline)
            filters = melscale_fbanks(bins, *span_hz, mel.n_mels, pipeline.rate_hz, "slaney", mel.scale).T.numpy()
        first = (stage.n_fft - stage.win_length) // 2 - stage.n_fft // 2
        emphasis = None
        if isinstance(stage, KaldiSpectrogram):
            first = -stage.edge
            emphasis = stage.preemphasis
        self._framing = Framing(first, PADDINGS[stage.padding])
        log = None
        for fused in fused_stages(pipeline):
            if isinstance(fused, Preemphasis):
                self._framing = self._framing._replace(preemphasis=fused.coefficient)
            elif isinstance(fused, FixLength):
                self._framing = self._framing._replace(length=fused.samples)
            elif isinstance(fused, Log):
                log = Logarithm(fused.floor, fused.offset, 1 / math.log(10) if fused.base == 10 else 1)
        self._bank = FilterBank(stage.window_values(), stage.n_fft, stage.hop_length, filters, emphasis, log)
        self._stage = stage
        self._bands = filters.shape[0]
        self._out = Scratch()

    def __call__(self, signal: Tensor) -> Tensor:
        frames = self._stage.length(self._framing.length or signal.shape[1])
        out = self._out.take(self._bands, frames + -frames % LANES)
        self._bank(signal.numpy()[0], out.numpy(), self._framing)
        return out[:, :frames]


def fused_stages(pipeline: Pipeline) -> list[Stage]:
    """List what the spectrogram's kernel also does: the stage before it, the mel bands and their logarithm."""
    fused: list[Stage] = [pipeline.fused_mel] if pipeline.fused_mel else []
    for stage, after in pairwise(pipeline.stages):
        if isinstance(stage, Preemphasis | FixLength) and isinstance(after, Spectrogram):
            fused.append(stage)
        elif stage is pipeline.fused_mel and isinstance(after, Log):
            fused.append(after)
    return fused


def to_floats(samples: NDArray[Any], out: Floats) -> None:
    """Convert from float32, or from int16, which libsndfile would convert one by one."""
    np.multiply(samples, INT16_SCALE if samples.dtype == np.int16 else np.float32(1), out=out)


@singledispatch
def tuned(stage: Stage) -> ClipTransform | None:
    """Give a stage's tuned form, or None if its stock form serves."""
    return None


@tuned.register
def _preemphasis(stage: Preemphasis) -> ClipTransform:
    scratch = Scratch()

    def preemphasis(signal: Tensor) -> Tensor:
        out = scratch.take(*signal.shape)
        out[:, 0] = signal[:, 0]
        torch.add(signal[:, 1:], signal[:, :-1], alpha=-stage.coefficient, out=out[:, 1:])
        return out

    return preemphasis


@tuned.register
def _log(stage: Log) -> ClipTransform:
    scratch = Scratch()

    def log(values: Tensor) -> Tensor:
        out = scratch.take(*values.shape)
        if stage.floor:
            values = torch.clamp(values, min=stage.floor, out=out)
        if stage.offset:
            values = torch.add(values, stage.offset, out=out)
        return values.log10_() if stage.base == 10 else values.log_()

    return log


@tuned.register
def _dynamic_range(stage: DynamicRange) -> ClipTransform:
    scratch = Scratch()

    def limit(values: Tensor) -> Tensor:
        out = torch.clamp(values, min=float(values.amax()) - stage.below_peak, out=scratch.take(*values.shape))
        return out.add_(stage.shift).mul_(stage.scale)

    return limit


@tuned.register
def _normalise(stage: Normalise) -> ClipTransform:
    scratch = Scratch()

    def normalise(values: Tensor) -> Tensor:
        if values.stride(1) != 1:
            values = values.contiguous()
        out = scratch.take(*values.shape)
        stretch = values.as_strided([(len(values) - 1) * values.stride(0) + values.shape[1]], [1])
        _normalise_rows(stretch.numpy(), values.stride(0), stage.epsilon, out.numpy())
        return out

    return normalise


@summing
def _normalise_rows(values: Floats, stride: int, epsilon: float, out: Floats) -> None:
    """The rows lie `stride` apart. Sums are of doubles, in which a constant row has no rounding to be scaled up."""
    for band in range(len(out)):
        row = values[band * stride : band * stride + out.shape[1]]
        result = out[band]
        total = 0.0
        squares = 0.0
        for at in range(len(row)):
            total += row[at]
        mean = np.float32(total / len(row))
        for at in range(len(row)):
            squares += (row[at] - mean) * (row[at] - mean)
        scale = np.float32(1 / (math.sqrt(squares / max(1, len(row) - 1)) + epsilon))
        for at in range(len(row)):
            result[at] = (row[at] - mean) * scale


_normalise_rows(np.zeros(1, np.float32), 1, 1.0, np.empty((1, 1), np.float32))  # now, so that forked workers inherit it
