"""Stages as DALI operators. Each runs on the device of its input, so the CPU and the GPU share one graph."""

from functools import singledispatch

import numpy as np
from nvidia.dali import fn, math

from audiobench.backends.dali.readers import Node
from audiobench.pipeline import stages
from audiobench.pipeline.pipeline import Pipeline


@singledispatch
def translate(stage: stages.Stage, pipeline: Pipeline, signal: Node, samples: Node) -> Node:
    """`signal` is [T] until the spectrogram, then [F, T]. `samples` is the waveform's length, on the CPU."""
    raise NotImplementedError(f"The DALI backend has no form of the stage {stage.name}.")


def frame_count(pipeline: Pipeline, samples: Node) -> Node:
    """Worked out on the CPU, so that lengths reach the host with no wait for the GPU."""
    spectrogram = pipeline.find(stages.Spectrogram)
    return math.max(samples // spectrogram.hop_length, 1) if spectrogram else samples


@translate.register
def _preemphasis(stage: stages.Preemphasis, pipeline: Pipeline, signal: Node, samples: Node) -> Node:
    return fn.preemphasis_filter(signal, preemph_coeff=stage.coefficient, border="zero")


@translate.register
def _spectrogram(stage: stages.Spectrogram, pipeline: Pipeline, signal: Node, samples: Node) -> Node:
    window = stage.window_values()
    if len(window) % 2:  # torch puts an odd window's spare sample before the centre, and DALI after it
        window = np.append(window, 0)
    power = fn.spectrogram(
        signal,
        nfft=stage.n_fft,
        window_length=len(window),
        window_step=stage.hop_length,
        window_fn=window.tolist(),
        center_windows=True,
        reflect_padding=False,
    )
    return power[:, : frame_count(pipeline, samples)]


@translate.register
def _mel(stage: stages.Mel, pipeline: Pipeline, signal: Node, samples: Node) -> Node:
    return fn.mel_filter_bank(
        signal,
        nfilter=stage.n_mels,
        sample_rate=pipeline.rate_hz,
        freq_low=stage.min_hz,
        freq_high=stage.max_hz or pipeline.rate_hz / 2,
        mel_formula=stage.scale,
        normalize=True,
    )


@translate.register
def _log(stage: stages.Log, pipeline: Pipeline, signal: Node, samples: Node) -> Node:
    return math.log(signal + stage.offset)


@translate.register
def _normalise(stage: stages.Normalise, pipeline: Pipeline, signal: Node, samples: Node) -> Node:
    # fn.normalize adds its epsilon to the variance, which gives other numbers on quiet bins.
    time_axis = [1 if pipeline.find(stages.Spectrogram) else 0]
    mean = fn.reductions.mean(signal, axes=time_axis, keep_dims=True)
    frames = frame_count(pipeline, samples)
    unbiased = math.sqrt(frames / math.max(frames - 1, 1))  # ddof=1 would give NaN for a clip of one frame
    deviation = fn.reductions.std_dev(signal, mean, axes=time_axis, keep_dims=True) * unbiased
    return (signal - mean) / (deviation + stage.epsilon)
