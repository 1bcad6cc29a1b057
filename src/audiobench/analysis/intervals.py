"""The interval of a ratio of means, with blocks as the draws."""

from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from audiobench.analysis.quantiles import student_quantile

Values = NDArray[np.float64]  # one for each block

# By the number of blocks: with less of their variance left between neighbours, they follow a trend. Noise alone passes
# for one about one time in fifty.
TREND_SHARES = {6: 0.15, 7: 0.22, 8: 0.3}


def typical_ms(times_ms: list[float]) -> float:
    """Give the duration in which the median millisecond was spent."""
    ordered = sorted(times_ms)
    half = sum(ordered) / 2
    return next(ms for ms, spent in zip(ordered, accumulate(ordered), strict=True) if spent >= half)


def spread_of(numerator: Values, denominator: Values, weights: Values) -> float:
    """Give the standard deviation of one block's ratio."""
    residuals = _residuals(numerator, denominator, weights)
    return float(np.sqrt(np.sum(weights * residuals**2) * len(weights) / max(1, len(weights) - 1)))


def margin_of(
    numerator: Values, denominator: Values, weights: Values, alpha: float, positions: Values | None
) -> tuple[float, bool]:
    """Give half the width of the interval, and whether the blocks follow a trend across their `positions`.

    It is Student's. But blocks that were placed about an epoch differ by its trend, which is no noise. There each
    block's noise is its distance from the line between its neighbours.
    """
    if (blocks := len(weights)) < 2:
        return 1.0, False
    residuals = _residuals(numerator, denominator, weights)
    if positions is None:
        return _student(alpha, blocks - 1, np.var(weights * residuals, ddof=1) * blocks), False
    if blocks >= min(TREND_SHARES):
        order = np.argsort(positions, kind="stable")
        local = _local_variances(positions[order], residuals[order])
        if local.mean() < TREND_SHARES[min(blocks, max(TREND_SHARES))] * residuals.var(ddof=1):
            # Neighbouring distances share their blocks, which halves the degrees of freedom.
            return _student(alpha, blocks / 2, np.sum(weights[order] ** 2 * local)), True
    return _student(alpha, blocks - 1, np.sum(weights**2) * residuals.var(ddof=1)), False


def _residuals(numerator: Values, denominator: Values, weights: Values) -> Values:
    mean = weights @ denominator
    return (numerator - denominator * (weights @ numerator) / mean) / mean


def _student(alpha: float, freedom: float, variance: float | np.floating) -> float:
    return student_quantile(freedom, 1 - alpha / 2) * float(np.sqrt(variance))


def _local_variances(positions: Values, values: Values) -> Values:
    """Apply the estimator of Gasser, Sroka and Jennen-Steinmetz. An end takes its neighbour's."""
    left = (positions[2:] - positions[1:-1] + 0.5) / (positions[2:] - positions[:-2] + 1)
    distances = left * values[:-2] + (1 - left) * values[2:] - values[1:-1]
    return np.pad(distances**2 / (1 + left**2 + (1 - left) ** 2), 1, "edge")
