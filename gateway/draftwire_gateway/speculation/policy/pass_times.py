"""The target's time by the rows of its pass, on a machine whose speed drifts."""

import math
from bisect import bisect_right
from collections.abc import Iterable
from itertools import accumulate

# A size that has not run for this many rounds is forgotten, and so gets tried again.
MEMORY_ROUNDS = 256
# A measurement's weight decays by this each round, so it is remembered for about a hundred.
_DECAY = 0.99
# This share of a measurement's error is put down to drift, which moves the times of all sizes.
_DRIFT_SHARE = 0.25
# The error is capped at this factor, so that one stall does little.
_MAX_ERROR = 1.25
# A pass with at least this share of the rows takes about as long, so it can stand in.
_NEAR_SHARE = 0.75
# Past the largest measured pass, these multiples of its rows are given these multiples of its time.
# The first rows are cheap, so that they get tried, and far out the time grows with the rows.
_EXTRAPOLATION = {4: 1.5, 1024: 256}


class PassTimes:
    def __init__(self) -> None:
        # Each number of rows has its time over `_scale`, a weight, and the round when it last ran.
        # The least recently run is first.
        self._sizes: dict[int, tuple[float, float, int]] = {}
        self._scale, self._round = 1.0, 0

    def note(self, rows: int, seconds: float) -> float:
        """Returns the factor by which all times moved."""
        self._round += 1
        time, weight, latest = self._sizes.pop(rows, (seconds / self._scale, 1, self._round))
        weight *= _DECAY ** (self._round - latest)
        error = min(max(seconds / self._scale / time, 1 / _MAX_ERROR), _MAX_ERROR)
        # Only a change of size tells how sizes compare. Any other error is drift.
        is_change = latest < self._round - 1
        own_share = is_change / (weight + 1)
        drift: float = error ** (_DRIFT_SHARE * (1 - own_share))
        self._sizes[rows] = time * error**own_share, weight + is_change, self._round
        self._scale *= drift
        if self._sizes[oldest := next(iter(self._sizes))][2] < self._round - MEMORY_ROUNDS:
            del self._sizes[oldest]
        return drift

    def age(self, rows: int) -> float:
        """Rounds since a pass of about this size, and no larger."""
        near = (each[2] for size, each in self._sizes.items() if rows * _NEAR_SHARE <= size <= rows)
        return self._round - max(near, default=-math.inf)

    def seconds(self, rows: Iterable[int], optimism: float = 1) -> list[float]:
        """Interpolates. `optimism` above 1 prices untried sizes low, so that they get tried."""
        sizes = sorted(self._sizes)
        times = [self._sizes[each][0] * self._scale for each in sizes]
        sizes += [sizes[-1] * factor for factor in _EXTRAPOLATION]
        times += [times[-1] * factor for factor in _EXTRAPOLATION.values()]
        times = [*accumulate(reversed(times), min)][::-1]  # Fewer rows never cost more.

        def interpolate(count: int) -> float:
            above = bisect_right(sizes, count, 1, len(sizes) - 1)
            more = max(count - sizes[above - 1], 0)
            share = math.pow(more / (sizes[above] - sizes[above - 1]), optimism)
            # Rows are cheapest in a large pass, so no optimism prices them lower than there.
            least = more * times[above] / sizes[above]
            return max(times[above - 1] + (times[above] - times[above - 1]) * share, least)

        return list(map(interpolate, rows))
