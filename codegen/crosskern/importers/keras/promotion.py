"""The types in which Keras computes a layer or an operation whose operands are not float32."""

from typing import Any

import numpy as np

from crosskern.importers.keras.operands import tensor
from crosskern.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT32, UINT32
from crosskern.ir.graph import Node
from crosskern.ops.basic import cast


def autocast(x: Any) -> Any:
    """Casts float operands to float32, as a Keras layer does, and leaves integers as they are."""
    if isinstance(x, list):
        return list(map(autocast, x))
    return cast(x, FLOAT32) if isinstance(x, Node) and x.dtype.kind == "f" else x


def floating(x: Node, major: int = 3) -> Node:
    """Casts integers for a function that gives floats. Keras 3 takes float64 for those of 64 bits."""
    if x.dtype.kind == "f":
        return x
    return cast(x, FLOAT64 if major == 3 and x.dtype.itemsize == 8 else FLOAT32)


def promoted(*values: Any) -> list[Node]:
    """Gives the operands of a Keras 3 operation one type.

    A float beats any integer, a Python number takes the type of the others if that is of its kind, and a result has 64
    bits only if an operand has.
    """
    types = [tensor(x).dtype for x in values if not isinstance(x, int | float)]
    if floats := [dtype for dtype in types if dtype.kind == "f"]:
        common = np.result_type(*floats)
    elif any(isinstance(x, float) for x in values):
        common = FLOAT32
    else:
        common = np.result_type(BOOL, *types)
        common = INT32 if common == BOOL and int in map(type, values) else common
    if common.itemsize == 8 and all(dtype.itemsize < 8 for dtype in types):
        common = INT32
    return [tensor(x, common) for x in values]


def summable(x: Node) -> Node:
    """Widens small integers, as Keras 3 does for their sum or product."""
    if x.dtype.kind == "f" or x.dtype.itemsize >= 4:
        return x
    return cast(x, UINT32 if x.dtype.kind == "u" else INT32)
