"""Merges neighbouring elementwise nodes, so that each group is one loop or one kernel's epilogue."""

from crosskern.ir import expr, kinds
from crosskern.ir.graph import Graph, Node
from crosskern.passes.rewrite import with_results

MAX_GROUP = 64  # nodes: more would run out of registers, and be slow to compile


def fuse_elementwise(graph: Graph) -> Graph:
    """Fuses each node into its readers' group, if it has no other reader and would not be computed twice."""
    leaders: dict[Node | None, Node] = {}
    groups: dict[Node, list[Node]] = {}
    for node in reversed(graph.nodes):
        if isinstance(node.kind, kinds.Elementwise):
            leader, *others = {leaders.get(consumer) for consumer in graph.consumers[node]}
            if (
                others
                or not leader
                or (leader.shape, leader.home) != (node.shape, node.home)
                or len(groups[leader]) >= MAX_GROUP
            ):
                leader = node
            leaders[node] = leader
            groups.setdefault(leader, []).append(node)
    done: dict[Node, Node] = {}
    for node in graph.nodes:
        if node in groups:
            done[node] = _merged(groups[node][::-1], done)
        elif node not in leaders:
            done[node] = node.with_operands(done[operand] for operand in node.operands)
    return with_results(graph, done)


def _merged(group: list[Node], done: dict[Node, Node]) -> Node:
    operands: list[Node] = []
    values: dict[Node, expr.Expr] = {}
    for node in group:
        assert isinstance(node.kind, kinds.Elementwise)
        for x in node.operands:
            if isinstance(x.kind, kinds.Const) and x.size == 1:
                values[x] = expr.const(x.kind.value.reshape(()), x.dtype)
            elif x not in values:
                values[x] = expr.operand(len(operands), x.dtype)
                operands.append(done[x])
        bound = {expr.operand(position, x.dtype): values[x] for position, x in enumerate(node.operands)}
        values[node] = expr.substitute(node.kind.body, bound)
    last = group[-1]
    sources = tuple(dict.fromkeys(source for node in group for source in node.sources))
    return Node(kinds.Elementwise(values[last]), tuple(operands), last.shape, last.dtype, sources)
