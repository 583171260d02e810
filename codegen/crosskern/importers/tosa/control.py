"""TOSA's COND_IF and WHILE_LOOP."""

from collections.abc import Sequence

from crosskern.importers.bodies import Body, branch
from crosskern.importers.loops import while_loop
from crosskern.importers.model import Converter
from crosskern.ir.graph import Node


def _cond_if(condition: Node, *operands: Node, then_graph: Body, else_graph: Body) -> list[Node]:
    return branch(then_graph, else_graph, condition, *operands)


def _while_loop(*operands: Node, cond_graph: Body, body_graph: Body) -> Sequence[Node]:
    return while_loop(lambda state: cond_graph(state)[0], body_graph, operands)


CONVERTERS: dict[str, Converter] = {"COND_IF": _cond_if, "WHILE_LOOP": _while_loop}
