"""The types in which Keras computes a layer whose operands are not float32."""

from typing import Any

from crosskern.ir.dtypes import FLOAT32, FLOAT64
from crosskern.ir.graph import Node
from crosskern.ops.basic import cast


def autocast(x: Any) -> Any:
    """Casts float operands to float32, as a Keras layer does, and leaves integers as they are."""
    if isinstance(x, list):
        return list(map(autocast, x))
    return cast(x, FLOAT32) if isinstance(x, Node) and x.dtype.kind == "f" else x


def floating(x: Node, major: int) -> Node:
    """Casts integers for a function that gives floats. Keras 3 takes float64 for those of 64 bits."""
    if x.dtype.kind == "f":
        return x
    return cast(x, FLOAT64 if major == 3 and x.dtype.itemsize == 8 else FLOAT32)
