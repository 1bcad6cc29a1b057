"""Stages as DALI operators. Each runs on the device of its input, so the CPU and the GPU share one graph."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import singledispatch
from typing import Any

import numpy as np
from nvidia.dali import fn, math, types

from audiobench.backends.dali import resampling
from audiobench.backends.dali.readers import Node
from audiobench.pipeline import acoustic_stages, random_stages, stages
from audiobench.pipeline.pipeline import Pipeline
from audiobench.pipeline.stage import Stage


@dataclass(frozen=True)
class Nodes:
    """A clip's signal, as two nodes of the graph."""

    values: Node  # [T] until the spectrogram, then [F, T]
    length: Node  # T, worked out on the CPU, so that it reaches the host with no wait for the GPU

    def with_values(self, values: Node) -> "Nodes":
        return replace(self, values=values)


@singledispatch
def translate(stage: Stage, pipeline: Pipeline, signal: Nodes) -> Nodes:
    """A stage that has no form here may bring its own."""
    values = stage.dali_form()(signal.values)
    return Nodes(values, values.shape()[-1])


def require_forms(stages_after_audio: Sequence[Stage]) -> None:
    for stage in stages_after_audio:
        if translate.dispatch(type(stage)) is translate.dispatch(object):
            stage.dali_form()


@translate.register
def _fix_length(stage: stages.FixLength, pipeline: Pipeline, signal: Nodes) -> Nodes:
    fixed = fn.slice(signal.values, start=[0], shape=[stage.samples], axes=[0], out_of_bounds_policy="pad")
    return Nodes(fixed, signal.length * 0 + stage.samples)


@translate.register
def _preemphasis(stage: stages.Preemphasis, pipeline: Pipeline, signal: Nodes) -> Nodes:
    return signal.with_values(fn.preemphasis_filter(signal.values, preemph_coeff=stage.coefficient, border="zero"))


@translate.register
def _spectrogram(stage: stages.Spectrogram, pipeline: Pipeline, signal: Nodes) -> Nodes:
    window = stage.window_values()
    if len(window) % 2:  # torch puts an odd window's spare sample before the centre, and DALI after it
        window = np.append(window, 0)
    power = fn.spectrogram(
        signal.values,
        nfft=stage.n_fft,
        window_length=len(window),
        window_step=stage.hop_length,
        window_fn=window.tolist(),
        center_windows=True,
        reflect_padding=stage.padding == "reflect",
        layout="tf" if pipeline.fused_mel else "ft",  # time-major saves more than it costs to transpose the mel bands
    )
    frames = math.max(signal.length // stage.hop_length, 1)
    # There is a frame too many. Cutting it is a copy, which is smaller after the mel bands.
    return Nodes(power if pipeline.fused_mel else power[:, :frames], frames)


@translate.register
def _kaldi_spectrogram(stage: stages.KaldiSpectrogram, pipeline: Pipeline, signal: Nodes) -> Nodes:
    """DALI's spectrogram cannot take each frame's mean out, so the frames are laid end to end for it."""
    width = stage.win_length
    hop = stage.hop_length
    values = signal.values
    frames = math.max((signal.length + hop // 2) // hop, 1)
    hops = -(-width // hop)
    ends = (values[:width][::-1], values, values[-width:][::-1])
    start = fn.cast(math.min(signal.length, width) - stage.edge, dtype=types.INT32)
    size = fn.cast((frames + hops) * hop, dtype=types.INT32)
    padded = fn.slice(fn.cat(*ends), start=fn.stack(start), shape=fn.stack(size), axes=[0], out_of_bounds_policy="pad")
    rows = fn.reshape(padded, shape=[-1, hop])
    framed = fn.cat(*(rows[at : at - hops, : min(hop, width - at * hop)] for at in range(hops)), axis=1)
    framed = fn.reshape(framed - fn.reductions.mean(framed, axes=[1], keep_dims=True), shape=[-1])
    power = fn.spectrogram(
        fn.preemphasis_filter(framed, preemph_coeff=stage.preemphasis),  # the window is zero where frames meet
        nfft=stage.n_fft,
        window_length=width,
        window_step=width,
        window_fn=stage.window_values().tolist(),
        center_windows=False,
        layout="tf" if pipeline.fused_mel else "ft",
    )
    return Nodes(power, frames)


@translate.register
def _pad_to(stage: stages.PadTo, pipeline: Pipeline, signal: Nodes) -> Nodes:
    return signal  # collating does it


@translate.register
def _mel(stage: stages.Mel, pipeline: Pipeline, signal: Nodes) -> Nodes:
    top_hz = stage.max_hz or pipeline.rate_hz / 2
    bank = {"nfilter": stage.n_mels, "sample_rate": pipeline.rate_hz, "freq_low": stage.min_hz, "freq_high": top_hz}
    if stage.scale != "kaldi":
        mels = fn.mel_filter_bank(signal.values, mel_formula=stage.scale, normalize=True, **bank)
    else:
        # DALI's triangles are straight in hertz. No two even ones overlap, nor two odd, so scaling the bins bends each.
        bins = pipeline.before(stage).bins
        axes = (1, -1) if pipeline.fused_mel else (-1, 1)
        mels = 0
        edges_hz = np.geomspace(700 + stage.min_hz, 700 + top_hz, stage.n_mels + 2) - 700
        bins_hz = np.linspace(0, pipeline.rate_hz / 2, bins)
        straight = np.array([np.interp(bins_hz, edges_hz[at : at + 3], [0, 1, 0]) for at in range(stage.n_mels)])
        bends = stage.kaldi_filters(bins, pipeline.rate_hz) / np.maximum(straight, 1e-6)
        for parity in range(2):
            scale = bends[parity::2].sum(0)
            kept = np.arange(stage.n_mels) % 2 == parity
            scaled = signal.values * _constant(scale.reshape(axes), signal)
            bands = fn.mel_filter_bank(scaled, mel_formula="htk", normalize=False, **bank)
            mels = mels + bands * _constant(kept.reshape(axes), signal)
    return signal.with_values(fn.transpose(mels[: signal.length], perm=[1, 0]) if pipeline.fused_mel else mels)


@translate.register
def _log(stage: stages.Log, pipeline: Pipeline, signal: Nodes) -> Nodes:
    values = math.max(signal.values, stage.floor) if stage.floor else signal.values
    if stage.offset:
        values = values + stage.offset
    return signal.with_values(math.log10(values) if stage.base == 10 else math.log(values))


@translate.register
def _dynamic_range(stage: stages.DynamicRange, pipeline: Pipeline, signal: Nodes) -> Nodes:
    limited = math.max(signal.values, fn.reductions.max(signal.values) - stage.below_peak)
    return signal.with_values((limited + stage.shift) * stage.scale)


@translate.register
def _dct(stage: stages.Dct, pipeline: Pipeline, signal: Nodes) -> Nodes:
    return signal.with_values(fn.mfcc(signal.values, n_mfcc=stage.n_mfcc, dct_type=2, normalize=True, axis=0))


@translate.register
def _normalise(stage: stages.Normalise, pipeline: Pipeline, signal: Nodes) -> Nodes:
    # fn.normalize adds its epsilon to the variance, which gives other numbers on quiet bins.
    time_axis = [0 if pipeline.before(stage).kind == "waveform" else 1]
    mean = fn.reductions.mean(signal.values, axes=time_axis, keep_dims=True)
    unbiased = math.sqrt(signal.length / math.max(signal.length - 1, 1))  # ddof=1 gives NaN for a clip of one frame
    deviation = fn.reductions.std_dev(signal.values, mean, axes=time_axis, keep_dims=True) * unbiased
    if signal.values.device == "cpu":  # twice as fast as the arithmetic, but its arguments must be on the host
        return signal.with_values(fn.normalize(signal.values, mean=mean, stddev=deviation + stage.epsilon))
    return signal.with_values((signal.values - mean) / (deviation + stage.epsilon))


@translate.register
def _speed(stage: random_stages.Speed, pipeline: Pipeline, signal: Nodes) -> Nodes:
    factor = 1 + (_uniform(signal, values=list(stage.factors)) - 1) * _chosen(stage.probability, signal)
    length = fn.cast(math.ceil(signal.length / factor), dtype=types.INT64)
    return Nodes(resampling.to_speed(signal.values, factor, length), length)


@translate.register
def _gain(stage: random_stages.Gain, pipeline: Pipeline, signal: Nodes) -> Nodes:
    gain = math.pow(_amplitude(stage.min_db, stage.max_db, signal), _chosen(stage.probability, signal))
    return signal.with_values(signal.values * gain)


@translate.register
def _noise(stage: random_stages.Noise, pipeline: Pipeline, signal: Nodes) -> Nodes:
    level = fn.reductions.rms(signal.values) / _amplitude(stage.min_db, stage.max_db, signal)
    level = level * _chosen(stage.probability, signal)
    return signal.with_values(signal.values + fn.random.normal(signal.values) * level)


@translate.register
def _mix_noise(stage: acoustic_stages.MixNoise, pipeline: Pipeline, signal: Nodes) -> Nodes:
    """DALI has no reader that fits a piece to a clip, so Python reads the noise, and DALI mixes it in."""

    def read(length: Any, draw: Any) -> Any:
        noise = stage.noise(pipeline, int(length), int(draw * 2**31))
        return np.zeros(int(length), np.float32) if noise is None else noise

    noise = fn.python_function(signal.length, _uniform(signal, range=[0, 1]), function=read)
    if signal.values.device == "gpu":
        noise = noise.gpu()
    return signal.with_values(signal.values + noise * fn.reductions.rms(signal.values))


@translate.register
def _dither(stage: random_stages.Dither, pipeline: Pipeline, signal: Nodes) -> Nodes:
    return signal.with_values(signal.values + fn.random.normal(signal.values) * stage.amplitude)


@translate.register
def _spec_augment(stage: random_stages.SpecAugment, pipeline: Pipeline, signal: Nodes) -> Nodes:
    bins = pipeline.before(stage).bins
    chosen = _chosen(stage.probability, signal)
    values = _warped(stage, bins, signal) if stage.time_warp else signal.values
    mean = fn.reductions.mean(values) if stage.fill == "mean" else None
    if mean is not None:  # a fill value would have to be on the host
        values = values - mean
    masks = [
        (stage.frequency_masks, stage.frequency_masks, min(bins, stage.frequency_bins), bins),
        (stage.time_masks, *stage.time_bands(signal.length, math.floor, math.min), signal.length),
    ]
    for axis, (most, count, widest, valid) in enumerate(masks):
        if most:
            draws = [fn.stack(*(_uniform(signal, range=[0, 1]) for _ in range(most))) for _ in range(2)]
            is_used = types.Constant(np.arange(most, dtype=np.float32), device="cpu") < count * chosen
            widths = math.floor(draws[0] * (widest + 1)) * is_used
            values = fn.erase(values, anchor=math.floor(draws[1] * (valid - widths + 1)), shape=widths, axes=[axis])
    return signal.with_values(values if mean is None else values + mean)


def _warped(stage: random_stages.SpecAugment, bins: int, signal: Nodes) -> Node:
    """Each side of the moved frame is resized as an image. One that is not warped is split, and joined again."""
    reach = stage.time_warp
    frames = signal.length
    is_warped = (frames > 2 * reach + 1) * _chosen(stage.probability, signal) * 1.0
    old = math.max(math.floor(reach + 1 + _uniform(signal, range=[0, 1]) * (frames - 2 * reach - 1)) * is_warped, 1)
    new = old + (math.floor(_uniform(signal, range=[0, 1]) * (2 * reach + 1)) - reach) * is_warped
    image = fn.expand_dims(fn.reshape(signal.values, layout="HW"), axes=[2], new_axis_names="C")
    cut = fn.cast(old, dtype=types.INT64)
    sides = ((image[:, :cut], new), (image[:, math.min(cut, frames - 1) :], math.max(frames - new, 1)))
    cubic = {"resize_y": bins, "interp_type": types.INTERP_CUBIC, "antialias": False}
    resized = fn.cat(*(fn.resize(side, resize_x=width, **cubic) for side, width in sides), axis=1)
    return fn.reshape(resized[:, :frames, 0], layout="ft")


def _chosen(probability: float, signal: Nodes) -> Node:
    """Give 1 for each clip that is to be changed, else 0."""
    return 1.0 if probability == 1 else (_uniform(signal, range=[0, 1]) < probability) * 1.0


def _constant(values: Any, signal: Nodes) -> Node:
    return types.Constant(values.astype(np.float32), device=signal.values.device)


def _amplitude(min_db: float, max_db: float, signal: Nodes) -> Node:
    return math.pow(10.0, (min_db + _uniform(signal, range=[0, 1]) * (max_db - min_db)) / 20)


def _uniform(signal: Nodes, **distribution: object) -> Node:
    """Draw one number for each clip, on the CPU. The length gives it its shape, and the batch its size."""
    return fn.random.uniform(signal.length, **distribution)
