"""Where and when each node is computed: in which loop, and under which branches' conditions."""

from collections import defaultdict
from typing import TypeAlias

from crosskern.ir import kinds
from crosskern.ir.graph import Graph, Node
from crosskern.ir.sizes import Symbol

Guards: TypeAlias = tuple[
    tuple[Node, bool], ...
]  # conditions in the graph's order, with the values that they must have


def by_loop(graph: Graph) -> dict[Symbol | None, list[Node]]:
    """The nodes of each loop's body, by its counter, and the others under None. What does not vary stays outside."""
    bodies: dict[Symbol | None, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        bodies[node.home].append(node)
    return bodies


def find_guards(graph: Graph) -> dict[Node, Guards]:
    """A node is skipped if every use of it is on a side of a branch that is not taken."""
    guards: dict[Node, Guards] = defaultdict(tuple)
    if not any(isinstance(node.kind, kinds.Branch) for node in graph.nodes):
        return guards
    places = graph.places

    def of_use(node: Node, reader: Node | None) -> set[tuple[Node, bool]]:
        found = set(guards[reader]) if reader else set()
        if reader and isinstance(reader.kind, kinds.Branch) and reader.operands.count(node) == 1:
            condition, if_true, _ = reader.operands
            found.update([] if node is condition else [(condition, node is if_true)])
        return found

    for node in reversed(graph.nodes):
        common = set.intersection(*(of_use(node, reader) for reader in graph.consumers[node]))
        valid = (pair for pair in common if places[pair[0]] < places[node] and pair[0].loops <= node.loops)
        guards[node] = tuple(sorted(valid, key=lambda pair: (places[pair[0]], pair[1])))
    return guards
