"""Drops the rows that a loop would stack for nobody."""

from dataclasses import replace

import numpy as np

from crosskern.ir import kinds
from crosskern.ir.graph import Graph, Node, loop_parts
from crosskern.ops.basic import constant
from crosskern.passes.rewrite import rewrite


def drop_unread_rows(graph: Graph) -> Graph:
    def rule(node: Node, original: Node) -> Node | None:
        if not isinstance(node.kind, kinds.Loop):
            return None
        read = {x.kind.position for x in graph.consumers[original] if x and isinstance(x.kind, kinds.Result)}
        rows = enumerate(loop_parts(node)[2], node.kind.carried)
        kept = (row if position in read else constant(np.empty(0)) for position, row in rows)
        return replace(node, operands=(*node.operands[: 2 + 2 * node.kind.carried], *kept))

    return rewrite(graph, rule) if any(isinstance(node.kind, kinds.Loop) for node in graph.nodes) else graph
