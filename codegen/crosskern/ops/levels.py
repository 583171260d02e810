"""Floats that a quantiser has put on evenly spaced levels, as in a network that was trained to be quantised."""

import numpy as np

from crosskern.ir import kinds
from crosskern.ir.dtypes import FLOAT32, UINT8
from crosskern.ir.evaluate import static_value
from crosskern.ir.graph import Node
from crosskern.ops import quantised
from crosskern.ops.basic import apply, cast, constant

_MOST_LOW_BIT = 7  # the highest code of three bits


def from_levels(levels: Node, scale: Node, zero_point: Node, span: tuple[int, int]) -> Node:
    """`(levels - zero_point) * scale`, for floats that are whole numbers within `span`.

    Where bytes can hold them it goes through codes, which count from the lowest level, so that the next layer can sum
    integers. A NaN then becomes the lowest level.
    """
    low, high = span
    zero = static_value(zero_point) if zero_point.is_static else np.nan
    if levels.dtype != FLOAT32 or high - low > 255 or not np.all(zero == np.clip(np.rint(zero), low, high)):
        return apply(lambda level, z, step: (level - z) * step, levels, zero_point, scale)
    codes = cast(apply("subtract", levels, low), UINT8)
    value = quantised.dequantize(codes, scale, constant(zero - low, UINT8))
    if not isinstance(kind := value.kind, kinds.Dequantize):
        return value
    is_low_bit = high - low <= _MOST_LOW_BIT and not levels.is_static
    return quantised.dequantized(value, kind.scale, kind.zero_point, (0, high - low), is_low_bit)
