"""Reads the range of a tensor's values. One range may serve several types, so it is fitted to each."""

import math
from dataclasses import replace
from typing import Any

from crosskern.ir.dtypes import limits
from crosskern.optables import cells
from crosskern.optables.cells import Number
from crosskern.optables.rows import Tensor

_NARROW = {"int4": (-8, 7), "uint1": (0, 1), "uint4": (0, 15)}
_POWERS = 2.0**-3, 2.0**7  # what ops-test-kit draws for a type that holds only powers of two


def with_range(tensor: Tensor, values: list[Any]) -> Tensor:
    """`values` are the two ends, either of which may be None, and then those that must appear."""
    low, high, *required = values if len(values) > 1 else values * 2
    numbers = [tensor.low if low is None else low, tensor.high if high is None else high, *required]
    if not all(map(cells.is_number, numbers)):
        raise ValueError(f"{tuple(values)} is not a range; write it like (min, max, values that must appear...)")
    low, high, *required = (_whole if tensor.dtype.kind in "biu" else _real)(tensor, *numbers)
    return replace(tensor, low=low, high=high, required=tuple(required))


def _real(tensor: Tensor, low: Number, high: Number, *required: Number) -> list[Number]:
    if math.isnan(low) != math.isnan(high):
        low, high, required = 0 if math.isnan(low) else low, 0 if math.isnan(high) else high, (*required, math.nan)
    low, high = sorted((low, high))
    if tensor.dtype.name == "float8_e8m0fnu" and not 0 < low <= high < math.inf:
        low, high = _POWERS
    return [*map(float, (low, high, *required))]


def _whole(tensor: Tensor, *numbers: Number) -> list[Number]:
    """As in a cast, NaN is 0, a fraction is dropped, and a number outside the type wraps around."""
    least, most = _NARROW.get(tensor.stands_for) or map(int, limits(tensor.dtype))
    low, high, *required = (least if x == -math.inf else most if x == math.inf else x if x == x else 0 for x in numbers)

    def cast(x: Number) -> int:
        return int(x != 0) if tensor.dtype.kind == "b" else (math.trunc(x) - least) % (most - least + 1) + least

    low, high = sorted((low, high))
    ends = math.ceil(max(low, least)), math.floor(min(high, most))
    if ends[0] > ends[1]:  # the type has no value between them
        is_one_run = (high - low <= most - least or tensor.dtype.kind == "b") and cast(low) <= cast(high)
        ends = (cast(low), cast(high)) if is_one_run else (least, most)
    return [*ends, *map(cast, required)]
