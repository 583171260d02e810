"""Lets a tile kernel pack its results into 8-bit or 16-bit codes, with the last clamp and offset of its epilogue."""

from dataclasses import replace

import numpy as np

from crosskern.ir.dtypes import FLOAT32, INT8, INT16, INT32, UINT8, DType, limits
from crosskern.ir.expr import Expr, cast, const_value
from crosskern.lowering.memory import address
from crosskern.lowering.plan import Nest, Packing
from crosskern.ops.functions import clip
from crosskern.targets import AARCH64, ARMV7, X86_64, Target


def with_packing(nest: Nest, target: Target) -> Nest:
    """Returns the nest as it is, unless it stores narrow integers side by side and the target has `pack`."""
    assert nest.kernel and nest.lane is not None
    dtype, place = nest.destination.dtype, address(nest.destination)
    if target.architecture not in (X86_64, AARCH64, ARMV7) or dtype.kind not in "iu" or dtype.itemsize > 2:
        return nest
    if place.stride(nest.lane) != 1 or place.stride(nest.kernel.rows[0]) is None:
        return nest
    value, packing = _clipped(nest.value, dtype) or (nest.value, Packing(*map(int, limits(dtype))))
    return replace(nest, value=value, packing=packing)


def _clipped(value: Expr, dtype: DType) -> tuple[Expr, Packing] | None:
    """Takes `clip(x, low, high) + offset` apart, if the two bounds lie within one type of this size."""
    offset = 0
    while _keeps_value(value) or _with_constant(value, "add"):
        if value.op == "add":
            offset += int(const_value(value.args[1]))
        value = value.args[0]
    if value.op == "cast" and value.args[0].dtype == FLOAT32 and value.dtype in (INT8, UINT8, INT16):  # it saturates
        low, high = map(int, limits(value.dtype))
        value = clip(cast(value.args[0], INT32), low, high)
    if not (_with_constant(value, "at_most") and _with_constant(inner := value.args[0], "at_least")):
        return None
    low, high = int(const_value(inner.args[1])), int(const_value(value.args[1]))
    lowest, highest = limits(np.dtype(f"{'i' if low < 0 else 'u'}{dtype.itemsize}"))
    return (inner.args[0], Packing(low, high, offset)) if lowest <= low <= high <= highest else None


def _keeps_value(e: Expr) -> bool:
    return e.op == "cast" and e.args[0].dtype.kind in "iu" and (e.value or np.can_cast(e.args[0].dtype, e.dtype))


def _with_constant(e: Expr, op: str) -> bool:
    return e.op == op and e.dtype == INT32 and e.args[1].op == "const"
