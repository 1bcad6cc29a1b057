"""Quantiles of Student's and of the gamma distribution. SciPy has them, but would double the light install's size."""

import math

import numpy as np
from numpy.typing import NDArray

POINTS = 2049
REACH = 8  # standard deviations of the grid, beyond which a density is nothing


def student_quantile(freedom: float, probability: float) -> float:
    """Give the quantile of Student's t, for a `probability` over a half and `freedom` of 1 or more."""
    # With t = sqrt(freedom) * tan(angle), the angle's density is cos(angle) ** (freedom - 1).
    angles = np.linspace(0, min(math.pi / 2, REACH / math.sqrt(max(1e-9, freedom - 1))), POINTS)
    angle = _quantile(angles, np.cos(angles) ** (freedom - 1), 2 * probability - 1)
    return math.sqrt(freedom) * math.tan(angle)


def gamma_quantile(shape: float, probability: float) -> float:
    """Give the quantile of the gamma distribution of scale 1, for a `shape` of 1 or more."""
    # With x = shape * exp(u), the density of u is exp(shape * (1 + u - exp(u))).
    logs = np.linspace(-2 * REACH, REACH / 2 + REACH * (1 - 1 / shape), POINTS) / math.sqrt(shape)
    return shape * math.exp(_quantile(logs, np.exp(shape * (1 + logs - np.exp(logs))), probability))


def _quantile(points: NDArray[np.float64], density: NDArray[np.float64], probability: float) -> float:
    below = np.concatenate([[0.0], np.cumsum(density[1:] + density[:-1])])
    return float(np.interp(probability * below[-1], below, points))
