"""The geometry of charts. The templates turn it into SVG, and so escape every label."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

Point = tuple[float, float]
_MOST_POINTS = 300


@dataclass(frozen=True)
class Axis:
    """Takes the values from ``low`` to ``high`` to the pixels from ``start`` to ``end``."""

    low: float
    high: float
    step: float
    start: float
    end: float

    def __call__(self, value: float) -> float:
        share = (value - self.low) / (self.high - self.low)
        return round(self.start + share * (self.end - self.start), 1)

    @property
    def ticks(self) -> list[float]:
        first, last = (round(bound / self.step) for bound in (self.low, self.high))
        return [number * self.step for number in range(first, last + 1)]


def axis(values: Iterable[float], start: float, end: float, *, least_step: float = 0) -> Axis:
    """One that covers the finite values, with round ticks."""
    finite = list(filter(math.isfinite, values)) or [0]
    low, high = min(finite), max(finite)
    if math.isclose(low, high, rel_tol=1e-4, abs_tol=1e-30):
        low, high = (min(0, low), max(0, high)) if abs(low) > 1e-30 else (0, 1)
    rough = max(least_step, (high - low) / 5)
    unit = 10 ** math.floor(math.log10(rough))
    step = next(size * unit for size in (1, 2, 5, 10) if size * unit >= rough)
    return Axis(math.floor(low / step) * step, math.ceil(high / step) * step, step, start, end)


@dataclass(frozen=True)
class Line:
    label: str
    colour: int
    points: list[Point]


@dataclass(frozen=True)
class Chart:
    """Curves over updates. ``dropped`` counts the values that were not finite."""

    title: str
    x: Axis
    y: Axis
    lines: list[Line]
    dropped: int


def _thinned(points: Sequence[Point]) -> list[Point]:
    """The finite ones, as means of neighbours if there are too many to tell apart."""
    finite = [point for point in points if math.isfinite(point[1])]
    size = max(1, math.ceil(len(finite) / _MOST_POINTS))
    groups = (finite[first : first + size] for first in range(0, len(finite), size))
    return [(fmean(x for x, _ in group), fmean(y for _, y in group)) for group in groups]


def chart(title: str, curves: Mapping[str, Sequence[Sequence[Point]]]) -> Chart:
    """The curves of one label, such as an arm's seeds, share a colour."""
    lines = [
        Line(label, colour, _thinned(curve))
        for colour, (label, group) in enumerate(curves.items())
        for curve in group
    ]
    points = [point for line in lines for point in line.points]
    values = (y for group in curves.values() for curve in group for _, y in curve)
    return Chart(
        title,
        x=axis([0, *(x for x, _ in points)], 52, 344, least_step=1),
        y=axis((y for _, y in points), 150, 10),
        lines=lines,
        dropped=sum(not math.isfinite(value) for value in values),
    )
