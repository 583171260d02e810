"""Shortens the integer arithmetic of fused elementwise nodes, by computing more of it from their constants."""

from dataclasses import replace

import numpy as np

from crosskern.ir import expr, kinds
from crosskern.ir.dtypes import INT32, INT64, Array
from crosskern.ir.expr import Expr, call
from crosskern.ir.graph import Graph, Node
from crosskern.ops.basic import constant
from crosskern.passes.rewrite import rewrite
from crosskern.targets import X86_64, Target


def shorten_rescaling(graph: Graph, target: Target) -> Graph:
    def rule(node: Node, _: Node) -> Node | None:
        if not isinstance(node.kind, kinds.Elementwise) or not any(e.dtype == INT32 for e in expr.walk(node.kind.body)):
            return None
        operands = _Operands(list(node.operands))

        def change(e: Expr) -> Expr | None:
            if e.op in ("rescale_up", "rescale_away") and target.architecture == X86_64:
                return _by_upper_product(e, operands)
            return _merged_offsets(e, operands)

        body = expr.transform(node.kind.body, change)
        return None if body is node.kind.body else operands.applied(body, node)

    return rewrite(graph, rule)


class _Operands:
    """The operands of one node, to which int32 constants can be added."""

    def __init__(self, nodes: list[Node]) -> None:
        self._nodes = nodes

    def known(self, e: Expr) -> Array | None:
        """The values of a constant, as int64."""
        if e.op == "operand" and isinstance(kind := self._nodes[e.value].kind, kinds.Const):
            return kind.value.astype(INT64)
        return expr.const_value(e).astype(INT64) if e.op == "const" else None

    def constant(self, values: Array) -> Expr:
        wrapped = np.asarray(values).astype(INT32)
        if (wrapped == wrapped.flat[0]).all():
            return expr.const(wrapped.flat[0], INT32)
        self._nodes.append(constant(wrapped))
        return expr.operand(len(self._nodes) - 1, INT32)

    def applied(self, body: Expr, like: Node) -> Node:
        used = sorted((e for e in expr.walk(body) if e.op == "operand"), key=lambda e: e.value)
        body = expr.substitute(body, {e: expr.operand(n, e.dtype) for n, e in enumerate(used)})
        return replace(like, kind=kinds.Elementwise(body), operands=tuple(self._nodes[e.value] for e in used))


def _merged_offsets(e: Expr, operands: _Operands) -> Expr | None:
    """`x + a + b` as `x + (a + b)`, which a kernel can start its sums from."""
    if e.op != "add" or e.dtype != INT32 or (inner := e.args[0]).op != "add":
        return None
    first, second = operands.known(inner.args[1]), operands.known(e.args[1])
    if first is None or second is None or not 0 < np.broadcast(first, second).size <= max(first.size, second.size):
        return None
    return inner.args[0] + operands.constant(first + second)


def _by_upper_product(e: Expr, operands: _Operands) -> Expr | None:
    """A rescaling for a processor that would have to add its first rounding, 2^30, to products of 64 bits.

    With the multiplier as `odd * 2^t`, adding `2^(30 - t)` to x does that. It also adds a known whole number to the
    quotient by 2^31, as does the 2^31 or 2^30 that makes x positive. The second rounding takes this excess back.
    """
    x, multiplier, shift = e.args[0], operands.known(e.args[1]), operands.known(e.args[2])
    if multiplier is None or shift is None or not (multiplier + shift).size:
        return None
    half, nudge = 1 << ~shift, 2**30 // np.maximum(multiplier & -multiplier, 1)

    def excess(offset: Array) -> Array:
        return np.asarray(np.where(multiplier, (offset * multiplier - 2**30) >> 31, 0))

    def moved(offset: Array) -> Expr:
        plain = x + operands.constant(offset)
        return plain if (merged := _merged_offsets(plain, operands)) is None else merged

    if e.op == "rescale_up":
        # Subtracting the nudge does as well. With one of the two, the quotient's last bit does not matter.
        offset = 2**31 + np.where((half - excess(2**31 + nudge)) % 2, -nudge, nudge)
        total = call("upper_product", moved(offset), e.args[1]) + operands.constant((half - excess(offset)) >> 1)
        return call("shift_right", total, operands.constant(~shift))
    offset = 2**30 + nudge % 2**30
    positive, rest = moved(offset), half - excess(offset)
    rounding = expr.select(positive < operands.constant(offset), operands.constant(rest - 1), operands.constant(rest))
    total = call("upper_product", positive + positive, e.args[1]) + rounding
    return call("shift_right", total, operands.constant(-shift))


def narrow_early(graph: Graph) -> Graph:
    """Where the sums of two layers meet in one elementwise node, only the last has it as its epilogue.

    The other's would wait as int32. This gives it an epilogue of its own, up to its first codes.
    """

    def rule(node: Node, _: Node) -> Node | None:
        if not isinstance(node.kind, kinds.Elementwise):
            return None
        body, operands = node.kind.body, _Operands(nodes := list(node.operands))
        sums = [
            n for n, x in enumerate(nodes) if isinstance(x.kind, kinds.Conv | kinds.MatMul) and x.shape == node.shape
        ]
        for position in sums[:-1]:
            for e in expr.walk(body):
                computed = {x.value for x in expr.walk(e) if x.op == "operand" and not nodes[x.value].is_static}
                if e.dtype.itemsize == 1 and computed == {position}:
                    nodes.append(operands.applied(e, replace(node, dtype=e.dtype)))
                    body = expr.substitute(body, {e: expr.operand(len(nodes) - 1, e.dtype)})
                    break
        return None if body is node.kind.body else operands.applied(body, node)

    return rewrite(graph, rule)
