"""Computes the geometry and the colours of the charts. charts.html.jinja draws them."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

_RAMP = np.array([(255, 247, 230), (253, 187, 110), (227, 74, 51), (110, 0, 30)])
_INFINITE = "#5b21b6"


def log_shares(values: Iterable[float | None]) -> list[float]:
    """Maps values to 0..1 on a log scale over whole decades. None and zero give 0, and infinity gives 1."""
    values = list(values)
    low, high = decades(values)
    return [0 if not v else 1 if not v < math.inf else (math.log10(v) - low) / (high - low) for v in values]


def decades(values: Sequence[float | None]) -> tuple[int, int]:
    """Returns the powers of ten between which the values lie, with room for the smallest to be visible."""
    exponents = [math.log10(value) for value in values if value and value < math.inf] or [0]
    return math.floor(min(exponents) - 0.3), math.ceil(max(exponents))


def tick(count: int) -> int:
    """A round distance between the marks of an axis, of which there are at most ten."""
    power = 10 ** max(len(str(count)) - 2, 0)
    return int(next(power * digit for digit in (1, 2, 5, 10) if power * digit * 10 >= count))


def largest(cells: Iterable[Iterable[float]]) -> float:
    return max((value for row in cells for value in row if value < math.inf), default=0)


def heat(value: float, top: float) -> str:
    if not value < math.inf:
        return _INFINITE
    position = value / (top or 1) * (len(_RAMP) - 1)
    return "#" + "".join(f"{round(np.interp(position, range(len(_RAMP)), part)):02x}" for part in _RAMP.T)
