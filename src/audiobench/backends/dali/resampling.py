"""Resampling that does not alias.

DALI's resampler, and its decoder's, only interpolate. So a low-pass filter comes first. Its kernel is worked out
inside the graph, from each clip's own rate, so that one batch may hold any mix of rates.
"""

import numpy as np
from nvidia.dali import fn, math, types

from audiobench.pipeline.nodes import Node, Nodes
from audiobench.pipeline.stages.audio import Speed

# With these two, all that would fold to below 93% of the new Nyquist frequency is at least 44 dB down.
CUTOFF = 0.95  # of the new Nyquist frequency
REACH = 12  # output samples that the kernel spans on each side
MAX_REACH = 4096  # input samples, which is enough for 384 kHz to 1.2 kHz

_filter = getattr(fn, "filter", None) or fn.experimental.filter  # its name in DALI 1


def to_rate(waveform: Node, rate_hz: Node, new_rate_hz: int) -> Node:
    """Resample each clip from its own rate."""
    return _resample(waveform, rate_hz / new_rate_hz, in_rate=rate_hz, out_rate=rate_hz * 0 + new_rate_hz)


def at_random_speed(stage: Speed, signal: Nodes) -> Nodes:
    drawn = fn.random.uniform(signal.length, values=list(stage.factors))
    factor = 1 + (drawn - 1) * signal.chosen(stage.probability)
    length = fn.cast(math.ceil(signal.length / factor), dtype=types.INT64)
    return Nodes(signal.dali, _resample(signal.values, factor, out_length=length), length)


def _resample(waveform: Node, ratio: Node, **size: Node) -> Node:
    """Take `ratio` input samples for each output sample. `size` holds the arguments of `fn.audio_resample`.

    Clips with a ratio of 1 go round the operators, which would cost more than all their other stages together.
    The split and the merge are what DALI turns an `if` into. Its own way to that rewrites every function in a graph.
    """
    is_changed = ratio != 1

    def of_changed_clips(node: Node) -> Node:
        return fn._conditional.split(node, predicate=is_changed)[0]

    changed, unchanged = fn._conditional.split(waveform, predicate=is_changed)
    taps = types.Constant(np.arange(-MAX_REACH, MAX_REACH + 1, dtype=np.float32), device="cpu")
    kernel = _low_pass_kernel(of_changed_clips(ratio), of_changed_clips(taps))
    if waveform.device == "gpu":
        kernel = kernel.gpu()
    filtered = _filter(_as_image(changed), _as_image(kernel), border="constant")
    size = {name: of_changed_clips(node) for name, node in size.items()}
    resampled = fn.audio_resample(fn.reshape(filtered, shape=[-1]), **size)
    return fn._conditional.merge(resampled, unchanged, predicate=is_changed)


def _low_pass_kernel(ratio: Node, taps: Node) -> Node:
    """Make a sinc under a Hann window. For upsampling, which needs no filter, it is the single weight 1."""
    reach = fn.cast(math.min(math.ceil(REACH * ratio) * (ratio > 1), MAX_REACH), dtype=types.INT64)
    offsets = taps[MAX_REACH - reach : MAX_REACH + reach + 1]
    phases = offsets * (np.pi * CUTOFF / ratio) + 1e-9  # so that the middle one is not 0 / 0
    window = 1 + math.cos(offsets * np.pi / (reach + 1))
    weights = window * math.sin(phases) / phases
    return weights / fn.reductions.sum(weights)


def _as_image(samples: Node) -> Node:
    """`fn.filter` takes only images, so a clip becomes an image of one row."""
    return fn.reshape(samples, shape=[1, -1], layout="HW")
