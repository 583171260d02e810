"""Rewrites large nodes to take a block of rows at a time, so that NumPy never holds all of attention's scores."""

from collections.abc import Container
from dataclasses import replace
from functools import cache

from crosskern.ir import kinds
from crosskern.ir.graph import Node

_MOST = 1 << 18  # elements of a block


def in_blocks(node: Node, known: Container[Node], is_result: bool) -> Node:
    """An equal node: a concatenation of its rows, if it is a large result or a product of a large, unknown operand."""
    inner = [x.size for x in node.operands[:1] if isinstance(node.kind, kinds.MatMul) and x not in known]
    size = max([node.size if is_result else 0, *inner])
    if size <= 4 * _MOST or node.rank < 2 or not _keeps_rows(node):
        return node
    count, height = node.shape[-2], max(_MOST * node.shape[-2] // size, 1)
    blocks = (_rows(node, start, min(height, count - start), known) for start in range(0, count, height))
    return replace(node, kind=kinds.Concat(node.rank - 2), operands=tuple(blocks)) if count > height else node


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
