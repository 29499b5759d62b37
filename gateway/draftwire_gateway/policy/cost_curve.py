"""Learns how long a job takes for each size, from noisy times on a machine whose speed drifts."""

import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats: TypeAlias = NDArray[np.float64]

# Each size up to this has a knot of its own. Later knots grow by the ratio.
_DENSE_SIZES, _KNOT_RATIO = 32, 1.125
# Standard deviations of the log of a time: of the first guess, and of the curve's shape where the
# size grows by a factor of e.
_LEVEL_DOUBT, _SHAPE_DOUBT = 1.0, 0.35
# The share of the first doubt that each measurement brings back.
_FORGETTING = 0.001
# In standard deviations.
_OUTLIER, _OPTIMISM = 2.5, 1.0
# One job in this many is planned with twice the optimism, and at first every other one.
_BOLD_INTERVAL = 16


class CostCurve:
    """A Kalman filter over the log of the time at each knot.

    The curve is taken to be a random walk over the log of the size, so it can have steps anywhere.
    A change that all sizes share is far likelier than a change of shape, so drift bends nothing.
    """

    def __init__(self, largest: int, guess: Callable[[Floats], Floats], noise: float) -> None:
        """`noise` is the standard deviation of the log of one measurement."""
        self._noise = noise
        knots = list(range(1, _DENSE_SIZES + 1))
        while knots[-1] < largest:
            knots.append(round(knots[-1] * _KNOT_RATIO))
        self._knots = np.array(knots, dtype=np.float64)
        logs = np.log(self._knots)
        self._first_doubt = _LEVEL_DOUBT**2 + _SHAPE_DOUBT**2 * np.minimum.outer(logs, logs)
        self._doubt = self._first_doubt.copy()
        self._mean = np.log(guess(self._knots))
        self._last_outlier = 0.0
        self._jobs = 0

    def note(self, size: int, seconds: float) -> None:
        if seconds <= 0:  # The clock was set back.
            return
        self._jobs += 1
        self._doubt += _FORGETTING * (self._first_doubt - self._doubt)
        weights = self._weights(size)
        shared = self._doubt @ weights
        variance = float(weights @ shared) + self._noise**2
        surprise = math.log(seconds) - float(weights @ self._mean)
        is_outlier = surprise**2 > _OUTLIER**2 * variance
        follows_its_like = self._last_outlier * surprise > 0
        self._last_outlier = surprise if is_outlier else 0.0
        if is_outlier and not follows_its_like:  # Once is a hiccup, and is given little weight.
            variance = surprise**2 / _OUTLIER
        elif is_outlier:  # Twice is a change, of the level or of this size.
            self._doubt += surprise**2 * (1 + np.outer(weights, weights)) / 2
            shared = self._doubt @ weights
            variance = float(weights @ shared) + self._noise**2
        self._mean += shared * (surprise / variance)
        self._doubt -= np.outer(shared, shared / variance)

    def expected(self, size: int) -> float:
        return math.exp(np.interp(size, self._knots, self._mean))

    def hopeful(self, sizes: ArrayLike, usual_size: int) -> Floats:
        """Too low for the sizes that are little known beside the usual one, so they get tried."""
        weights = self._weights(usual_size)
        shared = self._doubt @ weights
        variances = self._doubt.diagonal() - 2 * shared + weights @ shared
        is_bold = self._jobs % (2 if self._jobs < _BOLD_INTERVAL else _BOLD_INTERVAL) == 1
        logs = self._mean - _OPTIMISM * (1 + is_bold) * np.sqrt(np.maximum(variances, 0))
        return np.exp(np.interp(np.asarray(sizes, dtype=np.float64), self._knots, logs))

    def _weights(self, size: int) -> Floats:
        """Those of the two knots around the size."""
        indices = np.arange(len(self._knots), dtype=np.float64)
        place = float(np.interp(size, self._knots, indices))
        return (1 - np.abs(indices - place)).clip(min=0)
