"""torchaudio's resampling filter as a matrix, and a compiled product with it that skips its zeros."""

import math
from typing import Any

import numpy as np
import torch
import torchaudio
from numpy.typing import NDArray
from torch import Tensor

from audiobench.backends.torch.lanes import LANES, load, spread, store
from audiobench.backends.torch.spectra import Floats, Framing, Indices, aligned, padded_clip, read_stretch
from audiobench.compiling import compiled

ROWS = 8  # that are summed side by side, so that no sum waits for its own last step
NEGLIGIBLE = 1e-12  # of the largest weight. Subnormal products would crawl


class Polyphase:
    """A matrix that makes many samples from each of a clip's overlapping rows, which start `stride` apart."""

    def __init__(self, from_hz: int, to_hz: int) -> None:
        stock = torchaudio.transforms.Resample(from_hz, to_hz)
        self._step = from_hz // int(stock.gcd)
        self._phases = to_hz // int(stock.gcd)
        self.edge = int(stock.width)
        periods = LANES // math.gcd(LANES, self._phases) if self._phases < 4 * LANES else 1  # for whole vectors
        self.stride = periods * self._step
        matrix = torch.zeros(self.stride + 2 * self.edge, periods, self._phases)
        for period in range(periods):
            matrix[period * self._step :][: stock.kernel.shape[2], period] = stock.kernel[:, 0].T
        self.matrix = matrix.flatten(1) * (matrix.flatten(1).abs() > NEGLIGIBLE * matrix.abs().max())

    def length(self, before: int) -> int:
        return -(-before * self._phases // self._step)

    def rows(self, clips: Tensor) -> Tensor:
        """Give [B, rows, a row's samples], of clips that are padded with zeros."""
        padded_length = math.ceil(clips.shape[1] / self.stride) * self.stride + self.edge
        padded = torch.nn.functional.pad(clips, (self.edge, padded_length - clips.shape[1]))
        return padded.unfold(1, len(self.matrix), self.stride)


class BandedFilter:
    """Each vector of the matrix's columns has only a short run of rows that are not zero."""

    def __init__(self, polyphase: Polyphase) -> None:
        self._polyphase = polyphase
        self._width, self._columns = polyphase.matrix.shape
        matrix = np.pad(polyphase.matrix.numpy(), ((0, 0), (0, -self._columns % LANES)))
        pieces = np.split(matrix, matrix.shape[1] // LANES, axis=1)
        self._runs = np.array([np.flatnonzero(piece.any(1))[[0, -1]] + [0, 1] for piece in pieces], np.intp)
        weights = np.concatenate(
            [piece[low:high].ravel() for piece, (low, high) in zip(pieces, self._runs, strict=True)]
        )
        self._weights = aligned(len(weights))[: len(weights)]
        self._weights[:] = weights

    def room(self, samples: int) -> int:
        """Give the floats that it writes for a clip, past the end of its result too."""
        return math.ceil(samples / self._polyphase.stride / ROWS) * ROWS * self._columns + LANES

    def __call__(self, samples: NDArray[Any], out: Floats) -> None:
        assert out.shape == (self.room(len(samples)),) and out.dtype == np.float32
        sizes = (self._polyphase.edge, self._polyphase.stride, self._width, self._columns)
        _filter(padded_clip(samples, Framing()), *sizes, self._runs, self._weights, out)


@compiled
def _filter(
    clip: Any, edge: int, stride: int, width: int, columns: int, runs: Indices, weights: Floats, out: Floats
) -> None:
    span = (ROWS - 1) * stride + width
    stretch = aligned(span)[:span]
    row = np.uintp(stride)
    for block in range((len(out) - LANES) // (ROWS * columns)):
        if not read_stretch(clip, block * ROWS * stride - edge, stretch):
            stretch[:] = 0
        end = len(weights)
        for piece in range(len(runs) - 1, -1, -1):  # the last first, since it may run over into the next row
            end -= (runs[piece, 1] - runs[piece, 0]) * LANES
            a = b = c = d = e = f = g = h = spread(0)
            for tap in range(runs[piece, 1] - runs[piece, 0]):
                weight = load(weights, end + tap * LANES)
                at = np.uintp(runs[piece, 0] + tap)
                a, b = a + weight * spread(stretch[at]), b + weight * spread(stretch[at + row])
                at += row + row
                c, d = c + weight * spread(stretch[at]), d + weight * spread(stretch[at + row])
                at += row + row
                e, f = e + weight * spread(stretch[at]), f + weight * spread(stretch[at + row])
                at += row + row
                g, h = g + weight * spread(stretch[at]), h + weight * spread(stretch[at + row])
            for number, values in enumerate((a, b, c, d, e, f, g, h)):
                store(out, (block * ROWS + number) * columns + piece * LANES, values)


for _kind in (np.int16, np.float32):  # compiled now, so that forked workers inherit it
    _filter(
        padded_clip(np.zeros(1, _kind), Framing()), 0, 1, 1, 1, np.zeros((1, 2), np.intp), aligned(0), aligned(0)[:0]
    )
