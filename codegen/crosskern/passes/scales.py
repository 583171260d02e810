"""Folds constant scales and shifts per channel, such as batch normalisation, into the layer before them."""

from dataclasses import replace

import numpy as np

from crosskern.ir import kinds
from crosskern.ir.evaluate import static_value
from crosskern.ir.graph import Graph, Node, standing_for
from crosskern.ops.basic import apply, constant
from crosskern.passes.rewrite import rewrite


def fold_scales(graph: Graph) -> Graph:
    """`(layer(x, w) + b) * s` becomes `layer(x, w * s) + b * s`, and two shifts in a row become one."""

    def rule(node: Node, original: Node) -> Node | None:
        if not (outer := _per_channel(node)):
            return None
        op, x, values = outer
        if not graph.only_consumer(original.operands[node.operands.index(x)]):
            return None
        layer, bias = x, None
        if (inner := _per_channel(x)) and inner[0] == "add" and x in biased:
            _, layer, bias = inner
        if not _has_weights(layer):
            return None
        with standing_for((*x.sources, *node.sources)):
            if op == "multiply":
                data, weights = layer.operands
                scaled = apply("multiply", weights, constant(static_value(values).ravel()))
                layer = replace(layer, operands=(data, scaled), sources=(*layer.sources, *node.sources))
                if not bias:
                    return layer
            result = apply("add", layer, apply(op, bias, values) if bias else values)
        biased.add(result)
        return result

    biased: set[Node] = set()  # a layer plus a bias, where nothing else reads the layer
    return rewrite(graph, rule)


def _has_weights(node: Node) -> bool:
    if not isinstance(node.kind, kinds.Conv | kinds.MatMul):
        return False
    return node.operands[1].is_static and not isinstance(node.operands[1].kind, kinds.Coded)


def _per_channel(node: Node) -> tuple[str, Node, Node] | None:
    """The operation and operands, if this adds or multiplies by finite constants that vary only on the last axis."""
    if not isinstance(node.kind, kinds.Elementwise) or node.dtype.kind != "f" or len(node.operands) != 2:
        return None
    body = node.kind.body
    x, values = sorted(node.operands, key=lambda operand: operand.is_static)
    if body.op not in ("add", "multiply") or {arg.value for arg in body.args if arg.op == "operand"} != {0, 1}:
        return None
    if not values.is_static or x.shape != node.shape or any(extent != 1 for extent in values.shape[:-1]):
        return None
    return (body.op, x, values) if np.isfinite(static_value(values)).all() else None
