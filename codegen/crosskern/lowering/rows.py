"""Finds the nodes that one step can compute a row at a time: a normalisation, a softmax, or all of attention.

They are elementwise operators and reductions along the last axis. In attention, a matrix product gives their rows, and
another takes them. The graph stays as it is, so any operators may stand between the two products.
"""

import heapq
import math
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass

from crosskern.ir import kinds
from crosskern.ir.dtypes import BOOL, FLOAT32
from crosskern.ir.expr import walk
from crosskern.ir.graph import Graph, Node
from crosskern.ir.sizes import highest
from crosskern.lowering.loops import has_vector_form

_MIN_WIDTH = 16  # shorter rows are better off with vectors across them


@dataclass(frozen=True)
class Rows:
    last: Node  # what is stored, or in attention the second product
    members: tuple[Node, ...]  # in order, without that product
    scores: Node | None = None  # the first product
    inlined: frozenset[Node] = frozenset()  # masks, keys and values that are computed as they are read

    @property
    def nodes(self) -> set[Node]:
        """Those that are not stored."""
        return {*self.members, *self.inlined, *([self.scores] if self.scores else [])} - {self.last}


def find_rows(graph: Graph, epilogues: Container[Node]) -> dict[Node, Rows]:
    """Returns each group by its last node."""
    groups: dict[Node, Rows] = {}
    if not any(isinstance(node.kind, kinds.Reduce) for node in graph.nodes):
        return groups
    taken: set[Node] = set()
    for node in reversed(graph.nodes):
        group = None if node in taken else _attention(node, graph) or _norm(node, graph, epilogues)
        if group and taken.isdisjoint(group.nodes):
            groups[node] = group
            taken |= group.nodes
    return groups


def _norm(last: Node, graph: Graph, epilogues: Container[Node]) -> Rows | None:
    if not (isinstance(last.kind, kinds.Elementwise) and last.rank and highest(last.shape[-1]) >= _MIN_WIDTH):
        return None
    members = _grown([last], graph, lambda x: _is_rowwise(x, last) and x not in epilogues)
    is_wanted = last not in epilogues and any(isinstance(x.kind, kinds.Reduce) for x in members)
    return Rows(last, tuple(members)) if is_wanted else None


def _attention(last: Node, graph: Graph) -> Rows | None:
    if not _is_product_of_data(last) or (weights := last.operands[0]).shape[:-1] != last.shape[:-1]:
        return None
    values = last.operands[1]
    *members, _ = _grown([last], graph, lambda x: _is_rowwise(x, weights) and x is not values)
    inside = set(members)
    products = {x for member in members for x in member.operands if _is_product_of_data(x)}
    if len(products) != 1 or not any(isinstance(x.kind, kinds.Reduce) for x in members):
        return None
    (scores,) = products
    is_alike = (scores.size, scores.shape[-2:], scores.home) == (weights.size, weights.shape[-2:], last.home)
    if not (is_alike and inside.issuperset(graph.consumers[scores])):
        return None
    queries, keys = scores.operands

    def is_mask(x: Node) -> bool:
        return x.shape[-2:] == scores.shape[-2:] and _is_cheap(x) and x is not queries

    masks = _grown(members, graph, is_mask)
    of_keys = _grown([scores], graph, lambda x: x is not queries and (_only_moves(x) or (x is keys and _is_cheap(x))))
    of_values = _grown([last], graph, lambda x: x not in inside and _only_moves(x))
    return Rows(last, tuple(members), scores, frozenset((*masks, *of_keys, *of_values)) - inside - {scores, last})


def _grown(seeds: Iterable[Node], graph: Graph, joins: Callable[[Node], bool]) -> list[Node]:
    """The seeds, and the ancestors that may join them and that nothing else reads. They are in order."""
    found = set(seeds)
    home = next(iter(found)).home
    waiting = sorted(-graph.places[x] for node in found for x in node.operands)
    while waiting:
        x = graph.nodes[-heapq.heappop(waiting)]
        if x not in found and x.home is home and found.issuperset(graph.consumers[x]) and joins(x):
            found.add(x)
            for operand in x.operands:
                heapq.heappush(waiting, -graph.places[operand])
    return sorted(found, key=graph.places.__getitem__)


def _is_rowwise(x: Node, like: Node) -> bool:
    """Whether each of its rows follows from that row of its operands, and it has the rows of `like`."""
    if not x.rank or x.dtype not in (FLOAT32, BOOL) or x.shape[-1] not in (1, like.shape[-1]):
        return False
    if math.prod(x.shape[:-1]) != math.prod(like.shape[:-1]):
        return False
    if isinstance(x.kind, kinds.Reduce):
        return x.kind.axes == (x.rank - 1,) and x.operands[0].shape[-1] == like.shape[-1]
    is_reshape = isinstance(x.kind, kinds.Reshape) and x.operands[0].shape[-1:] == x.shape[-1:]
    return is_reshape or isinstance(x.kind, kinds.Elementwise)


def _is_product_of_data(x: Node) -> bool:
    is_product = isinstance(x.kind, kinds.MatMul) and not x.operands[1].is_static
    return is_product and all(y.dtype == FLOAT32 for y in (x, *x.operands))


def _is_cheap(x: Node) -> bool:
    if not isinstance(x.kind, kinds.Elementwise) or any(
        isinstance(y.kind, kinds.MatMul | kinds.Conv) for y in x.operands
    ):
        return isinstance(x.kind, kinds.View)
    return all(has_vector_form(e) for e in walk(x.kind.body) if e.args and e.args[0].op != "size")


def _only_moves(x: Node) -> bool:
    """Is true for views, and for the repetition of heads."""
    if isinstance(x.kind, kinds.Elementwise):
        return x.kind.body.op == "operand"
    if isinstance(x.kind, kinds.Compute):
        return x.kind.body.op == "load" and not any(e.op == "clamp" for e in walk(x.kind.body))
    return isinstance(x.kind, kinds.View)
