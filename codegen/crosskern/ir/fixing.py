"""Gives a node's open sizes their values, so that NumPy can evaluate it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from crosskern.ir import kinds
from crosskern.ir.dtypes import Shape
from crosskern.ir.expr import Expr, const, transform
from crosskern.ir.graph import Node
from crosskern.ir.index import Index, as_index, axis
from crosskern.ir.sizes import Symbol, resolved


def fixed_shape(shape: Shape, values: Mapping[Symbol, int]) -> Shape:
    return tuple(resolved(extent, values) for extent in shape)


def fixed(node: Node, values: Mapping[Symbol, int], operands: Sequence[Node] | None = None) -> Node:
    kind, renamed = node.kind, dict[Expr, Index]()

    def change(e: Expr) -> Expr | None:
        if e.op == "axis" and e.symbols:
            return renamed.setdefault(e, axis(resolved(e.value, values)))
        if e.op in ("size", "open"):
            return const(resolved(e.value, values), e.dtype) if e.op == "size" else as_index(resolved(e.value, values))
        return None

    if isinstance(kind, kinds.Elementwise | kinds.Compute) and node.symbols:
        kind = replace(kind, body=transform(kind.body, change))
        if isinstance(kind, kinds.Compute):
            kind = replace(kind, axes=tuple(transform(a, change) for a in kind.axes))  # type: ignore[misc]
    elif isinstance(kind, kinds.Slice | kinds.Pad):
        kind = replace(kind, starts=fixed_shape(kind.starts, values))
    elif isinstance(kind, kinds.Routine):
        kind = replace(kind, sizes=fixed_shape(kind.sizes, values))
    operands = node.operands if operands is None else tuple(operands)
    return replace(node, kind=kind, operands=operands, shape=fixed_shape(node.shape, values))
