"""Operators that run subgraphs."""

from collections.abc import Callable, Sequence
from typing import Any

from crosskern.importers.bodies import Body, branch
from crosskern.importers.loops import while_loop
from crosskern.ir.graph import Node


def _while(condition: Body, step: Body, *state: Node) -> Sequence[Node]:
    return while_loop(lambda values: condition(values)[0], step, state)


# Each with the options that name its subgraphs, which it takes before its operands.
OPERATORS: dict[str, tuple[Callable[..., Any], tuple[str, ...]]] = {
    "IF": (branch, ("then_subgraph_index", "else_subgraph_index")),
    "STABLEHLO_COMPOSITE": (lambda body, *operands: body(operands), ("decomposition_subgraph_index",)),
    "WHILE": (_while, ("cond_subgraph_index", "body_subgraph_index")),
}
