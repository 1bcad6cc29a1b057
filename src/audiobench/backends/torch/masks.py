"""SpecAugment on one clip, for `torch_fast`: a compiled warp, and masks that touch only what they cover."""

import math

import numpy as np
import torch

from audiobench.backends.torch.kernels import Scratch
from audiobench.backends.torch.spectra import Floats
from audiobench.compiling import compiled
from audiobench.pipeline.stages.spec_augment import SpecAugment


class Masks:
    def __init__(self, stage: SpecAugment, rng: torch.Generator) -> None:
        self._stage = stage
        self._rng = rng
        self._out = Scratch()

    def __call__(self, values: torch.Tensor) -> torch.Tensor:
        stage = self._stage
        bins, frames = values.shape
        reach = self._stage.time_warp
        draws = iter(torch.rand(4 + 2 * (stage.frequency_masks + stage.time_masks), generator=self._rng).tolist())
        result = self._out.take(bins, frames).copy_(values)
        out = result.numpy()
        if reach and frames > 2 * reach + 1 and next(draws) < stage.probability:
            old = reach + 1 + int(next(draws) * (frames - 2 * reach - 1))
            _warp(out, old, old + int(next(draws) * (2 * reach + 1)) - reach)
        if next(draws) >= stage.probability:
            return result
        fill = float(result.mean()) if stage.fill == "mean" else 0.0
        high = (stage.frequency_masks, min(bins, stage.frequency_bins))
        for view, (count, widest) in ((out, high), (out.T, stage.time_bands(frames, math.floor, min))):
            for _ in range(count):
                width = int(next(draws) * (widest + 1))
                start = int(next(draws) * (len(view) - width + 1))
                view[start : start + width] = fill
        return result


@compiled
def _warp(values: Floats, old: int, new: int) -> None:
    """Move frame `old` to `new`, in place; the interpolation is that of `SpecAugment.warped_batch`."""
    frames = values.shape[1]
    taps = np.empty((frames, 4), np.uint32)
    weights = np.empty((frames, 4), np.float32)
    for at in range(frames):
        first, last = (0, old - 1) if at < new else (old, frames - 1)
        place = (at + 0.5) * old / new if at < new else old + (at + 0.5 - new) * (frames - old) / (frames - new)
        below = math.floor(place - 0.5)
        for step in range(4):
            x = abs(place - 0.5 - below - step + 1)
            taps[at, step] = min(max(below + step - 1, first), last)
            weights[at, step] = (1.25 * x - 2.25) * x * x + 1 if x <= 1 else ((-0.75 * x + 3.75) * x - 6) * x + 3
    row = np.empty(frames, np.float32)
    for band in range(len(values)):
        for at in range(frames):
            row[at] = values[band, at]
        for at in range(frames):
            near = row[taps[at, 1]] * weights[at, 1] + row[taps[at, 2]] * weights[at, 2]
            values[band, at] = near + row[taps[at, 0]] * weights[at, 0] + row[taps[at, 3]] * weights[at, 3]


_warp(np.zeros((1, 2), np.float32), 1, 1)  # compiled now, so that forked workers inherit it
