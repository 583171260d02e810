"""Functions of 8-bit values, as tables."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from crosskern.ir import expr, kinds
from crosskern.ir.dtypes import INT32, Array, DType, limits
from crosskern.ir.evaluate import static_value
from crosskern.ir.expr import Expr
from crosskern.ir.graph import Node
from crosskern.ir.index import Index, clamp
from crosskern.ops.basic import apply, compute, constant


def all_codes(dtype: DType) -> Array:
    """The values of an 8-bit type, rising."""
    low, high = limits(dtype)
    return np.arange(low, high + 1).astype(dtype)


def lookup(x: Node, table: Array) -> Node:
    """Looks 8-bit values up in `table`, which has an entry for each of `all_codes`."""
    stored, lowest = constant(table), limits(x.dtype)[0]

    def element(*i: Index) -> Expr:
        code = expr.cast(x.at(*i), INT32)
        return stored.at(clamp(code - lowest if lowest else code, len(table)))

    node = compute(x.shape, element)
    assert isinstance(node.kind, kinds.Compute)
    return replace(node, kind=kinds.Lookup(node.kind.axes, node.kind.body))


def tabulated(body: Callable[[Expr], Expr], x: Node) -> Node:
    """Does what `apply` does, through a lookup table that is computed when the code is generated."""
    return lookup(x, static_value(apply(body, constant(all_codes(x.dtype)))))
