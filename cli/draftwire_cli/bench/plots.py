"""Lays out line plots. Positions are percentages, so any width fits and text keeps its size."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

_MOST_LABELS = 8  # This many fit side by side on a phone.


@dataclass(frozen=True)
class Series:
    name: str
    colour: str  # It is any CSS colour.
    values: Sequence[float | None]
    dashed: bool = False


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    value: float


@dataclass(frozen=True)
class Plot:
    """Each series has a value, or None, for each label. Labels are evenly spaced."""

    title: str
    x_title: str
    labels: Sequence[str]
    series: Sequence[Series]
    reference: float = 0  # A horizontal line is drawn at this value.

    @property
    def drawn(self) -> list[Series]:
        return [each for each in self.series if any(value is not None for value in each.values)]

    @property
    def x_ticks(self) -> list[tuple[float, str]]:
        every = math.ceil(len(self.labels) / _MOST_LABELS)
        return [(self._x(index), label) for index, label in enumerate(self.labels)][::every]

    @property
    def y_ticks(self) -> list[tuple[float, str]]:
        return [(self.y(tick), _short(tick)) for tick in self._ticks]

    def y(self, value: float) -> float:
        return 100 - value / self._ticks[-1] * 100

    def points(self, series: Series) -> list[Point | None]:
        return [
            None if value is None else Point(self._x(index), self.y(value), value)
            for index, value in enumerate(series.values)
        ]

    def segments(self, series: Series) -> list[tuple[Point, Point]]:
        """A missing value leaves a gap."""
        return [(a, b) for a, b in itertools.pairwise(self.points(series)) if a and b]

    def _x(self, index: int) -> float:
        return (index + 0.5) / len(self.labels) * 100

    @cached_property
    def _ticks(self) -> list[float]:
        values = [value or 0 for each in self.series for value in each.values]
        return round_ticks(max([self.reference, *values]) or 1)


def round_ticks(highest: float) -> list[float]:
    """Goes from zero past `highest`, in at most five steps of 1, 2 or 5 times a power of ten."""
    power = 10.0 ** math.floor(math.log10(highest / 5))
    step = next(power * each for each in (1, 2, 5, 10, 20) if power * each * 5 >= highest)
    return [step * index for index in range(math.ceil(highest / step) + 1)]


def _short(tick: float) -> str:
    return f"{tick / 1000:g}k" if tick >= 1000 else f"{tick:g}"
