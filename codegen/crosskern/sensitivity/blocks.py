"""Rewrites attention to take a block of queries at a time, so that NumPy never holds all of its scores."""

from collections.abc import Container
from dataclasses import replace
from functools import cache

from crosskern.ir import kinds
from crosskern.ir.graph import Node

_MOST = 1 << 19  # elements of a block


def in_blocks(node: Node, known: Container[Node]) -> Node:
    """An equal node. A product whose first operand is large and unknown becomes a concatenation of its rows."""
    if not isinstance(node.kind, kinds.MatMul) or (x := node.operands[0]) in known or x.size <= 4 * _MOST:
        return node
    count, height = x.shape[-2], max(_MOST * x.shape[-2] // x.size, 1)
    blocks = (_rows(node, start, min(height, count - start), known) for start in range(0, count, height))
    return replace(node, kind=kinds.Concat(node.rank - 2), operands=tuple(blocks))


def _rows(node: Node, start: int, height: int, known: Container[Node]) -> Node:
    @cache
    def rows(x: Node) -> Node:
        if x.shape[-2] != node.shape[-2]:  # it is broadcast
            return x
        shape = (*x.shape[:-2], height, x.shape[-1])
        if x in known or x.is_static or not _keeps_rows(x):
            return Node(kinds.Slice((*[0] * (x.rank - 2), start, 0), (1,) * x.rank), (x,), shape, x.dtype, ())
        count = 1 if isinstance(x.kind, kinds.MatMul) else len(x.operands)
        return replace(x, operands=(*map(rows, x.operands[:count]), *x.operands[count:]), shape=shape)

    return rows(node)


def _keeps_rows(x: Node) -> bool:
    if isinstance(x.kind, kinds.Reshape):
        return x.operands[0].shape[-2:] == x.shape[-2:]
    return isinstance(x.kind, kinds.Elementwise | kinds.MatMul | kinds.Reduce)
