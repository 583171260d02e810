"""Lists of tensors, which exist only during an import."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from crosskern.ir import kinds
from crosskern.ir.graph import Node


@dataclass(frozen=True, eq=False, repr=False)
class TensorList(Node):
    """A list of tensors, as one node. Its type is `object`, which is refused wherever a tensor is needed."""

    items: tuple[Node | None, ...] = ()


def tensor_list(items: Iterable[Node | None]) -> TensorList:
    return TensorList(kinds.Const(np.array(None)), (), (), np.dtype(object), items=tuple(items))
