"""Replaces the product of one-hot rows and a constant matrix with a lookup of the matrix's rows."""

from dataclasses import replace

import numpy as np

from crosskern.ir import expr, kinds
from crosskern.ir.dtypes import INT32, INT64, Array
from crosskern.ir.evaluate import static_value
from crosskern.ir.expr import Expr, select
from crosskern.ir.graph import Graph, Node
from crosskern.ir.index import Index, clamp
from crosskern.ops.basic import compute, constant
from crosskern.passes.rewrite import rewrite

_MAX_CONVERSIONS = 3  # between the comparison and the product


def look_up_rows(graph: Graph) -> Graph:
    def rule(node: Node, _: Node) -> Node | None:
        if not isinstance(node.kind, kinds.MatMul) or not node.size or node.is_static:
            return None
        x, w = node.operands
        if not w.is_static or w.size != w.shape[-2] * w.shape[-1] or not (index := _hot_position(x)):
            return None
        rows = static_value(w).reshape(w.shape[-2:]).astype(node.dtype)
        if not np.isfinite(rows).all():  # zero times such a weight is NaN
            return None
        table = constant(rows + node.dtype.type(0))  # a sum has no negative zero

        def element(*i: Index) -> Expr:
            position = index.at(*i[:-1], 0)
            return select((position >= 0) & (position < len(rows)), table.at(clamp(position, len(rows)), i[-1]), 0)

        return compute(node.shape, element)

    return rewrite(graph, rule)


def _hot_position(x: Node) -> Node | None:
    """The tensor that gives the position of each row's 1, if the rows are zeros otherwise."""
    if not (found := _comparison(x, _MAX_CONVERSIONS)) or found[1].tolist() != [0, 1]:
        return None
    index, positions = sorted(found[0].operands, key=lambda operand: operand.is_static)
    if index.dtype not in (INT32, INT64) or index.shape != (*x.shape[:-1], 1) or not positions.is_static:
        return None
    is_counting = positions.size == positions.shape[-1] > 1
    return index if is_counting and (static_value(positions) == np.arange(positions.size)).all() else None


def _comparison(x: Node, depth: int) -> tuple[Node, Array] | None:
    """The test of equality that `x` is a function of, and what `x` is where that is false and where it is true."""
    if not isinstance(x.kind, kinds.Elementwise) or not x.operands or x.kind.body.symbols:
        return None
    first, *others = x.operands
    if x.kind.body.op == "equal" and x.kind.body.args == (expr.operand(0, first.dtype), expr.operand(1, first.dtype)):
        return (x, np.array([False, True])) if len(others) == 1 else None
    is_unary = first.shape == x.shape and all(other.is_static and other.size == 1 for other in others)
    if not (depth and is_unary and (found := _comparison(first, depth - 1))):
        return None
    operands = constant(found[1]), *(constant(static_value(other).ravel()) for other in others)
    return found[0], static_value(replace(x, operands=operands, shape=(2,)))
