"""From samples to a filter bank's energies in one compiled pass, on a vector of frames at once.

Each frame has a lane of a vector, so the arithmetic is that of one frame, with no shuffles, and stays in the L1 cache.
A real frame of 2n samples goes through a complex FFT of n points, in place, which leaves its bins out of order.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from audiobench.backends.torch.lanes import LANES, at_least, load, split_power, spread, store, store_transposed
from audiobench.compiling import compiled, inlined

Floats = NDArray[np.float32]
Indices = NDArray[np.intp]

POINT = 2 * LANES  # floats in a complex point: its real lanes, then its imaginary ones
INT16_SCALE = np.float32(2**-15)
ZERO, REFLECT, MIRROR = range(3)  # what lies beyond a clip's ends
COS_1, COS_2, SIN_1, SIN_2 = (np.float32(f(n * math.tau / 5)) for f in (math.cos, math.sin) for n in (1, 2))


class Framing(NamedTuple):
    """How frames are taken from a clip."""

    first: int = 0  # the sample at which frame 0 starts
    padding: int = ZERO
    preemphasis: float = 0.0  # of the clip, before it is padded
    length: int = 0  # to which it is cut, or filled with zeros, before it is padded; 0 for its own


class Logarithm(NamedTuple):
    """`scale * ln(max(x, floor) + offset)`; with a scale of 0, `x` is left as it is."""

    floor: float = 0.0
    offset: float = 0.0
    scale: float = 0.0


class FilterBank:
    """`filters @ |rfft(window * frame)|^2`, for `filters` of [bands, n_fft / 2 + 1] that are mostly zero.

    With an `emphasis`, each frame first loses its mean and is pre-emphasised, as in Kaldi, whose window starts at zero.
    """

    def __init__(
        self,
        window: Floats,
        n_fft: int,
        hop: int,
        filters: Any,
        emphasis: float | None = None,
        log: Logarithm | None = None,
    ) -> None:
        self._log = tuple(map(np.float32, log or Logarithm()))
        self._emphasis = np.float32(-1 if emphasis is None else emphasis)
        self._window = np.pad(window.astype(np.float32), (0, -len(window) % LANES))
        self._sizes = (len(window), hop)
        points = n_fft // 2
        radices = _radices(points)
        places = np.arange(points).reshape(radices).T.ravel()  # where the FFT leaves each bin
        turns = np.exp(-2j * np.pi * np.arange(n_fft) / n_fft).astype(np.complex64).view(np.float32)
        self._fft = (np.array(radices, np.intp), POINT * np.append(places, 0), turns)
        sparse = scipy.sparse.csr_matrix(filters)
        weights = (sparse.data / 4).astype(np.float32)  # parting the bins doubles them
        self._bank = (sparse.indptr.astype(np.intp), LANES * sparse.indices.astype(np.intp), weights)

    def __call__(self, samples: NDArray[Any], out: Floats, framing: Framing = Framing()) -> None:  # noqa: B008
        """`out` is [bands, a multiple of LANES]."""
        assert out.shape[0] == len(self._bank[0]) - 1 and out.shape[1] % LANES == 0 and out.flags.c_contiguous
        assert out.dtype == np.float32
        clip = padded_clip(samples, framing)
        _filter_bank(
            clip, framing.first, self._window, *self._sizes, self._emphasis, *self._fft, *self._bank, self._log, out
        )


def padded_clip(samples: NDArray[Any], framing: Framing) -> tuple[Any, ...]:
    """Give what `read_stretch` takes. `samples` are float32, or int16 as they were decoded."""
    assert samples.dtype in (np.int16, np.float32)
    length = framing.length or len(samples)
    scale = INT16_SCALE if samples.dtype == np.int16 else np.float32(1)
    samples = np.ascontiguousarray(samples[:length])
    samples.flags.writeable = False  # or Numba would compile a kernel for each kind
    return samples, length, framing.padding, scale, np.float32(framing.preemphasis)


def _radices(points: int) -> list[int]:
    if points == 1:
        return []
    radix = next(factor for factor in (4, *range(2, points + 1)) if points % factor == 0)
    return [radix, *_radices(points // radix)]


@compiled
def _filter_bank(
    clip: Any,
    first: int,
    window: Floats,
    width: int,
    hop: int,
    emphasis: np.float32,
    radices: Indices,
    places: Indices,
    turns: Floats,
    band_starts: Indices,
    band_bins: Indices,
    weights: Floats,
    log: Any,
    out: Floats,
) -> None:
    points = len(places) - 1
    frames = out.shape[1]
    span = (LANES - 1) * hop + len(window)
    data = aligned(points * POINT + LANES * LANES)
    spare = aligned(points * POINT)
    stretch = aligned(span)[:span]
    power = aligned((points + 1) * LANES)
    silence = _logarithm(spread(0), log)
    for frame in range(0, frames, LANES):
        if not read_stretch(clip, first + frame * hop, stretch):  # as in the zeros that fill Whisper's 30 s
            for band in range(len(band_starts) - 1):
                store(out, band * frames + frame, silence)
            continue
        # Where the window lies within the FFT changes only the phase, so it goes first.
        for n in range(0, width, LANES):
            store_transposed(data, n * LANES, stretch, n, hop, load(window, n) if emphasis < 0 else spread(1))
        if emphasis >= 0:
            total = spread(0)
            for n in range(width):
                total = total + load(data, n * LANES)
            mean = total * spread(1 / width)
            last = spread(0)
            for n in range(width):
                sample = load(data, n * LANES) - mean
                store(data, n * LANES, (sample - last * spread(emphasis)) * spread(window[n]))
                last = sample
        for n in range(width, 2 * points):
            store(data, n * LANES, spread(0))
        size = points
        for radix in radices:
            if radix == 4:
                _radix_4(data, points, size, turns)
            elif radix == 5:
                _radix_5(data, points, size, turns)
            else:
                _any_radix(data, points, size, turns, radix, spare)
            size //= radix
        _power(data, places, turns, power)
        for band in range(len(band_starts) - 1):
            total = spread(0)
            for at in range(np.uintp(band_starts[band]), np.uintp(band_starts[band + 1])):
                total = total + load(power, band_bins[at]) * spread(weights[at])
            store(out, band * frames + frame, _logarithm(total, log))


@inlined
def _logarithm(values: Any, log: Any) -> Any:
    """Use ln(m) = 2 atanh((m - 1) / (m + 1)), whose first four terms leave less than a float32's rounding."""
    floor, offset, scale = log
    if scale:
        mantissa, exponent = split_power(at_least(values, spread(floor)) + spread(offset))
        x = (mantissa - spread(1)) / (mantissa + spread(1))
        series = spread(2) + x * x * (spread(2 / 3) + x * x * (spread(2 / 5) + x * x * spread(2 / 7)))
        # The last term keeps what is not finite so.
        values = (x * series + exponent * spread(math.log(2))) * spread(scale) + (values - values)
    return values


@compiled
def read_stretch(clip: Any, start: int, out: Floats) -> bool:
    """Give the padded clip from sample `start` on. False if that is known to be all zeros."""
    samples, length, padding, scale, coefficient = clip
    if start >= len(samples) and (padding == ZERO or start + len(out) <= length):
        return False
    low = min(max(0, 1 - start), len(out))
    high = max(low, min(len(samples) - start, len(out)))
    inner = out[low:high]
    own = samples[start + low :]
    before = samples[start + low - 1 :]
    for at in range(len(inner)):
        inner[at] = (np.float32(own[at]) - coefficient * np.float32(before[at])) * scale
    for begin, end in ((0, low), (high, len(out))):
        for at in range(begin, end):
            place = start + at
            if padding == REFLECT and not 0 <= place < length:
                period = max(1, 2 * length - 2)
                place = min(place % period, -place % period)
            elif padding == MIRROR and not 0 <= place < length:
                place = -1 - place if place < 0 else 2 * length - 1 - place
            if 0 <= place < len(samples):
                earlier = np.float32(samples[place - 1]) if place else np.float32(0)
                out[at] = (np.float32(samples[place]) - coefficient * earlier) * scale
            else:
                out[at] = 0
    return True


@compiled
def aligned(size: int) -> Floats:
    memory = np.empty(size + 16, np.float32)
    return memory[(64 - np.intp(memory.ctypes.data) % 64) // 4 :]


@inlined
def _turn(turns: Floats, number: int) -> Any:
    return spread(turns[np.uintp(2 * number)]), spread(turns[np.uintp(2 * number + 1)])


@inlined
def _store_turned(data: Floats, at: int, real: Any, imaginary: Any, turn: Any) -> None:
    store(data, at, real * turn[0] - imaginary * turn[1])
    store(data, at + LANES, real * turn[1] + imaginary * turn[0])


@compiled
def _radix_4(data: Floats, points: int, size: int, turns: Floats) -> None:
    """Split each FFT of `size` points into four, by decimation in frequency."""
    gap = size // 4 * POINT
    pace = 2 * points // size
    for k in range(size // 4):
        turn_1, turn_2, turn_3 = _turn(turns, k * pace), _turn(turns, 2 * k * pace), _turn(turns, 3 * k * pace)
        a = k * POINT
        while a < points * POINT:
            b, c, d = a + gap, a + 2 * gap, a + 3 * gap
            sum_re, sum_im = load(data, a) + load(data, c), load(data, a + LANES) + load(data, c + LANES)
            less_re, less_im = load(data, a) - load(data, c), load(data, a + LANES) - load(data, c + LANES)
            odd_re, odd_im = load(data, b) + load(data, d), load(data, b + LANES) + load(data, d + LANES)
            gap_re, gap_im = load(data, b) - load(data, d), load(data, b + LANES) - load(data, d + LANES)
            store(data, a, sum_re + odd_re)
            store(data, a + LANES, sum_im + odd_im)
            _store_turned(data, b, less_re + gap_im, less_im - gap_re, turn_1)
            _store_turned(data, c, sum_re - odd_re, sum_im - odd_im, turn_2)
            _store_turned(data, d, less_re - gap_im, less_im + gap_re, turn_3)
            a += 4 * gap


@compiled
def _radix_5(data: Floats, points: int, size: int, turns: Floats) -> None:
    """Make the same split into five, of which Whisper's 400 points take two."""
    gap = size // 5 * POINT
    pace = 2 * points // size
    for k in range(size // 5):
        for a in range(k * POINT, points * POINT, 5 * gap):
            sum_re, near_re, far_re, side_re, turn_re = _fifths(data, a, gap)
            sum_im, near_im, far_im, side_im, turn_im = _fifths(data, a + LANES, gap)
            store(data, a, sum_re)
            store(data, a + LANES, sum_im)
            _store_turned(data, a + gap, near_re + side_im, near_im - side_re, _turn(turns, k * pace))
            _store_turned(data, a + 2 * gap, far_re + turn_im, far_im - turn_re, _turn(turns, 2 * k * pace))
            _store_turned(data, a + 3 * gap, far_re - turn_im, far_im + turn_re, _turn(turns, 3 * k * pace))
            _store_turned(data, a + 4 * gap, near_re - side_im, near_im + side_re, _turn(turns, 4 * k * pace))


@inlined
def _fifths(data: Floats, at: int, gap: int) -> Any:
    """Give the sum of five real values, the cosine sums of bins 1 and 2, and the sine sums of those."""
    a, b, c = load(data, at), load(data, at + gap), load(data, at + 2 * gap)
    d, e = load(data, at + 3 * gap), load(data, at + 4 * gap)
    cos_1, cos_2, sin_1, sin_2 = spread(COS_1), spread(COS_2), spread(SIN_1), spread(SIN_2)
    return (
        a + (b + e) + (c + d),
        a + (b + e) * cos_1 + (c + d) * cos_2,
        a + (b + e) * cos_2 + (c + d) * cos_1,
        (b - e) * sin_1 + (c - d) * sin_2,
        (b - e) * sin_2 - (c - d) * sin_1,
    )


@compiled
def _any_radix(data: Floats, points: int, size: int, turns: Floats, radix: int, spare: Floats) -> None:
    """Make the same split, by a plain DFT of `radix` points."""
    gap = size // radix * POINT
    pace = 2 * points // size
    step = 2 * points // radix
    for start in range(0, points, size):
        for k in range(size // radix):
            first = (start + k) * POINT
            for n in range(radix):
                store(spare, n * POINT, load(data, first + n * gap))
                store(spare, n * POINT + LANES, load(data, first + n * gap + LANES))
            for part in range(radix):
                real = load(spare, 0)
                imaginary = load(spare, LANES)
                angle = 0
                for n in range(1, radix):
                    angle += part * step - (2 * points if angle + part * step >= 2 * points else 0)
                    cosine, sine = _turn(turns, angle)
                    x, y = load(spare, n * POINT), load(spare, n * POINT + LANES)
                    real, imaginary = real + (x * cosine - y * sine), imaginary + (x * sine + y * cosine)
                _store_turned(data, first + part * gap, real, imaginary, _turn(turns, part * k * pace))


@compiled
def _power(data: Floats, places: Indices, turns: Floats, power: Floats) -> None:
    """Part bins k and n - k of the complex FFT into those of the real frame."""
    points = len(places) - 1
    for k in range(points // 2 + 1):
        low = places[k]
        high = places[np.uintp(points - k)]
        even_re, even_im = load(data, low) + load(data, high), load(data, low + LANES) - load(data, high + LANES)
        odd_re, odd_im = load(data, low + LANES) + load(data, high + LANES), load(data, high) - load(data, low)
        cosine, sine = _turn(turns, k)
        x, y = odd_re * cosine - odd_im * sine, odd_re * sine + odd_im * cosine
        store(power, k * LANES, (even_re + x) * (even_re + x) + (even_im + y) * (even_im + y))
        store(power, (points - k) * LANES, (even_re - x) * (even_re - x) + (even_im - y) * (even_im - y))


for _kind in (np.int16, np.float32):  # compiled now, so that forked workers inherit it
    FilterBank(np.ones(2, np.float32), 2, 1, np.eye(2, dtype=np.float32))(
        np.zeros(1, _kind), np.empty((2, LANES), np.float32)
    )
