"""Lists of tensors, which exist only during an import."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from crosskern.ir import kinds
from crosskern.ir.dtypes import DType, Shape
from crosskern.ir.graph import Node
from crosskern.ops.basic import broadcast, constant
from crosskern.ops.movement import concat, unsqueeze


@dataclass(frozen=True, eq=False, repr=False)
class TensorList(Node):
    """A list of tensors, as one node. Its type is `object`, which is refused wherever a tensor is needed."""

    items: tuple[Node | None, ...] = ()
    length: int = 0  # it may go on beyond its items, with more that were never written


def tensor_list(items: Iterable[Node | None], length: int = 0) -> TensorList:
    items = tuple(items)
    return TensorList(kinds.Const(np.array(None)), (), (), np.dtype(object), items=items, length=length or len(items))


def stacked(source: TensorList, shape: Shape, dtype: DType) -> Node:
    """A list as one tensor. An item that was never written is zeros."""
    zeros = broadcast(constant(0, dtype), shape)
    rest = broadcast(constant(0, dtype), (source.length - len(source.items), *shape))
    return concat([*(unsqueeze(item or zeros, [0]) for item in source.items), rest], 0)
