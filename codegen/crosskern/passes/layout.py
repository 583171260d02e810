"""Keeps tensors channels-last between convolutions.

Importers wrap each channels-first layer in two transposes. The one that follows a layer sinks past everything that
can work in either order, until it meets and cancels the one before the next layer.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from crosskern.ir import expr, kinds
from crosskern.ir.dtypes import Shape
from crosskern.ir.graph import Graph, Node
from crosskern.ir.sizes import highest
from crosskern.ops.movement import transpose
from crosskern.passes.rewrite import rewrite

T = TypeVar("T")
_ORDER_FREE = (kinds.Elementwise, kinds.Slice, kinds.Pad, kinds.Concat, kinds.Reduce, kinds.Compute)


def settle_layout(graph: Graph) -> Graph:
    settled: set[Node] = set()  # tensors in the order that a windowed kernel produced

    def is_settled(node: Node) -> bool:
        return node in settled or isinstance(node.kind, kinds.Conv | kinds.Pool)

    def rule(node: Node, _: Node) -> Node | None:
        if isinstance(node.kind, kinds.Transpose):
            return transpose(node.operands[0], node.kind.perm)
        if not isinstance(node.kind, _ORDER_FREE):
            return None
        # Padding an image plane by plane is a plain copy, and a convolution reads a few planes as they are.
        stays_planar = isinstance(node.kind, kinds.Pad) and highest(node.shape[-1]) <= kinds.FEW_CHANNELS
        for x in sorted((x for x in node.operands if x.rank == node.rank), key=lambda x: -x.capacity):
            if is_settled(x):
                settled.add(node)
                return None
            if isinstance(x.kind, kinds.Transpose) and (stays_planar or is_settled(x.operands[0])):
                inner = _reordered(node, tuple(x.kind.perm.index(axis) for axis in range(node.rank)))
                if is_settled(x.operands[0]):
                    settled.add(inner)
                return transpose(inner, x.kind.perm)
        return None

    return rewrite(graph, rule)


def _reordered(node: Node, order: Shape) -> Node:
    """`transpose(node, order)`, computed from transposed operands."""

    def pick(items: Sequence[T]) -> tuple[T, ...]:
        return tuple(items[axis] for axis in order)

    def reorder_load(e: expr.Expr) -> expr.Expr | None:
        return expr.load(e.value, e.dtype, pick(e.args)) if e.op == "load" and len(e.args) == node.rank else None

    kind = node.kind
    match kind:
        case kinds.Slice(starts, steps):
            kind = kinds.Slice(pick(starts), pick(steps))
        case kinds.Pad(starts, fill):
            kind = kinds.Pad(pick(starts), fill)
        case kinds.Concat(axis):
            kind = kinds.Concat(order.index(axis))
        case kinds.Reduce(op, axes):
            kind = kinds.Reduce(op, tuple(sorted(order.index(axis) for axis in axes)))
        case kinds.Compute(axes, body):
            kind = replace(kind, axes=pick(axes), body=expr.transform(body, reorder_load))
    operands = tuple(transpose(x, order) if x.rank == node.rank else x for x in node.operands)
    return replace(node, kind=kind, operands=operands, shape=pick(node.shape))
