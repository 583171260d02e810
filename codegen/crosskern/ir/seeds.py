"""The state that a graph's random numbers come from."""

from dataclasses import dataclass

from crosskern.ir import kinds
from crosskern.ir.graph import Graph, Node


@dataclass(frozen=True, eq=False)
class Seed(kinds.Input):
    """A uint64 scalar in the state. Each run changes it, and every random number is a pure function of it."""


def seed_of(graph: Graph) -> Node | None:
    return next((state.node for state in graph.states if isinstance(state.node.kind, Seed)), None)
