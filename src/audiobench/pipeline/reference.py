"""Each stage that is not random, or can be pinned, in plain NumPy and double precision: the parity gate's yardstick.

It shares no arithmetic with any backend, so that when two of them differ, it can say which is wrong.
"""

from functools import singledispatch

import numpy as np
import scipy  # it loads scipy.signal, which takes a second, only when that is used
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from audiobench.pipeline import acoustic_stages, stages
from audiobench.pipeline.pipeline import Pipeline
from audiobench.pipeline.stage import Stage

Values = NDArray[np.float64]  # one clip, as [F, T]

# Slaney's scale is linear up to 1 kHz, which is 15 mels; from there, 27 mels make a factor of 6.4.
_SLANEY_KNEE_HZ = 1000
_SLANEY_KNEE_MELS = 15
_SLANEY_LOG_STEP = np.log(6.4) / 27


def resample(values: Values, from_hz: int, to_hz: int) -> Values:
    return np.asarray(scipy.signal.resample_poly(values, to_hz, from_hz, axis=1, window=("kaiser", 9.0)))


@singledispatch
def apply(stage: Stage, pipeline: Pipeline, values: Values) -> Values:
    raise NotImplementedError(f"The stage {stage.name} has no reference form.")


@apply.register
def _fix_length(stage: stages.FixLength, pipeline: Pipeline, values: Values) -> Values:
    return np.pad(values, ((0, 0), (0, max(0, stage.samples - values.shape[1]))))[:, : stage.samples]


@apply.register
def _preemphasis(stage: stages.Preemphasis, pipeline: Pipeline, values: Values) -> Values:
    return np.asarray(scipy.signal.lfilter([1, -stage.coefficient], [1], values))


@apply.register
def _spectrogram(stage: stages.Spectrogram, pipeline: Pipeline, values: Values) -> Values:
    shape = getattr(scipy.signal.windows, stage.window.partition("_")[0])
    window = shape(stage.win_length, sym=stage.window != "hann_periodic")
    spare = stage.n_fft - stage.win_length
    padded = np.pad(values[0], stage.n_fft // 2, "reflect" if stage.padding == "reflect" else "constant")
    frames = sliding_window_view(padded, stage.n_fft)[:: stage.hop_length][: stage.length(values.shape[1])]
    spectra = scipy.fft.rfft(frames * np.pad(window, (spare // 2, spare - spare // 2)))
    return np.asarray(np.abs(spectra).T ** 2)


@apply.register
def _kaldi_spectrogram(stage: stages.KaldiSpectrogram, pipeline: Pipeline, values: Values) -> Values:
    samples = values[0]
    width = stage.win_length
    padded = np.pad(np.concatenate([samples[::-1], samples, samples[::-1]]), width)
    mirrored = padded[len(samples) + width - stage.edge :]
    frames = sliding_window_view(mirrored, width)[:: stage.hop_length][: stage.length(len(samples))]
    frames = frames - frames.mean(axis=1, keepdims=True)
    frames = frames - stage.preemphasis * np.hstack([frames[:, :1], frames[:, :-1]])
    return np.asarray(np.abs(scipy.fft.rfft(frames * scipy.signal.windows.hann(width) ** 0.85, stage.n_fft)).T ** 2)


@apply.register
def _pad_to(stage: stages.PadTo, pipeline: Pipeline, values: Values) -> Values:
    return values


@apply.register
def _mix_noise(stage: acoustic_stages.MixNoise, pipeline: Pipeline, values: Values) -> Values:
    noise = stage.noise(pipeline, values.shape[1], 0)
    return values if noise is None else np.asarray(values + noise * np.sqrt(np.mean(values**2)))


@apply.register
def _reverb(stage: acoustic_stages.Reverb, pipeline: Pipeline, values: Values) -> Values:
    if (response := stage.response(pipeline, 0)) is None:
        return values
    wet = scipy.signal.oaconvolve(values[0], response.astype(float))[None, response.argmax() :][:, : values.shape[1]]
    return np.asarray(wet * np.sqrt(np.mean(values**2) / max(np.mean(wet**2), 1e-40)))


@apply.register
def _mel(stage: stages.Mel, pipeline: Pipeline, values: Values) -> Values:
    span_hz = np.array([stage.min_hz, stage.max_hz or pipeline.rate_hz / 2])
    bins_hz = np.linspace(0, pipeline.rate_hz / 2, len(values))
    if stage.scale == "kaldi":
        edges = sliding_window_view(
            np.linspace(np.log(700 + span_hz[0]), np.log(700 + span_hz[1]), stage.n_mels + 2), 3
        )
        return np.asarray(np.array([np.interp(np.log(700 + bins_hz), mels, [0, 1, 0]) for mels in edges]) @ values)
    if stage.scale == "htk":
        edges_hz = np.geomspace(700 + span_hz[0], 700 + span_hz[1], stage.n_mels + 2) - 700
    else:
        knees = span_hz / _SLANEY_KNEE_HZ
        low, high = _SLANEY_KNEE_MELS * np.minimum(knees, 1) + np.log(np.maximum(knees, 1)) / _SLANEY_LOG_STEP
        mels = np.linspace(low, high, stage.n_mels + 2)
        above = np.exp(np.maximum(mels - _SLANEY_KNEE_MELS, 0) * _SLANEY_LOG_STEP)
        edges_hz = _SLANEY_KNEE_HZ * np.minimum(mels / _SLANEY_KNEE_MELS, 1) * above
    triangles = [np.interp(bins_hz, hz, [0, 2 / (hz[2] - hz[0]), 0]) for hz in sliding_window_view(edges_hz, 3)]
    return np.asarray(np.array(triangles) @ values)


@apply.register
def _log(stage: stages.Log, pipeline: Pipeline, values: Values) -> Values:
    logarithm = np.log10 if stage.base == 10 else np.log
    return np.asarray(logarithm(np.maximum(values, stage.floor) + stage.offset))


@apply.register
def _dynamic_range(stage: stages.DynamicRange, pipeline: Pipeline, values: Values) -> Values:
    return np.asarray((np.maximum(values, values.max() - stage.below_peak) + stage.shift) * stage.scale)


@apply.register
def _dct(stage: stages.Dct, pipeline: Pipeline, values: Values) -> Values:
    return np.asarray(scipy.fft.dct(values, axis=0, norm="ortho")[: stage.n_mfcc])


@apply.register
def _normalise(stage: stages.Normalise, pipeline: Pipeline, values: Values) -> Values:
    deviation = values.std(axis=1, ddof=int(values.shape[1] > 1), keepdims=True)
    return np.asarray((values - values.mean(axis=1, keepdims=True)) / (deviation + stage.epsilon))
