"""The walk that most passes share."""

from collections.abc import Callable
from typing import TypeAlias

from crosskern.ir.graph import Graph, Node, standing_for

# Gets a node with its operands already rewritten, and the original. Returns a replacement, or None to keep it.
Rule: TypeAlias = Callable[[Node, Node], Node | None]


def rewrite(graph: Graph, rule: Rule) -> Graph:
    """Apply a rule to each node, operands first. The nodes that it makes stand for the same source layers."""
    done: dict[Node, Node] = {}
    for original in graph.nodes:
        node = original.with_operands(done[operand] for operand in original.operands)
        with standing_for(node.sources):
            done[original] = rule(node, original) or node
    return graph.with_results(done)
