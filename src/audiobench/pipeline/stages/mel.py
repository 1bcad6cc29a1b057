"""Mel bands of a power spectrum."""

from dataclasses import replace
from typing import Any, Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from audiobench.pipeline.nodes import Dali, Node, Nodes
from audiobench.pipeline.padded import BatchTransform, Device
from audiobench.pipeline.stage import (
    Bands,
    Level,
    PositiveLevel,
    Signal,
    Stage,
    Surroundings,
    Values,
)

HTK_KNEE_HZ = 700
# Slaney's scale is linear up to 1 kHz, which is 15 mels; from there, 27 mels make a factor of 6.4.
SLANEY_KNEE_HZ = 1000
SLANEY_KNEE_MELS = 15
SLANEY_LOG_STEP = np.log(6.4) / 27


class Mel(Stage):
    """Triangular filters, each of unit area (Slaney's norm). Kaldi's are triangles on the HTK scale, of height 1."""

    name = "mel"
    takes = ("power",)
    n_mels: Bands
    min_hz: Level
    max_hz: PositiveLevel | None
    scale: Literal["slaney", "htk", "kaldi"]

    def gives(self, signal: Signal) -> Signal:
        return replace(signal, kind="mel", bins=self.n_mels)

    def span_hz(self, pipeline: Surroundings) -> tuple[float, float]:
        return self.min_hz, self.max_hz or pipeline.rate_hz / 2

    def kaldi_filters(self, pipeline: Surroundings) -> NDArray[np.float32]:
        """Give Kaldi's filters, as [n_mels, bins]."""
        low, high = np.log1p(np.array(self.span_hz(pipeline)) / HTK_KNEE_HZ)
        mels = np.log1p(self._bins_hz(pipeline) / HTK_KNEE_HZ)
        places = (mels - low) / (high - low) * (self.n_mels + 1)
        centres = np.arange(1, self.n_mels + 1)[:, None]
        return np.asarray(1 - np.abs(places - centres), np.float32).clip(min=0)

    def reference_form(self, pipeline: Surroundings, values: Values) -> Values:
        bins_hz = np.linspace(0, pipeline.rate_hz / 2, len(values))
        edges_hz = sliding_window_view(self._edges_hz(pipeline), 3)
        if self.scale == "kaldi":
            mels = np.log(HTK_KNEE_HZ + bins_hz)
            triangles = [np.interp(mels, np.log(HTK_KNEE_HZ + hz), [0, 1, 0]) for hz in edges_hz]
        else:
            triangles = [np.interp(bins_hz, hz, [0, 2 / (hz[2] - hz[0]), 0]) for hz in edges_hz]
        return np.asarray(np.array(triangles) @ values)

    def batched_form(self, pipeline: Surroundings, device: Device) -> BatchTransform:
        import torch
        from torchaudio.transforms import MelScale

        if self.scale == "kaldi":
            filters = torch.from_numpy(self.kaldi_filters(pipeline)).to(device)
            return lambda batch: filters @ batch.values
        bins = pipeline.before(self).bins
        transform = MelScale(self.n_mels, pipeline.rate_hz, self.min_hz, self.max_hz, bins, "slaney", self.scale)
        transform.to(device)
        return lambda batch: transform(batch.values)

    def dali_form(self, dali: Dali, pipeline: Surroundings, signal: Nodes) -> Nodes:
        low_hz, high_hz = self.span_hz(pipeline)
        bank = {"nfilter": self.n_mels, "sample_rate": pipeline.rate_hz, "freq_low": low_hz, "freq_high": high_hz}
        if self.scale == "kaldi":
            mels = self._kaldi_in_dali(dali, pipeline, signal, bank)
        else:
            mels = dali.fn.mel_filter_bank(signal.values, mel_formula=self.scale, normalize=True, **bank)
        if pipeline.fused_mel:  # the spectrogram has put time first, and left a frame too many
            mels = dali.fn.transpose(mels[: signal.length], perm=[1, 0])
        return signal.with_values(mels)

    def _kaldi_in_dali(self, dali: Dali, pipeline: Surroundings, signal: Nodes, bank: dict[str, Any]) -> Node:
        """Bend DALI's triangles, which are straight in hertz, by scaling the bins.

        No two even triangles overlap, and no two odd ones, so each half takes one scale.
        """
        axes = (1, -1) if pipeline.fused_mel else (-1, 1)
        edges_hz = sliding_window_view(self._edges_hz(pipeline), 3)
        straight = np.array([np.interp(self._bins_hz(pipeline), hz, [0, 1, 0]) for hz in edges_hz])
        bends = self.kaldi_filters(pipeline) / np.maximum(straight, 1e-6)
        mels = 0
        for parity in range(2):
            scale = bends[parity::2].sum(0)
            is_kept = np.arange(self.n_mels) % 2 == parity
            scaled = signal.values * signal.constant(scale.reshape(axes))
            bands = dali.fn.mel_filter_bank(scaled, mel_formula="htk", normalize=False, **bank)
            mels = mels + bands * signal.constant(is_kept.reshape(axes))
        return mels

    def _bins_hz(self, pipeline: Surroundings) -> Values:
        return np.linspace(0, pipeline.rate_hz / 2, pipeline.before(self).bins)

    def _edges_hz(self, pipeline: Surroundings) -> Values:
        """Give the corners of the triangles, which are evenly spaced in mels."""
        span_hz = np.array(self.span_hz(pipeline))
        if self.scale != "slaney":
            low, high = HTK_KNEE_HZ + span_hz
            return np.asarray(np.geomspace(low, high, self.n_mels + 2) - HTK_KNEE_HZ)
        knees = span_hz / SLANEY_KNEE_HZ
        low, high = SLANEY_KNEE_MELS * np.minimum(knees, 1) + np.log(np.maximum(knees, 1)) / SLANEY_LOG_STEP
        mels = np.linspace(low, high, self.n_mels + 2)
        above = np.exp(np.maximum(mels - SLANEY_KNEE_MELS, 0) * SLANEY_LOG_STEP)
        return np.asarray(SLANEY_KNEE_HZ * np.minimum(mels / SLANEY_KNEE_MELS, 1) * above)
