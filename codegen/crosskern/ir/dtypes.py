"""Element types, and the one rule for converting between them."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]

BOOL, FLOAT32, FLOAT64 = np.dtype("bool"), np.dtype("float32"), np.dtype("float64")
INT8, INT16, INT32, INT64 = (np.dtype(f"int{bits}") for bits in (8, 16, 32, 64))
UINT8, UINT16, UINT32, UINT64 = (np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64))

# The types that generated code computes with. Constants may have others until they are folded.
C_TYPES: dict[DType, str] = {
    BOOL: "bool",
    FLOAT32: "float",
    FLOAT64: "double",
    **{dtype: f"{dtype.name}_t" for dtype in (INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64)},
}

# The types that fit a 32-bit vector lane.
LANE_TYPES: frozenset[DType] = frozenset({BOOL, FLOAT32, INT8, INT16, INT32, UINT8, UINT16})


def limits(dtype: DType) -> tuple[float, float]:
    """The lowest and highest value of a type, infinities included."""
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (False, True) if dtype == BOOL else (-np.inf, np.inf)


def convert(values: Array, dtype: DType) -> Array:
    """Cast as every target does: float to integer truncates, saturates and sends NaN to 0; integers wrap."""
    if values.dtype.kind != "f" or dtype.kind not in "iu":
        return values.astype(dtype)
    lowest, highest = limits(dtype)
    wide = values.astype(FLOAT64)
    too_high = wide >= float(highest)
    inside = np.where(too_high | np.isnan(wide), 0, np.maximum(wide, lowest)).astype(dtype)
    return np.where(too_high, dtype.type(highest), inside)


def describe(dtype: DType, shape: Shape) -> str:
    """A tensor's type as people read it: `float32[1x3x224x224]`."""
    return f"{dtype.name}[{'x'.join(map(str, shape))}]"
