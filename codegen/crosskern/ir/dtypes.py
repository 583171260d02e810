"""Element types, and the one rule for converting between them."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]

BOOL, FLOAT16, FLOAT32, FLOAT64 = (np.dtype(name) for name in ("bool", "float16", "float32", "float64"))
INT8, INT16, INT32, INT64 = (np.dtype(f"int{bits}") for bits in (8, 16, 32, 64))
UINT8, UINT16, UINT32, UINT64 = (np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64))
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
E8M0 = np.dtype(ml_dtypes.float8_e8m0fnu)  # powers of two

_SMALL_FLOATS = ("8_e4m3fn", "8_e4m3fnuz", "8_e5m2", "8_e5m2fnuz", "6_e2m3fn", "6_e3m2fn", "4_e2m1fn")

# The narrow types have no arithmetic: they are only moved and cast. Each has a carrier that holds all its values.
CARRIERS: dict[DType, DType] = {
    **dict.fromkeys((FLOAT16, BFLOAT16, E8M0, *(np.dtype(f"float{name}") for name in _SMALL_FLOATS)), FLOAT32),
    **{np.dtype(f"{sign}int{bits}"): np.dtype(f"{sign}int8") for sign in ("", "u") for bits in (2, 4)},
}

# The types that generated code holds. Constants may have others until they are folded.
C_TYPES: dict[DType, str] = {
    BOOL: "bool",
    FLOAT32: "float",
    FLOAT64: "double",
    **{dtype: f"{dtype.name}_t" for dtype in (INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64)},
    **{dtype: f"uint{8 * dtype.itemsize}_t" for dtype in CARRIERS},
}

# The types that fit a 32-bit vector lane.
LANE_TYPES: frozenset[DType] = frozenset({BOOL, FLOAT32, INT8, INT16, INT32, UINT8, UINT16, *CARRIERS})


def carrier(dtype: DType) -> DType:
    return CARRIERS.get(dtype, dtype)


def limits(dtype: DType) -> tuple[float, float]:
    """The lowest and highest value of a type, infinities included."""
    if carrier(dtype).kind in "iu":
        return ml_dtypes.iinfo(dtype).min, ml_dtypes.iinfo(dtype).max
    return (False, True) if dtype == BOOL else (-np.inf, np.inf)


def convert(values: Array, dtype: DType) -> Array:
    """Cast as every target does: float to integer truncates, saturates and sends NaN to 0; integers wrap.

    The way to an integer of under 8 bits leads through int32, and that to a narrow float rounds once.
    """
    if values.dtype in CARRIERS:
        values = values.astype(CARRIERS[values.dtype])
    if dtype in CARRIERS:
        if CARRIERS[dtype] != FLOAT32:
            return convert(values, INT32).astype(dtype)
        return (_rounded_to_odd(values) if values.dtype == FLOAT64 else values.astype(FLOAT32)).astype(dtype)
    if values.dtype.kind != "f" or dtype.kind not in "iu":
        return values.astype(dtype)
    lowest, highest = limits(dtype)
    wide = values.astype(FLOAT64)
    too_high = wide >= float(highest)
    inside = np.where(too_high | np.isnan(wide), 0, np.maximum(wide, lowest)).astype(dtype)
    return np.where(too_high, dtype.type(highest), inside)


def _rounded_to_odd(values: Array) -> Array:
    """To float32, such that rounding again is as good as rounding once."""
    near = values.astype(FLOAT32)
    other = np.nextafter(near, np.where(values > near, np.inf, -np.inf).astype(FLOAT32))
    return np.where((near == values) | (near.view(INT32) % 2 == 1), near, other)


def describe(dtype: DType, shape: Shape) -> str:
    """A tensor's type as people read it: `float32[1x3x224x224]`."""
    return f"{dtype.name}[{'x'.join(map(str, shape))}]"
