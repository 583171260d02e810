"""Constant folding and common subexpression elimination."""

from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from crosskern.ir import kinds
from crosskern.ir.evaluate import static_value
from crosskern.ir.graph import Graph, Node
from crosskern.ir.sizes import bounds
from crosskern.ops.basic import constant
from crosskern.passes.rewrite import rewrite


def fold_constants(graph: Graph) -> Graph:
    """Evaluates what no input reaches. Empty tensors become constants too, so no later stage meets one."""

    def rule(node: Node, _: Node) -> Node | None:
        if isinstance(node.kind, kinds.Const | kinds.Coded | kinds.Carried):
            return None
        if not node.size:
            return replace(constant(np.empty(bounds(node.shape), node.dtype)), shape=node.shape)
        return constant(static_value(node)) if node.is_static else None

    return rewrite(graph, rule)


def merge_duplicates(graph: Graph) -> Graph:
    """Merges equal nodes, so that two convolutions of one tensor share its padded form, for example."""
    seen: dict[Hashable, Node] = {}
    return rewrite(graph, lambda node, _: seen.setdefault((node.kind, node.operands, node.shape, node.dtype), node))
