"""Interpolates integer images with the roundings of ONNX Runtime, since ONNX itself specifies none."""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from itertools import product
from operator import add, mul
from typing import NamedTuple

import numpy as np

from crosskern.ir import expr
from crosskern.ir.dtypes import FLOAT32, INT32, Array, DType
from crosskern.ir.expr import Expr, call, select
from crosskern.ir.graph import Node
from crosskern.ir.index import Index, clamp
from crosskern.ir.sizes import highest
from crosskern.ops.basic import apply, cast, compute, constant, cut
from crosskern.ops.functions import clip
from crosskern.ops.resize import blend

_LINEAR_BITS, _FILTER_BITS = 10, 22  # after the binary point, in a weight


class Samples(NamedTuple):
    """Where the outputs of one axis lie in the input. An open `length` takes the first positions."""

    positions: Array
    length: int
    scale: np.float32


class _Tap(NamedTuple):
    cells: Node
    weights: Node


def unchanged(extent: int) -> Samples:
    return Samples(np.arange(highest(extent), dtype=FLOAT32), extent, np.float32(1))


def linear_in_floats(x: Node, samples: Mapping[int, Samples]) -> Node:
    """Sums the weighted corners in float32, and truncates the sum if `x` has integers."""
    return cast(_corners(x, samples, FLOAT32, lambda position: position), x.dtype)


def linear_in_fixed_point(x: Node, samples: Mapping[int, Samples]) -> Node:
    """For two axes of 8-bit values. It truncates the positions to ten bits after the point, and then the result."""
    bits = 2 * _LINEAR_BITS
    total = _corners(x, samples, INT32, lambda position: expr.cast(position * 2**_LINEAR_BITS, INT32))
    return cast(apply(lambda v: call("shift_right", select(v < 0, v + (2**bits - 1), v), bits), total), x.dtype)


def _corners(x: Node, samples: Mapping[int, Samples], dtype: DType, convert: Callable[[Expr], Expr]) -> Node:
    """The weighted sum, in `dtype`, of the cells around each output. The last axis varies fastest in it."""
    axes = sorted(samples)
    taps = [_neighbours(x.shape[axis], samples[axis], convert) for axis in axes]

    def term(i: Sequence[Index], corner: Mapping[int, _Tap]) -> Expr:
        cell = (clamp(corner[a].cells.at(n), x.shape[a]) if a in corner else n for a, n in enumerate(i))
        return reduce(mul, (corner[a].weights.at(i[a]) for a in reversed(axes))) * expr.cast(x.at(*cell), dtype)

    def element(*i: Index) -> Expr:
        return reduce(add, (term(i, dict(zip(axes, corner, strict=True))) for corner in product(*taps)))

    return compute([samples[a].length if a in samples else extent for a, extent in enumerate(x.shape)], element)


def _neighbours(extent: int, samples: Samples, convert: Callable[[Expr], Expr]) -> list[_Tap]:
    """The cell before each position and the one after it. At the end of the axis they are one, and share the weight."""
    last = constant(extent - 1, FLOAT32)
    position = apply(clip, cut(constant(samples.positions, FLOAT32), (samples.length,)), 0, last)
    low = apply("floor", position)
    high = apply(lambda n, end: call("min", n + 1, end), low, last)

    def weight(p: Expr, own: Expr, other: Expr) -> Expr:
        half = convert(expr.const(0.5, FLOAT32))
        return select(call("equal", own, other), half, call("abs", convert(p) - convert(other)))

    return [_Tap(cast(own, INT32), apply(weight, position, own, other)) for own, other in ((low, high), (high, low))]


def antialiased(x: Node, samples: Mapping[int, Samples], a: float | None, exclude_outside: bool) -> Node:
    """As `resize.antialiased`, for uint8. It filters in fixed point from the last axis on, and rounds after each."""
    for axis in sorted(samples, reverse=True):
        cells, weights = _filter(int(x.shape[axis]), samples[axis], a, exclude_outside)
        total = blend(cast(x, INT32), axis, cells, weights, None)
        rounded = apply(lambda v: clip(call("shift_right", v + 2 ** (_FILTER_BITS - 1), _FILTER_BITS), 0, 255), total)
        x = cast(rounded, x.dtype)
    return x


def _filter(extent: int, samples: Samples, a: float | None, exclude_outside: bool) -> tuple[Array, Array]:
    """The cells and the weights of each tap. Each step is in float32, since a last bit can change a weight."""
    width, centres = max(1 / samples.scale, np.float32(1)), samples.positions.astype(FLOAT32) + 0.5
    reach = width * (1 if a is None else 2)
    first, stop = np.floor(centres - reach + 0.5), np.floor(centres + reach + 0.5)
    cells = first + np.arange((stop - first).max(), dtype=FLOAT32)[:, None]
    d = np.abs((cells - centres + 0.5) * (1 / width))
    if a is None:
        weights = np.maximum(1 - d, 0)
    else:
        weights = np.where(d < 1, ((a + 2) * d - (a + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a * (d < 2))
    is_inside = (cells >= 0) & (cells < extent)
    weights *= (cells < stop) & (is_inside | (not exclude_outside))
    total, merged = reduce(add, weights), weights * is_inside
    edges = np.clip(np.clip(cells, 0, extent - 1) - first, 0, len(cells) - 1).astype(int)
    for edge, outside in zip(edges, weights * ~is_inside, strict=True):  # these taps repeat the edge
        merged[edge, np.arange(len(edge))] += outside
    scaled = (merged * (1 / np.where(total == 0, 1, total))).astype(float) * 2**_FILTER_BITS
    return cells, np.trunc(scaled + np.copysign(0.5, scaled))
