"""TFLite's pooling and resizing."""

from collections.abc import Callable
from functools import partial

import numpy as np

from crosskern.importers.model import Converter, choice, require
from crosskern.importers.tflite.clamps import activate
from crosskern.importers.tflite.encoding import Encoding, activation_bounds
from crosskern.ir import expr
from crosskern.ir.dtypes import FLOAT32, INT16, INT32, UINT8, Array
from crosskern.ir.expr import Expr, call, select
from crosskern.ir.graph import Node
from crosskern.ir.kinds import Window
from crosskern.ops import linear, resize
from crosskern.ops.basic import apply, cast, constant, known_ints
from crosskern.ops.functions import clip
from crosskern.ops.movement import Pads, gather
from crosskern.ops.reductions import along


def pads_for(padding: str, x: Node, window: Window) -> Pads:
    is_same = choice("padding", padding, {"SAME": True, "VALID": False})
    return linear.same_pads(x, window) if is_same else [(0, 0)] * len(window.size)


def pool(
    combine: Callable[[Node, Window, Pads], Node],
    x: Node,
    *,
    out: Encoding,
    padding: str,
    stride_h: int,
    stride_w: int,
    filter_height: int,
    filter_width: int,
    fused_activation_function: str,
) -> Node:
    window = linear.window((filter_height, filter_width), (stride_h, stride_w))
    pooled = combine(x, window, pads_for(padding, x, window))
    if not out.is_code:
        return activate(pooled, fused_activation_function)
    span = out.span(activation_bounds(fused_activation_function))
    return apply(lambda v: expr.narrow(v if span == out.span() else clip(v, *span), x.dtype), pooled)


def _average(x: Node, window: Window, pads: Pads) -> Node:
    """Averages codes over each window, as int32 with ties away from zero."""
    if x.dtype.kind == "f":
        return linear.average_pool(x, window, pads)
    sums, counts = linear.pool("add", cast(x, INT32), window, pads), linear.window_counts(x, window, pads)
    if counts.max() > (181 if x.dtype == INT16 else 2048):
        return apply(lambda s, n: (s + select(s < 0, -n, n) / 2) / n, sums, constant(counts, INT32))
    # Just over 1 / count: that moves a tie outwards, and is off by under |code| * count / 2^31 < 1 / (2 * count).
    return apply("high_multiply", sums, constant(np.minimum(2**31 // counts + 1, 2**31 - 1), INT32))


def _resize(
    is_bilinear: bool, x: Node, size: Node, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> Node:
    require("the rank of its input", x.rank, 4)
    height, width = known_ints(size, "size")
    if not is_bilinear or x.dtype.kind == "f":
        return resize.image(x, (height, width), is_bilinear, align_corners, half_pixel_centers)
    interpolate = _bilinear_in_float if x.dtype == UINT8 else _bilinear_in_fixed_point
    return interpolate(x, (height, width), align_corners, half_pixel_centers)


def _neighbours(x: Node, axis: int, *cells: Array) -> list[Node]:
    return [gather(x, constant(np.clip(part, 0, x.shape[axis] - 1), INT32), axis) for part in cells]


def _bilinear_in_fixed_point(x: Node, size: tuple[int, int], align_corners: bool, half_pixel: bool) -> Node:
    """Resizes with positions of 10 fractional bits. Only the result is rounded, so the axes can go one at a time."""

    def blend(a: Expr, b: Expr, fraction: Expr) -> Expr:
        return call("shift_left", a, 10) + (b - a) * fraction

    def code(a: Expr, b: Expr, fraction: Expr) -> Expr:
        """Rounds `blend` over 2^20, with ties away from zero. For int16 it has 36 bits, so its last 10 go apart."""
        if x.dtype != INT16:
            value = blend(a, b, fraction)
            return expr.narrow(call("shift_right", value + call("shift_right", value, 31) + 2**19, 20), x.dtype)
        coarse, fine = a + call("shift_right", b - a, 10) * fraction, (b - a & 1023) * fraction
        sign = call("shift_right", coarse + call("shift_right", fine, 10), 31)
        return expr.narrow(call("shift_right", coarse + call("shift_right", fine + sign, 10) + 2**9, 10), x.dtype)

    total = x
    for axis, new in enumerate(size, 1):
        corners = 1 if align_corners and new > 1 else 0
        step = (1024 * (x.shape[axis] - corners) + (new - corners) // 2) // (new - corners)
        positions = np.maximum(np.arange(new) * step + (step // 2 - 512 if half_pixel else 0), 0)
        fractions = along(constant(positions % 1024, INT32), axis, 4)
        low, high = (cast(part, INT32) for part in _neighbours(total, axis, positions // 1024, positions // 1024 + 1))
        total = apply(blend if axis == 1 else code, low, high, fractions)
    return total


def _bilinear_in_float(x: Node, size: tuple[int, int], align_corners: bool, half_pixel: bool) -> Node:
    """Resizes with four products in float32, in the order in which LiteRT multiplies and adds them."""

    def weighted(values: Node, axis: int) -> list[Node]:
        corners = 1 if align_corners and size[axis - 1] > 1 else 0
        step = np.float32(x.shape[axis] - corners) / np.float32(size[axis - 1] - corners)
        offset = 0.5 if half_pixel else 0.0
        positions = (np.arange(size[axis - 1], dtype=FLOAT32) + offset) * step - offset
        low = np.maximum(np.floor(positions), 0)
        sides = zip(
            _neighbours(values, axis, low, np.ceil(positions)), (1 - (positions - low), positions - low), strict=True
        )
        return [apply("multiply", cast(side, FLOAT32), along(constant(weights), axis, 4)) for side, weights in sides]

    def code(top_left: Expr, top_right: Expr, bottom_left: Expr, bottom_right: Expr) -> Expr:
        return expr.narrow(expr.narrow(top_left + bottom_left + top_right + bottom_right + 0.5, INT32), x.dtype)

    return apply(code, *(corner for row in weighted(x, 1) for corner in weighted(row, 2)))


CONVERTERS: dict[str, Converter] = {
    "AVERAGE_POOL_2D": partial(pool, _average),
    "MAX_POOL_2D": partial(pool, partial(linear.pool, "max")),
    "RESIZE_BILINEAR": partial(_resize, True),
    "RESIZE_NEAREST_NEIGHBOR": partial(_resize, False),
}
