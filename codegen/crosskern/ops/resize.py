"""Resampling, one axis at a time. Every format has its own rule for where each output lies."""

from collections.abc import Sequence

import numpy as np

from crosskern.ir.dtypes import FLOAT32, FLOAT64, INT32, Array
from crosskern.ir.expr import Expr, call, select
from crosskern.ir.graph import Node
from crosskern.ir.index import Index, clamp
from crosskern.ir.sizes import highest, is_open
from crosskern.ops.basic import compute, constant, cut
from crosskern.ops.movement import gather, pick, repeat


def scaled(extent: int, factor: float) -> int:
    """An open extent times a factor, rounded down. The product must be exact in float32."""
    times, over = float(factor).as_integer_ratio()
    new = extent * times // over
    is_uniform = not 1 < factor < 2 or new > extent  # runtimes copy an image whose size stays, whatever the factor
    return new if is_uniform and highest(extent) * times < 2**24 else int(extent)


def ratio(new: int, old: int) -> np.float32:
    """Open extents must have the same ratio at all their sizes."""
    is_steady = new * highest(old) == old * highest(new)
    return np.float32(highest(new) if is_steady else int(new)) / np.float32(highest(old) if is_steady else int(old))


def nearest(x: Node, axis: int, cells: Array, count: int | None = None) -> Node:
    """Output `i` copies input `cells[i]`, clamped to the edges. Here and below, an open `count` takes the first."""
    extent, count = highest(x.shape[axis]), len(cells) if count is None else count
    cells = np.clip(cells, 0, extent - 1).astype(INT32)
    factor = len(cells) // extent
    if factor > 1 and count == x.shape[axis] * factor and np.array_equal(cells, np.arange(extent).repeat(factor)):
        return repeat(x, axis, factor)
    return pick(x, cut(constant(cells), (count,)), axis) if is_open(count) else gather(x, constant(cells), axis)


def linear(x: Node, axis: int, positions: Array, count: int | None = None) -> Node:
    """Output `i` interpolates the inputs around `positions[i]`."""
    positions = np.clip(positions, 0, highest(x.shape[axis]) - 1)
    low, high = np.floor(positions), np.ceil(positions)
    fraction = np.where(low == high, 0.5, positions - low)  # a weight of 0 would make NaN of an infinity
    return blend(x, axis, np.stack([low, high]), np.stack([1 - fraction, fraction]), count)


def cubic(x: Node, axis: int, positions: Array, a: float, exclude_outside: bool, count: int | None = None) -> Node:
    """Keys' cubic convolution. Cells beyond the edge repeat it, or are left out."""
    cells = np.floor(positions) + np.arange(-1, 3)[:, None]
    weights = _keys(np.abs(cells - positions), a)
    if exclude_outside:
        weights *= (cells >= 0) & (cells < int(x.shape[axis]))
        weights /= weights.sum(axis=0)
    return blend(x, axis, cells, weights, count)


def antialiased(x: Node, axis: int, positions: Array, scale: float, a: float | None, exclude_outside: bool) -> Node:
    """As `cubic`, or as `linear` without `a`, with a filter that is wider by as much as the axis shrinks."""
    scale, extent = min(scale, 1), int(x.shape[axis])
    reach = int(np.ceil((1 if a is None else 2) / scale))
    cells = np.floor(positions) + np.arange(1 - reach, reach + 1)[:, None]
    d = np.abs(cells - positions) * scale
    weights = np.maximum(1 - d, 0) if a is None else _keys(d, a) * (d < 2)
    if exclude_outside:
        weights *= (cells >= 0) & (cells < extent)
    return blend(x, axis, cells, weights / weights.sum(axis=0), None, skips_zeros=True)


def _keys(d: Array, a: float) -> Array:
    return np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, ((a * d - 5 * a) * d + 8 * a) * d - 4 * a)


def image(x: Node, size: Sequence[int], bilinear: bool, align_corners: bool, half_pixel: bool) -> Node:
    """TensorFlow's resizing of axes 1 and 2. It finds positions in float32, and the last bit can decide a cell."""
    centre, rounding = 0.5 if half_pixel else 0.0, 0.5 if align_corners else 0.0
    for axis, new in enumerate(size, 1):
        corners = 1 if align_corners and new > 1 else 0
        scale = ratio(x.shape[axis] - corners, new - corners)
        positions = (np.arange(highest(new), dtype=FLOAT32) + centre) * scale
        if bilinear:
            x = linear(x, axis, positions - centre, new)
        else:
            x = nearest(x, axis, np.floor(positions.astype(FLOAT64) + rounding), new)
    return x


def blend(x: Node, axis: int, cells: Array, weights: Array, count: int | None, skips_zeros: bool = False) -> Node:
    """Sums weighted cells along an axis. With `skips_zeros`, not even a NaN counts in a cell of weight 0."""
    table, factors = constant(cells, INT32), constant(weights, x.dtype)

    def term(tap: int, i: Sequence[Index]) -> Expr:
        factor = factors.at(tap, i[axis])
        product = x.at(*i[:axis], clamp(table.at(tap, i[axis]), x.shape[axis]), *i[axis + 1 :]) * factor
        return select(call("equal", factor, 0), 0, product) if skips_zeros and not weights[tap].all() else product

    def element(*i: Index) -> Expr:
        first, *rest = (term(tap, i) for tap in range(len(cells)))
        return sum(rest, first)

    return compute((*x.shape[:axis], cells.shape[1] if count is None else count, *x.shape[axis + 1 :]), element)
