"""Shortens the quantiser that follows an integer layer of a QDQ graph.

The layer's result already differs from that of floats by a rounding error. So its quantiser may multiply where the
model divides. It need not look for NaN either, or for values beyond int32.
"""

import math
from collections.abc import Callable

import numpy as np

from crosskern.ir import expr, kinds
from crosskern.ir.dtypes import FLOAT32, INT8, INT32, UINT8, limits
from crosskern.ir.evaluate import static_value
from crosskern.ir.expr import Expr
from crosskern.ir.graph import Node
from crosskern.ops.basic import apply, constant
from crosskern.ops.functions import clip

_QUOTIENT = expr.operand(0, FLOAT32) / expr.operand(1, FLOAT32)
# The largest magnitude of an operation's result, from those of its operands.
_BOUNDS: dict[str, Callable[[list[float]], float]] = {
    **dict.fromkeys(("add", "subtract", "at_least", "at_most", "max", "min"), sum),
    "multiply": math.prod,
    "rint": lambda bounds: bounds[0] + 1,
}


def shortened(node: Node, bounds: dict[Node, float]) -> Node:
    """`bounds` has the largest magnitude of each such layer, and gains those of the nodes that follow from one."""
    x, *others = node.operands
    if x not in bounds or not all(other.is_static for other in others):
        return node
    if isinstance(node.kind, kinds.View):
        bounds[node] = bounds[x]
    if not isinstance(node.kind, kinds.Elementwise):
        return node
    if node.dtype in (INT8, UINT8) and node.kind.body is expr.cast(expr.operand(0, FLOAT32), node.dtype):
        if bounds[x] < 2**30 and x.shape == node.shape:
            return apply(lambda v: expr.narrow(clip(expr.narrow(v, INT32), *limits(node.dtype)), node.dtype), x)
        return node
    if node.kind.body is _QUOTIENT:
        scale = static_value(others[0])
        if ((scale > 2**-100) & (scale < 2**100)).all():
            node = apply("multiply", x, constant(1 / scale), shape=node.shape)
    if (bound := _bound(node, bounds[x])) < 2**100:
        bounds[node] = bound
    return node


def _bound(node: Node, first: float) -> float:
    assert isinstance(node.kind, kinds.Elementwise)
    found: dict[Expr, float] = {}
    for e in expr.walk(node.kind.body):
        if e.dtype != FLOAT32:
            return math.inf
        if e.op == "operand":
            found[e] = float(np.abs(static_value(node.operands[e.value])).max()) if e.value else first
        elif e.op == "const":
            found[e] = abs(float(expr.const_value(e)))
        else:
            found[e] = _BOUNDS[e.op]([found[arg] for arg in e.args]) if e.op in _BOUNDS else math.inf
    return found[node.kind.body]
