"""Rounding with ties away from zero, and short integer sequences that are proved to give the same codes."""

from itertools import product

import numpy as np
from numpy.typing import ArrayLike

from crosskern.ir import expr
from crosskern.ir.dtypes import FLOAT64, INT32, INT64, Array, DType
from crosskern.ir.expr import Expr, call, select
from crosskern.ir.graph import Node
from crosskern.ops.basic import apply, constant
from crosskern.ops.functions import clip
from crosskern.ops.tables import all_codes

Span = tuple[int, int]


def round_away(x: Expr) -> Expr:
    """C's `round`, as a saturated int32. Adding a full half would round the float just below 0.5 up."""
    half = expr.const(np.nextafter(x.dtype.type(0.5), x.dtype.type(0)), x.dtype)
    return expr.cast(x + select(x < 0, -half, half), INT32)


def rounded(values: ArrayLike) -> Array:
    """C's `round`, of constants."""
    fraction, whole = np.modf(np.asarray(values, FLOAT64))
    return np.asarray(whole + np.trunc(2 * fraction))


def to_code(x: Expr, zero_point: int, span: Span, dtype: DType) -> Expr:
    """`clip(x + zero_point, *span)` as `dtype`, for any int32."""
    value = clip(x, span[0] - zero_point, span[1] - zero_point)
    return expr.narrow(value + zero_point if zero_point else value, dtype)


def requantise_in_double(sums: Node, factor: Array, zero_point: int, span: Span, dtype: DType, bound: int) -> Node:
    """`clip(round(sums * factor) + zero_point, *span)`, with the product in float64 and no |sum| above `bound`.

    There is one factor, or one for each channel of the last axis. Vectors have no float64, so this looks for 32-bit
    constants that give the same code for every sum, and nearly always finds them.
    """
    factors, channel = np.unique(factor, return_inverse=True)
    found = _fixed_point_for(factors, (span[0] - zero_point, span[1] - zero_point), bound)
    if found is None:
        return apply(
            lambda x, f: to_code(round_away(expr.cast(x, FLOAT64) * f), zero_point, span, dtype), sums, constant(factor)
        )

    def code(x: Expr, limit: Expr, left: Expr, multiplier: Expr, offset: Expr, right: Expr) -> Expr:
        value = call("high_multiply", call("shift_left", clip(x, -limit, limit), left), multiplier)
        return to_code(call("shift_right", value + offset + call("shift_right", x, 31), right), zero_point, span, dtype)

    return apply(code, sums, *(constant(v[0] if (v == v[0]).all() else v[channel], INT32) for v in found))


def _fixed_point_for(factors: Array, span: Span, bound: int) -> list[Array] | None:
    """Both forms are monotonic, so they agree everywhere if they agree at the ends and on both sides of each step."""
    if not ((factors > 0) & (factors < 256)).all():
        return None
    fraction, exponent = np.frexp(factors[:, None])
    exponent = exponent.astype(INT64)
    left = np.maximum(21 + exponent, 0)  # 21 bits below the point leave room for 256 codes either side
    right = np.minimum(left - exponent, 30)
    limit = np.minimum(np.ceil(256 / factors[:, None]), 2**30).astype(INT64)
    multiplier = np.minimum(rounded(fraction * 2.0 ** (31 + right - left + exponent)), 2**31 - 8).astype(INT64)
    offset = 1 << right - 1
    steps = np.rint(np.r_[-np.inf, np.arange(*span) + 0.5, np.inf] / factors[:, None])
    sums = np.clip(np.hstack([steps - 1, steps, steps + 1]), -bound, bound).astype(INT64)
    wanted = np.clip(rounded(sums * factors[:, None]), *span)
    todo = np.arange(len(factors))
    for more, later in product((0, 1, -1, 2, -2), repeat=2):
        x, m, k = sums[todo], multiplier[todo] + more, offset[todo] + later
        value = ((np.clip(x, -limit[todo], limit[todo]) << left[todo]) * m + 2**30) >> 31
        fits = (np.clip((value + k - (x < 0)) >> right[todo], *span) == wanted[todo]).all(axis=1) & (m[:, 0] >= 0)
        multiplier[todo[fits]], offset[todo[fits]] = m[fits], k[fits]
        todo = todo[~fits]
        if not todo.size:
            return [values[:, 0] for values in (limit, left, multiplier, offset, right)]
    return None


def weighted_sum(a: Node, b: Node, slopes: tuple[float, float], table: Array, span: Span) -> Node | None:
    """`table[a, b]` as two products and a shift, or None if that cannot be exact.

    The table is over `all_codes`, has about these slopes, and saturates at the ends of `span`.
    """
    rows, columns = all_codes(a.dtype).astype(INT64)[:, None], all_codes(b.dtype).astype(INT64)
    wanted = table.astype(INT64)
    reach = 256 * (abs(slopes[0]) + abs(slopes[1]) + 1)
    bits = 31 - int(np.frexp(reach)[1])
    if bits < 1 or not span[0] < span[1]:
        return None
    floors, ceilings = wanted > span[0], wanted < span[1]  # where clipping hides neither a lower nor a higher value
    if not (floors.any() and ceilings.any()):
        return None
    for nudges in product((0, 1, -1), repeat=2):
        p, q = (round(slope * 2**bits) + nudge for slope, nudge in zip(slopes, nudges, strict=True))
        linear = rows * p + columns * q
        slack = (wanted << bits) - linear
        offset = int(slack[floors].max())
        if offset < slack[ceilings].min() + 2**bits and max(abs(offset), np.abs(linear + offset).max()) < 2**31:
            break
    else:
        return None

    def code(x: Expr, y: Expr) -> Expr:
        value = call("shift_right", expr.cast(x, INT32) * p + expr.cast(y, INT32) * q + offset, bits)
        return expr.narrow(clip(value, *span), table.dtype)

    return apply(code, a, b)
