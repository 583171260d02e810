"""Tensors that a C++ function computes, for algorithms that have no formula for one element, such as a sort."""

from collections.abc import Sequence

from crosskern.ir import kinds
from crosskern.ir.dtypes import DType
from crosskern.ir.graph import Node
from crosskern.ops.basic import as_shape


def routine(kind: kinds.Routine, operands: Sequence[Node], shape: Sequence[int], dtype: DType) -> Node:
    """The result of a call. Nothing fuses with it, and narrow types reach it as their carriers."""
    return Node(kind, tuple(operands), as_shape(shape), dtype)
