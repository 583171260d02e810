"""The walk that most passes share."""

from collections.abc import Callable
from typing import TypeAlias

from crosskern.ir.graph import Graph, Node, standing_for
from crosskern.ir.lineage import note_pass

# Gets a node with its operands already rewritten, and the original. Returns a replacement, or None to keep it.
Rule: TypeAlias = Callable[[Node, Node], Node | None]


def rewrite(graph: Graph, rule: Rule) -> Graph:
    """Apply a rule to each node, operands first. The nodes that it makes stand for the same source layers."""
    done: dict[Node, Node] = {}
    for original in graph.nodes:
        node = original.with_operands(done[operand] for operand in original.operands)
        with standing_for(node.sources):
            done[original] = rule(node, original) or node
    return with_results(graph, done)


def with_results(graph: Graph, replacements: dict[Node, Node]) -> Graph:
    """Ends a pass. `replacements` says what has become of each node that it kept."""
    note_pass(replacements)
    return graph.replaced(replacements)
