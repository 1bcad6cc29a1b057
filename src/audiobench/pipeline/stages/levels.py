"""The stages that change the scale of features."""

from dataclasses import replace
from typing import Any, Literal

import numpy as np
from pydantic import model_validator

from audiobench.pipeline.nodes import Dali, Nodes
from audiobench.pipeline.padded import BatchTransform, ClipTransform, Device, Generator, Padded, Tensor
from audiobench.pipeline.stage import (
    FRAMES,
    Factor,
    Level,
    PositiveLevel,
    Signal,
    Stage,
    Surroundings,
    Values,
)


class Log(Stage):
    """`log(max(x, floor) + offset)`."""

    name = "log"
    takes = ("power", "mel")
    floor: Level = 0
    offset: Level = 0
    base: Literal["e", 10] = "e"

    @model_validator(mode="after")
    def _stays_finite(self) -> "Log":
        if self.floor + self.offset < 1e-37:
            raise ValueError("floor or offset must be positive, or silence would give minus infinity")
        return self

    def gives(self, signal: Signal) -> Signal:
        return replace(signal, kind="log")

    def reference_form(self, pipeline: Surroundings, values: Values) -> Values:
        return np.asarray(self._logarithm_of(np)(np.maximum(values, self.floor) + self.offset))

    def batched_form(self, pipeline: Surroundings, device: Device) -> BatchTransform:
        import torch

        log = self._logarithm_of(torch)
        if self.floor:
            return lambda batch: log(batch.values.clamp(min=self.floor) + self.offset)
        return lambda batch: log(batch.values + self.offset)

    def dali_form(self, dali: Dali, pipeline: Surroundings, signal: Nodes) -> Nodes:
        values = signal.values
        if self.floor:
            values = dali.math.max(values, self.floor)
        if self.offset:
            values = values + self.offset
        return signal.with_values(self._logarithm_of(dali.math)(values))

    def _logarithm_of(self, library: Any) -> Any:
        return library.log10 if self.base == 10 else library.log


class DynamicRange(Stage):
    """`(max(x, peak - below_peak) + shift) * scale`, where the peak is the clip's own."""

    name = "dynamic_range"
    takes = ("log",)
    below_peak: PositiveLevel
    shift: Factor
    scale: Factor

    def reference_form(self, pipeline: Surroundings, values: Values) -> Values:
        return np.asarray((np.maximum(values, values.max() - self.below_peak) + self.shift) * self.scale)

    def batched_form(self, pipeline: Surroundings, device: Device) -> BatchTransform:
        def limit(batch: Padded) -> Tensor:
            frame_peaks = batch.values.amax(1, keepdim=True).masked_fill(batch.is_padding(), -np.inf)
            peaks = frame_peaks.amax(2, keepdim=True)
            return (batch.values.maximum(peaks - self.below_peak) + self.shift) * self.scale

        return limit

    def dali_form(self, dali: Dali, pipeline: Surroundings, signal: Nodes) -> Nodes:
        limited = dali.math.max(signal.values, dali.fn.reductions.max(signal.values) - self.below_peak)
        return signal.with_values((limited + self.shift) * self.scale)


class Normalise(Stage):
    """`(x - mean) / (std + epsilon)` for each bin, over the clip's own frames, with ddof 1."""

    name = "normalise"
    takes = ("waveform", *FRAMES)
    epsilon: PositiveLevel

    def gives(self, signal: Signal) -> Signal:
        return signal if signal.kind == "waveform" else replace(signal, kind="frames")

    def reference_form(self, pipeline: Surroundings, values: Values) -> Values:
        deviation = values.std(axis=1, ddof=min(1, values.shape[1] - 1), keepdims=True)
        return np.asarray((values - values.mean(axis=1, keepdims=True)) / (deviation + self.epsilon))

    def torch_form(self, pipeline: Surroundings, rng: Generator) -> ClipTransform:
        def normalise(signal: Tensor) -> Tensor:
            centred = signal - signal.mean(1, keepdim=True)
            variance = centred.square().sum(1, keepdim=True) / max(1, signal.shape[1] - 1)
            return centred / (variance.sqrt() + self.epsilon)

        return normalise

    def batched_form(self, pipeline: Surroundings, device: Device) -> BatchTransform:
        def normalise(batch: Padded) -> Tensor:
            frames = batch.lengths[:, None, None]
            mean = batch.zeroed(batch.values).sum(2, keepdim=True) / frames
            centred = batch.zeroed(batch.values - mean)
            variance = centred.square().sum(2, keepdim=True) / (frames - 1).clamp(min=1)
            return centred / (variance.sqrt() + self.epsilon)

        return normalise

    def dali_form(self, dali: Dali, pipeline: Surroundings, signal: Nodes) -> Nodes:
        # fn.normalize adds its epsilon to the variance, which gives other numbers on quiet bins.
        time_axis = [0 if pipeline.before(self).kind == "waveform" else 1]
        mean = dali.fn.reductions.mean(signal.values, axes=time_axis, keep_dims=True)
        # ddof=1 would give NaN for a clip of one frame.
        unbiased = dali.math.sqrt(signal.length / dali.math.max(signal.length - 1, 1))
        deviation = dali.fn.reductions.std_dev(signal.values, mean, axes=time_axis, keep_dims=True) * unbiased
        if signal.values.device == "cpu":  # twice as fast as the arithmetic, but its arguments must be on the host
            return signal.with_values(dali.fn.normalize(signal.values, mean=mean, stddev=deviation + self.epsilon))
        return signal.with_values((signal.values - mean) / (deviation + self.epsilon))
