"""Detects incorrect values that cluster in one slice, in the last few lanes, on the border, or in one block."""

import math
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from crosskern.compare.blocks import Array
from crosskern.compare.records import Index, Pattern

_COUNTED = 1 << 20  # of a longer axis, only so many of the last indices
_LANES = 64  # the longest tail
_BORDER = 3  # the widest border
# A region is named if it holds this many incorrect values, this share of them all, and is this full of them.
_FEWEST, _SHARE, _DENSITY = 3, 0.75, 0.2
_FEWEST_IN_BLOCK = 8
_CONTRAST = 100  # a share of a quarter will do if the region is so many times as full as the rest


class Regions:
    def __init__(self, shape: Index) -> None:
        self._shape, self._size, self._total = shape, math.prod(shape), 0
        self._axes = [axis for axis, extent in enumerate(shape) if extent > 1]
        self._counts = {axis: np.zeros(min(shape[axis], _COUNTED), np.int64) for axis in self._axes}
        self._last = np.zeros(min(self._size, _LANES), np.int64)  # of the flattened array
        self._low, self._high = list(shape), [0] * len(shape)  # the corners of the box that holds them all
        planes = [pair for pair in pairwise(self._axes) if min(shape[axis] for axis in pair) > 3]
        self._rings = {pair: np.zeros(_BORDER + 1, np.int64) for pair in planes}  # by distance from the edge

    def add(self, where: tuple[Array, ...]) -> None:
        """Counts the incorrect values at these indices."""
        if not self._axes:
            return
        self._total += len(where[0])
        self._low = [min(low, int(along.min())) for low, along in zip(self._low, where, strict=True)]
        self._high = [max(high, int(along.max())) for high, along in zip(self._high, where, strict=True)]
        for axis, counts in self._counts.items():
            _count_last(counts, where[axis], self._shape[axis])
        _count_last(self._last, np.asarray(np.ravel_multi_index(where, self._shape)), self._size)
        for pair, rings in self._rings.items():
            rows, columns = (np.minimum(where[axis], self._shape[axis] - 1 - where[axis]) for axis in pair)
            rings += np.bincount(np.minimum(np.minimum(rows, columns), _BORDER), minlength=_BORDER + 1)

    def pattern(self) -> Pattern | None:
        """Returns the region that fits the errors best, or the first of several that fit equally well."""
        scored = []
        for inside, room, pattern in (*self._slices(), *self._tails(), *self._borders()):
            share, density = inside / self._total, inside / room
            elsewhere = (self._total - inside) / max(self._size - room, 1)
            stands_out = share >= _SHARE or (share >= 0.25 and inside >= 16 and density >= _CONTRAST * elsewhere)
            is_enough = inside >= _FEWEST or (pattern.kind == "tail" and share == density == 1 and self._size >= 256)
            if is_enough and stands_out and density >= max(_DENSITY, 4 * elsewhere) and room <= self._size / 2:
                text = f"{inside} of the {self._total} incorrect values are {pattern.description}"
                scored.append((share * share * density, Pattern(pattern.kind, text, pattern.axes)))
        return max(scored, key=lambda entry: entry[0])[1] if scored else self._block()

    def _block(self) -> Pattern | None:
        """Detects a small box that holds all the errors, such as one row of one channel."""
        spans = list(zip(self._low, self._high, self._shape, strict=True))
        room = math.prod(high - low + 1 for low, high, _ in spans)
        if self._total < max(_FEWEST_IN_BLOCK, _DENSITY * room) or room > self._size / 8:
            return None
        where = ", ".join(":" if b - a + 1 == n > 1 else f"{a}" if a == b else f"{a}:{b + 1}" for a, b, n in spans)
        return Pattern("block", f"all {self._total} incorrect values are in one block, [{where}]")

    def _slices(self) -> Iterator[tuple[int, int, Pattern]]:
        for axis, counts in self._counts.items() if len(self._axes) > 1 else ():
            extent, (role, guess) = self._shape[axis], _role(self._shape, axis)
            place = extent - len(counts) + int(counts.argmax())
            last = ", the last" if place == extent - 1 else ""
            text = f"in one {role}: index {place}{last} of axis {axis}{guess}"
            yield int(counts.max()), self._size // extent, Pattern("slice", text, (axis,))

    def _tails(self) -> Iterator[tuple[int, int, Pattern]]:
        for axis, counts in self._counts.items():
            extent = self._shape[axis]
            for lanes, inside in _tail_sums(counts):
                text = f"in the last {lanes} lane(s) of axis {axis}, which has {extent}"
                yield inside, self._size // extent * lanes, Pattern("tail", text, (axis,))
        for lanes, inside in _tail_sums(self._last):
            yield inside, lanes, Pattern("tail", f"in the last {lanes} lane(s) of the whole array")

    def _borders(self) -> Iterator[tuple[int, int, Pattern]]:
        for pair, rings in self._rings.items():
            rows, columns = (self._shape[axis] for axis in pair)
            for width in range(1, min(_BORDER, (min(rows, columns) - 1) // 2) + 1):
                ring = rows * columns - (rows - 2 * width) * (columns - 2 * width)
                text = f"on the border, {width} wide, of axes {pair[0]} and {pair[1]}"
                yield int(rings[:width].sum()), self._size // (rows * columns) * ring, Pattern("border", text, pair)


def _count_last(counts: Array, along: Array, extent: int) -> None:
    places = along - (extent - len(counts))
    if len(places := places[places >= 0]):
        found = np.bincount(places - (first := places.min()))
        counts[first : first + len(found)] += found


def _tail_sums(counts: Array) -> Iterator[tuple[int, int]]:
    """Yields the length and the error count of each tail that starts with an error and has errors in most lanes."""
    inside = touched = 0
    for lanes, count in enumerate(counts[: -_LANES - 1 : -1].tolist(), 1):
        if count:
            inside, touched = inside + count, touched + 1
            if touched > lanes / 2:
                yield lanes, inside


def _role(shape: Index, axis: int) -> tuple[str, str]:
    """Returns a name for a slice along this axis, and the layout that the name assumes."""
    back = len(shape) - axis
    if back > 3:
        return "item of the batch" if axis == 0 else "slice", ""
    if len(shape) == 2 or (len(shape) == 3 and shape[0] == 1):
        return "row" if back == 2 else "column or channel", ""
    first, middle, last = shape[-3:]
    is_planar = first != middle and (middle == last or first < last)
    roles = ("channel", "row", "column") if is_planar else ("row", "column", "channel")
    return roles[-back], f", if channels come {'first' if is_planar else 'last'}"
