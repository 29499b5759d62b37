"""The target's time by the rows of its pass, on a machine whose speed drifts."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

# A size that has not run for this many rounds is forgotten, and so gets tried again.
MEMORY_ROUNDS = 256
_FADE, _DRIFT_SHARE, _MAX_SURPRISE = 0.99, 0.25, 1.25


class PassTimes:
    def __init__(self) -> None:
        self._sizes: dict[int, tuple[float, float, int]] = {}  # Time, weight and latest round.
        self._round = 0

    def note(self, rows: int, seconds: float) -> float:
        """Returns the factor by which all times moved."""
        self._round += 1
        time, weight, latest = self._sizes.pop(rows, (seconds, 1, self._round))
        weight *= _FADE ** (self._round - latest)
        surprise = min(max(seconds / time, 1 / _MAX_SURPRISE), _MAX_SURPRISE)
        # Only a change of size tells how sizes compare. Any other surprise is drift.
        is_change = latest < self._round - 1
        own_share = is_change / (weight + 1)
        drift: float = surprise ** (_DRIFT_SHARE * (1 - own_share))
        self._sizes[rows] = time * surprise**own_share, weight + is_change, self._round
        self._sizes = {size: (t * drift, w, at) for size, (t, w, at) in self._sizes.items()}
        if self._sizes[oldest := next(iter(self._sizes))][2] < self._round - MEMORY_ROUNDS:
            del self._sizes[oldest]
        return drift

    def age(self, rows: int) -> float:
        """Rounds since a pass of about this size, and no larger."""
        near = (each[2] for size, each in self._sizes.items() if rows * 0.75 <= size <= rows)
        return self._round - max(near, default=-np.inf)

    def seconds(self, rows: ArrayLike, optimism: float = 1) -> NDArray[np.float64]:
        """Interpolates. `optimism` above 1 prices untried sizes low, so that steps get found."""
        sizes = sorted(self._sizes)
        times = [self._sizes[each][0] for each in sizes]
        sizes += [sizes[-1] * 4, sizes[-1] * 1024]
        times += [times[-1] * 1.5, times[-1] * 256]
        rising = np.minimum.accumulate(times[::-1])[::-1]  # Fewer rows never cost more.
        indices = np.arange(len(sizes))
        share, below = np.modf(np.interp(np.asarray(rows, np.float64), sizes, indices))
        return np.asarray(np.interp(below + share**optimism, indices, rising))
